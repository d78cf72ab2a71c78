"""The config that a framework's recipe runs with: what its checkpoint records, over what the user's config says."""

from contextlib import suppress

from unshard.edits.configs import (
    CONFIG,
    MEGATRON,
    ROTARY,
    TOKEN_IDS,
    Config,
    Configs,
    computed_differences,
    differences,
    model_config,
    text_settings,
)
from unshard.edits.recipes.architectures import CLASSES, DEEPSEEK
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.frameworks.megatron_settings import UNKNOWN
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError, parsing
from unshard.messages import notice
from unshard.options import flag

_LOOSELY_RECORDED = ("vocab_size", "max_position_embeddings", *TOKEN_IDS, "model_type", "architectures")
# A framework has one model for each of these groups of types.
_ALIKE = ({"llama", "mistral", "phi3"}, {*DEEPSEEK}, {"qwen3_next", "qwen3_5_moe_text"})


def choose_config(framework: Framework, source: Side | None, configs: Configs) -> Config:
    """Returns the config that a recipe runs with, from the framework's recorded settings and the stated config.

    `source` is None where only the target is in the framework's layout.
    """
    holder = configs.holder()
    stated = holder[CONFIG] if holder else None
    is_outranked = holder is configs.given or holder is configs.source
    if source and not (stated and configs.given_wins):
        _require_known_settings(source)
    try:
        recorded = _recorded(framework, source) if source else None
    except AmbiguityError:
        if stated is None:
            raise
        recorded = None
    if recorded and stated and (is_outranked or "model_type" not in recorded):
        _require_same_heads(text_settings(stated), recorded)
        if not configs.given_wins:
            return _with_recorded(stated, recorded, framework)
    elif recorded and "model_type" in recorded:
        return _with_reference(recorded, stated, framework, configs)
    if stated is None:
        raise AmbiguityError(
            f"One side is in the layout {framework.name!r}, and no file gives the heads, the rotary base or the "
            f"epsilon. Pass {flag('config')} with the Hugging Face config of this model; or {flag('recipe', 'none')}, "
            "which keeps the source's own layout."
        )
    return stated


def _recorded(framework: Framework, side: Side) -> Config | None:
    with parsing("The checkpoint's record of its settings"):
        return framework.recorded(side)


def _require_known_settings(side: Side) -> None:
    """Refuses Megatron settings that unshard does not know, since they may change what the model computes."""
    if unknown := side.documents.get(MEGATRON, {}).get(UNKNOWN):
        shown = ", ".join(f"{key}={value}" for key, value in list(unknown.items())[:8])
        raise UnsupportedError(
            f"Megatron's settings have {shown}, which unshard does not know, and which may change what the model "
            f"computes. If you know the Hugging Face model to be the same, pass {flag('config')} with its config, and "
            f"{flag('same_config')}."
        )


def _are_alike(stated: Config, recorded: Config) -> bool:
    """Says whether two configs have model types that a framework builds as one model."""
    kinds = {text_settings(stated).get("model_type"), recorded.get("model_type")} - {None}
    return len(kinds) < 2 or any(kinds <= group for group in _ALIKE)


def _with_recorded(stated: Config, recorded: Config, framework: Framework) -> Config:
    """Puts what training recorded in place of what a config says."""
    text = text_settings(stated)
    if not _are_alike(stated, recorded):
        raise MismatchError(
            f"The config is for {stated['model_type']!r}, and the checkpoint's settings are those of "
            f"{recorded['model_type']!r}. Give {flag('config')} this model's."
        )
    left_open = {*_LOOSELY_RECORDED, *framework.guessed}
    trained = {key: value for key, value in recorded.items() if key not in left_open}
    if recorded.get("model_type") == "llama" and text["model_type"] != "llama" and not framework.guessed:
        trained["sliding_window"] = None
    if trained.get("use_sliding_window") is False and "sliding_attention" in (text.get("layer_types") or ()):
        trained["layer_types"] = ["full_attention"] * trained["num_hidden_layers"]
    if text["model_type"] == "qwen3_5_moe_text" and (trained.get("norm_topk_prob") is False):
        raise UnsupportedError("The checkpoint's router does not normalise its weights, and Qwen3.5's always does.")
    if changed := differences(trained, text, nulls=True):
        notice(f"The checkpoint's own settings are kept, where the config has others: {changed}.")
    if recorded.get("model_type") == "mistral" and text["model_type"] == "llama":  # which has no window
        trained |= {"model_type": "mistral", "architectures": [CLASSES["mistral"]]}
    rotary = {
        key: trained.pop(key) for key in (*ROTARY, "rope_local_base_freq", "partial_rotary_factor") if key in trained
    }
    if rotary and (text.keys().isdisjoint(ROTARY) or differences(rotary, text, nulls=True)):
        text = {key: value for key, value in text.items() if key not in ROTARY} | _with_sections(rotary, text)
    tie = {key: trained[key] for key in trained.keys() & {"tie_word_embeddings"}}
    return {**text, **trained} if "text_config" not in stated else {**stated, **tie, "text_config": {**text, **trained}}


def _with_sections(rotary: dict[str, object], stated: Config) -> dict[str, object]:
    """Returns the rotary settings with the stated `mrope_` entries kept.

    Those say how a multimodal model divides its rotary frequencies, which makes no difference to text.
    """
    before = stated.get("rope_parameters") or stated.get("rope_scaling") or {}
    sections = {key: value for key, value in before.items() if key.startswith("mrope_")}
    scaling = rotary.get("rope_scaling")
    scaling = scaling if isinstance(scaling, dict) else {"rope_type": "default"}
    return rotary | ({"rope_scaling": scaling | sections} if sections else {})


def _require_same_heads(stated: Config, recorded: Config) -> None:
    """Refuses a config with other numbers of heads than the checkpoint recorded.

    Those may give the same shapes, and would mix the rows of different heads.
    """
    keys = ("num_attention_heads", "num_key_value_heads")
    if changed := differences({key: stated.get(key) for key in keys}, recorded):
        raise UnsupportedError(f"The config is not this model's. Against the checkpoint's settings it has {changed}.")


def _with_reference(recorded: Config, other: Config | None, framework: Framework, configs: Configs) -> Config:
    """Adds what the framework does not record from a reference's config, whose type decides between alike ones."""
    if other is None:
        return recorded
    tokens = max(text_settings(other).get("vocab_size") or 0, configs.source.get(MEGATRON, {}).get("tokens") or 0)
    sizes = {"vocab_size": tokens} if MEGATRON in configs.source and tokens else {}
    if other["model_type"] not in (recorded["model_type"], "llama", "mistral") and _are_alike(other, recorded):
        return _with_recorded(other, recorded, framework)
    return {**recorded, **{key: other[key] for key in TOKEN_IDS if key in other}, **sizes}


def require_same_settings(config: Config, framework: Framework | None, target: Side) -> None:
    """Refuses a model that would compute something else with the source's weights."""
    target_config = model_config(target.documents)
    with suppress(AmbiguityError):
        target_config = target_config or (_recorded(framework, target) if framework else None)
    settings = {key: value for key, value in text_settings(target_config or {}).items() if key not in _LOOSELY_RECORDED}
    settings.pop("num_nextn_predict_layers", None)  # which the names show
    if changed := computed_differences(settings, text_settings(config)):
        raise MismatchError(
            f"The model has other settings than the checkpoint, so it would compute something else: {changed}. If the "
            f"change is meant, pass {flag('same_config')}."
        )
