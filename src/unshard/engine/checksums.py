"""Checks stored checksums against the bytes that pass through, in whatever order and portions they come.

The CRC32 of each range that is read is noted. Adjacent ranges combine, so a checksum costs no read of its
own when all of its bytes are wanted anyway, and only the rest is read when they are not.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from unshard.catalog import Checksums, Span
from unshard.catalog.tensor import Readable
from unshard.errors import DamageError

RangeCrc = tuple[int, int, int]  # start, end, CRC32
Block = tuple[str, int]  # a checksum block's file and first byte
# A checksum block that was partly read, as plain data: its file's number, its start, size and CRC32, and its ranges.
OpenBlock = tuple[int, int, int, int, list[RangeCrc]]


def cut_at_blocks(start: int, end: int, block: int) -> Iterator[tuple[int, int]]:
    """Cuts a range of bytes where checksum blocks end."""
    while start < end:
        stop = min(start - start % block + block, end)
        yield start, stop
        start = stop


def range_crcs(start: int, data: memoryview, block: int) -> Iterator[tuple[int, RangeCrc]]:
    """Cuts `data`, which lies at `start`, where checksum blocks end. Yields each block's number, range and CRC32."""
    for at, stop in cut_at_blocks(start, start + len(data), block):
        yield at // block, (at, stop, crc32(data[at - start : stop - start]))


def combine_adjacent(ranges: list[RangeCrc]) -> list[RangeCrc]:
    """Combines ranges that follow each other, and drops those that overlap an earlier one."""
    result: list[RangeCrc] = []
    for start, end, crc in sorted(ranges, key=lambda entry: (entry[0], -entry[1])):
        if not result or start > result[-1][1]:
            result.append((start, end, crc))
        elif start == result[-1][1]:
            result[-1] = (result[-1][0], end, crc32_combine(result[-1][2], crc, end - start))
    return result


class Verifier:
    """Collects the CRC32s of ranges as they are read, and checks each checksum block once all of it has been seen."""

    def __init__(self, earlier: "Verifier | None" = None) -> None:
        """Starts from the blocks that an `earlier` verifier of the same files has proven, which are not read again."""
        # Checksum blocks that have been only partly read, by their span and their number in it.
        self.open: dict[tuple[Span, int], list[RangeCrc]] = {}
        self.unchecked: set[object] = set()  # files that were read where they carry no checksum
        # For each file, where the blocks start whose checksums have held.
        self._proven: defaultdict[object, set[int]] = earlier._proven if earlier else defaultdict(set)
        self._lock = threading.Lock()

    def add(self, span: Span, start: int, data: memoryview) -> None:
        """Notes `data`, which was read from `start` within `span`, and checks each block that it completes."""
        if span.checksums is None:
            self.unchecked.add(span.file)
            return
        for number, range_crc in range_crcs(start, data, span.checksums.block):
            self.add_ranges(span, number, [range_crc])

    def touch(self, span: Span, start: int, end: int) -> None:
        """Marks the blocks between `start` and `end` as open, after reads that were too small to note one by one."""
        if span.checksums is None:
            self.unchecked.add(span.file)
            return
        for number in range(start // span.checksums.block, (end - 1) // span.checksums.block + 1):
            self.add_ranges(span, number, [])

    def add_ranges(self, span: Span, number: int, ranges: list[RangeCrc]) -> None:
        """Adds ranges to block `number` of a span. Raises `DamageError` if that completes it with the wrong CRC32."""
        first, end = _extent(span, number)
        if not (len(ranges) == 1 and ranges[0][:2] == (first, end)):
            with self._lock:
                if span.start + first in self._proven[span.file]:
                    self.open.pop((span, number), None)
                    return
                ranges = self.open[span, number] = combine_adjacent(self.open.get((span, number), []) + ranges)
                if not (ranges and ranges[0][:2] == (first, end)):
                    return
        assert span.checksums is not None
        if ranges[0][2] != span.checksums.values[number]:
            raise DamageError(
                f"{span.file} is damaged: CRC mismatch in bytes {span.start + first:,} to {span.start + end:,}. "
                "Try another copy of it, or an earlier checkpoint.",
                path=span.file,
            )
        with self._lock:
            self.open.pop((span, number), None)
            self._proven[span.file].add(span.start + first)

    def open_blocks(self, files: Sequence[Readable]) -> list[OpenBlock]:
        """Returns the partly read blocks as plain data, for another process that has the same `files`."""
        numbers = {file: number for number, file in enumerate(files)}
        with self._lock:
            blocks = list(self.open.items())
        open_blocks = []
        for (span, number), ranges in blocks:
            assert span.checksums is not None
            first, end = _extent(span, number)
            read = [(start - first, stop - first, crc) for start, stop, crc in ranges]
            open_blocks.append(
                (numbers[span.file], span.start + first, end - first, span.checksums.values[number], read)
            )
        return open_blocks

    def absorb(self, open_blocks: Iterable[OpenBlock], files: Sequence[Readable]) -> None:
        """Adds the partly read blocks that another verifier of the same `files` returned from `open_blocks`."""
        for file, start, size, crc, ranges in open_blocks:
            span = Span(files[file], start, size, Checksums(size, (crc,)))
            self.add_ranges(span, 0, [(first, end, value) for first, end, value in ranges])

    def gaps(self, span: Span, number: int) -> list[tuple[int, int]]:
        """Returns the start and end of each range of an open block that has not been read."""
        ranges = self.open.get((span, number))
        if ranges is None:
            return []
        first, end = _extent(span, number)
        edges = [first, *(edge for range_crc in ranges for edge in range_crc[:2]), end]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def unread(self, most: int | None, read_size: int) -> Iterator[tuple[Span, int, int]]:
        """Yields the span, start and size of the reads that would complete the open blocks.

        Each read has at most `read_size` bytes. A block that lacks more than `most` bytes is left out.
        """
        for span, number in list(self.open):
            gaps = self.gaps(span, number)
            if most is None or sum(stop - start for start, stop in gaps) <= most:
                yield from (
                    (span, at, min(read_size, stop - at))
                    for start, stop in gaps
                    for at in range(start, stop, read_size)
                )

    def read(self, span: Span, start: int, size: int) -> None:
        """Reads a range only to check its checksum, and drops the bytes."""
        data = memoryview(bytearray(size))
        span.file.read_into(span.start + start, data)
        self.add(span, start, data)


def block_of(key: tuple[Span, int]) -> Block:
    """Returns the file name and first byte for a key of `Verifier.open`, which are the same in every process."""
    span, number = key
    return str(span.file), span.start + _extent(span, number)[0]


def _extent(span: Span, number: int) -> tuple[int, int]:
    """Returns the start and end of checksum block `number` within its span."""
    assert span.checksums is not None
    block = span.checksums.block
    return number * block, min(number * block + block, span.size)
