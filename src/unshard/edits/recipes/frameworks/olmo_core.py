"""OLMo-core's dense Transformer, with the settings in the config.json that its trainer saves."""

from typing import Any

from unshard.edits.configs import CONFIG, Config
from unshard.edits.recipes.architectures import causal_config, layer_types, llama3_scaling
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.steps import Step, Trim, renames
from unshard.edits.recipes.steps.weights import has_any
from unshard.errors import UnsupportedError

_NAMES = {
    "^embeddings": "^model.embed_tokens",
    "^blocks": "^model.layers",
    "^lm_head.norm": "^model.norm",
    "^lm_head.w_out": "^lm_head",
    **{f"attention.w_{role}": f"attention.{role[0]}_proj" for role in ("q", "k", "v", "out")},
    "attention": "self_attn",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
# The names do not show whether the norms come before their layers, as in a Llama, or after them.
_BEFORE = {"attention_norm": "input_layernorm", "feed_forward_norm": "post_attention_layernorm"}
_AFTER = {"attention_norm": "post_attention_layernorm", "feed_forward_norm": "post_feedforward_layernorm"}
_IDLE = ("_CLASS_", "type", "name", "dtype", "dropout", "bias", "full_precision", "backend", "use_flash")
# For each section of the settings: the kinds that transformers has, and the keys that are translated or idle.
_KNOWN = {
    "model": (
        ("default",),
        "d_model vocab_size n_layers block lm_head tie_word_embeddings block_overrides init_method init_seed init_std "
        "embedding_init_std freeze_params",
    ),
    "block": (("default", "reordered_norm"), "sequence_mixer attention layer_norm feed_forward"),
    "attention": (("default",), "n_heads n_kv_heads head_dim rope qk_norm use_head_qk_norm sliding_window"),
    "rope": (("default", "fused"), "theta scaling"),
    "layer_norm": (("rms", "fused_rms", "cute_rms", "qwen_rms"), "eps elementwise_affine"),
    "feed_forward": (("default",), "hidden_size activation"),
}
_DEFAULTS = {"partial_rotary_factor": 1, "attention_residual_alpha": 1, "feed_forward_residual_alpha": 1}


def _steps(config: Config, side: Side) -> list[Step]:
    norms = _AFTER if config["model_type"].startswith("olmo") else _BEFORE
    return [Trim(("embeddings.weight", "lm_head.w_out.weight"), None), *renames(_NAMES | norms)]


def _section(kind: str, settings: Config) -> Config:
    """Returns a section of the settings as it is, and refuses any setting in it that transformers cannot express."""
    names, keys = _KNOWN[kind]
    known = (*_IDLE, *keys.split())
    odd = {key: value for key, value in settings.items() if value and key not in known and value != _DEFAULTS.get(key)}
    odd |= {"name": settings["name"]} if settings.get("name", names[0]) not in names else {}
    odd |= {"activation": settings["activation"]} if settings.get("activation", "silu") != "silu" else {}
    if odd:
        shown = ", ".join(f"{key}={value!r:.60}" for key, value in odd.items())
        raise UnsupportedError(f"OLMo-core's {kind} has {shown}, which a Hugging Face OLMo, Llama or Qwen3 lacks.")
    return settings


def _recorded(side: Side) -> Config | None:
    """Returns the Hugging Face config that the trainer's config.json stands for, or None without that file."""
    document = side.documents.get(CONFIG, {})
    if not isinstance(document.get("model"), dict) or "d_model" not in document["model"]:
        return None
    model = _section("model", document["model"])
    overrides = model.get("block_overrides") or {}
    blocks = [_block(overrides.get(str(number)) or model["block"]) for number in range(model["n_layers"])]
    windows = [_window(block.pop("sliding_window"), number, len(blocks)) for number, block in enumerate(blocks)]
    # OLMo 3 scales the rotary embedding only where the attention is full.
    scalings = [block.pop("rope_scaling") for block in blocks]
    scaling = next((candidate for candidate, window in zip(scalings, windows, strict=True) if not window), None)
    is_alike = all(block == blocks[0] for block in blocks) and len(set(filter(None, windows))) < 2
    if not is_alike or scalings != [None if window else scaling for window in windows]:
        raise UnsupportedError("OLMo-core's layers have different settings, which a Hugging Face config cannot give.")
    entries, kind = blocks[0], blocks[0].pop("model_type")
    if window := max(windows):
        if kind != "olmo2":
            raise UnsupportedError(f"OLMo-core's model has a sliding window, which unshard gives no {kind!r} config.")
        kind, entries = (
            "olmo3",
            entries | {"sliding_window": window, "layer_types": layer_types(list(map(bool, windows)))},
        )
        # transformers 5 gives `rope_theta` to the full layers alone.
        plain = {"rope_type": "default", "rope_theta": entries["rope_theta"]}
        entries["rope_parameters"] = {"full_attention": plain | (scaling or {}), "sliding_attention": plain}
    return causal_config(
        kind,
        vocab_size=model["vocab_size"],
        hidden_size=model["d_model"],
        num_hidden_layers=model["n_layers"],
        max_position_embeddings=(document.get("train_module") or {}).get("max_sequence_length") or 4096,
        tie_word_embeddings=bool(model.get("tie_word_embeddings")),
        rope_scaling=scaling,
        pad_token_id=None,
        **entries | {"head_dim": entries["head_dim"] or model["d_model"] // entries["num_attention_heads"]},
    )


def _block(settings: Config) -> dict[str, Any]:
    """Returns the Hugging Face config entries for one block's settings."""
    block = _section("block", settings)
    attention = _section("attention", block.get("sequence_mixer") or block["attention"])
    if not attention.get("rope"):
        raise UnsupportedError("OLMo-core's model has no rotary embedding, which a Hugging Face OLMo needs.")
    rope, is_reordered = _section("rope", attention["rope"]), block.get("name") == "reordered_norm"
    return {
        "model_type": "olmo2" if is_reordered else "qwen3" if attention.get("qk_norm") else "llama",
        "intermediate_size": _section("feed_forward", block["feed_forward"])["hidden_size"],
        "num_attention_heads": attention["n_heads"],
        "num_key_value_heads": attention.get("n_kv_heads") or attention["n_heads"],
        "head_dim": attention.get("head_dim"),
        "rms_norm_eps": _section("layer_norm", block["layer_norm"]).get("eps", 1e-5),
        "rope_theta": float(rope.get("theta", 500_000)),
        "rope_scaling": _rope_scaling(rope.get("scaling")),
        "sliding_window": attention.get("sliding_window"),
    }


def _window(settings: Config | None, number: int, layers: int) -> int:
    """Returns how many tokens a layer attends to, or 0 for all."""
    if not settings:
        return 0
    skips_first, skips_last = (settings.get(f"force_full_attention_on_{end}_layer", True) for end in ("first", "last"))
    if (skips_first and number == 0) or (skips_last and number == layers - 1):
        return 0
    return int(max(settings["pattern"][(number - skips_first) % len(settings["pattern"])], 0))


def _rope_scaling(settings: Config | None) -> dict[str, Any] | None:
    if not settings:
        return None
    kind, factor = str(settings.get("_CLASS_")).rpartition(".")[2], float(settings["factor"])
    if kind == "PIRoPEScalingConfig":
        return {"rope_type": "linear", "factor": factor}
    if kind == "StepwiseRoPEScalingConfig":
        low, high = 1 / (1 - settings["low_freq_proportion"]), 1 / settings["high_freq_proportion"]
        return llama3_scaling(factor, low, high, settings["old_context_len"])
    if kind != "YaRNRoPEScalingConfig":
        raise UnsupportedError(f"OLMo-core scales the rotary embedding by {kind}, which transformers lacks.")
    betas = {key: float(settings[key]) for key in ("beta_fast", "beta_slow")}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": settings["old_context_len"],
    } | betas


def _assumption(config: Config, side: Side) -> str | None:
    """Returns the notice that nothing checks the config, unless the checkpoint has the trainer's config.json."""
    return None if CONFIG in side.documents else f"No {CONFIG} of OLMo-core's is here, so nothing checks the config."


FRAMEWORK = Framework(
    name="olmo-core",
    recognises=lambda side: has_any(side.shapes, "^blocks.*.attention.w_out") and has_any(side.shapes, "w_q"),
    model_types=("olmo2", "olmo3", "llama", "qwen3"),
    steps=_steps,
    recorded=_recorded,
    assumption=_assumption,
)
