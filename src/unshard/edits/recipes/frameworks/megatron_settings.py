"""Megatron's settings, in the one form that a catalog keeps.

Megatron-LM's `args`, Megatron-Bridge's run_config.yaml and a running model's `TransformerConfig` spell them in three
ways. A setting is translated, or has one value that Hugging Face models share, or is idle. Any other that is set may
change what the model computes, and is kept under `UNKNOWN`.
"""

import re
from collections.abc import Mapping
from typing import Any

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
UNREADABLE = "unreadable"  # in place of all settings: why they are not known
UNKNOWN = "_unknown"
UNSURE = "unsure"  # as a value: the release decides whether it was applied

_OTHER_SPELLINGS = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "hybrid_override_pattern": "hybrid_layer_pattern",
}
YARN = (
    "rotary_scaling_factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
)
_TRANSLATED = (
    *("num_layers", "hidden_size", "num_attention_heads", "layernorm_epsilon", "rotary_base", "ffn_hidden_size"),
    *("kv_channels", "num_query_groups", "seq_length", "max_position_embeddings", "add_bias_linear", "add_qkv_bias"),
    *("qk_layernorm", "share_embeddings_and_output_weights", "window_attn_skip_freq", "interleaved_attn_pattern"),
    *("rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor", "rope_type"),
    *(*YARN, *(f"yarn_{key}" for key in YARN), "yarn_correction_range_round_to_int"),
    *("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len"),  # of Bridge's Llama 3.1
    *("num_moe_experts", "moe_ffn_hidden_size", "moe_layer_freq", "moe_router_topk", "moe_router_pre_softmax"),
    *("moe_router_num_groups", "mtp_hybrid_override_pattern"),
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("linear_attention_freq", "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("mamba_state_dim", "mamba_head_dim", "mamba_num_groups", "mamba_num_heads"),
)
# Settings that change what the model computes, with the value that a Llama has. Unset counts as that.
FIXED: dict[str, Any] = {
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "position_embedding_type": "rope",
    "rotary_percent": 1,
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    **dict.fromkeys(("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "use_mup")),
    **dict.fromkeys(("no_rope_freq", "mrope_section", "window_size", "softmax_scale", "attn_logit_softcapping")),
    **dict.fromkeys(("qk_l2_norm", "attention_output_gate", "multi_latent_attention", "final_logit_softcapping")),
    **dict.fromkeys(("experimental_attention_variant", "enable_mhc_connections", "mtp_num_layers", "provider")),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "glu_linear_offset")),
    **dict.fromkeys(("moe_router_group_topk", "moe_router_topk_limited_devices", "moe_apply_probs_on_input")),
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_router_force_load_balancing", "sinkhorn_routing")),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_shortcut_connection", "moe_mlp_glu_interleave_size")),
    **dict.fromkeys(("moe_shared_expert_gate", "moe_latent_size", "hybrid_layer_pattern", "rotary_interleaved")),
    **dict.fromkeys(("mtp_use_repeated_layer", "wide_residual", "wide_residual_num_streams")),
}
# Those that `settings_from` reads, and keeps in another form.
_READ = re.compile(
    r"activation_func|gated_linear_unit|swiglu|squared_relu|quick_geglu|openai_gelu|untie_embeddings_and_output_weights"
    r"|group_query_attention|use_rotary_position_embeddings|add_position_embedding|(padded_)?vocab_size|transformer"
    r"|moe_router_load_balancing_type"
)
# A setting with one of these words is about training, speed or precision, or tunes a feature that is off.
_IDLE = re.compile(
    r"(.*_)?(fus(ed|er?|ion)|dropout|recompute|checkpoint\w*|parallel|pipeline|overlap|offload\w*|comm|graphs?|kernels?"
    r"|backend|impl|loss|init\w*|dtype|fp(4|8|16|32)|mxfp8|bf16|quant\w*|kitchen|log(ging)?|lr|decay|wd|grads?|wgrad|clip"
    r"|adam|muon|optimizer|inference|prefill|data(set|loader)?|masks?|seed|rng|cache|cuda|cpu|te|flash|persist|chunks?"
    r"|dispatch\w*|deepep|hybridep|stash|gemm|grouped|pad(ding)?|capacity|drop(ping)?|jitter|upcycling|balanc\w+|qb|replay"
    r"|update|tp|cp|ep|gtp|p2p|fsdp\d?|ddp|remat|shards|sync|timers?|time|hooks|modelopt|autocast|deterministic|invariant"
    r"|dsa|csa|mhc|mup|gdp|relative|wide|bert|biencoder|ict|retro|retriever|dino|vision|encoder|decoder|hf|freeze"
    r"|detach|tokenizer|save|load|vocab|reset|min|efficient|eff|standalone|builder|target|metadata|memory|wise|sharding"
    r"|clone|throughput|trace|ncclep|logger|microbatch|class)(_.*)?|embedding_path|test_mode|output_projection_.*"
    r"|moe_shortcut_.*|use_transformer_engine_full_layer_spec"
    r"|apply_query_key_layer_scaling|attention_latent_norm_epsilon|is_hybrid_model|hybrid_(attention|mlp)_ratio"
    r"|mtp_(enabled|kd_.*)|gated_delta_.*|distribute_saved_activations|symmetric_ar_type|variable_seq_lengths"
    r"|max_seq\w*|sequence_packing_scheduler|use_ring_exchange_p2p|moe_extended_tp|(moe_)?expert_rank_.*"
)
# Megatron-LM's arguments cover the whole job. Those about the model have one of these words.
_OF_THE_MODEL = re.compile(
    r"(.*_)?(attention|attn|rope|rotary|yarn|\w*norm|activation|softmax|logits?|residual|embeddings?|router|experts?|moe"
    r"|mlp|ffn|layers?|heads?|window|multiplier|gated?|\w*glu|bias|mamba|position\w*|qkv?|kv|mla|mtp|scaling)(_.*)?"
)
_PLAIN_PROVIDER = re.compile(
    r"(Bridge)?(GPT|MLA|GPTMLA|Mamba|Hybrid)Model(Provider|Config)$|(Code)?Llama(?!4|Nemotron)|Mi[sx]tral|GPTOSS"
    r"|Qwen(?!.*(VL|Omni|Audio|ASR))[23]|DeepSeekV3|KimiK2(?!5)|Moonlight|GLM45(?!V)|Nemotron(H|Nano|3)(?!.*VL)"
)
GEMMA = "Gemma3ModelProvider"
_PLAIN_SPEC = re.compile(
    r"(megatron\.[\w.]+\.)?(local|(default|local|transformer_engine(_full)?|gemma3)_layer_spec"
    r"|get_gpt_(layer_(local|with_transformer_engine|with_inference)|decoder_block)_spec|get_deepseek_decoder_block_spec"
    r"|get_transformer_block_with_experimental_attention_variant_spec|replace_mla_self_attention"
    r"|((get_default|transformer_engine|qwen35)_)?(mamba|hybrid)_stack_spec)"
)
_SPEC = re.compile(r"(.*_)?spec(_transform)?")


def settings_from(raw: Mapping[str, Any], *, applies_interpolation: bool | None = True) -> dict[str, Any]:
    """Returns the settings that matter, as JSON values.

    Before 0.19, Megatron-LM records a rotary interpolation and does not apply it. `applies_interpolation` says whether
    the release does, and is None where that is unknown.
    """
    if isinstance(inner := raw.get("transformer"), Mapping):  # from Megatron-Bridge 0.8 on
        raw = {**inner, **{key: value for key, value in raw.items() if value is not None}}
    values = {_OTHER_SPELLINGS.get(key, key): value for key, value in raw.items() if value is not None}
    if is_args := "untie_embeddings_and_output_weights" in values:
        _respell_args(values, applies_interpolation)
    elif function := values.get("activation_func"):
        name = _name_of(function).rpartition(".")[2]
        is_gated = values.get("gated_linear_unit")
        values["activation"] = "swiglu" if is_gated and name == "silu" else f"gated {name}" if is_gated else name
    provider = str(values.get("_target_", "")).rpartition(".")[2]
    values["provider"] = GEMMA if provider.startswith(GEMMA) else None if _PLAIN_PROVIDER.match(provider) else provider
    values["sinkhorn_routing"] = values.get("moe_router_load_balancing_type") == "sinkhorn"
    if values.get("experimental_attention_variant") == "gdn":
        values["experimental_attention_variant"] = "gated_delta_net"
    kept = {key: _plain(values[key]) for key in (*_TRANSLATED, *FIXED) if values.get(key) is not None}
    unknown = {key: _name_of(value) for key, value in values.items() if _is_unknown(str(key), value, is_args)}
    return kept | {"tokens": _count_tokens(values)} | ({UNKNOWN: unknown} if unknown else {})


def _respell_args(args: dict[str, Any], applies_interpolation: bool | None) -> None:
    """Rewrites Megatron-LM's `args` in place, to the spelling that the other two sources have."""
    args["share_embeddings_and_output_weights"] = not args["untie_embeddings_and_output_weights"]
    activations = {"swiglu": "swiglu", "quick_geglu": "gated quick_gelu", "squared_relu": "squared_relu"}
    args["activation"] = next((name for flag, name in activations.items() if args.get(flag)), "no swiglu")
    if not args.get("group_query_attention"):
        args.pop("num_query_groups", None)
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    if args.get("rope_scaling") and args.setdefault("rope_scaling_factor", 8.0) != 8:
        del args["rope_scaling_factor"]  # some releases record it, and then use 8
    if not applies_interpolation and args.pop("seq_len_interpolation_factor", 1) != 1 and applies_interpolation is None:
        args["seq_len_interpolation_factor"] = UNSURE
    if args.get("position_embedding_type") == "yarn":
        for key in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
            args.setdefault(f"yarn_{key}", args.get(key))


def _is_unknown(key: str, value: Any, is_args: bool) -> bool:
    """Says whether a setting is set, may change what the model computes, and is none that unshard knows."""
    if key in FIXED or key in _TRANSLATED or key.startswith("_") or _READ.fullmatch(key):
        return False
    is_set = not isinstance(value, bool | int | float | str | list | tuple | dict) or bool(value)
    if is_set and _SPEC.fullmatch(key) and not isinstance(value, bool):
        return not _PLAIN_SPEC.fullmatch(_name_of(value))
    return is_set and not _IDLE.fullmatch(key) and (not is_args or bool(_OF_THE_MODEL.fullmatch(key)))


def _name_of(value: Any) -> str:
    """Returns the dotted name of a function or a spec, however one of the three sources holds it."""
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"])
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return ".".join(value)
    value = getattr(value, "func", value)
    is_named = callable(value) and hasattr(value, "__name__")
    return f"{value.__module__}.{value.__name__}" if is_named else str(value)[:200]


def _plain(value: Any) -> Any:
    """Returns a setting as a JSON value."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str) else str(value)


def _count_tokens(values: Mapping[str, Any]) -> int | None:
    """Returns the vocabulary's size before padding, where that is recorded and explains the padded size."""
    tokens = values.get("vocab_size")
    if type(tokens) is not int or (padded := values.get("padded_vocab_size")) is None:
        return tokens if type(tokens) is int else None
    if values.get("tokenizer_type") == "NullTokenizer":  # which adds its end token
        tokens = min(tokens + 1, padded)
    multiple = values.get("make_vocab_size_divisible_by", 128) * values.get("tensor_model_parallel_size", 1)
    return int(tokens) if 0 <= padded - tokens < multiple else None
