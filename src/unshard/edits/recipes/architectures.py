"""The tensors that a config stands for, in the common architectures. These tables need no torch."""

from typing import Any

from unshard.catalog import Skeleton
from unshard.edits.configs import Config, text_settings
from unshard.edits.recipes import layers
from unshard.edits.recipes.layers import Shapes, count, experts, linear, mlp, numbered, under
from unshard.errors import MismatchError

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "olmo3": "Olmo3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
DEEPSEEK = ("deepseek_v3", "kimi_k2")
QWEN3_5 = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe")
HEAD = "lm_head.weight"
# Nemotron-H's kinds of layer, by their letters in a pattern.
BLOCK_TYPES = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
_NORMS = {
    **dict.fromkeys(("gemma2", "gemma3_text"), ("input", "post_attention", "pre_feedforward", "post_feedforward")),
    **dict.fromkeys(("olmo2", "olmo3"), ("post_attention", "post_feedforward")),
}


def body_of(config: Config) -> str:
    """Returns the module that has a language model's embedding and layers."""
    if config["model_type"] == "nemotron_h":
        return "backbone"
    return "model" if text_settings(config) is config else "model.language_model"


def embedding_of(config: Config) -> str:
    name = "embeddings" if config["model_type"] == "nemotron_h" else "embed_tokens"
    return f"{body_of(config)}.{name}.weight"


def causal_skeleton(config: Config) -> Skeleton:
    """Returns the skeleton that `save_pretrained` writes for the config's class in `CLASSES`, plus a tied head."""
    if (kind := config["model_type"]) == "gpt2":
        return _gpt2(config)
    text, embedding = {"model_type": f"{kind}_text", **text_settings(config)}, embedding_of(config)
    width, rows = count(text, "hidden_size"), count(text, "vocab_size")
    if kind == "nemotron_h":
        pattern = block_pattern(config)
        body = numbered("layers", len(pattern), lambda n: _hybrid_layer(config, pattern[n]))
        body["norm_f.weight"] = (width,)
    else:
        body = numbered("layers", count(text, "num_hidden_layers"), lambda n: _layer(text, n))
        body["norm.weight"] = (width,)
    shapes: Shapes = {embedding: (rows, width), HEAD: (rows, width), **under(body_of(config), body)}
    if kind in ("qwen3_5", "qwen3_5_moe"):
        shapes |= under("model.visual", layers.qwen_vision(config.get("vision_config") or {}))
    return Skeleton(shapes, {HEAD: embedding} if config.get("tie_word_embeddings", "gemma" in kind) else {})


def _gpt2(config: Config) -> Skeleton:
    if config.get("add_cross_attention"):
        raise MismatchError("There is no table for GPT-2 with cross-attention.")
    width, rows, embedding = count(config, "n_embd"), count(config, "vocab_size"), "transformer.wte.weight"
    inner = count(config, "n_inner", 4 * width)
    sizes = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width), "ln_2": (width,)}
    sizes |= {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
    shapes: Shapes = {"wte.weight": (rows, width), "wpe.weight": (count(config, "n_positions"), width)}
    for name, shape in (numbered("h", count(config, "n_layer"), lambda _: sizes) | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    ties = {HEAD: embedding} if config.get("tie_word_embeddings", True) else {}
    return Skeleton(under("transformer", shapes) | {HEAD: (rows, width)}, ties)


def _layer(config: Config, number: int) -> Shapes:
    kind = config["model_type"]
    if kind in ("qwen3_next", *QWEN3_5) and _is_linear(config, number):
        mixer = under("linear_attn", layers.delta_net(config))
    else:
        mixer = under("self_attn", layers.latent_attention(config) if kind in DEEPSEEK else layers.attention(config))
    places = _NORMS.get(kind, ("input", "post_attention"))
    norms: Shapes = {f"{place}_layernorm.weight": (config["hidden_size"],) for place in places}
    return mixer | under("block_sparse_moe" if kind == "mixtral" else "mlp", _feed_forward(config, number)) | norms


def _is_linear(config: Config, number: int) -> bool:
    """Says whether layer `number` has linear attention."""
    if kinds := config.get("layer_types"):
        return "linear_attention" in kinds[number : number + 1]
    return bool((number + 1) % count(config, "full_attention_interval", 4))


def _feed_forward(config: Config, number: int) -> Shapes:
    width, kind = config["hidden_size"], config["model_type"]
    if kind == "gpt_oss":
        return layers.stacked_experts(config)
    if kind == "mixtral":
        expert = mlp(width, count(config, "intermediate_size"), ups=("w1", "w3"))
        return experts(width, count(config, "num_local_experts"), expert)
    if kind in (*DEEPSEEK, "glm4_moe") and number >= count(config, "first_k_dense_replace", 0):
        total, inner = count(config, "n_routed_experts"), count(config, "moe_intermediate_size")
        shared = under("shared_experts", mlp(width, inner * count(config, "n_shared_experts", 0)))
        return experts(width, total, mlp(width, inner)) | shared | {"gate.e_score_correction_bias": (total,)}
    is_dense = number in (config.get("mlp_only_layers") or ()) or (number + 1) % count(config, "decoder_sparse_step", 1)
    if kind in ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text") and not is_dense:
        total = count(config, "num_experts", config.get("num_local_experts"))
        shapes = experts(width, total, mlp(width, count(config, "moe_intermediate_size")))
        if kind != "qwen3_moe":
            shapes |= under("shared_expert", mlp(width, count(config, "shared_expert_intermediate_size")))
            shapes |= linear("shared_expert_gate", 1, width)
        return shapes
    inner = count(config, "intermediate_size")
    if kind == "phi3":
        return linear("gate_up_proj", 2 * inner, width) | linear("down_proj", width, inner)
    return mlp(width, inner, kind in ("llama", "granite") and config.get("mlp_bias"))


def block_pattern(config: Config, prefix: str = "") -> str:
    """Returns a letter for each of Nemotron-H's layers, or with the prefix `mtp_` for those of its further head."""
    letters = {name: letter for letter, name in BLOCK_TYPES.items()} | {"mamba": "M", "attention": "*"}
    named = "".join(letters.get(str(name), "?") for name in config.get(f"{prefix}layers_block_type") or ())
    pattern = named or str(config.get(f"{prefix}hybrid_override_pattern") or "")
    if not (pattern or prefix) or not set(pattern) <= BLOCK_TYPES.keys():
        raise MismatchError(f"The config's {prefix}layers_block_type must list these kinds: {', '.join(letters)}.")
    return pattern


def _hybrid_layer(config: Config, letter: str) -> Shapes:
    """Returns the shapes of a Nemotron-H layer, whose kind is a letter of `BLOCK_TYPES`."""
    width, bias, ups = config["hidden_size"], config.get("mlp_bias"), ("up_proj",)
    if letter == "E":
        total, latent = count(config, "n_routed_experts"), count(config, "moe_latent_size", 0)
        mixer = experts(width, total, mlp(latent or width, count(config, "moe_intermediate_size"), ups=ups))
        mixer |= under("shared_experts", mlp(width, count(config, "moe_shared_expert_intermediate_size"), bias, ups))
        mixer |= {"gate.e_score_correction_bias": (total,)}
        if latent:
            mixer |= linear("fc1_latent_proj", latent, width, bias) | linear("fc2_latent_proj", width, latent, bias)
    elif letter == "-":
        mixer = mlp(width, count(config, "intermediate_size"), bias, ups)
    else:
        mixer = layers.mamba(config) if letter == "M" else layers.attention(config)
    return {"norm.weight": (width,), **under("mixer", mixer)}


def causal_config(model_type: str, **settings: Any) -> dict[str, Any]:
    """Returns a config, spelled as every release of transformers reads it. No framework records its token ids."""
    activation = {"gemma3_text": {"hidden_activation": "gelu_pytorch_tanh"}, "nemotron_h": {"mlp_hidden_act": "relu2"}}
    common = {**activation.get(model_type, {"hidden_act": "silu"}), "bos_token_id": None, "eos_token_id": None}
    return {"architectures": [CLASSES[model_type]], "model_type": model_type, **common, **settings}


def llama3_scaling(factor: float, low: float = 1.0, high: float = 4.0, context: int = 8192) -> dict[str, Any]:
    """Returns a config's `rope_scaling` for Llama 3's scaling of the rotary embedding."""
    frequencies = {"factor": float(factor), "low_freq_factor": float(low), "high_freq_factor": float(high)}
    return {"rope_type": "llama3", **frequencies, "original_max_position_embeddings": context}


def layer_types(is_sliding: list[bool]) -> list[str]:
    return ["sliding_attention" if slides else "full_attention" for slides in is_sliding]
