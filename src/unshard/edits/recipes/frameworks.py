"""The recipes of pre-training frameworks: which one a checkpoint needs, and the config that it runs with."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from unshard.catalog import Shape
from unshard.edits.configs import (
    CONFIG,
    MEGATRON,
    META,
    TOKEN_IDS,
    Config,
    Configs,
    Documents,
    differences,
    model_config,
)
from unshard.edits.recipes import megatron, megatron_settings, meta, torchtitan
from unshard.edits.recipes.architectures import CLASSES
from unshard.edits.recipes.recipe import Recipe
from unshard.errors import AmbiguityError, UnsupportedError, parsing
from unshard.messages import listed, notice
from unshard.options import flag

NAMES = ("megatron", "meta", *torchtitan.RELEASES)
_METAS = "torchtitan-0.2"  # has the layout of Meta's own code


def framework_of(names: Collection[str], documents: Documents) -> str | None:
    own = model_config(documents) or {}
    if "auto_map" in own or (own and own.get("model_type") not in CLASSES):
        return None  # its class may be written for these names, as InternLM2's is
    if megatron.recognises(names):
        return "megatron"
    release = torchtitan.release_of(names)
    return "meta" if release == _METAS and META in documents else release


def are_alike(first: str, second: str) -> bool:
    return first == second or {first, second} <= {"meta", "torchtitan-0.1", _METAS}


def recipe_for(framework: str, config: Config, names: Collection[str], documents: Documents) -> Recipe:
    """`names` and `documents` are those on the framework's side, as far as they are known."""
    kind, known = config["model_type"], (megatron if framework == "megatron" else torchtitan).MODEL_TYPES
    if kind not in known:
        raise UnsupportedError(
            f"The recipe {framework!r} is for the model types {listed(known, 9)}, and the config has {kind!r}. "
            f"{flag('recipe', 'none')} keeps the source's own layout."
        )
    if framework == "megatron":
        megatron_settings.require_expressible(settings := documents.get(MEGATRON, {}))
        return Recipe(framework, megatron.steps(config, settings))
    return Recipe(framework, torchtitan.steps(_METAS if framework == "meta" else framework, config, names))


def choose_config(framework: str, configs: Configs, shapes: Mapping[str, Shape]) -> Config:
    """Returns the config of the source, which has these shapes. `framework` is its own, or else the target's."""
    holder = configs.holder()
    stated = holder[CONFIG] if holder else None
    is_outranked = holder is configs.given or holder is configs.own
    try:
        recorded = _recorded_config(configs.own, shapes)
    except AmbiguityError:
        if stated is None:
            raise
        recorded = None
    if recorded and stated and is_outranked:
        _require_same_heads(stated, recorded)
        if changed := differences(stated, {key: recorded[key] for key in recorded.keys() - _LOOSELY_RECORDED}):
            notice(f"The config differs from the checkpoint's own settings, and is followed: {changed}.")
    elif recorded:
        return _completed(recorded, stated or {}, configs.own)
    if stated is None:
        raise AmbiguityError(
            f"One side is in the layout {framework!r}, and no file gives the heads, the rotary base or the epsilon. "
            f"Pass {flag('config')} with the Hugging Face config of this model; or {flag('recipe', 'none')}, which "
            "keeps the source's own layout."
        )
    return stated


_LOOSELY_RECORDED = ("vocab_size", "max_position_embeddings")


def _recorded_config(documents: Documents, shapes: Mapping[str, Shape]) -> Config | None:
    with parsing("The checkpoint's record of its settings"):
        if MEGATRON in documents:
            megatron_settings.require_expressible(documents[MEGATRON])
            return megatron_settings.config_from(documents[MEGATRON], shapes)
        is_metas = META in documents and torchtitan.release_of(shapes) == _METAS
        return meta.config_from(documents[META], shapes) if is_metas else None


def _require_same_heads(stated: Config, recorded: Config) -> None:
    """Other heads may give the same shapes, and would mix the rows of different ones."""
    keys = ("num_attention_heads", "num_key_value_heads")
    if changed := differences({key: stated.get(key) for key in keys}, recorded):
        raise UnsupportedError(f"The config is not this model's. Against the checkpoint's settings it has {changed}.")


def _completed(recorded: Config, other: Config, documents: Documents) -> Config:
    """A reference's config supplies what the framework does not record."""
    config = {**recorded, **{key: other[key] for key in TOKEN_IDS if key in other}}
    if MEGATRON in documents and type(rows := other.get("vocab_size")) is int:
        config["vocab_size"] = max(rows, documents[MEGATRON].get("tokens") or 0)
    return config


def mention_assumptions(framework: str, config: Config, documents: Documents) -> None:
    """Says what the files of a source leave open."""
    if framework == "megatron" and MEGATRON not in documents:
        notice(
            "The checkpoint has none of Megatron's settings, so the config is trusted, and rotary_interleaved is off."
        )
    if framework.startswith("torchtitan") and CONFIG not in documents:
        is_unscaled = differences({"rope_scaling": "none"}, {"rope_theta": 0, **config}) == ""
        default = " From 0.2 on, its Llama scales the rotary embedding by default, and this config does not."
        notice(
            "torchtitan records no settings, so nothing checks the config's heads, rotary embedding and epsilon."
            + (default if is_unscaled and config["model_type"] == "llama" and framework > "torchtitan-0.1" else "")
        )


def mention_other_settings(config: Config, documents: Documents, shapes: Mapping[str, Shape]) -> None:
    """Compares the source's config with that of the model that is to take its weights."""
    theirs = model_config(documents)
    with suppress(AmbiguityError):
        theirs = theirs or _recorded_config(documents, shapes)
    ignored = (*_LOOSELY_RECORDED, *TOKEN_IDS, "model_type")
    if changed := differences({key: value for key, value in (theirs or {}).items() if key not in ignored}, config):
        notice(f"The model has other settings than the checkpoint, so it will compute something else: {changed}.")
