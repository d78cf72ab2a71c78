"""Matching saved optimizer state to the running optimizers, by parameter name."""

from functools import partial
from typing import Any, NamedTuple

from unshard.catalog import Catalog, OptimizerState, Shape, Tensor
from unshard.catalog.catalog import Parameter
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.parts import lacks_moments, trusted_optimizers
from unshard.errors import MismatchError
from unshard.live.loading.proofs import places_in_file, require_same_order, require_same_ties
from unshard.live.loading.rests import restore_rest
from unshard.live.loading.step_counts import carry_step_count, require_step_counts
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import Local
from unshard.live.model.optimizers import NOT_RESTORED, LiveOptimizer
from unshard.live.model.owned_state import note_as_loaded
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.strides import restore_orders
from unshard.messages import listed

# Hyperparameters that tell one kind of optimizer from another.
_KIND = frozenset(("betas", "alpha", "rho", "lr_decay", "etas", "lambd", "dampening", "ns_steps", "beta2_decay"))
# The same among torch's own relatives of Adam, which are known by "maximize". Other libraries' Adams lack these.
_STOCK_KIND = frozenset(("amsgrad", "momentum_decay"))


class _Saved(NamedTuple):
    """What the checkpoint has for one parameter."""

    state: dict[str, Any]
    group: dict[str, Any] | None


class Restored(NamedTuple):
    """What planning the optimizers found: what will not be exact, and each group's saved place and settings."""

    inexact: list[str]
    groups: dict[int, tuple[int | None, dict[str, Any]]]  # as `require_scheduler_fits` takes them


def restore_optimizers(
    optimizers: list[LiveOptimizer],
    inventory: Inventory,
    names: dict[Local, list[str]],
    checkpoint: FoundCheckpoint,
    catalog: Catalog,
    rank: int | None,
    strict: bool,
    into: RestorePlan,
) -> Restored:
    """Plans to restore all optimizers of one model.

    `names` are the checkpoint's names for each tensor that is loaded. `rank` is None on another number of ranks.
    """
    saved = trusted_optimizers(catalog)
    if not saved:
        raise MismatchError("The checkpoint holds no optimizer state. Load it without the optimizer.")
    if strict:
        require_same_ties(inventory, names, catalog)
    inexact, trained, moved = [], set[Local](), False
    planned: dict[int, tuple[int | None, dict[str, Any]]] = {}
    for number, optimizer in enumerate(optimizers):
        members = optimizer.members(inventory)
        trained.update(*members)
        # The optimizer in the same place is asked first, in case several have state for one parameter.
        candidates = saved[number : number + 1] + saved[:number] + saved[number + 1 :]
        if candidates[0].by_position:
            # A file may also have the optimizers of other models, which their shapes tell apart.
            fitting = [option for option in saved if option.by_position and not _misfit(option, members)]
            is_singled_out = len(saved) > len(optimizers) and len(fitting) == 1
            candidates = fitting if is_singled_out else candidates
            _require_fit(candidates[0], members, inventory, is_singled_out or len(saved) == len(optimizers))
            require_same_order(members, places_in_file(checkpoint, catalog, names))
            matched = dict(zip(_flat(members), _by_key(candidates[0]).values(), strict=False))
        else:
            matched = _by_name(candidates, names, catalog)
        loaded = [[parameter for parameter in group if parameter in names] for group in members]

        if lacking := [names[p][0] for p in _flat(loaded) if p not in matched and p.owner.requires_grad]:
            if strict and all(candidate.ordered for candidate in candidates):
                raise MismatchError(
                    f"The saved optimizer did not train {listed(lacking)}. Pass strict=False to start them afresh."
                )
            inexact.append(f"{listed(lacking)} have no saved optimizer state, and start afresh.")
        # Where unshard saved no state, a parameter had none. Others may have lost it.
        may_have_lost = not catalog.info.versions and (
            lacks_moments(candidates[0]) or any(candidates[0].state.values())
        )
        stateless = [p for p in _flat(loaded) if p in matched and not matched[p].state and p.owner.requires_grad]
        if emptied := [names[p][0] for p in stateless if may_have_lost or optimizer.has_state(p)]:
            inexact.append(f"The saved optimizer state of {listed(emptied)} is empty, so they start afresh.")
        for index, group in enumerate(loaded):
            groups = [saved_group for p in group if p in matched and (saved_group := matched[p].group) is not None]
            # DCP keeps only one stage's list of names, and a stage may have none of a group's parameters.
            if not groups and len(candidates[0].groups) == len(members):
                groups = [candidates[0].groups[index]]
            if groups:
                place = _place_of(groups[0], candidates[0])
                moved = moved or (place not in (None, index) and len(candidates[0].groups) == len(members))
                planned[id(optimizer.groups[index]["params"])] = place, groups[0]
                optimizer.restore_settings(index, _agreed(groups, optimizer.settings(index), index), into)
            elif group:
                inexact.append(f"The hyperparameters of group {index} are not in the checkpoint, and stay as they are.")
            states = []
            for p in group:
                name = names[p][0]
                values = (
                    matched[p].state if p in matched and not _is_anothers(name, candidates[0], optimizer, rank) else {}
                )
                state = optimizer.translated(index, name, p, values, into)
                states.append((name, p, state, catalog.model[name].dtype == p.dtype))
            require_step_counts(optimizer, {name: state for name, _, state, _ in states}, groups[0] if groups else {})
            optimizer.restore_states(index, states, into)
            for name, p, *_ in states if candidates[0].orders else ():
                into.commits.append(partial(restore_orders, name, optimizer.state, p.owner, candidates[0].orders))
            if groups:
                into.commits.append(partial(carry_step_count, optimizer, index, groups[0]))
        inexact += restore_rest(optimizer, members, names, candidates, catalog, strict, into)
        into.commits += [optimizer.restored, partial(note_as_loaded, optimizer.optimizer)]

    if moved:
        inexact.append("The parameter groups are in another order than they were saved in, which a scheduler goes by.")
    with_state = {key for optimizer in saved for key in optimizer.state}
    untrained = (aliases for parameter, aliases in names.items() if parameter.regions and parameter not in trained)
    is_sharded = any(optimizer.is_sharded for optimizer in optimizers)
    if unused := [aliases[0] for aliases in untrained if with_state.intersection(aliases) and not is_sharded]:
        inexact.append(f"The saved optimizer state of {listed(unused)} is not used: no optimizer has them.")
    return Restored(inexact, planned)


def _place_of(group: dict[str, Any], optimizer: OptimizerState) -> int | None:
    """Returns a saved group's number, unless the groups are those of several stages."""
    places = (place for place, candidate in enumerate(optimizer.groups) if candidate is group)
    return next(places, None) if optimizer.ordered else None


def _is_anothers(name: str, saved: OptimizerState, optimizer: LiveOptimizer, rank: int | None) -> bool:
    """Says whether only other ranks kept a parameter's state, and will again."""
    is_same_job = rank is not None and saved.kind == type(optimizer.optimizer).__qualname__
    return is_same_job and rank not in saved.holders.get(name, [rank])


def _flat(groups: list[list[Local]]) -> list[Local]:
    return [parameter for group in groups for parameter in group]


def _by_key(optimizer: OptimizerState) -> dict[Parameter, _Saved]:
    """Returns each parameter's saved state and group by its key, in the order of the groups."""
    groups = {key: group for group in optimizer.groups for key in group["params"]}
    return {key: _Saved(optimizer.state.get(key, {}), groups.get(key)) for key in optimizer.parameters}


def _by_name(candidates: list[OptimizerState], names: dict[Local, list[str]], catalog: Catalog) -> dict[Local, _Saved]:
    """Returns the saved state and group of each live parameter, found by name.

    The state of a tied weight is under only one of its names, which may not be this stage's.
    """
    entries = {key: entry for candidate in reversed(candidates) for key, entry in _by_key(candidate).items()}
    tied: dict[Tensor, list[str]] = {}
    for name, tensor in catalog.model.items():
        tied.setdefault(tensor, []).append(name)
    matched = {}
    for parameter, own_names in names.items():
        spellings = (*own_names, *(alias for name in own_names for alias in tied[catalog.model[name]]))
        if entry := next((entries[name] for name in spellings if name in entries), None):
            matched[parameter] = entry
    return matched


def _require_fit(saved: OptimizerState, members: list[list[Local]], inventory: Inventory, is_chosen: bool) -> None:
    """Refuses state that is keyed by position unless it clearly belongs to these parameters."""
    if inventory.stages[0].stage.total > 1:
        problem = "a pipeline stage has only some of the parameters"
    elif not is_chosen:
        problem = "the number of optimizers differs, and their shapes do not tell which is this model's"
    elif not (problem := _misfit(saved, members)):
        return
    raise MismatchError(
        f"The checkpoint's optimizer state is keyed by position, and does not fit: {problem}. Build the optimizer "
        "as the run that saved it did, load, and save with unshard.save, which records names."
    )


def _misfit(saved: OptimizerState, members: list[list[Local]]) -> str:
    """Says why state that is keyed by position cannot be these parameters'. It is empty if it can."""
    sizes, live_sizes = [len(group["params"]) for group in saved.groups], list(map(len, members))
    if list(filter(None, sizes)) != list(filter(None, live_sizes)):  # ZeRO drops an empty group
        return f"its groups have {sizes} parameters and the optimizer's have {live_sizes}"
    for parameter, (key, entry) in zip(_flat(members), _by_key(saved).items(), strict=False):
        shapes = [value.shape for value in entry.state.values() if isinstance(value, Tensor) and value.shape]
        if not _fits(shapes, parameter.shape):
            return f"the state at position {key} is {list(shapes[0])}, its parameter {list(parameter.shape)}"
    return ""


def _fits(shapes: list[Shape], parameter: Shape) -> bool:
    """Says whether state of these shapes is elementwise, or is factored into the parameter's rows and columns."""
    if not shapes or parameter in shapes:
        return True
    if len(parameter) > 1 and set(shapes) <= {parameter[:-1], (*parameter[:-2], parameter[-1])}:
        return True
    return all(len(shape) == len(parameter) for shape in shapes) and tuple(map(max, *shapes, shapes[0])) == parameter


def _agreed(saved: list[dict[str, Any]], live: dict[str, Any], index: int) -> dict[str, Any]:
    """Returns the hyperparameters that all of a group's parameters were saved with."""
    first, *others = {id(group): group for group in saved}.values()
    telling = _KIND | _STOCK_KIND if "maximize" in first and "maximize" in live else _KIND
    if (telling & first.keys()) != (telling & live.keys()):
        only_saved, only_live = sorted(first.keys() - live.keys() - {"params"}), sorted(live.keys() - first.keys())
        raise MismatchError(
            f"The checkpoint is from another kind of optimizer: it has {listed(only_saved)}, and this one has "
            f"{listed(only_live)}. Use the same kind, or load without it."
        )
    for group in others:
        shared = [key for key in group if key in first and key not in NOT_RESTORED]
        if keys := [key for key in shared if not isinstance(group[key], Tensor) and group[key] != first[key]]:
            raise MismatchError(
                f"The optimizer's group {index} joins parameters that were saved with different {listed(keys)}, such "
                f"as {first['params'][0]!r} and {group['params'][0]!r}. Group the parameters as they were saved."
            )
    return first
