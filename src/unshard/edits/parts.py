"""Choosing what of a checkpoint goes into a result."""

from dataclasses import replace
from typing import Any, Literal, get_args

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations import Constant
from unshard.catalog.values import Placeholder, Unreadable, fully_read, leaves, map_leaves
from unshard.errors import UnshardError
from unshard.messages import listed
from unshard.notices import notice

Part = Literal["model", "optimizer", "all"]


def checked_part(part: object) -> None:
    if part not in get_args(Part):
        raise UnshardError(f"--part takes model, optimizer or all, and got {part!r}.")


def only(catalog: Catalog, part: Part) -> Catalog:
    """That part, with all of its values read."""
    if part == "model":
        if not catalog.model:
            has = " It holds optimizer state: pass --part optimizer." if catalog.optimizers else ""
            raise UnshardError(f"The checkpoint holds no model.{has}")
        return Catalog(catalog.info, catalog.model, fully_read(catalog.model_values), plain=catalog.plain)
    optimizers = trusted_optimizers(catalog)
    if part == "all":
        return replace(catalog, optimizers=optimizers).map_trees(fully_read)
    if not optimizers:
        raise UnshardError("The checkpoint holds no optimizer state. If it is in a file of its own, give that too.")
    return Catalog(catalog.info, optimizers=optimizers, plain=catalog.plain)


def trusted_optimizers(catalog: Catalog) -> list[OptimizerState]:
    if catalog.optimizer_problem:
        raise UnshardError(f"The optimizer state cannot be used. {catalog.optimizer_problem.args[0]}")
    optimizers = [OptimizerState(fully_read(o.state), fully_read(o.groups), o.ordered) for o in catalog.optimizers]
    for optimizer in optimizers:
        for path, value in leaves(optimizer.state, Unreadable):
            raise UnshardError(f"The optimizer state {path!r} cannot be read: it is {value.reason}.")
        if not optimizer.ordered and all(len(group["params"]) == 1 for group in optimizer.groups):
            optimizer.groups = _regrouped(optimizer.groups)
    return optimizers


def _regrouped(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Flattened state repeats the hyperparameters for each parameter."""
    alike: dict[str, dict[str, Any]] = {}
    for group in groups:
        empty = {**group, "params": []}
        alike.setdefault(repr(sorted(empty.items())), empty)["params"] += group["params"]
    return list(alike.values())


def mention_left_out(catalog: Catalog, part: Part) -> None:
    if part == "all":
        return
    has_optimizer = bool(catalog.optimizers or catalog.optimizer_problem)
    others = ["the optimizer state"] * has_optimizer if part == "model" else ["the model"] * bool(catalog.model)
    others += [listed(catalog.extra, 8)] * bool(catalog.extra) + ["each rank's own state"] * any(catalog.per_rank)
    if others:
        notice(f"Left out (--part 'all' keeps them, in a torch file): {'; '.join(others)}.")


def without_stand_ins(catalog: Catalog) -> Catalog:
    """For writing: objects that could not be rebuilt become None, and entries keyed by one go."""
    lost: list[str] = []

    def cleaned(tree: Any) -> Any:
        if isinstance(tree, set | frozenset):
            return type(tree)(member for member in tree if _is_whole(member, lost))
        if isinstance(tree, Placeholder | Unreadable):
            lost.append(tree.name if isinstance(tree, Placeholder) else tree.reason)
            return None
        return tree

    def clean(trees: Any) -> Any:
        trees = map_leaves(trees, cleaned)
        waiting = [trees]
        while waiting:
            for _, found in leaves(waiting.pop(), dict):
                for key in [key for key in found if not _is_whole(key, lost)]:
                    del found[key]
                waiting.append(list(found.values()))
        return trees

    catalog = catalog.map_trees(clean)
    if lost:
        notice(f"Left out, since rebuilding them would run pickled code: {listed(dict.fromkeys(lost))}.")
    return catalog


def _is_whole(key: Any, lost: list[str]) -> bool:
    stand_ins = [] if type(key) is str else [found.name for _, found in leaves(key, Placeholder)]
    lost += stand_ins
    return not stand_ins and not isinstance(key, Tensor | Unreadable)


def optimizer_tensors(catalog: Catalog) -> dict[str, Tensor]:
    """As `<parameter>.<state>`. Plain numbers, such as some optimizers' step counts, become tensors."""
    numbers = map_leaves(catalog.optimizer_entries(), lambda v: constant(v) if isinstance(v, int | float) else v)
    return dict(leaves(numbers, Tensor))


def constant(value: Any) -> Tensor:
    """From a number or a numeric numpy array."""
    import numpy

    array = numpy.asarray(value)
    if array.dtype.name not in DTYPES:
        raise UnshardError(f"No tensor can hold {value!r:.60}.")
    dtype = DTYPES[array.dtype.name]
    return Tensor.of(array.shape, dtype, Constant(array.astype(array.dtype.name, order="C").view(dtype.raw)))
