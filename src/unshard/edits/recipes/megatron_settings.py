"""From Megatron's settings to a Hugging Face config.

Megatron-LM's `args`, Megatron-Bridge's run_config.yaml and a running model's `TransformerConfig` spell them in three
ways. `settings_from` makes them one, which is what a catalog keeps.
"""

from collections.abc import Mapping
from typing import Any

from unshard.catalog import Shape
from unshard.edits.configs import Config
from unshard.edits.recipes.architectures import causal_config, llama3_scaling
from unshard.edits.recipes.megatron import EMBEDDING
from unshard.errors import AmbiguityError, UnsupportedError
from unshard.messages import listed
from unshard.options import flag
from unshard.patterns import regex

UNREADABLE = "unreadable"  # in place of all settings: why they are not known
_OTHER_SPELLINGS = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
}
_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "layernorm_epsilon", "rotary_base")
_TRANSLATED = (
    *(*_SIZES, "ffn_hidden_size", "kv_channels", "num_query_groups", "seq_length", "max_position_embeddings"),
    *("add_bias_linear", "add_qkv_bias", "qk_layernorm", "share_embeddings_and_output_weights", "rotary_interleaved"),
    *("rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
    *("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len"),  # of Bridge's Llama 3.1
    *("num_moe_experts", "moe_ffn_hidden_size", "moe_layer_freq", "moe_router_topk", "moe_router_pre_softmax"),
)
# Settings that change what the model computes, with the one value that a Hugging Face model has. Unset counts as that.
_FIXED: dict[str, Any] = {
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "position_embedding_type": "rope",
    "rotary_percent": 1,
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "rotary_scaling_factor": 1,
    **dict.fromkeys(("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm", "use_mup")),
    **dict.fromkeys(("no_rope_freq", "mrope_section", "window_size", "softmax_scale", "attn_logit_softcapping")),
    **dict.fromkeys(("qk_l2_norm", "attention_output_gate", "multi_latent_attention", "final_logit_softcapping")),
    **dict.fromkeys(("experimental_attention_variant", "enable_mhc_connections", "mtp_num_layers", "provider")),
    **dict.fromkeys(("activation_func_clamp_value", "activation_func_tanh_clamp_scale", "glu_linear_offset")),
    **dict.fromkeys(("moe_router_group_topk", "moe_router_topk_limited_devices", "moe_apply_probs_on_input")),
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_router_force_load_balancing", "sinkhorn_routing")),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_shortcut_connection", "moe_mlp_glu_interleave_size")),
}
_PLAIN_PROVIDER = regex(r"GPTModelProvider|(Code)?Llama(?!4|Nemotron)|Qwen(?!3Next|3_?5)|Mi[sx]tral")


def settings_from(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those that matter, as JSON values."""
    found = {_OTHER_SPELLINGS.get(key, key): value for key, value in raw.items() if value is not None}
    if "untie_embeddings_and_output_weights" in found:  # Megatron-LM's
        found["share_embeddings_and_output_weights"] = not found["untie_embeddings_and_output_weights"]
        found["activation"] = "swiglu" if found.get("swiglu") else "no swiglu"
        if not found.get("group_query_attention"):
            found.pop("num_query_groups", None)
        if found.get("use_rotary_position_embeddings"):
            found["position_embedding_type"] = "rope"
        if found.get("rope_scaling") and found.setdefault("rope_scaling_factor", 8.0) != 8:
            del found["rope_scaling_factor"]  # some releases record it, and then use 8
    elif function := found.get("activation_func"):
        name = str(function.get("_target_") if isinstance(function, dict) else getattr(function, "__name__", function))
        found["activation"] = "swiglu" if found.get("gated_linear_unit") and name.endswith("silu") else name
    provider = str(found.get("_target_", "")).rpartition(".")[2]
    found["provider"] = None if _PLAIN_PROVIDER.match(provider) else provider
    found["sinkhorn_routing"] = found.get("moe_router_load_balancing_type") == "sinkhorn"
    kept = {key: found[key] for key in (*_TRANSLATED, *_FIXED) if found.get(key) is not None}
    return {key: _plain(value) for key, value in kept.items()} | {"tokens": _count_tokens(found)}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str) else str(value)


def _count_tokens(found: Config) -> int | None:
    """Returns the vocabulary's size before padding, where that is recorded and explains the padded size."""
    tokens = found.get("vocab_size")
    if type(tokens) is not int or (padded := found.get("padded_vocab_size")) is None:
        return tokens if type(tokens) is int else None
    if found.get("tokenizer_type") == "NullTokenizer":  # which adds its end token
        tokens = min(tokens + 1, padded)
    multiple = found.get("make_vocab_size_divisible_by", 128) * found.get("tensor_model_parallel_size", 1)
    return int(tokens) if 0 <= padded - tokens < multiple else None


def require_expressible(settings: Config) -> None:
    if UNREADABLE in settings:
        raise UnsupportedError(
            f"The model's layout depends on Megatron's settings, and {settings[UNREADABLE]}. Correct that file."
        )
    odd = {key: settings[key] for key, value in _FIXED.items() if settings.get(key) and settings[key] != value}
    if odd:
        raise UnsupportedError(
            f"Megatron's settings have {', '.join(f'{key}={value!r}' for key, value in odd.items())}, which the "
            "Hugging Face models of Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE cannot express."
        )


def config_from(settings: Config, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    if lacking := [key for key in _SIZES if not settings.get(key)]:
        raise AmbiguityError(f"Megatron's settings lack {listed(lacking)}. Pass {flag('config')} with the model's.")
    heads, width = settings["num_attention_heads"], settings["hidden_size"]
    kind, own = _architecture(settings)
    return causal_config(
        kind,
        vocab_size=settings.get("tokens") or shapes.get(EMBEDDING, (1,))[0],
        hidden_size=width,
        num_hidden_layers=settings["num_layers"],
        num_attention_heads=heads,
        num_key_value_heads=settings.get("num_query_groups") or heads,
        head_dim=settings.get("kv_channels") or width // heads,
        rms_norm_eps=settings["layernorm_epsilon"],
        rope_theta=float(settings["rotary_base"]),
        rope_scaling=_rope_scaling(settings),
        max_position_embeddings=settings.get("max_position_embeddings") or settings.get("seq_length") or 4096,
        tie_word_embeddings=bool(settings.get("share_embeddings_and_output_weights")),
        **{"intermediate_size": settings.get("ffn_hidden_size")} | own,
    )


def _architecture(settings: Config) -> tuple[str, dict[str, Any]]:
    """Megatron names none. Biases and norms that do not fit the choice show when the shapes are checked."""
    biases = bool(settings.get("add_bias_linear"))
    if not (experts := settings.get("num_moe_experts")):
        if settings.get("qk_layernorm"):
            return "qwen3", {}
        if settings.get("add_qkv_bias") and not biases:
            return "qwen2", {}
        return "llama", {"attention_bias": biases, "mlp_bias": biases}
    layers, frequency = range(settings["num_layers"]), settings.get("moe_layer_freq", 1)
    dense = [n for n in layers if (n % frequency if isinstance(frequency, int) else not frequency[n])]
    inner = settings.get("moe_ffn_hidden_size") or settings.get("ffn_hidden_size")
    top, normalises = (
        {"num_experts_per_tok": settings.get("moe_router_topk", 2)},
        not settings.get("moe_router_pre_softmax"),
    )
    if settings.get("qk_layernorm"):
        routing = {"norm_topk_prob": normalises, "decoder_sparse_step": 1, "mlp_only_layers": dense}
        return "qwen3_moe", {"num_experts": experts, "moe_intermediate_size": inner, **top, **routing}
    if dense or not normalises:
        what = "dense layers among those with experts" if dense else "moe_router_pre_softmax"
        raise UnsupportedError(f"Megatron's settings have {what}, which Hugging Face's Mixtral cannot express.")
    return "mixtral", {"num_local_experts": experts, "intermediate_size": inner, "sliding_window": None, **top}


def _rope_scaling(settings: Config) -> dict[str, Any] | None:
    linear = settings.get("seq_len_interpolation_factor") or 1
    if not settings.get("rope_scaling") and "old_context_len" not in settings:
        return {"rope_type": "linear", "factor": float(linear)} if linear != 1 else None
    if linear != 1:
        raise UnsupportedError("Megatron's settings scale the rotary embedding in two ways, and a config has only one.")
    if "old_context_len" in settings:
        keys = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
        return llama3_scaling(*(settings[key] for key in keys))
    if "rope_scaling_factor" not in settings:
        raise AmbiguityError(
            "Megatron's settings do not say by which factor the rotary embedding was scaled: some releases use 8, "
            f"whatever rope_scaling_factor says. Pass {flag('config')} with the model's."
        )
    return llama3_scaling(settings["rope_scaling_factor"])
