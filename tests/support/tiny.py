"""A tiny model of nearly any transformers type, with random weights."""

import copy

import peft
import torch
import transformers

_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "out_hidden_size", "projection_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 40),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 12),
    **dict.fromkeys(("num_hidden_layers", "depth", "num_decoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "bos_token_id", "eos_token_id"), 1),
    **dict.fromkeys(("head_dim", "d_kv", "v_head_dim", "kv_lora_rank", "q_lora_rank", "qk_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "patch_size"), 8),
    "vocab_size": 50,
    "pad_token_id": 0,
    "image_size": 16,
}
_PER_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "num_attention_heads_per_layer")


def _shrunk(config, settings):
    values = config.to_dict()
    for key, value in _SMALL.items():
        key = config.attribute_map.get(key, key)
        if isinstance(values.get(key), int):
            values[key] = value
    for key in _PER_LAYER:
        if isinstance(values.get(key), list):
            values[key] = [values[key][0], values[key][-1]]
    if "qk_rope_head_dim" in values and "head_dim" in values:
        values["head_dim"] = values["qk_rope_head_dim"]
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            values[key] = _shrunk(inner, settings.get(key, {}))
    return values | {key: value for key, value in settings.items() if key not in config.sub_configs}


def tiny(class_name, seed=0, **settings):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class.from_dict(_shrunk(model_class.config_class(), copy.deepcopy(settings)))
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in model_class(config).parameters()) < 2e7, "it is not tiny"
    torch.manual_seed(seed)
    return randomised(model_class(config))


DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4}


def randomised(model):
    """No weight stays at zero or one, so that none can be lost or swapped unseen."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and "running_var" not in name:
                tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def adapted(base, config=peft.LoraConfig, **settings):
    """With every trainable weight moved, so that a merge that does nothing shows."""
    model = peft.get_peft_model(
        base, config(**({"r": 3, "lora_alpha": 5} if config is peft.LoraConfig else {}) | settings)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()
