"""Writing files whose tensors are streamed from their sources.

A file is cut into blocks, each a slice of a large tensor or a run of many small segments. A thread
fills its buffer with a block's bytes and writes it at the block's offset, so memory is one block per thread. Where the
sink needs its bytes in order, threads still read at the same time, and take turns to write. The turns run on
from file to file, so only one upload is ever filling a buffer, and none can wait for memory that a later one holds.

A header with checksums is written twice: as a draft, and again at the end. For a sink that cannot go back, the file's
tensors are read twice instead.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from unshard.catalog import Tensor
from unshard.catalog.output import FileChecksums, OutputFile, Trailer, segment_size
from unshard.engine.checksums import RangeCrc, combine_adjacent, range_crcs
from unshard.engine.execute import Reader
from unshard.engine.plan import Plan, batched, blocks
from unshard.engine.prefetch import with_prefetch
from unshard.engine.progress import Meter, watched
from unshard.engine.strided import bytes_of
from unshard.storage import Sink
from unshard.storage.threads import UploadMemory, run

Committed = Callable[[OutputFile, FileChecksums], None]


class _Aborted(Exception):
    """Another thread failed while this one waited for its turn."""


class _Nowhere(Sink):
    """Drops what it is given, for a pass that only computes checksums."""

    def write(self, start: int, data: bytes | memoryview) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None: ...


@dataclass(eq=False)
class _Writing:
    """The state of one file that is being written."""

    file: OutputFile
    sink: Sink
    unwritten: int
    needs_header: bool = False
    ranges: dict[int, dict[int, list[RangeCrc]]] = field(default_factory=dict)  # by segment and checksum block
    checksums: dict[int, list[int]] = field(default_factory=dict)
    trailers: list[tuple[int, Trailer]] = field(default_factory=list)

    def finished_checksums(self) -> FileChecksums:
        """Combines the CRC32s of each tensor that is completely written, and returns the checksums of all such."""
        for index in list(self.ranges):
            tensor, blocks = self.file.segments[index], self.ranges[index]
            ranges = [slice_ for number in sorted(blocks) for slice_ in combine_adjacent(blocks[number])]
            if sum(end - start for start, end, _ in ranges) == segment_size(tensor):
                self.checksums[index] = [crc for *_, crc in ranges]
                del self.ranges[index]
        return self.checksums


class _Slice(NamedTuple):
    """Some bytes of one segment."""

    segment: int
    start: int  # in the segment
    size: int
    plan: Plan | None  # if the segment is a tensor


@dataclass(eq=False)
class _Block:
    """A range of an output file that one thread fills and writes."""

    writing: _Writing
    start: int
    size: int
    slices: list[_Slice]
    turn: int | None = None  # among the blocks for ordered sinks

    def cut(self, data: memoryview) -> Iterator[tuple[_Slice, int, memoryview]]:
        """Yields each slice with its start in the block, and its share of the block's bytes."""
        at = 0
        for slice_ in self.slices:
            yield slice_, at, data[at : at + slice_.size]
            at += slice_.size


def write_files(
    files: Sequence[OutputFile],
    create: Callable[[str, int], Sink],
    reader: Reader,
    finish: Callable[[], None] | None = None,
    committed: Committed | None = None,
) -> dict[str, FileChecksums]:
    """Writes the files to sinks from `create(name, size)`, and returns their checksums by file name.

    Each file is committed when it is complete, and then passed to `committed`. The last is committed only after
    `finish`, by default the reader's, so that a failed check leaves the output incomplete.
    """
    return _Writer(files, create, reader, committed).write(finish or reader.finish)


class _Writer:
    """One call of `write_files`."""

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

    def write(self, finish: Callable[[], None]) -> dict[str, FileChecksums]:
        pieces = sum(
            len(slice_.pieces) for file in self._files for slice_ in file.segments if isinstance(slice_, Tensor)
        )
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
        """Numbers the blocks for sinks that need their bytes in order."""
        turns = count()
        for block in blocks:
            block.turn = next(turns) if block.writing.sink.ordered else None
            yield block

    def _blocks(self) -> Iterator[_Block]:
        """Yields the blocks of all files in order, and creates each file's sink when it gets there."""
        for file in self._files:
            writing = _Writing(file, self._create(file.name, file.size), file.size)
            self._writings.append(writing)
            writing.sink.draw_on(self._upload_memory)
            if file.header:
                writing.needs_header = writing.sink.allow_rewrite(segment_size(file.segments[0]))
                if not writing.needs_header:
                    header = file.header(self._checksums_of(file))
                    writing.file = file._replace(segments=[header, *file.segments[1:]], checksum_block=None)
            start, batches = 0, batched(self._slices(file), lambda slice_: slice_.size, self._reader.budget.block)
            for slices in batches if file.size else [[]]:
                yield _Block(writing, start, size := sum(slice_.size for slice_ in slices), slices)
                start += size

    def _checksums_of(self, file: OutputFile) -> FileChecksums:
        """Computes a file's checksums in a pass that writes nothing, for a sink that cannot rewrite its header."""
        with watched(None):
            return write_files([file._replace(header=None)], lambda *_: _Nowhere(), self._reader, lambda: None)[
                file.name
            ]

    def _slices(self, file: OutputFile) -> Iterator[_Slice]:
        for index, segment in enumerate(file.segments):
            if isinstance(segment, Tensor):
                start = 0
                for plan in blocks(segment, segment.box, self._reader.budget):
                    yield _Slice(index, start, size := plan.nbytes, plan)
                    start += size
            elif size := segment_size(segment):
                yield _Slice(index, 0, size, None)

    def _do(self, block: _Block) -> None:
        """Fills and writes one block. One that lies in this process's memory already is written from there."""
        plan = block.slices[0].plan if len(block.slices) == 1 else None
        if plan and (array := self._reader.in_place(plan)) is not None:
            self._put(block, bytes_of(array))
            return
        with self._reader.buffer(block.size) as data:
            self._fill(block, data)
            self._put(block, data)

    def _fill(self, block: _Block, data: memoryview) -> None:
        jobs = []
        for slice_, _, out in block.cut(data):
            if slice_.plan:
                jobs.append((slice_.plan, out))
            elif not isinstance(segment := block.writing.file.segments[slice_.segment], Tensor | Trailer):
                out[:] = segment
        with_prefetch(self._reader.budget, jobs, self._reader.fill)

    def _put(self, block: _Block, data: memoryview) -> None:
        """Checksums a filled block, and writes it in its turn."""
        writing, ranges, trailers = block.writing, [], []
        with self._reader.stages.compute:
            for slice_, at, out in block.cut(data):
                if slice_.plan and (length := writing.file.checksum_block):
                    ranges += [(slice_.segment, number, crc) for number, crc in range_crcs(slice_.start, out, length)]
                elif isinstance(segment := writing.file.segments[slice_.segment], Trailer):
                    trailers.append((at, segment))
        with self._turn:
            if writing.sink.ordered:
                self._turn.wait_for(lambda: self._aborted or self._turns_taken == block.turn)
                if self._aborted:
                    raise _Aborted
            for index, number, crc in ranges:
                writing.ranges.setdefault(index, {}).setdefault(number, []).append(crc)
        for at, trailer in trailers:
            if writing.sink.ordered:
                data[at : at + trailer.size] = trailer.build(writing.finished_checksums())
            else:
                writing.trailers.append((block.start + at, trailer))
        with self._reader.stages.write:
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

    def _commit(self, writing: _Writing) -> None:
        """Writes a file's outstanding trailers and its final header, and commits it."""
        checksums = writing.finished_checksums()
        for at, trailer in writing.trailers:
            writing.sink.write(at, trailer.build(checksums))
        if writing.needs_header and writing.file.header:
            writing.sink.write(0, writing.file.header(checksums))
        writing.sink.commit()
        if self._committed:
            self._committed(writing.file, checksums)

    def _abort(self) -> None:
        """Wakes the threads that wait for a turn or for upload memory, after another has failed."""
        self._upload_memory.close()
        with self._turn:
            self._aborted = True
            self._turn.notify_all()
