"""Reading a region in order, a tile at a time, so that each stays in the processor's cache while it is computed with.

The region is looked up and its checksums are noted only once, since that costs as much as reading a tile.
"""

from collections.abc import Generator
from operator import itemgetter
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Array, Box, Deferred, Span, Stored, Tensor
from unshard.catalog.box import dense_strides, is_dense
from unshard.catalog.tensor import TileReader
from unshard.engine.checksums import Verifier, cut_at_blocks
from unshard.engine.strided import is_run, start_of


class SpanRange(NamedTuple):
    """Bytes of a span that lie in one of its checksum blocks."""

    span: Span
    start: int
    end: int


def local_ranges(tensor: Tensor, box: Box) -> list[SpanRange]:
    """Returns the region's bytes in row-major order; or nothing, unless each piece's are one run in a local file."""
    ranges: list[SpanRange] = []
    width, strides = tensor.dtype.itemsize, dense_strides(box.shape)
    for (place, source), overlap in sorted(tensor.overlapping(box), key=itemgetter(1)):
        if not isinstance(source, Stored | Deferred) or not is_dense(overlap.shape, strides):
            return []
        stored = source if isinstance(source, Stored) else source.locate()
        span, region = stored.span, overlap.within(place)
        if span.file.is_remote or not is_run(stored, region):
            return []
        start = start_of(stored, width, region)
        end = start + region.size * width
        parts = cut_at_blocks(start, end, span.checksums.block) if span.checksums else [(start, end)]
        ranges += [SpanRange(span, *part) for part in parts]
    return ranges


def cursor(ranges: list[SpanRange], verifier: Verifier) -> TileReader:
    def read() -> Generator[None, Array, None]:
        data = memoryview(b"")
        for span, start, end in ranges:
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
