"""One catalog out of the parts that ranks and stages saved."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Origin, Shape, Tensor
from unshard.catalog.catalog import Parameter
from unshard.catalog.operations.replicas import Gap
from unshard.catalog.values import fully_read, has_tensors, leaves, map_leaves, map_tensors
from unshard.edits.joining.hand_split import review_hand_splits, split_dim
from unshard.edits.joining.join import Copy, join
from unshard.edits.joining.pooled import Pooled
from unshard.edits.quantized.scales import find_scales
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnshardError, UnsupportedError
from unshard.messages import listed

Shapes = Mapping[str, Shape]


def merge_parts(parts: Sequence[Catalog], edits: Edits) -> Catalog:
    """Joins parts, which are in order of stage and rank, into one catalog.

    A failure to join the optimizers becomes its `optimizer_problem`.
    """
    shapes = edits.reference.shapes if edits.reference else {}
    result = replace(parts[0], model=_merge_model(parts, edits, shapes), optimizers=[], origin=Origin())
    result.model_values = {name: value for part in reversed(parts) for name, value in part.model_values.items()}
    result.extra = _merge_extra(parts, edits)
    result.configs = {name: document for part in reversed(parts) for name, document in part.configs.items()}
    result.buffers = frozenset().union(*(part.buffers for part in parts))
    result.per_rank = [state for part in parts for state in part.per_rank]
    result.rng = [state for part in parts for state in part.rng]
    result.optimizer_problem = next((part.optimizer_problem for part in parts if part.optimizer_problem), None)
    try:
        result.optimizers = _merge_optimizers([part for part in parts if part.optimizers], parts, edits, shapes)
    except UnshardError as error:
        result.optimizer_problem = result.optimizer_problem or error
    return result


def _merge_model(parts: Sequence[Catalog], edits: Edits, shapes: Shapes) -> dict[str, Tensor]:
    copies: dict[str, list[Copy]] = {}
    for part in parts:
        for name, tensor in part.model.items():
            copies.setdefault(name, []).append(Copy(part.origin, tensor))
    review_hand_splits(copies, shapes, edits)
    scales = find_scales({name: held[0].tensor for name, held in copies.items()}) if shapes else {}
    of_shards = {
        scale
        for name, weight_scales in scales.items()
        if split_dim(copies[name], shapes.get(name), edits) is not None
        for scale in weight_scales
    }
    # Names stay tied where they are tied in every part.
    joined: dict[tuple[Tensor, ...], Tensor] = {}
    model = {}
    for name, held in copies.items():
        key = tuple(copy.tensor for copy in held)
        if key not in joined:
            make_error = _scales_differ if name in of_shards else None
            joined[key] = join(name, held, edits, shapes.get(name), make_error=make_error)
        model[name] = joined[key]
    return model


def _scales_differ(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return UnsupportedError(
        f"{name!r} differs between {first} and {other}, so each shard of its weight was quantized by itself, and no "
        "one scale fits the whole. Multiply each shard by its own scale, save those, and convert them."
    )


def _merge_extra(parts: Sequence[Catalog], edits: Edits) -> dict[Any, Any]:
    """Merges the parts' `extra`, taking each value from the first that has it.

    Sharded tensors among them, such as those of an EMA model, are joined.
    """
    extra: dict[Any, Any] = {}
    shards: dict[str, list[Copy]] = {}
    for part in parts:
        extra |= {key: value for key, value in part.extra.items() if key not in extra}
        for path, tensor in leaves(part.extra, Tensor):
            shards.setdefault(path, []).append(Copy(part.origin, tensor))
    cut = [(path, tensor) for path, tensor in leaves(extra, Tensor) if tensor.is_partial or isinstance(tensor, Pooled)]
    whole = {tensor: join(path, shards[path], edits) for path, tensor in cut}
    return dict(map_leaves(extra, lambda value: whole.get(value, value) if isinstance(value, Tensor) else value))


def _merge_optimizers(
    holders: Sequence[Catalog], parts: Sequence[Catalog], edits: Edits, shapes: Shapes
) -> list[OptimizerState]:
    """Joins the first optimizers of all `holders`, then the second ones, and so on."""
    staged = len({frozenset(part.model) for part in parts if part.model}) > 1
    if staged and any(optimizer.by_position for part in holders for optimizer in part.optimizers):
        raise UnsupportedError(
            "Each stage numbers its optimizer state from zero, and the files hold no names for it. Build the "
            "optimizers from named_parameters(), or save with unshard.save."
        )
    count = max((len(part.optimizers) for part in holders), default=0)
    return [
        _merge_optimizer([(p.origin, p.optimizers[n]) for p in holders if n < len(p.optimizers)], edits, shapes)
        for n in range(count)
    ]


def _merge_optimizer(held: Sequence[tuple[Origin, OptimizerState]], edits: Edits, shapes: Shapes) -> OptimizerState:
    """Joins what several ranks or stages hold of one optimizer."""
    collected: dict[Parameter, dict[str, list[tuple[Origin, Any]]]] = {}
    stepped = {key for _, optimizer in held for key in optimizer.state if key not in optimizer.unchanged}
    for origin, optimizer in held:
        for key, parameter_state in optimizer.state.items():
            if key in optimizer.unchanged and key in stepped:  # its owner is another rank
                continue
            entries = collected.setdefault(key, {})
            for kind, value in parameter_state.items():
                entries.setdefault(kind, []).append((origin, value))

    def merge_value(key: Parameter, kind: str, values: list[tuple[Origin, Any]]) -> Any:
        tensors = [Copy(origin, value) for origin, value in values if isinstance(value, Tensor)]
        if tensors:
            return join(str(key), tensors, edits, shapes.get(str(key)), kind)
        if has_tensors(values[0][1]):
            return _join_trees(f"{key}.{kind}", values, edits)
        if isinstance(values[0][1], int | float) and len({value for _, value in values}) > 1:
            labels = listed(dict.fromkeys(origin.label for origin, _ in values), 3)
            raise MismatchError(f"{key}.{kind} differs among {labels}. Those are not from one step of one run.")
        return values[0][1]

    state: dict[Parameter, dict[str, Any]] = {
        key: {kind: merge_value(key, kind, v) for kind, v in entries.items()} for key, entries in collected.items()
    }
    optimizers = [optimizer for _, optimizer in held]
    members = {tuple(tuple(group["params"]) for group in optimizer.groups) for optimizer in optimizers}
    rests = _merge_rests(held, edits)
    orders = {path: order for optimizer in optimizers for path, order in optimizer.orders.items()}
    if len(members) == 1:
        return replace(optimizers[0], state=state, rests=rests, orders=orders, unchanged=frozenset())
    return OptimizerState(state, _merge_groups(optimizers), rests=rests, orders=orders)


def _merge_rests(held: Sequence[tuple[Origin, OptimizerState]], edits: Edits) -> list[dict[str, Any]]:
    """Joins the `rests` of the ranks that step the same parameters, which must agree in all that is not sharded."""
    alike: dict[str, list[tuple[Origin, dict[str, Any]]]] = {}
    for origin, optimizer in held:
        for rest in optimizer.rests:
            alike.setdefault(repr(rest["params"]), []).append((origin, rest))
    joined = []
    for copies in alike.values():
        origins, rests = zip(*copies, strict=True)
        if rests[0]["params"] is None:  # from files, where it may well be each rank's own
            joined.append(rests[0])
            continue
        if len({repr(map_leaves(rest, lambda v: v.shape if isinstance(v, Tensor) else v)) for rest in rests}) > 1:
            raise MismatchError(
                f"The optimizer keeps values of its own that differ among {listed((o.label for o in origins), 3)}. "
                "Put it in per_rank= instead, which resumes on the same ranks."
            )
        values = _join_trees("optimizer", [(origin, rest["values"]) for origin, rest in copies], edits)
        joined.append({**rests[0], "values": values})
    return joined


def _join_trees(label: str, trees: Sequence[tuple[Origin, Any]], edits: Edits) -> Any:
    """Returns the first tree, with each tensor joined from those at the same path in all."""
    copies: dict[str, list[Copy]] = {}
    for origin, tree in trees:
        for path, tensor in leaves(tree, Tensor, label):
            copies.setdefault(path, []).append(Copy(origin, tensor))
    joined = {tensor: join(path, copies[path], edits) for path, tensor in leaves(trees[0][1], Tensor, label)}
    return map_tensors(trees[0][1], joined.__getitem__)


def _merge_groups(optimizers: Iterable[OptimizerState]) -> list[dict[str, Any]]:
    """Merges the stages' parameter groups that have the same number and the same hyperparameters."""
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    seen: set[Parameter] = set()
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.groups):
            settings = fully_read({key: value for key, value in group.items() if key != "params"})
            target = groups.setdefault((number, repr(sorted(settings.items()))), {**settings, "params": []})
            target["params"] += [key for key in group["params"] if key not in seen]
            seen.update(group["params"])
    return [group for _, group in sorted(groups.items(), key=lambda item: item[0][0])]
