"""Matching saved optimizer state to the running optimizers, by parameter name."""

from functools import partial
from typing import Any, NamedTuple

from unshard.catalog import Catalog, OptimizerState, Shape, Tensor
from unshard.catalog.catalog import Parameter
from unshard.edits.parts import lacks_moments, trusted_optimizers
from unshard.errors import MismatchError, UnshardError
from unshard.live.loading.step_counts import carry_step_count, require_step_counts
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import Local
from unshard.live.model.optimizers import NOT_RESTORED, LiveOptimizer
from unshard.live.model.restore_plan import RestorePlan
from unshard.messages import listed

# Hyperparameters that tell one kind of optimizer from another.
_KIND = frozenset(("betas", "alpha", "rho", "lr_decay", "etas", "lambd", "dampening", "ns_steps", "beta2_decay"))
# The same among torch's own relatives of Adam, which are known by "maximize". Other libraries' Adams lack these.
_STOCK_KIND = frozenset(("amsgrad", "momentum_decay"))


class _Saved(NamedTuple):
    """What the checkpoint has for one parameter."""

    state: dict[str, Any]
    group: dict[str, Any] | None


def restore_optimizers(
    optimizers: list[LiveOptimizer],
    inventory: Inventory,
    names: dict[Local, list[str]],
    catalog: Catalog,
    strict: bool,
    into: RestorePlan,
) -> list[str]:
    """`names` are the checkpoint's names for each tensor that is loaded. Returns what will not be exact."""
    saved = trusted_optimizers(catalog)
    if not saved:
        raise MismatchError("The checkpoint holds no optimizer state. Load it without the optimizer.")
    inexact, trained, moved = [], set[Local](), False
    for number, optimizer in enumerate(optimizers):
        members = optimizer.members(inventory)
        trained.update(*members)
        # The optimizer in the same place is asked first, in case several have state for one parameter.
        candidates = saved[number : number + 1] + saved[:number] + saved[number + 1 :]
        if candidates[0].by_position:
            _require_fit(candidates[0], members, inventory, len(saved) == len(optimizers))
            found = dict(zip(_flat(members), _by_key(candidates[0]).values(), strict=False))
        else:
            found = _by_name(candidates, names, catalog)
        loaded = [[parameter for parameter in group if parameter in names] for group in members]

        if lacking := [names[p][0] for p in _flat(loaded) if p not in found and p.owner.requires_grad]:
            if strict and all(candidate.ordered for candidate in candidates):
                raise MismatchError(
                    f"The saved optimizer did not train {listed(lacking)}. Pass strict=False to start them afresh."
                )
            inexact.append(f"{listed(lacking)} have no saved optimizer state, and start afresh.")
        # An optimizer that unshard saved before its first step is restored exactly. Others may have lost their state.
        is_empty = lacks_moments(candidates[0]) and not catalog.info.versions
        stateless = [p for p in _flat(loaded) if p in found and not found[p].state and p.owner.requires_grad]
        if emptied := [names[p][0] for p in stateless if is_empty or optimizer.has_state(p)]:
            inexact.append(f"The saved optimizer state of {listed(emptied)} is empty, so they start afresh.")
        for index, group in enumerate(loaded):
            groups = [saved_group for p in group if p in found and (saved_group := found[p].group) is not None]
            # DCP keeps only one stage's list of names, and a stage may have none of a group's parameters.
            if not groups and len(candidates[0].groups) == len(members):
                groups = [candidates[0].groups[index]]
            if groups and len(own := candidates[0].groups) == len(members) and candidates[0].ordered:
                moved = moved or (groups[0] is not own[index] and any(groups[0] is other for other in own))
            if groups:
                optimizer.restore_settings(index, _agreed(groups, optimizer.settings(index), index), into)
            elif group:
                inexact.append(f"The hyperparameters of group {index} are not in the checkpoint, and stay as they are.")
            states = []
            for p in group:
                name = names[p][0]
                state = optimizer.translated(index, name, p, found[p].state if p in found else {}, into)
                states.append((name, p, state, catalog.model[name].dtype == p.dtype))
            require_step_counts(optimizer, {name: state for name, _, state, _ in states}, groups[0] if groups else {})
            optimizer.restore_states(index, states, into)
            if groups:
                into.commits.append(partial(carry_step_count, optimizer, index, groups[0]))
        into.commits.append(optimizer.restored)

    if moved:
        inexact.append("The parameter groups are in another order than they were saved in, which a scheduler goes by.")
    with_state = {key for optimizer in saved for key in optimizer.state}
    untrained = (own for parameter, own in names.items() if parameter.regions and parameter not in trained)
    if unused := [own[0] for own in untrained if with_state.intersection(own)]:
        inexact.append(f"The saved optimizer state of {listed(unused)} is not used: no optimizer has them.")
    return inexact


def _flat(groups: list[list[Local]]) -> list[Local]:
    return [parameter for group in groups for parameter in group]


def _by_key(optimizer: OptimizerState) -> dict[Parameter, _Saved]:
    """The result is in the order of the groups."""
    groups = {key: group for group in optimizer.groups for key in group["params"]}
    return {key: _Saved(optimizer.state.get(key, {}), groups.get(key)) for key in optimizer.parameters}


def _by_name(candidates: list[OptimizerState], names: dict[Local, list[str]], catalog: Catalog) -> dict[Local, _Saved]:
    """The state of a tied weight is under only one of its names, which may not be this stage's."""
    entries = {key: entry for candidate in reversed(candidates) for key, entry in _by_key(candidate).items()}
    tied: dict[Tensor, list[str]] = {}
    for name, tensor in catalog.model.items():
        tied.setdefault(tensor, []).append(name)
    found = {}
    for parameter, own in names.items():
        spellings = (*own, *(alias for name in own for alias in tied[catalog.model[name]]))
        if entry := next((entries[name] for name in spellings if name in entries), None):
            found[parameter] = entry
    return found


def _require_fit(saved: OptimizerState, members: list[list[Local]], inventory: Inventory, same_count: bool) -> None:
    def refusal(problem: str) -> UnshardError:
        return MismatchError(
            f"The checkpoint's optimizer state is keyed by position, and does not fit: {problem}. Build the optimizer "
            "as the run that saved it did, load, and save with unshard.save, which records names."
        )

    sizes, live_sizes = [len(group["params"]) for group in saved.groups], list(map(len, members))
    if inventory.stages[0].stage.total > 1:
        raise refusal("a pipeline stage has only some of the parameters")
    if not same_count:
        raise refusal("the number of optimizers differs")
    if sizes != live_sizes:
        raise refusal(f"its groups have {sizes} parameters and the optimizer's have {live_sizes}")
    for parameter, (key, entry) in zip(_flat(members), _by_key(saved).items(), strict=False):
        shapes = [value.shape for value in entry.state.values() if isinstance(value, Tensor) and value.shape]
        if not _fits(shapes, parameter.shape):
            raise refusal(f"the state at position {key} is {list(shapes[0])}, its parameter {list(parameter.shape)}")


def _fits(shapes: list[Shape], parameter: Shape) -> bool:
    """State is elementwise, or factored so that its parts broadcast to the parameter."""
    if not shapes or parameter in shapes:
        return True
    return all(len(shape) == len(parameter) for shape in shapes) and tuple(map(max, *shapes, shapes[0])) == parameter


def _agreed(saved: list[dict[str, Any]], live: dict[str, Any], index: int) -> dict[str, Any]:
    """Returns the hyperparameters that all of a group's parameters were saved with."""
    first, *others = {id(group): group for group in saved}.values()
    telling = _KIND | _STOCK_KIND if "maximize" in first and "maximize" in live else _KIND
    if (telling & first.keys()) != (telling & live.keys()):
        theirs, ours = sorted(first.keys() - live.keys() - {"params"}), sorted(live.keys() - first.keys())
        raise MismatchError(
            f"The checkpoint is from another kind of optimizer: it has {listed(theirs)}, and this one has "
            f"{listed(ours)}. Use the same kind, or load without it."
        )
    for group in others:
        shared = [key for key in group if key in first and key not in NOT_RESTORED]
        if keys := [key for key in shared if not isinstance(group[key], Tensor) and group[key] != first[key]]:
            raise MismatchError(
                f"The optimizer's group {index} joins parameters that were saved with different {listed(keys)}, such "
                f"as {first['params'][0]!r} and {group['params'][0]!r}. Group the parameters as they were saved."
            )
    return first
