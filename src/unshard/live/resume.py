"""Matching saved optimizer state to the running optimizers, by parameter name."""

from dataclasses import dataclass
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Shape, Tensor
from unshard.catalog.catalog import Parameter
from unshard.edits.parts import trusted_optimizers
from unshard.errors import UnshardError
from unshard.live.inventory import Inventory
from unshard.live.local import Local
from unshard.live.optimizers import LiveOptimizer, Restoration
from unshard.wording import listed

# Hyperparameters that tell one kind of optimizer from another.
_KIND = frozenset(("betas", "alpha", "rho", "lr_decay", "etas", "lambd", "dampening", "ns_steps", "beta2_decay"))


@dataclass
class _Saved:
    state: dict[str, Any]
    group: dict[str, Any] | None


def restore_optimizers(
    optimizers: list[LiveOptimizer],
    inventory: Inventory,
    names: dict[Local, list[str]],
    catalog: Catalog,
    strict: bool,
    into: Restoration,
) -> list[str]:
    """`names` are the checkpoint's names for each tensor that is loaded. Returns what will not be exact."""
    saved = trusted_optimizers(catalog)
    if not saved:
        raise UnshardError("The checkpoint holds no optimizer state. Load it without the optimizer.")
    aliases: dict[Tensor, list[str]] = {}
    for name, tensor in catalog.model.items():
        aliases.setdefault(tensor, []).append(name)
    inexact = []
    for number, optimizer in enumerate(optimizers):
        members = optimizer.members(inventory)
        # The optimizer in the same place is asked first, in case several have state for one parameter.
        candidates = saved[number : number + 1] + saved[:number] + saved[number + 1 :]
        if candidates[0].by_position:
            found = _by_position(candidates[0], members, inventory, len(saved) == len(optimizers))
        else:
            index = [_by_key(candidate) for candidate in candidates]
            spellings = {
                p: [a for n in names.get(p, ()) for a in (n, *aliases[catalog.model[n]])] for g in members for p in g
            }
            found = {
                p: hits[0] for p, own in spellings.items() if (hits := [i[n] for i in index for n in own if n in i])
            }

        lacking = [
            names[p][0] for group in members for p in group if p in names and p not in found and p.owner.requires_grad
        ]
        if lacking and strict and all(candidate.ordered for candidate in candidates):
            raise UnshardError(
                f"The checkpoint's optimizer did not train {listed(lacking)}. Pass strict=False to start their state afresh."
            )
        inexact += [f"{listed(lacking)} have no saved optimizer state, and start afresh."] * bool(lacking)
        for group_number, group in enumerate(members):
            loaded = [parameter for parameter in group if parameter in names]
            settings = _settings(
                optimizer, group_number, [found[p] for p in loaded if p in found], candidates[0], len(members)
            )
            if settings is not None:
                optimizer.restore_settings(group_number, settings, into)
            elif loaded:
                inexact.append(
                    f"The hyperparameters of group {group_number} are not in the checkpoint, and stay as they are."
                )
            states = [
                (names[p][0], p, found[p].state if p in found else {}, catalog.model[names[p][0]].dtype == p.dtype)
                for p in loaded
            ]
            optimizer.restore_states(group_number, states, into)
        into.commits.append(optimizer.restored)
    trained = {parameter for optimizer in optimizers for group in optimizer.members(inventory) for parameter in group}
    with_state = {key for optimizer in saved for key in optimizer.state}
    if unused := [own[0] for p, own in names.items() if p not in trained and with_state.intersection(own)]:
        inexact.append(f"The saved optimizer state of {listed(unused)} is not used: no optimizer has them.")
    return inexact


def _by_key(optimizer: OptimizerState) -> dict[Parameter, _Saved]:
    groups = {key: group for group in optimizer.groups for key in group["params"]}
    return {key: _Saved(optimizer.state.get(key, {}), groups.get(key)) for key in optimizer.parameters}


def _by_position(
    saved: OptimizerState, members: list[list[Local]], inventory: Inventory, same_count: bool
) -> dict[Local, _Saved]:
    sizes, live_sizes = [len(group["params"]) for group in saved.groups], [len(group) for group in members]
    problem = None
    if inventory.stages[0].stage.total > 1:
        problem = "a pipeline stage has only some of the parameters"
    elif not same_count:
        problem = "the number of optimizers differs"
    elif sizes != live_sizes:
        problem = f"its groups have {sizes} parameters and the optimizer's have {live_sizes}"
    keys = [key for group in saved.groups for key in group["params"]]
    index = _by_key(saved)
    found = {
        parameter: index[key] for key, parameter in zip(keys, (p for group in members for p in group), strict=False)
    }
    for key, (parameter, entry) in zip(keys, found.items(), strict=False):
        shapes = [value.shape for value in entry.state.values() if isinstance(value, Tensor) and value.shape]
        if not problem and not _fits(shapes, parameter.shape):
            problem = f"the state at position {key} is {list(shapes[0])} and that parameter is {list(parameter.shape)}"
    if problem:
        raise UnshardError(
            f"The checkpoint's optimizer state is keyed by position, and does not fit: {problem}. Build the optimizer "
            "as the run that saved it did, load, and save with unshard.save, which records names."
        )
    return found


def _fits(shapes: list[Shape], parameter: Shape) -> bool:
    """State is elementwise, or factored so that its parts broadcast to the parameter."""
    if not shapes or parameter in shapes:
        return True
    return all(len(shape) == len(parameter) for shape in shapes) and tuple(map(max, *shapes, shapes[0])) == parameter


def _settings(
    optimizer: LiveOptimizer, number: int, entries: list[_Saved], fallback: OptimizerState, group_count: int
) -> dict[str, Any] | None:
    """The hyperparameters that a group's parameters were saved with."""
    groups = list({id(entry.group): entry.group for entry in entries if entry.group is not None}.values())
    # DCP keeps only one stage's list of names, and a stage may have none of a group's parameters.
    if not groups and len(fallback.groups) == group_count:
        groups = [fallback.groups[number]]
    if not groups:
        return None
    live = optimizer.settings(number)
    if (_KIND & groups[0].keys()) != (_KIND & live.keys()):
        raise UnshardError(
            f"The checkpoint is from another kind of optimizer: it has {listed(sorted(groups[0].keys() - live.keys() - {'params'}))}, "
            f"and this one has {listed(sorted(live.keys() - groups[0].keys()))}. Use the same kind, or load without it."
        )
    for group in groups[1:]:
        if keys := [
            k for k, v in group.items() if k != "params" and not isinstance(v, Tensor) and v != groups[0].get(k)
        ]:
            raise UnshardError(
                f"The optimizer's group {number} joins parameters that were saved with different {listed(keys)}, such as "
                f"{groups[0]['params'][0]!r} and {group['params'][0]!r}. Group the parameters as they were saved."
            )
    return groups[0]
