"""The recipes of pre-training frameworks: which one a checkpoint needs, and the config that it runs with."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from unshard.catalog import Shape
from unshard.edits.configs import (
    CONFIG,
    MEGATRON,
    META,
    ROTARY,
    TOKEN_IDS,
    Config,
    Configs,
    Documents,
    computed_differences,
    differences,
    model_config,
)
from unshard.edits.recipes import megatron, megatron_settings, meta, torchtitan
from unshard.edits.recipes.recipe import Recipe
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError, parsing
from unshard.messages import listed, notice
from unshard.options import flag

NAMES = ("megatron", "meta", *torchtitan.RELEASES)
_METAS = "torchtitan-0.2"  # has the layout of Meta's own code


def framework_of(names: Collection[str], documents: Documents) -> str | None:
    own = model_config(documents) or {}
    if "auto_map" in own or (own and own.get("model_type") not in (*megatron.MODEL_TYPES, *torchtitan.MODEL_TYPES)):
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
        if not configs.given_wins:
            return _with_recorded(stated, recorded, is_guessed=META in configs.own)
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


def _with_recorded(stated: Config, recorded: Config, *, is_guessed: bool) -> Config:
    """Puts what training recorded in place of what a config says. Meta's files leave the rotary scaling to a guess."""
    kinds = {stated["model_type"], recorded["model_type"]}
    if len(kinds) > 1 and kinds != {"llama", "mistral"}:
        raise MismatchError(
            f"The config is for {stated['model_type']!r}, and the checkpoint's settings are those of "
            f"{recorded['model_type']!r}. Give {flag('config')} this model's."
        )
    left_open = {*_LOOSELY_RECORDED, *TOKEN_IDS, "model_type", "architectures"}
    trained = {key: value for key, value in recorded.items() if key not in left_open}
    if is_guessed:
        trained = {key: value for key, value in trained.items() if key not in (*ROTARY, "tie_word_embeddings")}
    elif stated.get("sliding_window") and stated.get("use_sliding_window", True):
        trained["sliding_window"] = None
    if not (changed := differences(trained, stated, nulls=True)):
        return stated
    notice(f"The checkpoint's own settings are kept, where the config has others: {changed}.")
    return {key: value for key, value in stated.items() if is_guessed or key not in ROTARY} | trained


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


def require_same_settings(config: Config, documents: Documents, shapes: Mapping[str, Shape]) -> None:
    """Refuses a model that would compute something else with the source's weights."""
    theirs = model_config(documents)
    with suppress(AmbiguityError):
        theirs = theirs or _recorded_config(documents, shapes)
    ignored = (*_LOOSELY_RECORDED, *TOKEN_IDS, "model_type")
    if changed := computed_differences({k: v for k, v in (theirs or {}).items() if k not in ignored}, config):
        raise MismatchError(
            f"The model has other settings than the checkpoint, so it would compute something else: {changed}. If the "
            f"change is meant, pass {flag('same_config')}."
        )
