"""Running a recipe on a catalog. Optimizer state follows its parameter through the same steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from unshard.catalog import Catalog, OptimizerState, Skeleton, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.edits.quantized.scales import find_scales
from unshard.edits.recipes.steps.weights import Step, Wanted, Weight, Weights
from unshard.errors import MismatchError, UnshardError, UnsupportedError
from unshard.messages import held_notices, listed
from unshard.options import flag

Translate = Callable[[Weights], Weights]


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: Sequence[Step]  # from the framework's layout to that of `save_pretrained`

    def to_hf(self, weights: Weights) -> Weights:
        for step in self.steps:
            weights = step.apply(weights)
        return weights

    def from_hf(self, weights: Weights, wanted: Wanted) -> Weights:
        for step in reversed(self.steps):
            weights = step.undo(weights, wanted)
        return weights


def as_weights(tensors: Mapping[str, Tensor], state: str = "") -> Weights:
    """Wraps tensors as a recipe's input. `state` names their kind, if they are optimizer state."""
    return {name: Weight(tensor, (name,), state) for name, tensor in tensors.items()}


def stand_ins(skeleton: Skeleton) -> Weights:
    """Gives tensors without elements, with which a recipe shows what it does to names, shapes and ties."""
    tensors = {name: Tensor(shape, DTYPES["float32"], []) for name, shape in skeleton.shapes.items()}
    return as_weights({name: tensors.get(skeleton.first_name(name), tensors[name]) for name in skeleton})


def translate_skeleton(skeleton: Skeleton, translate: Translate) -> Skeleton:
    """Returns the names, shapes and ties that `translate` makes of a skeleton's."""
    with held_notices():
        return Skeleton.of({name: weight.tensor for name, weight in translate(stand_ins(skeleton)).items()})


class Translation(NamedTuple):
    catalog: Catalog
    origins: dict[str, tuple[str, ...]]  # for each name of the model, those that it is made from


def translate_catalog(catalog: Catalog, translate: Translate) -> Translation:
    """Runs `translate` on a catalog's model and optimizer state.

    State that cannot follow is dropped, and becomes the catalog's `optimizer_problem`.
    """
    weights = translate(as_weights(catalog.model))
    model = {name: weight.tensor for name, weight in weights.items()}
    _require_quantized_unmoved(catalog.model, model)
    result = replace(catalog, model=model)
    try:
        with held_notices():
            result.optimizers = [
                _follow(optimizer, catalog.model, weights, translate) for optimizer in catalog.optimizers
            ]
    except UnshardError as error:
        result.optimizers, result.optimizer_problem = [], catalog.optimizer_problem or error
    return Translation(result, {name: weight.origins for name, weight in weights.items()})


def _require_quantized_unmoved(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    """Refuses a translation that changed a quantized weight, or separated it from its scales."""
    if not (scales := find_scales(before)):
        return
    paired = {after[name] for name in find_scales(after)}
    if moved := [name for name in scales if before[name] not in paired]:
        raise UnsupportedError(
            f"{listed(moved, 3)} are quantized, and the other layout would part them from their scales. Dequantize "
            f"them, with {flag('dtype')} or with the library that quantized them."
        )


def _follow(
    optimizer: OptimizerState, model: Mapping[str, Tensor], weights: Weights, translate: Translate
) -> OptimizerState:
    """Returns an optimizer's state in the layout that `translate` gave its model, which is now `weights`.

    State with a value for each element goes through its parameter's steps. Any other is copied, where that is sound.
    """
    unmoved = set(model.values())
    if optimizer.by_position:
        if [weight.tensor for weight in weights.values()] != list(model.values()):
            raise UnsupportedError(
                "It is keyed by position, and the other layout has other parameters. To key it by name, load it into "
                "the model that saved it, and save that with unshard."
            )
        return optimizer
    old: dict[Any, dict[str, Any]] = optimizer.state
    kinds: dict[str, dict[str, Tensor]] = {}
    for name, entries in old.items():
        for kind, value in entries.items():
            if isinstance(value, Tensor) and value.shape and value.shape == model.get(name, value).shape:
                kinds.setdefault(kind, {})[name] = value
    state: dict[Any, dict[str, Any]] = {}
    origins = {name: weight.origins for name, weight in weights.items()}
    for kind, tensors in kinds.items():
        for name, (tensor, sources, _) in translate(as_weights(tensors, kind)).items():
            if sources:
                state.setdefault(name, {})[kind], origins[name] = tensor, sources
    successors: dict[str, list[str]] = {}
    for name, sources in origins.items():
        for source in sources:
            successors.setdefault(source, []).append(name)
        for kind in dict.fromkeys(kind for source in sources for kind in old.get(source, ())):
            if kind not in state.setdefault(name, {}):
                is_renamed = name in weights and weights[name].tensor in unmoved
                state[name][kind] = _shared_value(
                    kind, {origin: old.get(origin, {}).get(kind) for origin in sources}, is_renamed
                )
    groups = [
        {**group, "params": list(dict.fromkeys(new for name in group["params"] for new in successors.get(name, ())))}
        for group in optimizer.groups
    ]
    _require_groups_agree(groups)
    return OptimizerState(state, groups, rests=optimizer.rests)


def _shared_value(kind: str, values: dict[str, Any], is_renamed: bool) -> Any:
    """Returns the state `kind` of a new parameter, from the values that its source parameters have.

    It is for state that has no value for each element, such as a step count, and raises if that cannot be carried over.
    """
    first, *others = values.values()
    if is_renamed:
        return first
    if all(isinstance(value, Tensor) and not value.shape for value in values.values()):
        return replace(first)  # a step count each, or they would be tied
    if isinstance(first, Tensor) or any(
        isinstance(other_value, Tensor) or other_value != first for other_value in others
    ):
        raise UnsupportedError(
            f"The other layout cuts or joins {listed(values, 2)}, and their {kind!r} cannot be cut or joined alike."
        )
    return first


def _require_groups_agree(groups: list[dict[str, Any]]) -> None:
    """Leaves each parameter in only its first group, and raises if its groups have different hyperparameters.

    Flattened state has a group for each parameter, so a fused one may be listed several times.
    """
    homes: dict[str, dict[str, Any]] = {}
    for group in groups:
        for name in list(group["params"]):
            if (home := homes.setdefault(name, group)) is group:
                continue
            plain = (key for key, value in group.items() if isinstance(value, int | float | tuple))
            if keys := [key for key in plain if home.get(key) != group[key]]:
                raise MismatchError(f"The parts of {name!r} were trained with different {listed(keys)}.")
            group["params"].remove(name)
