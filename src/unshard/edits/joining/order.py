"""The order of an optimizer's parameters. A stock optimizer relies on its being the plain model's.

FSDP1 lists its one group by flat parameter: the root's first, and then each wrapped block's. The files do not say that
FSDP1 wrote them, so a single group that departs from the model's order is taken for one of unknown order.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, Deferred, OptimizerState, Skeleton, Tensor, Trait
from unshard.edits.joining.replicas import one_of
from unshard.edits.joining.ties import tie_is_broken
from unshard.edits.settings import Edits, Purpose
from unshard.errors import DamageError


def check_optimizer_order(catalog: Catalog, edits: Edits) -> Catalog:
    """Marks as unordered each optimizer whose single group departs from the model's order."""
    if catalog.plain or Trait.SORTED in catalog.traits:
        return catalog
    optimizers = [replace(o, ordered=False) if _departs(o, catalog.model) else o for o in catalog.optimizers]
    return replace(catalog, optimizers=optimizers)


def order_like_reference(catalog: Catalog, edits: Edits) -> Catalog:
    """Gives the optimizers of a pipeline's stages the order that one optimizer of the plain model has."""
    reference = edits.reference
    if reference is None or not reference.ordered or edits.purpose.is_a_model:
        return catalog
    optimizers = [
        _reordered(optimizer, reference, edits) if _can_be_ordered(optimizer, catalog, reference, edits) else optimizer
        for optimizer in catalog.optimizers
    ]
    return replace(catalog, optimizers=optimizers)


def _can_be_ordered(optimizer: OptimizerState, catalog: Catalog, reference: Skeleton, edits: Edits) -> bool:
    """Says whether an optimizer's groups can be put in the reference's order.

    Each group must follow its stages' own order: one that was sorted, say, is in another order in the plain job.
    """
    groups = [group["params"] for group in optimizer.groups]
    names = [name for group in groups for name in group]
    if optimizer.ordered or optimizer.by_position or not names or not set(names).issuperset(optimizer.state):
        return False
    if len(groups) > 1 and Trait.RUNNING not in catalog.traits:  # files may have lost the order of the groups
        return False
    group_of: dict[str, int] = {}
    for number, group in enumerate(groups):
        if any(group_of.setdefault(reference.first_name(name), number) != number for name in group):
            return False
    if len(group_of) < len(names) and edits.purpose is not Purpose.PLAIN:  # then each copy needs its own state
        return False
    places = {name: place for place, name in enumerate(catalog.model)}
    tied = {name for group in reference.tie_groups() for name in group}  # which any of several stages may list first
    orders = [[places[name] for name in group if name in places and name not in tied] for group in groups]
    return all(order == sorted(order) for order in orders)


def _reordered(optimizer: OptimizerState, reference: Skeleton, edits: Edits) -> OptimizerState:
    """Returns the optimizer with its groups in the reference's order.

    A tied weight is listed once, by its first name. What the reference lacks is left out.
    """
    copies: dict[str, dict[str, dict[str, Any]]] = {}
    for name, state in optimizer.state.items():
        if state and name in reference:
            copies.setdefault(reference.first_name(str(name)), {})[str(name)] = state
    groups = []
    for group in optimizer.groups:
        members = set(map(reference.first_name, group["params"]))
        groups.append({**group, "params": [name for name in reference if name in members]})
    joined: dict[Any, Any] = {name: _one_state(states, edits) for name, states in copies.items()}
    return replace(optimizer, state=joined, groups=groups, ordered=True)


def _one_state(states: dict[str, dict[str, Any]], edits: Edits) -> dict[str, Any]:
    """Returns one state for a tied weight. Its names' state tensors must be equal, unless `replicas` chooses."""
    state = dict(next(iter(states.values())))
    for kind, value in state.items():
        if len(states) > 1 and isinstance(value, Tensor):
            copies = {f"{name}.{kind}": entries[kind] for name, entries in states.items() if kind in entries}
            choice = edits.replica_choice(*states, *copies)
            state[kind] = one_of(next(iter(copies)), [*copies.values()], [*copies], choice, make_error=tie_is_broken)
    return state


def _departs(optimizer: OptimizerState, model: dict[str, Tensor]) -> bool:
    """Says whether an optimizer that claims to be ordered has one group, in another order than the model's."""
    places = {name: place for place, name in enumerate(model)}
    names = [key for key in optimizer.parameters if isinstance(key, str) and key in places]
    if not optimizer.ordered or len(optimizer.groups) != 1 or names == sorted(names, key=places.__getitem__):
        return False
    # DCP deals replicated tensors out among the ranks, so the model's order shows only within each rank's file.
    by_file: dict[object, list[int]] = {}
    for name in names:
        by_file.setdefault(_first_file(model[name]), []).append(places[name])
    return any(order != sorted(order) for order in by_file.values())


def _first_file(tensor: Tensor) -> object:
    """Returns the file of a tensor's first piece if that is a `Deferred`, as in DCP, or else None."""
    source = next(tensor.sources(), None)
    with suppress(DamageError):  # a missing file is reported by its reader
        return source.around.file if isinstance(source, Deferred) else None
    return None
