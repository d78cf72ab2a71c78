"""A transformers model on the meta device, and what it says about its folder. Its private names stand here."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
import transformers

from unshard.catalog import Skeleton, Tensor
from unshard.catalog.names import natural_order
from unshard.edits.configs import Config
from unshard.edits.names.renumber import NUMBER
from unshard.edits.recipes.installed.tracing import Tracer
from unshard.edits.recipes.recipe import as_weights, stand_ins
from unshard.edits.recipes.steps.weights import Wanted, Weight, Weights
from unshard.errors import MismatchError, UnshardError
from unshard.messages import listed


def converts_weights() -> bool:
    """Says whether the installed transformers converts weights.

    Before release 5 it saved them as they are in memory.
    """
    return int(transformers.__version__.partition(".")[0]) >= 5


@contextmanager
def _quietly() -> Iterator[None]:
    """Builds models on the meta device, without log output and without advancing the random generator."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):  # training must draw what it would have
            yield
    finally:
        transformers.logging.set_verbosity(level)


def classes_for(config: Config) -> list[Any]:
    """Returns the class that the config names, or else all that its model type has. No code of a folder is run."""
    names = config.get("architectures") or []
    if not names:
        auto = vars(import_module("transformers.models.auto.modeling_auto"))
        candidates = (table.get(config["model_type"]) for key, table in auto.items() if key.endswith("_MAPPING_NAMES"))
        names = list(dict.fromkeys(name for name in candidates if isinstance(name, str)))
    return [getattr(transformers, name) for name in names if hasattr(transformers, name)]


class InstalledModel:
    """A transformers model on the meta device. It is also the only `Step` of the recipe from memory to its folder."""

    def __init__(self, model_class: Any, config: Config, conversions: Any = None) -> None:
        """Builds the model. `conversions` are those that a running model was loaded with, which saving undoes."""
        with _quietly():
            config_class = model_class.config_class
            if config_class.model_type != config["model_type"] and config["model_type"] in transformers.CONFIG_MAPPING:
                config_class = transformers.CONFIG_MAPPING[config["model_type"]]
            self._model = model_class(config_class.from_dict(copy.deepcopy(dict(config))))
        self._model._weight_conversions = conversions
        self._state = self._model.state_dict()
        self._loading = import_module("transformers.core_model_loading")

    @property
    def class_name(self) -> str:
        return type(self._model).__name__

    @cached_property
    def in_memory(self) -> Skeleton:
        """The model's skeleton in memory. The first name of a tied weight is the one that is saved."""
        shapes = {name: tuple(value.shape) for name, value in self._state.items() if torch.is_tensor(value)}
        ties = {name: first for name, first in self._model.all_tied_weights_keys.items() if {name, first} <= {*shapes}}
        return Skeleton(shapes, {name: ties.get(first, first) for name, first in ties.items()})

    @cached_property
    def saved(self) -> Skeleton:
        """The model's skeleton as `save_pretrained` writes it, with the further names of tied weights."""
        weights = self.apply(stand_ins(self.in_memory))
        spelling = {weight.origins[0]: name for name, weight in weights.items()}
        ties = {spelling[name]: spelling[first] for name, first in self.in_memory.ties.items()}
        return Skeleton({name: weight.tensor.shape for name, weight in weights.items()}, ties)

    def recognises(self, names: Collection[str]) -> bool:
        """Says whether more of the names, after any prefix, are the model's in memory than its folder's."""
        memory, saved = ({_module(name) for name in skeleton} for skeleton in (self.in_memory, self.saved))
        endings = {".".join(words[n:]) for words in {(*_module(name).split("."),) for name in names} for n in range(5)}
        return len(endings & (memory - saved)) > len(endings & (saved - memory))

    def float32(self, dtype: str) -> list[str]:
        """Returns patterns for the names in memory that stay in float32 under this dtype."""
        plan = self._model._get_dtype_plan(getattr(torch, dtype))
        return [f"*{words}*" for words in plan]

    def other_matrices(self) -> set[str]:
        """Returns the last word of each module that has a matrix and is not exactly a `torch.nn.Linear`."""
        not_linear = (pair for pair in self._model.named_modules() if type(pair[1]) is not torch.nn.Linear)
        return {
            name.rpartition(".")[2]
            for name, module in not_linear
            if getattr(getattr(module, "weight", 0), "ndim", 0) == 2
        }

    def may_lack(self, name: str) -> bool:
        """Says whether `from_pretrained` does without this tensor."""
        return any(re.search(pattern, name) for pattern in self._model._keys_to_ignore_on_load_missing or ())

    def computes(self, name: str) -> bool:
        """Says whether `from_pretrained` passes over this tensor on purpose."""
        patterns = (
            *(self._model._keys_to_ignore_on_load_unexpected or ()),
            r"rotary_emb\.inv_freq$",
            r"(^|\.)position_ids$",
        )
        return name in self._unsaved_buffers or any(re.search(pattern, name) for pattern in patterns)

    @cached_property
    def _unsaved_buffers(self) -> set[str]:
        return {name for name, _ in self._model.named_buffers()} - self._state.keys()

    def as_loaded(self, model: Mapping[str, Tensor]) -> tuple[Mapping[str, Tensor], Skeleton]:
        """Returns a folder's tensors as `from_pretrained` converts them, with the model that they then go into."""
        return {name: weight.tensor for name, weight in self.undo(as_weights(model), {}).items()}, self.in_memory

    def apply(self, weights: Weights) -> Weights:
        """Converts weights from the layout in memory to the folder's, as `save_pretrained` does."""
        with _converting(weights) as tracer:
            state = {name: tracer.stand_in(weight) for name, weight in weights.items()}
            state = self._loading.revert_weight_conversion(self._model, state)
        return {name: tracer.weight(meta) for name, meta in state.items()}

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Converts weights from the folder's layout to that in memory, as `from_pretrained` does."""
        mapping = import_module("transformers.conversion_mapping").get_model_conversion_mapping(self._model)
        renamings = [conversion for conversion in mapping if isinstance(conversion, self._loading.WeightRenaming)]
        converters = [conversion for conversion in mapping if isinstance(conversion, self._loading.WeightConverter)]
        place = self._model.base_model_prefix, self._state
        result: Weights = {}
        pending: dict[str, Any] = {}
        with _converting(weights) as tracer:
            for name in sorted(weights, key=natural_order):
                new, words = self._loading.rename_source_key(name, renamings, converters, *place)
                if new not in self._state:  # it is a name in memory already, or none of the model's
                    new, words = self._loading.rename_source_key(name, [], [], *place)
                if words is None:
                    _add(result, new, weights[name])
                    continue
                if new not in pending:
                    pending[new] = copy.deepcopy(
                        next(conversion for conversion in converters if words in conversion.source_patterns)
                    )
                pending[new].add_tensor(new, name, words, tracer.stand_in(weights[name]))
            for first, converter in pending.items():
                for new, meta in converter.convert(first, model=self._model, config=self._model.config).items():
                    _add(result, new, tracer.weight(meta[0] if isinstance(meta, list) else meta))
        return result


def _module(name: str) -> str:
    """Returns a name without its numbers and its `.weight` or `.bias`, so that a layer and its adapter match."""
    return NUMBER.sub("#", name).removesuffix(".weight").removesuffix(".bias")


def _add(weights: Weights, name: str, weight: Weight) -> None:
    if (existing := weights.setdefault(name, weight)).tensor is not weight.tensor:
        raise MismatchError(f"{listed([*existing.origins, *weight.origins])} both stand for {name!r}. Keep only one.")


@contextmanager
def _converting(weights: Weights) -> Iterator[Tracer]:
    """Traces a conversion by transformers, and turns its failures into a `MismatchError`."""
    try:
        with Tracer() as tracer:
            yield tracer
    except UnshardError:
        raise
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise MismatchError(
            f"transformers cannot convert the {len(weights):,} tensors to its other layout ({str(error)[:200]}). Check "
            "that the config is this model's, and that no tensor is missing."
        ) from error
