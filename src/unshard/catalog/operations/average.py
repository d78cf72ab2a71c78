"""The weighted mean of several checkpoints' values.

A float32 sum of float32 values rounds at each step, so a frozen weight would change. A float64 sum takes half as long
again. The mean is therefore formed as the heaviest input less the mean distance from that. Checkpoints of one run lie
close together, so those distances are exact, and an element that is the same in all of them comes out as it went in.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, repeat
from typing import NamedTuple

from unshard.catalog import Array, Box, DType, Operation
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import store
from unshard.catalog.tensor import MOST_TILE_BYTES, Inputs, TileReader

_MOST_TERMS = 256  # of 16 bits, whose sum float32 has room for


class _Work(NamedTuple):
    """For each input, what reads its next tile in the wide dtype; and three buffers of that tile's size."""

    reads: list[TileReader]
    total: Array
    term: Array
    origin: Array


@dataclass(eq=False)
class Average(Operation):
    """It is accumulated in float32 or wider, and rounded once, to `dtype`."""

    weights: tuple[float, ...]
    dtype: DType
    works_in_tiles = True

    @cached_property
    def _wide(self) -> str:
        names = {self.dtype.name, *(tensor.dtype.name for tensor in self.inputs)}
        if any(name.startswith("complex") for name in names):
            return "complex128"
        return "float64" if "float64" in names else "float32"

    @cached_property
    def _is_mixed(self) -> bool:
        return any(dtype.name != self._wide for dtype in (self.dtype, *(tensor.dtype for tensor in self.inputs)))

    @cached_property
    def _can_sum(self) -> bool:
        """Says whether a plain sum, which is faster, loses nothing: that of narrow values, or one that is halved."""
        is_narrow = all(tensor.dtype.itemsize <= 2 for tensor in self.inputs)
        are_counts = all(weight.is_integer() for weight in self.weights) and sum(self.weights) <= _MOST_TERMS
        return (is_narrow and are_counts) or self.weights == (1, 1)

    @cached_property
    def _heaviest_first(self) -> list[int]:
        return sorted(range(len(self.inputs)), key=self.weights.__getitem__, reverse=True)

    def scratch(self, box: Box) -> int:
        tile = min(box.size * DTYPES[self._wide].itemsize, MOST_TILE_BYTES)
        return tile * (5 if self._is_mixed else 3)  # with one for the rounding

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        """Reads one input at a time, so the memory does not grow with their number."""
        import numpy

        compute = self._by_sum if self._can_sum else self._by_distance
        is_direct = self.dtype.name == self._wide and out.flags.c_contiguous
        troubles: list[object] = []
        with numpy.errstate(call=lambda *what: troubles.append(what), over="call", invalid="call", under="ignore"):
            for tile, work in self._tiles(out, inputs):
                compute(tile.reshape(-1).view(self._wide) if is_direct else work.total, work)
                if not is_direct:
                    store(work.total.reshape(tile.shape), tile, self.dtype)
        if troubles:
            for tile, work in self._tiles(out, inputs):
                self._mend(tile, work)

    def _tiles(self, out: Array, inputs: Inputs) -> Iterator[tuple[Array, _Work]]:
        import numpy

        tiles, readers = inputs.in_tiles(out, DTYPES[self._wide].itemsize)
        # One allocation, which malloc hands out again. Several would go back to the system after each block.
        buffers = numpy.empty((4 if self._is_mixed else 3, tiles[0].size), self._wide)
        reads = [
            read if tensor.dtype.name == self._wide else partial(_read_widened, read, tensor.dtype, buffers[3])
            for read, tensor in zip(readers, self.inputs, strict=True)
        ]
        for size, alike in groupby(tiles, lambda tile: tile.size):
            yield from zip(alike, repeat(_Work(reads, *buffers[:3, :size])))

    def _by_sum(self, total: Array, work: _Work) -> None:
        work.reads[0](total)
        _scale(total, self.weights[0])
        for read, weight in zip(work.reads[1:], self.weights[1:], strict=True):
            read(work.term)
            total += _scale(work.term, weight)
        total /= sum(self.weights)

    def _by_distance(self, total: Array, work: _Work) -> None:
        import numpy

        (reads, _, term, origin), (heaviest, first, *others) = work, self._heaviest_first
        reads[heaviest](origin)
        reads[first](term)
        _scale(numpy.subtract(origin, term, total), self.weights[first])
        for index in others:
            reads[index](term)
            total += _scale(numpy.subtract(origin, term, term), self.weights[index])
        total /= sum(self.weights)
        numpy.subtract(origin, total, total)

    def _mend(self, tile: Array, work: _Work) -> None:
        """Infinities, as in a mask, have no distance; and a sum or a distance may overflow where the mean does not."""
        import numpy

        with numpy.errstate(all="ignore"):
            lost = ~numpy.isfinite(tile.view(self.dtype.numpy))
            means = numpy.zeros(lost.sum(), numpy.promote_types(self._wide, "float64"))
            for read, weight in zip(work.reads, self.weights, strict=True):
                read(work.term)
                means += work.term[lost.reshape(-1)].astype(means.dtype) * (weight / sum(self.weights))
        if means.size:
            store(means, mended := tile[lost], self.dtype)
            tile[lost] = mended


def _scale(values: Array, weight: float) -> Array:
    if weight != 1:
        values *= weight
    return values


def _read_widened(read: TileReader, dtype: DType, scratch: Array, buffer: Array) -> None:
    read(raw := scratch.view(dtype.raw)[: buffer.size])
    if dtype.name == "bfloat16" and buffer.dtype == "float32":  # twice as fast as the dtype's own cast
        bits = buffer.view("u4")
        bits[...] = raw
        bits <<= 16
    else:
        buffer[...] = raw.view(dtype.numpy)
