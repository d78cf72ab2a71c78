"""Choosing what of a checkpoint goes into a result."""

from dataclasses import replace
from itertools import chain
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.operations.constant import constant
from unshard.catalog.values import Placeholder, Unreadable, fully_read, leaves, map_leaves, merged_into
from unshard.errors import MismatchError, UnsupportedError, reworded
from unshard.messages import listed, notice
from unshard.options import Part, flag


def take_part(catalog: Catalog, part: Part) -> Catalog:
    """Returns what `part=` selects of a catalog, with its lazily stored values read. It raises if that is absent."""
    if part == "model":
        if not catalog.model:
            has = f" It holds optimizer state: pass {flag('part')} optimizer." if catalog.optimizers else ""
            raise MismatchError(f"The checkpoint holds no model.{has}")
        values = fully_read(catalog.model_values)
        model = Catalog(catalog.info, catalog.model, values, plain=catalog.plain, traits=catalog.traits)
        return replace(model, configs=catalog.configs, omitted=catalog.omitted)
    optimizers = trusted_optimizers(catalog)
    if any(map(lacks_moments, optimizers)):
        notice("The optimizer's state is empty, so training would start it afresh. Only its settings were saved.")
    if part == "all":
        return replace(catalog, optimizers=optimizers).map_trees(fully_read)
    if not optimizers:
        raise MismatchError("The checkpoint holds no optimizer state. If it is in a file of its own, give that too.")
    return Catalog(catalog.info, optimizers=optimizers, plain=catalog.plain, traits=catalog.traits)


def trusted_optimizers(catalog: Catalog) -> list[OptimizerState]:
    """Returns the optimizers with their values read, and raises if their state cannot be trusted or read."""
    if catalog.optimizer_problem:
        raise reworded(
            catalog.optimizer_problem, f"The optimizer state cannot be used. {catalog.optimizer_problem.message}"
        )
    optimizers = [
        replace(o, state=fully_read(o.state), groups=fully_read(o.groups), rests=fully_read(o.rests))
        for o in catalog.optimizers
    ]
    for optimizer in optimizers:
        for path, value in leaves(optimizer.state, Unreadable):
            raise UnsupportedError(f"The optimizer state {path!r} cannot be read: it is {value.reason}.")
        if not optimizer.ordered and all(len(group["params"]) == 1 for group in optimizer.groups):
            optimizer.groups = _regrouped(optimizer.groups)
    return optimizers


def with_rest(optimizer: OptimizerState, stock: dict[str, Any]) -> Any:
    """Returns the state dict that the optimizer's own class takes: `stock`, in torch's form, among its `rests`."""
    if len(optimizer.rests) > 1:
        raise UnsupportedError(
            "Each stage's optimizer has state of its own that goes by no name, so they do not make up one state dict. "
            f"Write it with {flag('to', 'sharded')}."
        )
    for rest in optimizer.rests:
        return rest["values"] if rest["at"] is None else merged_into(rest["values"], rest["at"], stock)
    return stock


def lacks_moments(optimizer: OptimizerState) -> bool:
    """Says whether an optimizer has no state at all, although it is of a kind that keeps some. Plain SGD keeps none."""
    is_plain_sgd = bool(optimizer.groups) and not any(group.get("momentum", 1) for group in optimizer.groups)
    return not is_plain_sgd and not any(optimizer.state.values()) and not optimizer.rests


def _regrouped(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merges groups that have the same hyperparameters, which flattened state repeats for each parameter."""
    alike: dict[str, dict[str, Any]] = {}
    for group in groups:
        empty = {**group, "params": []}
        alike.setdefault(repr(sorted(empty.items())), empty)["params"] += group["params"]
    return list(alike.values())


def mention_left_out(catalog: Catalog, part: Part) -> None:
    """Gives a notice that lists what the checkpoint holds beyond what `part=` selects."""
    if part == "all":
        return
    has_optimizer = bool(catalog.optimizers or catalog.optimizer_problem)
    weighty = {key: None for key, value in catalog.extra.items() if any(t.shape for _, t in leaves(value, Tensor))}
    present = {
        "the optimizer state": part == "model" and has_optimizer,
        "the model": part == "optimizer" and catalog.model,
        listed([*weighty, *(key for key in catalog.extra if key not in weighty)], 8 + len(weighty)): catalog.extra,
        f"each rank's own state ({listed(dict.fromkeys(chain(*catalog.per_rank)), 8)})": any(catalog.per_rank),
    }
    if left_out := [what for what, is_there in present.items() if is_there]:
        notice(f"Left out ({flag('part', 'all')} keeps them, in a torch file): {'; '.join(left_out)}.")


def without_stand_ins(catalog: Catalog) -> Catalog:
    """Returns a catalog that can be written: objects that could not be rebuilt become None.

    Dict entries and set members that are keyed by such an object are left out.
    """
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
            for _, mapping in leaves(waiting.pop(), dict):
                for key in [key for key in mapping if not _is_whole(key, lost)]:
                    del mapping[key]
                waiting.append(list(mapping.values()))
        return trees

    catalog = catalog.map_trees(clean)
    if lost:
        notice(f"Left out, since rebuilding them would run pickled code: {listed(dict.fromkeys(lost))}.")
    return catalog


def _is_whole(key: Any, lost: list[str]) -> bool:
    """Says whether a key or a set member can be written, and adds the names of its placeholders to `lost`."""
    stand_ins = [] if type(key) is str else [placeholder.name for _, placeholder in leaves(key, Placeholder)]
    lost += stand_ins
    return not stand_ins and not isinstance(key, Tensor | Unreadable)


def optimizer_tensors(catalog: Catalog) -> dict[str, Tensor]:
    """Returns the optimizer state as tensors named `<parameter>.<state>`.

    Plain numbers, such as some optimizers' step counts, become tensors.
    """
    numbers = map_leaves(catalog.optimizer_entries(), lambda v: constant(v) if isinstance(v, int | float) else v)
    return dict(leaves(numbers, Tensor))
