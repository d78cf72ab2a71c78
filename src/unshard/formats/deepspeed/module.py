"""A module's state dict, with the placeholders and rounded copies in it replaced by the real values."""

from collections.abc import Mapping
from math import prod
from typing import Any

from unshard.catalog import Shape, Tensor
from unshard.catalog.names import without_wrappers
from unshard.catalog.tensor import checked_shape
from unshard.catalog.values import Unreadable, leaves
from unshard.errors import UnsupportedError
from unshard.formats.deepspeed.files import Tag, each, load, require_whole
from unshard.formats.deepspeed.flat import cut_dealt, shaped
from unshard.formats.deepspeed.trained import Trained

_PLACEHOLDER = Unreadable(
    "an empty ZeRO-3 placeholder: DeepSpeed saved no values or tie for it (it was not in the optimizer, belongs to a "
    "module with two names, or is frozen or tied in an older release)"
)


def flattened(module: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a nested state dict, as Megatron's models have, into dotted names."""
    entries: dict[str, Any] = {}
    for name, value in module.items():
        nested = isinstance(value, dict) and not name.endswith("_extra_state")
        entries |= (nested and dict(leaves(value, Tensor, name))) or {name: value}
    return entries


def name_in(entries: Mapping[str, Any], name: str) -> str:
    """Returns the name that a parameter has in `entries`. DeepSpeed lists it with wrappers that those may lack."""
    words = name.split(".")
    plain = without_wrappers(name)
    choices = (
        name,
        ".".join(w for w in words if w != "_checkpoint_wrapped_module"),
        plain,
        plain.removeprefix("module."),
    )
    return next((choice for choice in choices if choice in entries), name)


def masters_of(trained: Trained, entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns each parameter's fp32 master in its real shape, under its name in `entries`."""
    masters = {}
    for listed_name, parameter in trained.parameters.items():
        name = name_in(entries, listed_name)
        shape = parameter.shape
        if shape is None:
            if not isinstance(entries.get(name), Tensor):
                raise UnsupportedError(
                    f"No file gives the shape of the parameter {name!r}. A layer's file may be missing; otherwise, "
                    "save the model from the running job instead."
                )
            shape = entries[name].shape
        masters[name] = shaped(name, parameter.master, shape)
    return masters


def with_masters(entries: dict[str, Any], masters: dict[str, Tensor], shared: Mapping[str, str]) -> dict[str, Any]:
    """Returns the entries with a weight's master under each of its names. Below ZeRO-3, the module is whole."""
    weights = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    for alias, first in _ties(entries, shared).items():
        # DeepSpeed compares addresses, which empty tensors and views of another shape may share by chance.
        if alias in weights and first in weights and weights[alias].shape == weights[first].shape:
            weights[alias] = weights[first] if weights[first].pieces else weights[alias]
    replaced = {weights[name]: master for name, master in masters.items() if name in weights}
    return entries | {name: replaced.get(weight, weight) for name, weight in weights.items()} | masters


def with_gathered(
    entries: dict[str, Any], gathered: dict[str, Tensor], shared: Mapping[str, str], buffers: list[str]
) -> dict[str, Any]:
    """Returns the entries with ZeRO-3's placeholders replaced by the gathered parameters, under tied names too.

    A placeholder for which there is no value becomes unreadable.
    """
    result = entries | gathered
    known = {*gathered, *(name_in(entries, name) for name in buffers)}
    for alias, first in _ties(entries, shared).items():
        if first in gathered and alias in entries:
            result[alias] = gathered[first]
            known.add(alias)
        elif first not in entries:  # exclude_frozen_parameters removes only a weight's first name
            result.pop(alias, None)
    return {
        name: _PLACEHOLDER if name not in known and _is_placeholder(name, value) else value
        for name, value in result.items()
    }


def _ties(entries: Mapping[str, Any], shared: Mapping[str, str]) -> dict[str, str]:
    """Maps each further name of a shared parameter to its first, both as `entries` spells them."""
    return {name_in(entries, alias): name_in(entries, first) for alias, first in shared.items()}


def _is_placeholder(name: str, value: Any) -> bool:
    # Early releases leave one element behind.
    return isinstance(value, Tensor) and value.shape in ((0,), (1,)) and not name.endswith("_extra_state")


def frozen_of(tag: Tag, mp: int, ranks: int, state: dict[str, Any], entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns ZeRO-3's frozen parameters, joined from the share that each rank keeps in its model states."""
    others = tag.ranks_of(tag.states, mp, ranks, "model")[1:]
    shapes = state.get("frozen_param_shapes")
    if not shapes:
        each(require_whole, others)
        return {}
    fragments = [state["frozen_param_fragments"], *each(lambda file: load(file)["frozen_param_fragments"], others)]
    frozen = {}
    for listed_name, shape in shapes.items():
        name = name_in(entries, listed_name)
        shares = [saved[listed_name] for saved in fragments]
        if isinstance(placeholder := entries.get(name), Tensor) and _is_quantized(shares[0], placeholder):
            raise UnsupportedError(
                f"{name!r} was saved with zero_quantized_nontrainable_weights, and without its scales. "
                "Save with exclude_frozen_parameters=True, and take the frozen weights from the base model."
            )
        frozen[name] = _gathered(name, shares, checked_shape(shape))
    return frozen


def _is_quantized(share: Tensor, placeholder: Tensor) -> bool:
    return placeholder.dtype.is_floating and not share.dtype.is_floating


def _gathered(name: str, shares: list[Tensor], shape: Shape) -> Tensor:
    if shares[0].shape == shape:  # it was never partitioned, or the first share is all of it
        return shares[0]
    return shaped(name, cut_dealt(shares, {name: prod(shape)})[name], shape)
