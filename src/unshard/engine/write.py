"""Writing files whose tensors are streamed from their sources.

A file is cut into jobs: runs of about one block, each of a part of a large tensor or of many small segments. A thread
fills its buffer with a job's bytes and writes it at the job's offset, so memory is one block per thread. Where the
sink needs its bytes in order, threads still read at the same time, and take turns to write. The turns run on
from file to file, so only one upload is ever filling a part, and none can wait for memory that a later one holds.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from unshard.catalog import Box, Tensor
from unshard.catalog.output import FileChecksums, OutputFile, Trailer, segment_size
from unshard.engine.checksums import Run, checksum_runs, joined
from unshard.engine.progress import Meter
from unshard.engine.read import Reader
from unshard.engine.strided import as_bytes
from unshard.storage import Sink
from unshard.storage.buffers import mapped
from unshard.storage.threads import Allowance, run

Committed = Callable[[OutputFile, FileChecksums], None]
# A job's bytes; their CRCs, by segment and checksum block; and the trailers that are still to be put in.
_Filled = tuple[memoryview, list[tuple[int, int, Run]], list[tuple[int, Trailer]]]


class _Aborted(Exception):
    """Another thread failed while this one waited for its turn."""


@dataclass(eq=False)
class _Writing:
    file: OutputFile
    sink: Sink
    unwritten: int
    runs: dict[int, dict[int, list[Run]]] = field(default_factory=dict)  # by segment and checksum block
    checksums: dict[int, list[int]] = field(default_factory=dict)
    trailers: list[tuple[int, Trailer]] = field(default_factory=list)

    def settle(self) -> FileChecksums:
        """The checksums of the tensors that are complete."""
        for index in list(self.runs):
            tensor, blocks = self.file.segments[index], self.runs[index]
            runs = [run for number in sorted(blocks) for run in joined(blocks[number])]
            if sum(end - start for start, end, _ in runs) == segment_size(tensor):
                self.checksums[index] = [crc for *_, crc in runs]
                del self.runs[index]
        return self.checksums


@dataclass(eq=False)
class _Job:
    writing: _Writing
    start: int
    size: int = 0
    turn: int | None = None  # among the jobs for ordered sinks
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


def _checksum_runs(file: OutputFile, index: int, start: int, data: memoryview) -> list[tuple[int, int, Run]]:
    found = checksum_runs(start, data, file.checksum_block) if file.checksum_block else ()
    return [(index, number, checksum_run) for number, checksum_run in found]


class _Writer:
    def __init__(
        self,
        files: Sequence[OutputFile],
        create: Callable[[str, int], Sink],
        reader: Reader,
        committed: Committed | None,
    ) -> None:
        self._files, self._create, self._reader, self._committed = files, create, reader, committed
        self._allowance = Allowance(reader.budget.uploads)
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
            run(self._in_turns(self._jobs()), self._do, threads, self._abort)
            finish()
            for writing in self._writings[-1:]:
                self._commit(writing)
        finally:
            for writing in self._writings:
                writing.sink.discard()
        return {writing.file.name: writing.checksums for writing in self._writings}

    @staticmethod
    def _in_turns(jobs: Iterator[_Job]) -> Iterator[_Job]:
        turns = count()
        for job in jobs:
            job.turn = next(turns) if job.writing.sink.ordered else None
            yield job

    def _jobs(self) -> Iterator[_Job]:
        block = self._reader.budget.block
        for file in self._files:
            writing = _Writing(file, self._create(file.name, file.size), file.size)
            self._writings.append(writing)
            writing.sink.draw_on(self._allowance)
            job = _Job(writing, 0)
            for part in self._parts(file):
                if job.parts and job.size + part[2] > block:
                    yield job
                    job = _Job(writing, job.start + job.size)
                job.parts.append(part)
                job.size += part[2]
            yield job

    def _parts(self, file: OutputFile) -> Iterator[tuple[int, int, int, Box | None]]:
        for index, segment in enumerate(file.segments):
            if isinstance(segment, Tensor):
                start = 0
                for box in segment.box.blocks(self._reader.block_elements(segment)):
                    size = box.size * segment.dtype.itemsize
                    yield index, start, size, box
                    start += size
            elif size := segment_size(segment):
                yield index, 0, size, None

    def _do(self, job: _Job) -> None:
        writing = job.writing
        data, runs, trailers = self._borrow(job) or self._fill(job)
        with self._turn:
            if writing.sink.ordered:
                self._turn.wait_for(lambda: self._aborted or self._turns_taken == job.turn)
                if self._aborted:
                    raise _Aborted
            for index, number, checksum_run in runs:
                writing.runs.setdefault(index, {}).setdefault(number, []).append(checksum_run)
        for at, trailer in trailers:
            if writing.sink.ordered:
                data[at : at + trailer.size] = trailer.build(writing.settle())
            else:
                writing.trailers.append((job.start + at, trailer))
        writing.sink.write(job.start, data)
        self._meter.advance(job.size)
        with self._turn:
            self._turns_taken += writing.sink.ordered
            writing.unwritten -= job.size
            complete = not writing.unwritten
            self._turn.notify_all()
        if complete and writing.file is not self._files[-1]:
            self._commit(writing)

    def _borrow(self, job: _Job) -> _Filled | None:
        if len(job.parts) != 1:
            return None
        file, (index, start, _, box) = job.writing.file, job.parts[0]
        tensor = file.segments[index]
        if not (box and isinstance(tensor, Tensor)) or (array := self._reader.borrowed(tensor, box)) is None:
            return None
        data = as_bytes(array)
        return data, _checksum_runs(file, index, start, data), []

    def _fill(self, job: _Job) -> _Filled:
        buffer = getattr(self._buffers, "buffer", None)
        if buffer is None or len(buffer) < job.size:
            buffer = self._buffers.buffer = memoryview(mapped(max(job.size, self._reader.budget.block)))
        file, data, at = job.writing.file, buffer[: job.size], 0
        runs: list[tuple[int, int, Run]] = []
        regions, trailers = [], []

        def read(place: tuple[int, int, memoryview], tensor: Tensor, box: Box) -> None:
            index, start, out = place
            self._reader.read_bytes(tensor, box, out)
            runs.extend(_checksum_runs(file, index, start, out))

        for index, start, size, box in job.parts:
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
        return data, runs, trailers

    def _commit(self, writing: _Writing) -> None:
        checksums = writing.settle()
        for at, trailer in writing.trailers:
            writing.sink.write(at, trailer.build(checksums))
        writing.sink.commit()
        if self._committed:
            self._committed(writing.file, checksums)

    def _abort(self) -> None:
        self._allowance.close()
        with self._turn:
            self._aborted = True
            self._turn.notify_all()
