"""What filling a region takes, worked out without reading anything: which bytes, from where, and how much memory."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from unshard.catalog import Box, Deferred, Held, Operation, Stored, Tensor
from unshard.engine.budget import Budget

_LEAST_BLOCK = 64 << 10  # some scratch memory, such as a LoRA factor, does not shrink with the block


class Read(NamedTuple):
    """A region of a file's or a rank's tensor."""

    source: Stored | Deferred | Held
    box: Box  # counted from the start of the source's piece
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.box.size * self.itemsize


def reads(tensor: Tensor, box: Box) -> Iterator[Read]:
    """Gives all that must be read for this region, through all operations."""
    for (place, source), overlap in tensor.overlapping(box):
        if isinstance(source, Operation):
            for region in source.needs(overlap.within(place).from_corner(source.corner)):
                yield from reads(*region)
        else:
            yield Read(source, overlap.within(place), tensor.dtype.itemsize)


def bytes_by_rank(tensor: Tensor) -> Counter[int]:
    """Returns how much of each rank's memory goes into the tensor."""
    sizes: Counter[int] = Counter()
    for read in reads(tensor, tensor.box):
        if isinstance(read.source, Held):
            sizes[read.source.rank] += read.nbytes
    return sizes


def scratch(tensor: Tensor, box: Box) -> int:
    """Returns the most bytes that operations hold at a time while this region is filled."""
    most = 0
    for (place, source), overlap in tensor.overlapping(box) if tensor.is_computed else ():
        if isinstance(source, Operation):
            inner = overlap.within(place).from_corner(source.corner)
            below = max((scratch(*region) for region in source.needs(inner)), default=0)
            most = max(most, source.scratch(inner) + below)
    return most


def blocks(tensor: Tensor, box: Box, budget: Budget) -> Iterator[Box]:
    """Cuts a region, in row-major order, into blocks that one thread can fill within its share of the budget."""
    found = box.blocks(_block_bytes(tensor, budget) // tensor.dtype.itemsize)
    return (part for block in found for part in _affordable(tensor, block, budget)) if tensor.is_computed else found


def _affordable(tensor: Tensor, box: Box, budget: Budget) -> Iterator[Box]:
    nbytes = box.size * tensor.dtype.itemsize
    if nbytes <= _LEAST_BLOCK or nbytes + scratch(tensor, box) <= budget.per_thread:
        yield box
        return
    for half in box.blocks(-(-box.size // 2)):
        yield from _affordable(tensor, half, budget)


def _has_small_tiles(tensor: Tensor) -> bool:
    """Inputs that are computed, or cut into columns, are read in large tiles, which gain nothing from a large block."""
    source = tensor.pieces[0].source if tensor.is_computed else None
    if not isinstance(source, Operation) or not source.works_in_tiles:
        return False
    return not any(one.is_computed or set(one.tiling.split_dims) - {0} for one in source.inputs)


def _block_bytes(tensor: Tensor, budget: Budget) -> int:
    block = budget.block
    if not budget.remote and _has_small_tiles(tensor):
        return budget.large_block  # each block looks up all inputs, and only a tile has to stay in the cache
    if tensor.nbytes > block and tensor.pieces and tensor.pieces[0].box.shape[1:] != tensor.shape[1:]:
        # Each block takes a read from every column shard, so it grows with their number.
        across = prod(tensor.shape[1:]) // max(prod(tensor.pieces[0].box.shape[1:]), 1)
        return min(min(max(across // 2, 1), 4) * block, budget.large_block)
    if tensor.nbytes > 16 * block:
        source = next(tensor.sources(), None)
        stored = source.locate() if isinstance(source, Deferred) else source
        if isinstance(stored, Stored) and stored.strides and stored.strides[0] < max(stored.strides):
            return budget.large_block
    return block
