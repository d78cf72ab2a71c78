"""What the consumer of a folder expects of its tensors, and the evidence for that.

The first evidence that is there decides: our tables, the installed class on the meta device, or the weights that lie
beside a config. Where there is none, the caller may still trust whatever wrote the config with the weights.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from unshard import limits
from unshard.catalog import Shape, Skeleton, Tensor
from unshard.edits.configs import Config, computed_differences, is_diffusers, text_settings, vocabulary_size
from unshard.edits.recipes.architectures import CLASSES, causal_skeleton
from unshard.edits.recipes.in_memory import installed_diffusers, installed_model, running_model
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError

CAUSAL, SEQUENCES, TOKENS, BARE = "ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "Model"
_HEAD, _BODY = "lm_head.weight", "model."
_LAYER_COUNT = re.compile(r"(.*_)?(layers?|depths?|blocks)(_per_block)?")
_EXPERT_COUNT = re.compile(r"(.*_)?experts")
_OF_NO_SHAPE = re.compile(r"(.*\.)?(rope_.*|max_position_embeddings|sliding_window|.*_eps(ilon)?|layer_types)")

Model = Mapping[str, Tensor]


class Expectation(NamedTuple):
    """The tensors that the consumer of a folder expects, and how lenient it is."""

    skeleton: Skeleton  # as `save_pretrained` writes it, and with the further names of tied weights
    may_lack: Callable[[str], bool] = lambda _: False  # says whether the consumer does without a tensor
    computes: Callable[[str], bool] = lambda _: False  # says whether it ignores one that it computes itself
    # It may take other names too, such as old ones. This gives a model as it would load it, and what it expects then.
    as_loaded: Callable[[Model], tuple[Model, Skeleton]] | None = None
    is_a_sample: bool = False  # it is taken from weights, which may hold more than their class uses


def class_of(config: Config) -> str:
    """Returns the name of the class that a config names, or "" if it names none."""
    return str(config.get("_class_name" if is_diffusers(config) else "") or (config.get("architectures") or [""])[0])


def expectations(config: Config, edits: Edits) -> Iterator[Expectation]:
    """Gives what is known about the class that the config names, the cheapest first. One that fits is proof."""
    tabled, is_running = _from_table(config), edits.configs.running is not None
    if tabled and not is_running:  # a running model is asked itself, since it knows the names that it was loaded with
        yield tabled
    if is_diffusers(config) and edits.options.merge_lora:  # the adapter was trained on this very folder
        yield from _from_weights(config, edits)
    if installed := _from_installed_class(config, edits):
        yield installed
    elif tabled and is_running:
        yield tabled
    if not (tabled or installed) or "auto_map" in config:  # a folder's own code may differ from a class of its name
        yield from _from_weights(config, edits)


def require_sane_size(config: Config) -> None:
    """Refuses a config whose model would take long even to list."""

    def most(section: Config, key: re.Pattern[str]) -> int:
        counts = [n for name, n in section.items() if type(n) is int and key.fullmatch(name)]
        return max([1, *counts, *(most(inner, key) for inner in section.values() if isinstance(inner, dict))])

    layers, experts = most(config, _LAYER_COUNT), most(config, _EXPERT_COUNT)
    if layers > limits.LAYERS or layers * experts > limits.TENSORS:
        raise UnsupportedError(
            f"The config has {layers:,} layers of {experts:,} experts, and the limits are {limits.LAYERS:,} layers and "
            f"{limits.TENSORS:,} tensors. Check that it is this model's."
        )


def _from_table(config: Config) -> Expectation | None:
    """Returns the expectation from unshard's own tables of architectures, or None if they do not cover the config."""
    if causal_class := CLASSES.get(str(config.get("model_type"))):
        with suppress(MismatchError):  # a setting is left to the class's default
            if skeleton := _with_head(causal_skeleton(config), causal_class, config):
                return Expectation(skeleton)
    return None


def _from_installed_class(config: Config, edits: Edits) -> Expectation | None:
    """Returns the expectation from the class itself, built on the meta device, or None if it cannot be built."""
    model: Any
    if is_diffusers(config):
        model = installed_diffusers(config, edits.configs.running)
    elif (running := edits.configs.running) and class_of(config) == running.model_class.__name__:
        model = running_model(running._replace(config=config))
    else:
        model = installed_model(config, ()) if class_of(config) else None
    return Expectation(model.saved, model.may_lack, model.computes, model.as_loaded) if model else None


def _from_weights(config: Config, edits: Edits) -> Iterator[Expectation]:
    """Yields an expectation from each model near the source whose config differs in nothing that sets a shape."""
    for its_config, skeleton in edits.evidence.models_beside():
        shaping = [{k: v for k, v in side.items() if not _OF_NO_SHAPE.fullmatch(k)} for side in (config, its_config)]
        if computed_differences(*shaping):
            continue
        resized = _with_vocabulary(skeleton, vocabulary_size(its_config), vocabulary_size(config))
        if headed := _with_head(resized, class_of(its_config) or class_of(config), config):
            untied = config.get("tie_word_embeddings") is False and its_config.get("tie_word_embeddings") is not False
            yield Expectation(Skeleton(headed.shapes) if untied else headed, is_a_sample=True)


def _with_vocabulary(skeleton: Skeleton, before: int | None, after: int | None) -> Skeleton:
    """Returns the skeleton with `after` rows in each tensor that has `before`."""
    if not before or not after:
        return skeleton
    shapes = {name: (after, *shape[1:]) if shape[:1] == (before,) else shape for name, shape in skeleton.shapes.items()}
    return Skeleton(shapes, skeleton.ties)


def _with_head(skeleton: Skeleton, its_class: str, config: Config) -> Skeleton | None:
    """Returns the skeleton of `its_class` with the head of the config's class, or None if that head is unknown.

    transformers gives all causal models the same other heads.
    """
    wanted, stem = class_of(config), its_class.removesuffix(CAUSAL)
    if wanted == its_class:
        return skeleton
    if stem == its_class or _HEAD not in skeleton or wanted not in (stem + SEQUENCES, stem + TOKENS, stem + BARE):
        return None
    body = {name: shape for name, shape in skeleton.shapes.items() if name.startswith(_BODY)}
    if wanted == stem + BARE:
        return Skeleton({name.removeprefix(_BODY): shape for name, shape in body.items()}) if body else None
    labels = count_labels(config)
    score: dict[str, Shape] = {"score.weight": (labels, skeleton.shapes[_HEAD][1])}
    if wanted == stem + TOKENS:
        score["score.bias"] = (labels,)
    return Skeleton(body | score) if body else None


def count_labels(config: Config) -> int:
    return len(config["id2label"]) if isinstance(config.get("id2label"), dict) else config.get("num_labels", 2)


def predicts_further_tokens(name: str, config: Config, names: Collection[str]) -> bool:
    """Says whether a tensor is of a head for multi-token prediction, which transformers ignores and servers use."""
    settings, words = text_settings(config), name.split(".")
    if any(word.startswith("mtp") for word in words):
        return True
    layers, further = settings.get("num_hidden_layers"), settings.get("num_nextn_predict_layers")
    number = next((int(word) for word in words if word.isdecimal()), -1)
    if type(layers) is not int or type(further) is not int or not layers <= number < layers + further:
        return False
    # Only this tells such a head from a layer that the config has lost.
    return ".".join([*words[: words.index(str(number)) + 1], "eh_proj.weight"]) in names
