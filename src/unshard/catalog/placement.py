"""Which regions of a DTensor a rank holds, from its placements and its coordinate in the mesh."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from unshard.catalog.box import Box, Shape


class Cut(NamedTuple):
    """One dimension of the mesh that shards a dimension of the tensor."""

    dim: int
    ranks: int  # along the mesh dimension
    position: int  # this rank's place among them
    split_factor: int = 1  # above 1 for a `_StridedShard`


def local_places(shape: Shape, cuts: Sequence[Cut]) -> tuple[Shape, list[tuple[Box, Box]]]:
    """Returns the local tensor's shape, and each of its regions with the place that it has in the whole."""
    per_dim = []
    for dim, length in enumerate(shape):
        runs = [range(length)]
        for cut in _in_cutting_order([cut for cut in cuts if cut.dim % len(shape) == dim]):
            strides = (_chunk(runs, cut.split_factor, index) for index in range(min(cut.split_factor, length)))
            runs = [run for stride in strides for run in _chunk(stride, cut.ranks, cut.position)]
        per_dim.append(list(zip(accumulate(map(len, runs), initial=0), runs, strict=False)))
    places = []
    for runs_by_dim in product(*per_dim):
        size = tuple(len(run) for _, run in runs_by_dim)
        local, whole = tuple(start for start, _ in runs_by_dim), tuple(run.start for _, run in runs_by_dim)
        places.append((Box(local, size), Box(whole, size)))
    return tuple(sum(len(run) for _, run in runs) for runs in per_dim), places


def in_shard_order(cuts: dict[int, Cut], axes: Sequence[int]) -> list[Cut]:
    """Returns the cuts, which are keyed by mesh dimension, in the order in which they shard the tensor.

    Newer DTensors state that order as `axes`. It is ignored where split factors express the order instead.
    """
    explicit = axes and all(cut.split_factor == 1 for cut in cuts.values())
    return [cuts[axis] for axis in (axes if explicit else cuts)]


def _in_cutting_order(cuts: list[Cut]) -> list[Cut]:
    """Returns the cuts of one dimension in the order in which they apply, as their split factors say.

    FSDP2 shards what tensor parallelism left, and says so with a split factor that counts the earlier cuts.
    """
    order: list[Cut] = []
    for cut in reversed(cuts):
        before = next((n for n in range(len(order) + 1) if prod(c.ranks for c in order[:n]) == cut.split_factor), None)
        order.insert(before or 0, cut if before is None else cut._replace(split_factor=1))
    return order


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Returns chunk `index` of `count` of the indices in `runs`, cut as `torch.chunk` does.

    Where torch would return too few chunks, the last ones are empty.
    """
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        if taken := run[max(start, 0) : max(start + size, 0)]:
            chunk.append(taken)
        start -= len(run)
    return chunk
