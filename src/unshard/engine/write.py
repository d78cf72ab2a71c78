"""Writing files whose tensors are streamed from their sources.

A file is cut into blocks, each a part of a large tensor or a run of many small segments. A thread
fills its buffer with a block's bytes and writes it at the block's offset, so memory is one block per thread. Where the
sink needs its bytes in order, threads still read at the same time, and take turns to write. The turns run on
from file to file, so only one upload is ever filling a part, and none can wait for memory that a later one holds.

A header with checksums is written twice: as a draft, and again at the end. For a sink that cannot go back, the file's
tensors are read twice instead.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from unshard.catalog import Box, Tensor
from unshard.catalog.output import FileChecksums, OutputFile, Trailer, segment_size
from unshard.engine import plan
from unshard.engine.checksums import RangeCrc, combine_adjacent, range_crcs
from unshard.engine.progress import Meter, watched
from unshard.engine.read import Reader
from unshard.engine.strided import bytes_of
from unshard.storage import Sink
from unshard.storage.buffers import mapped
from unshard.storage.threads import UploadMemory, run

Committed = Callable[[OutputFile, FileChecksums], None]
# A block's bytes; their CRCs, by segment and checksum block; and the trailers that are still to be put in.
_Filled = tuple[memoryview, list[tuple[int, int, RangeCrc]], list[tuple[int, Trailer]]]


class _Aborted(Exception):
    """Another thread failed while this one waited for its turn."""


class _Nowhere(Sink):
    """Drops what it is given, for a pass that only computes checksums."""

    def write(self, start: int, data: bytes | memoryview) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None: ...


@dataclass(eq=False)
class _Writing:
    file: OutputFile
    sink: Sink
    unwritten: int
    needs_header: bool = False
    ranges: dict[int, dict[int, list[RangeCrc]]] = field(default_factory=dict)  # by segment and checksum block
    checksums: dict[int, list[int]] = field(default_factory=dict)
    trailers: list[tuple[int, Trailer]] = field(default_factory=list)

    def settle(self) -> FileChecksums:
        """Returns the checksums of the tensors that are complete."""
        for index in list(self.ranges):
            tensor, blocks = self.file.segments[index], self.ranges[index]
            ranges = [part for number in sorted(blocks) for part in combine_adjacent(blocks[number])]
            if sum(end - start for start, end, _ in ranges) == segment_size(tensor):
                self.checksums[index] = [crc for *_, crc in ranges]
                del self.ranges[index]
        return self.checksums


@dataclass(eq=False)
class _Block:
    writing: _Writing
    start: int
    size: int = 0
    turn: int | None = None  # among the blocks for ordered sinks
    # A segment's number, where in it this part starts, the part's size, and its region if it is of a tensor.
    parts: list[tuple[int, int, int, Box | None]] = field(default_factory=list)


def write_files(
    files: Sequence[OutputFile],
    create: Callable[[str, int], Sink],
    reader: Reader,
    finish: Callable[[], None] | None = None,
    committed: Committed | None = None,
) -> dict[str, FileChecksums]:
    """Each file is committed when it is complete, but the last only after `finish`, by default the reader's."""
    return _Writer(files, create, reader, committed).write(finish or reader.finish)


def _range_crcs(file: OutputFile, index: int, start: int, data: memoryview) -> list[tuple[int, int, RangeCrc]]:
    found = range_crcs(start, data, file.checksum_block) if file.checksum_block else ()
    return [(index, number, crc) for number, crc in found]


class _Writer:
    def __init__(
        self,
        files: Sequence[OutputFile],
        create: Callable[[str, int], Sink],
        reader: Reader,
        committed: Committed | None,
    ) -> None:
        self._files, self._create, self._reader, self._committed = files, create, reader, committed
        self._upload_memory = UploadMemory(reader.budget.uploads)
        self._meter = Meter(sum(file.size for file in files))
        self._writings: list[_Writing] = []
        self._turn = threading.Condition()
        self._turns_taken = 0
        self._aborted = False
        self._buffers = threading.local()

    def write(self, finish: Callable[[], None]) -> dict[str, FileChecksums]:
        pieces = sum(len(part.pieces) for file in self._files for part in file.segments if isinstance(part, Tensor))
        threads = self._reader.threads_for(self._meter.total, pieces)
        try:
            run(self._in_turns(self._blocks()), self._do, threads, self._abort)
            finish()
            for writing in self._writings[-1:]:
                self._commit(writing)
        finally:
            for writing in self._writings:
                writing.sink.discard()
        return {writing.file.name: writing.checksums for writing in self._writings}

    @staticmethod
    def _in_turns(blocks: Iterator[_Block]) -> Iterator[_Block]:
        turns = count()
        for block in blocks:
            block.turn = next(turns) if block.writing.sink.ordered else None
            yield block

    def _blocks(self) -> Iterator[_Block]:
        most = self._reader.budget.block
        for file in self._files:
            writing = _Writing(file, self._create(file.name, file.size), file.size)
            self._writings.append(writing)
            writing.sink.draw_on(self._upload_memory)
            if file.header:
                writing.needs_header = writing.sink.allow_rewrite(segment_size(file.segments[0]))
                if not writing.needs_header:
                    header = file.header(self._checksums_of(file))
                    writing.file = file._replace(segments=[header, *file.segments[1:]], checksum_block=None)
            block = _Block(writing, 0)
            for part in self._parts(file):
                if block.parts and block.size + part[2] > most:
                    yield block
                    block = _Block(writing, block.start + block.size)
                block.parts.append(part)
                block.size += part[2]
            yield block

    def _checksums_of(self, file: OutputFile) -> FileChecksums:
        with watched(None):
            return write_files([file._replace(header=None)], lambda *_: _Nowhere(), self._reader, lambda: None)[
                file.name
            ]

    def _parts(self, file: OutputFile) -> Iterator[tuple[int, int, int, Box | None]]:
        for index, segment in enumerate(file.segments):
            if isinstance(segment, Tensor):
                start = 0
                for box in plan.blocks(segment, segment.box, self._reader.budget):
                    size = box.size * segment.dtype.itemsize
                    yield index, start, size, box
                    start += size
            elif size := segment_size(segment):
                yield index, 0, size, None

    def _do(self, block: _Block) -> None:
        writing = block.writing
        data, ranges, trailers = self._borrow(block) or self._fill(block)
        with self._turn:
            if writing.sink.ordered:
                self._turn.wait_for(lambda: self._aborted or self._turns_taken == block.turn)
                if self._aborted:
                    raise _Aborted
            for index, number, crc in ranges:
                writing.ranges.setdefault(index, {}).setdefault(number, []).append(crc)
        for at, trailer in trailers:
            if writing.sink.ordered:
                data[at : at + trailer.size] = trailer.build(writing.settle())
            else:
                writing.trailers.append((block.start + at, trailer))
        writing.sink.write(block.start, data)
        self._meter.advance(block.size)
        with self._turn:
            if writing.sink.ordered:
                self._turns_taken += 1
            writing.unwritten -= block.size
            complete = not writing.unwritten
            self._turn.notify_all()
        if complete and writing.file.name != self._files[-1].name:
            self._commit(writing)

    def _borrow(self, block: _Block) -> _Filled | None:
        if len(block.parts) != 1:
            return None
        file, (index, start, _, box) = block.writing.file, block.parts[0]
        tensor = file.segments[index]
        if not (box and isinstance(tensor, Tensor)) or (array := self._reader.borrow(tensor, box)) is None:
            return None
        data = bytes_of(array)
        return data, _range_crcs(file, index, start, data), []

    def _fill(self, block: _Block) -> _Filled:
        buffer = getattr(self._buffers, "buffer", None)
        if buffer is None or len(buffer) < block.size:
            buffer = self._buffers.buffer = memoryview(mapped(max(block.size, self._reader.budget.block)))
        file, data, at = block.writing.file, buffer[: block.size], 0
        ranges: list[tuple[int, int, RangeCrc]] = []
        regions, trailers = [], []

        def read(place: tuple[int, int, memoryview], tensor: Tensor, box: Box) -> None:
            index, start, out = place
            self._reader.read_bytes(tensor, box, out)
            ranges.extend(_range_crcs(file, index, start, out))

        for index, start, size, box in block.parts:
            segment = file.segments[index]
            if isinstance(segment, Tensor):
                assert box is not None
                regions.append(((index, start, data[at : at + size]), segment, box))
            elif isinstance(segment, Trailer):
                trailers.append((at, segment))
            else:
                data[at : at + size] = segment
            at += size
        self._reader.visit(regions, read)
        return data, ranges, trailers

    def _commit(self, writing: _Writing) -> None:
        checksums = writing.settle()
        for at, trailer in writing.trailers:
            writing.sink.write(at, trailer.build(checksums))
        if writing.needs_header and writing.file.header:
            writing.sink.write(0, writing.file.header(checksums))
        writing.sink.commit()
        if self._committed:
            self._committed(writing.file, checksums)

    def _abort(self) -> None:
        self._upload_memory.close()
        with self._turn:
            self._aborted = True
            self._turn.notify_all()
