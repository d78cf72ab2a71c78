"""Which bytes of remote files some regions will need, so that they can be fetched together beforehand.

This only saves round trips. Whatever it misses or leaves out is still read when it is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import mul
from typing import NamedTuple, TypeVar

from unshard.catalog import Box, Deferred, Operation, Stored, Tensor, dense_strides
from unshard.catalog.box import reach
from unshard.catalog.operations import Unflattened, Window
from unshard.errors import DamageError
from unshard.storage.remote.ranges import Range, holding
from unshard.storage.threads import at_once

T = TypeVar("T")
_SLACK = 32 << 10  # fetching this much in vain costs less than another request


class _Need(NamedTuple):
    source: Stored | Deferred
    box: Box
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.box.size * self.itemsize


def with_prefetch(regions: Sequence[tuple[T, Tensor, Box]], work: Callable[[T, Tensor, Box], None], most: int) -> None:
    """Calls `work` for each region in turn, holding about `most` fetched bytes at a time."""
    needs = [list(_needs(tensor, box)) for _, tensor, box in regions]
    large = {id(need.source): need.source for some in needs for need in some if _must_locate(need)}
    at_once(list(large.values()), _locate)

    def finish(group: Sequence[tuple[T, Tensor, Box]], ranges: list[Range]) -> None:
        with holding(ranges):
            for region in group:
                work(*region)

    if sum(map(len, needs)) == 1 and (large or isinstance(next(filter(None, needs))[0].source, Stored)):
        return finish(regions, [])  # a single request can go straight to where its bytes belong
    first = size = 0
    ranges: list[Range] = []
    for index, some in enumerate(needs):
        own, own_size = _ranges(some, most)
        if size + own_size > most:
            finish(regions[first:index], ranges)
            first, ranges, size = index, [], 0
        ranges += own
        size += own_size
    return finish(regions[first:], ranges)


def _needs(tensor: Tensor, box: Box) -> Iterator[_Need]:
    for piece, overlap in tensor.overlapping(box):
        source, inner = piece.source, overlap.within(piece.box)
        if isinstance(source, Operation):
            for region in _inputs(source, piece.box, inner):
                yield from _needs(*region)
        elif isinstance(source, Stored | Deferred):
            span = source.span if isinstance(source, Stored) else source.around
            if span.file.is_remote:
                yield _Need(source, inner, tensor.dtype.itemsize)


def _inputs(operation: Operation, piece: Box, box: Box) -> list[tuple[Tensor, Box]]:
    if isinstance(operation, Window):
        fixed = len(operation.corner) - len(box.shape)
        return [(operation.inputs[0], Box((0,) * fixed + box.offset, (1,) * fixed + box.shape).moved(operation.corner))]
    if isinstance(operation, Unflattened):
        strides = dense_strides(operation.shape)
        run = Box((operation.start + sum(map(mul, box.offset, strides)),), (reach(box.shape, strides),))
        return [(operation.inputs[0], run)] if run.size <= 2 * box.size + _SLACK else []
    return [(tensor, box) for tensor in operation.inputs if tensor.shape == piece.shape]  # element by element


def _must_locate(need: _Need) -> bool:
    """Otherwise the whole of it is fetched, and it is found in there."""
    return isinstance(need.source, Deferred) and need.source.around.size > need.nbytes + need.nbytes // 8 + _SLACK


def _locate(source: Stored | Deferred) -> Stored | None:
    with suppress(DamageError):  # the read will report it, with the tensor's name
        return source.locate() if isinstance(source, Deferred) else source
    return None


def _ranges(needs: list[_Need], most: int) -> tuple[list[Range], int]:
    ranges, total = [], 0
    for need in needs:
        if isinstance(need.source, Deferred) and not _must_locate(need):
            file, start, size, _ = need.source.around
        elif stored := _locate(need.source):
            file, size = stored.span.file, reach(need.box.shape, stored.strides) * need.itemsize
            start = stored.span.start + stored.offset + sum(map(mul, need.box.offset, stored.strides)) * need.itemsize
        else:
            continue
        if size <= 2 * need.nbytes + _SLACK and total + size <= most and 0 <= start < start + size <= file.size:
            ranges.append(Range(file, start, start + size))
            total += size
    return ranges, total
