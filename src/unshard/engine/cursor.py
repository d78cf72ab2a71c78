"""Reading a region in order, a tile at a time, so that each stays in the processor's cache while it is computed with.

The region is looked up and its checksums are noted only once, since that costs as much as reading a tile.
"""

from collections.abc import Generator, Iterator
from operator import mul
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Array, Box, Deferred, Span, Stored, Tensor
from unshard.catalog.box import dense_strides, is_dense
from unshard.catalog.tensor import TileReader
from unshard.engine.checksums import Verifier

_LEAST_PIECE = 128 << 10  # smaller ones are better fetched whole


class Run(NamedTuple):
    """Bytes of a span that lie in one of its checksum blocks."""

    span: Span
    start: int
    end: int


def local_runs(tensor: Tensor, box: Box) -> list[Run]:
    """Returns the region's bytes in row-major order; or nothing, unless they are a few runs in local files."""
    if tensor.nbytes <= len(tensor.pieces) * _LEAST_PIECE:
        return []
    found: list[tuple[Box, Iterator[Run]]] = []
    width, strides = tensor.dtype.itemsize, dense_strides(box.shape)
    for (place, source), overlap in tensor.overlapping(box):
        if not isinstance(source, Stored | Deferred):
            return []
        if overlap != box and not is_dense(overlap.shape, strides):
            return []
        stored = source if isinstance(source, Stored) else source.locate()
        if stored.span.file.is_remote or stored.negate or stored.conjugate:
            return []
        if not is_dense(overlap.shape, stored.strides):
            return []
        start = stored.offset + sum(map(mul, overlap.within(place).offset, stored.strides)) * width
        found.append((overlap, _cut_at_checksums(stored.span, start, start + overlap.size * width)))
    return [run for _, runs in sorted(found, key=lambda pair: pair[0]) for run in runs]


def _cut_at_checksums(span: Span, start: int, end: int) -> Iterator[Run]:
    block = span.checksums.block if span.checksums else end
    while start < end:
        yield Run(span, start, stop := min(start - start % block + block, end))
        start = stop


def cursor(runs: list[Run], verifier: Verifier) -> TileReader:
    def read() -> Generator[None, Array, None]:
        data = memoryview(b"")
        for span, start, end in runs:
            read_into, at, crc = span.file.read_into, start, 0
            while at < end:
                data = data or (yield).data.cast("B")
                part, data = data[: end - at], data[end - at :]
                read_into(span.start + at, part)
                at += len(part)
                if span.checksums:
                    crc = crc32(part, crc)
            verifier.add_crc(span, (start, end, crc))
        yield

    next(reading := read())
    return reading.send
