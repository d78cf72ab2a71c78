"""One tensor out of what several ranks or stages hold under its name."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from unshard.catalog import Box, Origin, Piece, Shape, Tensor
from unshard.catalog.names import is_running_statistic, matches
from unshard.catalog.operations import Replicas, concatenated, window
from unshard.catalog.operations.arithmetic import Mean
from unshard.edits.options import Edits
from unshard.errors import DamageError, UnshardError

_LOOKS_FUSED = re.compile(
    r"qkv|query_key_value|key_value|c_attn|in_proj|gate_up|gate_and_up|kv_proj|linear_kv|to_kv|w_pack|\bw1[23]\b|fused",
    re.IGNORECASE,
)


class Copy(NamedTuple):
    origin: Origin
    tensor: Tensor


def join(name: str, copies: Sequence[Copy], edits: Edits, shape: Shape | None = None, state: str = "") -> Tensor:
    """`shape` is the reference's, if there is one. `state` names the optimizer state, for parameter `name`."""
    first = copies[0]
    if len(copies) == 1:
        return first.tensor
    label = f"{name}.{state}" if state else name
    shards = [copy.tensor for copy in copies]
    if shape is not None and (dim := _hand_split_dim(shards, shape, edits.trim_padding)) is not None:
        return _join_hand_split(name, shards, dim, edits)
    for copy in copies:
        if (copy.tensor.shape, copy.tensor.dtype) != (first.tensor.shape, first.tensor.dtype):
            raise UnshardError(
                f"{label!r} is {first.tensor} in {first.origin.label} and {copy.tensor} in {copy.origin.label}. If "
                "those are hand-split shards or renumbered layers, pass --like with a checkpoint of the plain model."
            )
    pieces = [piece for shard in shards for piece in shard.pieces]
    boxes = {box for box, _ in pieces}
    overfull = sum(box.size for box in boxes) > first.tensor.box.size
    if len(boxes) == len(pieces) and not overfull:
        return Tensor(first.tensor.shape, first.tensor.dtype, pieces)

    choice = edits.replica_choice(name)

    # Copies of one box are replicas. Where stages shard a tensor differently, each stage's whole is a copy.
    by_box: dict[Box, list[tuple[Origin, Piece]]] = {}
    for origin, tensor in copies:
        for piece in tensor.pieces:
            by_box.setdefault(piece.box, []).append((origin, piece))
    if overfull and (wholes := _wholes(copies, name, edits)):
        return settle(name, wholes, choice, label)
    pieces = []
    for box, held in by_box.items():
        if len(held) == 1:
            pieces.append(held[0][1])
        elif box.size:
            replicas = [Copy(origin, first.tensor.alone(piece)) for origin, piece in held]
            pieces.append(Piece(box, settle(name, replicas, choice, label).pieces[0].source))
    return Tensor(first.tensor.shape, first.tensor.dtype, pieces)


def _wholes(copies: Sequence[Copy], name: str, edits: Edits) -> list[Copy]:
    stages: dict[object, list[Copy]] = {}
    for number, copy in enumerate(copies):
        stages.setdefault((copy.origin.stage,) if copy.tensor.is_partial else number, []).append(copy)
    if len(stages) == 1:
        return []
    return [Copy(held[0].origin, join(name, held, edits)) for held in stages.values()]


def settle(name: str, copies: Sequence[Copy], choice: str | None, label: str | None = None) -> Tensor:
    """One tensor out of whole copies that should be equal."""
    tensors = tuple(copy.tensor for copy in copies)
    shape, dtype = tensors[0].shape, tensors[0].dtype
    if choice in ("first", "last"):
        return tensors[0 if choice == "first" else -1]
    if choice == "mean" and (dtype.is_floating or dtype.name.startswith("complex")):
        return Tensor.of(shape, dtype, Mean(tensors))
    labels = [copy.origin.label for copy in copies]
    return Tensor.of(shape, dtype, Replicas(tensors, label or name, labels, is_running_statistic(name)))


def _hand_split_dim(shards: list[Tensor], shape: Shape, may_be_padded: bool) -> int | None:
    if any(len(shard.shape) != len(shape) or shard.is_partial for shard in shards):
        return None
    dims = [dim for dim, length in enumerate(shape) if any(shard.shape[dim] != length for shard in shards)]
    if len(dims) != 1:
        return None
    lengths, wanted = [shard.shape[dims[0]] for shard in shards], shape[dims[0]]
    # Padding is less than a shard. More rows than that are replicas.
    padded = may_be_padded and dims == [0] and sum(lengths[:-1]) < wanted < sum(lengths)
    return dims[0] if sum(lengths) == wanted or padded else None


def _join_hand_split(name: str, shards: list[Tensor], dim: int, edits: Edits) -> Tensor:
    total = sum(shard.shape[dim] for shard in shards)
    sizes = next((sizes for glob, sizes in edits.fused if matches(name, [glob])), None)
    if sizes is None:
        if _LOOKS_FUSED.search(name):
            raise UnshardError(
                f"{name!r} looks like a fused tensor, whose shards may each hold a slice of every part. Give the sizes "
                f"of its parts, as in --fused '{name}=4096,1024,1024', or --fused '{name}={total}' if it was cut "
                "as one."
            )
        return concatenated(shards, dim)
    if sum(sizes) != total:
        raise UnshardError(f"The sizes in --fused add up to {sum(sizes)}, but {name!r} has {total} to divide.")
    if len(sizes) == 1:
        return concatenated(shards, dim)
    if any(size % len(shards) for size in sizes) or len({shard.shape for shard in shards}) > 1:
        raise DamageError(f"The parts of {name!r}, {list(sizes)}, do not divide evenly over {len(shards)} shards.")
    lengths = [size // len(shards) for size in sizes]
    parts = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return concatenated([window(s, s.box.along(dim, start, n)) for start, n in parts for s in shards], dim)
