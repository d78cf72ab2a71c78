"""From Megatron's settings to a Hugging Face config. Megatron names no architecture, so the settings tell which."""

from collections.abc import Callable, Collection, Mapping
from math import log
from typing import Any, NamedTuple

from unshard.edits.configs import MEGATRON, Config
from unshard.edits.recipes.architectures import (
    BLOCK_TYPES,
    DEEPSEEK,
    QWEN3_5,
    causal_config,
    layer_types,
    llama3_scaling,
)
from unshard.edits.recipes.frameworks.base import Side
from unshard.edits.recipes.frameworks.megatron_settings import EMBEDDING, FIXED, GEMMA, UNREADABLE, UNSURE
from unshard.errors import AmbiguityError, UnsupportedError
from unshard.messages import listed
from unshard.options import flag

Settings = Config
Entries = dict[str, Any]


class _Family(NamedTuple):
    """A group of model types whose Hugging Face configs are made from Megatron's settings in the same way."""

    model_types: Collection[str]
    config: Callable[[Settings], Entries]  # gives the model type, and the entries that are its own
    translates: Collection[str] = ()  # those of `FIXED` that may have any value
    requires: Mapping[str, Any] = {}  # those that must have another value than a Llama's


def recorded(side: Side) -> Config | None:
    """Returns the Hugging Face config that a side's Megatron settings stand for, or None if it has none."""
    if MEGATRON not in side.documents:
        return None
    settings = side.documents[MEGATRON]
    _require_fixed(settings, family := _family_of(settings))
    sizes = ("num_layers", "hidden_size", "num_attention_heads", "layernorm_epsilon", "rotary_base")
    if lacking := [key for key in sizes if not settings.get(key)]:
        raise AmbiguityError(f"Megatron's settings lack {listed(lacking)}. Pass {flag('config')} with the model's.")
    heads, width, base = settings["num_attention_heads"], settings["hidden_size"], settings["rotary_base"]
    common = {
        "vocab_size": settings.get("tokens") or side.shapes.get(EMBEDDING, (1,))[0],
        "hidden_size": width,
        "intermediate_size": settings.get("ffn_hidden_size"),
        "num_hidden_layers": settings["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("num_query_groups") or heads,
        "head_dim": settings.get("kv_channels") or width // heads,
        "rms_norm_eps": settings["layernorm_epsilon"],
        "rope_theta": float(base[-1] if isinstance(base, list) else base),
        "rope_scaling": _rope_scaling(settings),
        "max_position_embeddings": settings.get("max_position_embeddings") or settings.get("seq_length") or 4096,
        "tie_word_embeddings": bool(settings.get("share_embeddings_and_output_weights")),
    }
    config = {key: value for key, value in (common | family.config(settings)).items() if value is not _ABSENT}
    return causal_config(config.pop("model_type"), **config)


def require_expressible(settings: Settings, model_type: str) -> None:
    """Refuses settings with which Megatron's model computes what no Hugging Face model of this type can."""
    if settings:
        _require_fixed(settings, next(family for family in _FAMILIES if model_type in family.model_types))


def _require_fixed(settings: Settings, family: _Family) -> None:
    """Refuses settings that are unreadable, or that have a value which the family's models cannot express."""
    if UNREADABLE in settings:
        raise UnsupportedError(
            f"The model's layout depends on Megatron's settings, and {settings[UNREADABLE]}. Correct that file."
        )
    odd = {key: settings[key] for key, value in FIXED.items() if settings.get(key) and settings[key] != value}
    odd = {key: value for key, value in odd.items() if key not in family.translates and key not in family.requires}
    odd |= {key: settings.get(key) for key, value in family.requires.items() if settings.get(key) != value}
    if settings.get("position_embedding_type") == "yarn" and "position_embedding_type" not in family.requires:
        del odd["position_embedding_type"]
    if odd:
        raise _inexpressible(", ".join(f"{key}={value!r}" for key, value in odd.items()), *family.model_types)


def _inexpressible(what: str, *model_types: str) -> UnsupportedError:
    return UnsupportedError(
        f"Megatron's settings have {what}, which no Hugging Face model of the type {' or '.join(model_types)} can "
        f"express. {flag('recipe', 'none')} keeps Megatron's layout."
    )


def _family_of(settings: Settings) -> _Family:
    pattern = settings.get("hybrid_layer_pattern") or ""
    marks = (
        ("G" in pattern or settings.get("experimental_attention_variant") == "gated_delta_net", _DELTA_NET),
        (pattern, _NEMOTRON),
        (settings.get("multi_latent_attention"), _DEEPSEEK),
        (settings.get("softmax_type") == "learnable", _GPT_OSS),
        (settings.get("provider") == GEMMA, _GEMMA),
        (settings.get("moe_router_score_function") == "sigmoid", _GLM),
    )
    return next((family for is_marked, family in marks if is_marked), _LLAMA)


def _llama(settings: Settings) -> Entries:
    """Returns the model type and config entries for a model like Llama, Mistral, Mixtral or Qwen.

    Biases and norms that do not fit the chosen type show when the shapes are checked.
    """
    biases, experts = bool(settings.get("add_bias_linear")), settings.get("num_moe_experts")
    window, is_sliding = _window(settings)
    qwen = {"use_sliding_window": bool(window)} | ({"sliding_window": window} if window else {})
    if not experts and (settings.get("qk_layernorm") or (settings.get("add_qkv_bias") and not biases)):
        kind = "qwen3" if settings.get("qk_layernorm") else "qwen2"
        return {"model_type": kind, **qwen} | ({"layer_types": layer_types(is_sliding)} if window else {})
    if window and not all(is_sliding):
        raise _inexpressible("a sliding window in only some layers", "mistral", "mixtral", "qwen3_moe")
    if not experts:
        llama = {"model_type": "llama", "attention_bias": biases, "mlp_bias": biases}
        return {"model_type": "mistral", "sliding_window": window} if window else llama
    if settings.get("qk_layernorm"):
        return {"model_type": "qwen3_moe", **qwen, **_qwen_experts(settings)}
    if _dense_layers(settings) or settings.get("moe_router_pre_softmax"):
        what = "dense layers among those with experts" if _dense_layers(settings) else "moe_router_pre_softmax"
        raise _inexpressible(what, "mixtral")
    return {"model_type": "mixtral", "sliding_window": window, **_plain_experts(settings)}


def _window(settings: Settings) -> tuple[int | None, list[bool]]:
    """Returns how many tokens a window has, and for each layer whether it has one."""
    before, after = settings.get("window_size") or (-1, 0)
    if after:
        raise _inexpressible("a window that looks ahead", "mistral")
    skip, layers = settings.get("window_attn_skip_freq"), range(settings["num_layers"])
    is_sliding = [
        before >= 0 and bool(skip[n] if isinstance(skip, list) else not skip or (n + 1) % skip) for n in layers
    ]
    return before + 1 if any(is_sliding) else None, is_sliding


def _dense_layers(settings: Settings) -> list[int]:
    """Returns the numbers of the layers that have no experts."""
    frequency = settings.get("moe_layer_freq", 1)
    return [n for n in range(settings["num_layers"]) if (n % frequency if type(frequency) is int else not frequency[n])]


def _expert_size(settings: Settings) -> Any:
    return settings.get("moe_ffn_hidden_size") or settings.get("ffn_hidden_size")


def _plain_experts(settings: Settings) -> Entries:
    sizes = {"num_local_experts": settings["num_moe_experts"], "intermediate_size": _expert_size(settings)}
    return sizes | {"num_experts_per_tok": settings.get("moe_router_topk", 2)}


def _qwen_experts(settings: Settings) -> Entries:
    return {
        "num_experts": settings["num_moe_experts"],
        "moe_intermediate_size": _expert_size(settings),
        "num_experts_per_tok": settings.get("moe_router_topk", 2),
        "norm_topk_prob": not settings.get("moe_router_pre_softmax"),
        "decoder_sparse_step": 1,
        "mlp_only_layers": _dense_layers(settings),
    }


def _sigmoid_experts(settings: Settings, kind: str) -> Entries:
    """Returns the config entries for experts whose router scores with a sigmoid, as DeepSeek-V3's does."""
    top, groups = settings.get("moe_router_topk", 2), settings.get("moe_router_num_groups") or 1
    chosen = settings.get("moe_router_group_topk") or groups
    if chosen < groups and top // chosen != 2:  # transformers rates a group by its two best experts
        raise _inexpressible(f"{top} experts from {chosen} groups, and not two from each", kind)
    return {
        "n_routed_experts": settings["num_moe_experts"],
        "moe_intermediate_size": _expert_size(settings),
        "num_experts_per_tok": top,
        "norm_topk_prob": top > 1,
        "n_group": groups,
        "topk_group": chosen,
        "routed_scaling_factor": float(settings.get("moe_router_topk_scaling_factor") or 1),
    }


def _deepseek_layers(settings: Settings, kind: str) -> Entries:
    dense = _dense_layers(settings)
    shared, rest = divmod(settings.get("moe_shared_expert_intermediate_size") or 0, _expert_size(settings))
    if rest or dense != list(range(len(dense))):
        raise _inexpressible("a shared expert of another size" if rest else "dense layers after experts", kind)
    layers = {"first_k_dense_replace": len(dense), "num_nextn_predict_layers": settings.get("mtp_num_layers") or 0}
    return {"model_type": kind, **layers, "n_shared_experts": shared, **_sigmoid_experts(settings, kind)}


def _deepseek(settings: Settings) -> Entries:
    sizes = {"qk_nope_head_dim": settings["qk_head_dim"], "qk_rope_head_dim": settings["qk_pos_emb_head_dim"]}
    sizes |= {key: settings.get(key) for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
    heads = {"head_dim": _ABSENT, "num_key_value_heads": settings["num_attention_heads"], "rope_interleave": True}
    return _deepseek_layers(settings, "deepseek_v3") | sizes | heads


def _glm(settings: Settings) -> Entries:
    attention = {
        "attention_bias": bool(settings.get("add_qkv_bias")),
        "use_qk_norm": bool(settings.get("qk_layernorm")),
    }
    rotary = {"partial_rotary_factor": float(settings.get("rotary_percent", 1))}
    return _deepseek_layers(settings, "glm4_moe") | attention | rotary


def _gpt_oss(settings: Settings) -> Entries:
    window, is_sliding = _window(settings)
    if settings.get("moe_router_pre_softmax") or not settings.get("activation_func_clamp_value"):
        raise _inexpressible("moe_router_pre_softmax, or no activation_func_clamp_value", "gpt_oss")
    return {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "sliding_window": window or _ABSENT,
        "layer_types": layer_types(is_sliding),
        "swiglu_limit": float(settings["activation_func_clamp_value"]),
        **_plain_experts(settings),
    }


def _gemma(settings: Settings) -> Entries:
    pattern, factor = settings.get("interleaved_attn_pattern") or (5, 1), settings.get("rope_scaling_factor") or 1
    if not isinstance(pattern[0], str):
        pattern = layer_types([n % sum(pattern) < pattern[0] for n in range(settings["num_layers"])])
    return {
        "model_type": "gemma3_text",
        "sliding_window": settings["window_size"],
        "layer_types": pattern,
        "query_pre_attn_scalar": round(settings["softmax_scale"] ** -2),
        "rope_local_base_freq": float(settings["rotary_base"][0]),
        "rope_scaling": {"rope_type": "linear", "factor": float(factor)} if factor != 1 else None,
    }


def _hybrid_patterns(settings: Settings) -> tuple[str, str]:
    """Returns a letter for each layer, and the same for one head for multi-token prediction."""
    main, *further = settings.get("hybrid_layer_pattern", "").replace("|", "").split("/")
    return main, next(iter(further), settings.get("mtp_hybrid_override_pattern") or "")


def _delta_net(settings: Settings) -> Entries:
    pattern, frequency = _hybrid_patterns(settings)[0], settings.get("linear_attention_freq")
    if pattern and (set(pattern[::2]) - set("G*") or set(pattern[1::2]) not in ({"E"}, {"-"}) or len(pattern) % 2):
        raise _inexpressible(f"the layers {pattern!r}", *QWEN3_5[:2])
    if type(frequency) is int:
        frequency = [(number + 1) % frequency for number in range(settings["num_layers"])]
    is_linear = [letter == "G" for letter in pattern[::2]] or frequency or ()
    sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    entries = {f"linear_{size}": settings[f"linear_{size}"] for size in sizes} | {
        "num_hidden_layers": len(is_linear),
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "partial_rotary_factor": float(settings.get("rotary_percent", 1)),
    }
    if not settings.get("num_moe_experts"):
        return entries | {"model_type": "qwen3_5_text"}
    entries |= _qwen_experts(settings) | {"shared_expert_intermediate_size": settings[_SHARED]}
    if not pattern:
        return entries | {"model_type": "qwen3_next"}
    if not entries["norm_topk_prob"]:
        raise _inexpressible("moe_router_pre_softmax", "qwen3_5_moe_text")
    absent = dict.fromkeys(("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers", "intermediate_size"), _ABSENT)
    return entries | absent | {"model_type": "qwen3_5_moe_text"}


def _nemotron(settings: Settings) -> Entries:
    (pattern, further), heads = _hybrid_patterns(settings), settings.get("mtp_num_layers") or 0
    if not set(pattern + further) <= BLOCK_TYPES.keys():
        raise _inexpressible(f"the layers {pattern!r}", "nemotron_h")
    size = settings["mamba_head_dim"]
    entries = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "layers_block_type": [BLOCK_TYPES[letter] for letter in pattern],
        "layer_norm_epsilon": settings["layernorm_epsilon"],
        "mamba_num_heads": settings.get("mamba_num_heads") or 2 * settings["hidden_size"] // size,
        "mamba_head_dim": size,
        "n_groups": settings["mamba_num_groups"],
        "ssm_state_size": settings["mamba_state_dim"],
        "num_nextn_predict_layers": min(heads, 1) if settings.get("mtp_use_repeated_layer") else heads,
        **dict.fromkeys(("num_hidden_layers", "rms_norm_eps", "rope_theta", "rope_scaling"), _ABSENT),
    }
    if heads:
        entries["mtp_layers_block_type"] = [BLOCK_TYPES[letter] for letter in further]
    if "E" not in pattern + further:
        return entries
    if settings.get("moe_router_score_function") != "sigmoid":
        raise _inexpressible("a router without a sigmoid", "nemotron_h")
    return entries | _sigmoid_experts(settings, "nemotron_h") | {key: settings.get(key) for key in (_SHARED, _LATENT)}


def _rope_scaling(settings: Settings) -> Entries | None:
    linear, is_llama3 = settings.get("seq_len_interpolation_factor") or 1, "old_context_len" in settings
    if linear == UNSURE:
        raise AmbiguityError(
            "Megatron's settings have rotary_seq_len_interpolation_factor, which only releases from 0.19 on apply. "
            f"Pass {flag('config')} with the model's."
        )
    yarn = _yarn(settings)
    if sum(map(bool, (linear != 1, yarn, is_llama3 or settings.get("rope_scaling")))) > 1:
        raise UnsupportedError("Megatron's settings scale the rotary embedding in two ways, and a config has only one.")
    if is_llama3:
        keys = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
        return llama3_scaling(*(settings[key] for key in keys))
    if not settings.get("rope_scaling"):
        return {"rope_type": "linear", "factor": float(linear)} if linear != 1 else yarn
    if "rope_scaling_factor" not in settings:
        raise AmbiguityError(
            "Megatron's settings do not say by which factor the rotary embedding was scaled: some releases use 8, "
            f"whatever rope_scaling_factor says. Pass {flag('config')} with the model's."
        )
    return llama3_scaling(settings["rope_scaling_factor"])


def _yarn(settings: Settings) -> Entries | None:
    """Returns the `rope_scaling` for YaRN, or None if it is off.

    Latent attention has settings of its own for YaRN, which it applies by default.
    """
    is_latent = settings.get("multi_latent_attention")
    yarn = settings if is_latent else {key[5:]: value for key, value in settings.items() if key.startswith("yarn_")}
    factor, scale, overall = (
        float(yarn.get("rotary_scaling_factor") or 1),
        yarn.get("mscale"),
        yarn.get("mscale_all_dim"),
    )
    is_yarn = settings.get("rope_type", "yarn") if is_latent else settings.get("position_embedding_type")
    if is_latent and is_yarn != "yarn" and factor > 1 and overall:
        raise _inexpressible("YaRN's mscale_all_dim without YaRN", *DEEPSEEK)
    if is_yarn != "yarn" or factor == 1:
        return None
    entries: Entries = {"rope_type": "yarn", "factor": factor}
    entries["original_max_position_embeddings"] = yarn.get("original_max_position_embeddings", 4096)
    entries |= {key: float(yarn.get(key, default)) for key, default in (("beta_fast", 32), ("beta_slow", 1))}
    if yarn.get("correction_range_round_to_int") is False:
        entries["truncate"] = False
    if scale and overall:
        return entries | {"mscale": float(scale), "mscale_all_dim": float(overall)}
    if scale is not None and overall is not None and (scale, overall) != (1, 0):  # transformers takes a zero as unset
        entries["attention_factor"] = (1 + 0.1 * scale * log(factor)) / (1 + 0.1 * overall * log(factor))
        entries |= {"mscale_all_dim": float(overall)} if overall else {}
    return entries


_ABSENT = object()  # as an entry's value: this model type has no such key
_SHARED, _LATENT = "moe_shared_expert_intermediate_size", "moe_latent_size"
_SIGMOID = ("moe_router_topk_scaling_factor", "moe_router_group_topk", _SHARED, "mtp_num_layers")
_BALANCED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_CENTRED = {"layernorm_zero_centered_gamma": True}

_LLAMA = _Family(
    ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), _llama, ("rotary_interleaved", "window_size")
)
_DEEPSEEK = _Family(DEEPSEEK, _deepseek, _SIGMOID, {**_BALANCED, "multi_latent_attention": True})
_GLM = _Family(("glm4_moe",), _glm, (*_SIGMOID, "rotary_percent"), _BALANCED)
_GPT_OSS = _Family(
    ("gpt_oss",),
    _gpt_oss,
    ("window_size", "activation_func_clamp_value"),
    {"softmax_type": "learnable", "activation": "gated quick_gelu", "glu_linear_offset": 1},
)
_GEMMA = _Family(
    ("gemma3_text",),
    _gemma,
    ("window_size", "softmax_scale"),
    {**_CENTRED, "provider": GEMMA, "activation": "gated fast_gelu"},
)
_DELTA_NET = _Family(
    ("qwen3_next", *QWEN3_5),
    _delta_net,
    (
        *("rotary_percent", "experimental_attention_variant", "hybrid_layer_pattern", "mtp_num_layers"),
        *(_SHARED, "moe_shared_expert_gate", "mtp_use_repeated_layer"),
    ),
    {**_CENTRED, "attention_output_gate": True},
)
_NEMOTRON = _Family(
    ("nemotron_h",),
    _nemotron,
    (*_SIGMOID, *_BALANCED, _LATENT, "hybrid_layer_pattern", "mtp_use_repeated_layer", "rotary_percent"),
    {"activation": "squared_relu", "position_embedding_type": "none"},
)
_FAMILIES = (_LLAMA, _DEEPSEEK, _GLM, _GPT_OSS, _GEMMA, _DELTA_NET, _NEMOTRON)
