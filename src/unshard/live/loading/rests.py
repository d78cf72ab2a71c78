"""Restores what an optimizer keeps beside its parameters' state and its groups: a counter, say, or slow weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.values import is_hollow, leaves
from unshard.errors import MismatchError, UnsupportedError
from unshard.live.model.local import Local
from unshard.live.model.objects import as_objects
from unshard.live.model.optimizers import LiveOptimizer, require_rebuilt
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.state import restore
from unshard.live.model.stateful import with_containers_like
from unshard.messages import listed


def restore_rest(
    optimizer: LiveOptimizer,
    members: list[list[Local]],
    names: dict[Local, list[str]],
    candidates: list[OptimizerState],
    catalog: Catalog,
    strict: bool,
    into: RestorePlan,
) -> list[str]:
    """Plans to restore what one optimizer keeps beside its groups and state, and returns what will not be exact.

    `members` are the parameters of each of its groups.
    """
    live_rest, kind = optimizer.rest(), type(optimizer.optimizer).__name__
    spellings = [[names.get(parameter, []) for parameter in group] for group in members]
    rests = [rest for candidate in candidates for rest in candidate.rests]
    rest = next((rest for rest in rests if _has_members(rest["params"], spellings)), None)
    if rest is None and candidates[0].rests:
        rest = candidates[0].rests[0]
        if rest["params"] is not None and _goes_by_position(rest["values"]):
            raise MismatchError(
                f"{kind} keeps some state by the position of each parameter, and was saved with other parameters or in "
                "another order. Resume in the layout that saved it, or load without the optimizer."
            )
    values = rest["values"] if rest else {}
    if not optimizer.takes_rest(values):
        return [f"The saved optimizer also had {listed(values)}, which {kind} does not keep."]
    if isinstance(live_rest, dict) and isinstance(values, dict):
        values = _found_beside(live_rest.keys() - values.keys(), optimizer, catalog) | values
        lacking = [key for key in live_rest if key not in values and not is_hollow(live_rest[key])]
    else:
        lacking = [] if type(live_rest) is type(values) else ["its state"]
    if lacking and strict:
        raise MismatchError(
            f"{kind} keeps {listed(lacking)}, which the checkpoint lacks. Use the kind of optimizer that saved it, or "
            "pass strict=False to start those afresh."
        )
    if values:
        require_rebuilt(kind, values)
        _require_known_sharding(kind, values, live_rest, members)
        values = restore(kind, with_containers_like(live_rest, values), into, live_rest, "optimizer")
        values = as_objects(values, optimizer.optimizer)
        into.commits.append(partial(optimizer.set_rest, live_rest | values if isinstance(live_rest, dict) else values))
    return [f"{kind}'s {listed(lacking)} are not in the checkpoint, and start afresh."] if lacking else []


def _has_members(saved: list[list[str]] | None, spellings: list[list[list[str]]]) -> bool:
    """Says whether the saved groups list the live parameters in the same order, each under any of its names."""
    if saved is None or list(map(len, saved)) != list(map(len, spellings)):
        return False
    pairs = (pair for groups in zip(saved, spellings, strict=True) for pair in zip(*groups, strict=True))
    return all(name in aliases or not aliases for name, aliases in pairs)  # `trainable_only` loads no frozen one


def _goes_by_position(tree: Any) -> bool:
    """Says whether saved values may be indexed by a parameter's position: in a list, a tensor or by number."""
    if isinstance(tree, dict):
        return any(not isinstance(key, str) or _goes_by_position(value) for key, value in tree.items())
    return (isinstance(tree, list) and bool(tree)) or (isinstance(tree, Tensor) and tree.box.size > 1)


def _found_beside(keys: set[Any], optimizer: LiveOptimizer, catalog: Catalog) -> dict[Any, Any]:
    """Finds these keys of an optimizer's state dict among a checkpoint's other entries.

    In a file from `torch.save`, the reader takes only the dict in torch's form for the optimizer.
    """
    by_suffix = {key: value for name, value in catalog.extra.items() for key in keys if str(name).endswith(f".{key}")}
    wanted = keys - set(optimizer.at[:1]) if optimizer.at else set()
    holders = [holder for holder in _dicts(catalog.extra) if wanted and wanted <= holder.keys()]
    return {key: holders[0][key] for key in keys & holders[0].keys()} if len(holders) == 1 else by_suffix


def _dicts(tree: Any) -> Iterator[dict[Any, Any]]:
    for _, holder in leaves(tree, dict):
        yield holder
        yield from _dicts(list(holder.values()))


def _require_known_sharding(kind: str, values: Any, template: Any, members: list[list[Local]]) -> None:
    """Refuses saved tensors of a sharded optimizer that have no live counterpart to show how to shard them."""
    if all(type(local.owner) is torch.nn.Parameter and local.is_whole for group in members for local in group):
        return
    present = {path: tuple(tensor.shape) for path, tensor in leaves(template, torch.Tensor)}
    if unknown := [path for path, t in leaves(values, Tensor) if t.box.size > 1 and present.get(path) != t.shape]:
        raise UnsupportedError(
            f"{kind} keeps {listed(unknown, 2)} apart from its parameters, so how to shard that is not known. Take one "
            "optimizer step before loading, which makes the state."
        )
