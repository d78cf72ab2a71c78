"""Reading any region of any tensor, whatever its pieces are."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import mul
from typing import NamedTuple, TypeVar

from unshard.catalog import Array, Box, Deferred, Held, Source, Stored, Tensor, dense_strides
from unshard.catalog.box import is_dense
from unshard.catalog.coverage import Prover
from unshard.catalog.tensor import Readable
from unshard.engine.budget import Budget
from unshard.engine.checksums import Ledger, Tally
from unshard.engine.prefetch import with_prefetch
from unshard.engine.strided import read_run, read_stored
from unshard.errors import UnshardError
from unshard.messages import listed
from unshard.notices import notice
from unshard.storage.threads import run

T = TypeVar("T")
Fetch = Callable[[Held, Box, Array], None]
Lend = Callable[[Held], "Array | None"]  # the memory itself, where this process has it
_SMALL_PIECE = 32 << 10
_CHECKED_AT_ONCE = 512 << 10


class Findings(NamedTuple):
    """What a reader would have left to do in `finish`, as plain data."""

    tallies: list[Tally]
    mentions: dict[str, list[str]]


class Reader:
    """One pass over some tensors, from any number of threads. What it read is trustworthy only after `finish`."""

    def __init__(self, budget: Budget, fetch: Fetch | None = None, lend: Lend | None = None) -> None:
        self.budget = budget
        self.ledger = Ledger()
        self._fetch, self._lend = fetch, lend
        self._prover = Prover()
        self._mentions: dict[str, dict[str, None]] = {}

    def prove(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Comes before any read: a gap would otherwise be uninitialised memory."""
        for name, tensor in tensors:
            self._prover.prove(name, tensor)

    def read(self, tensor: Tensor, box: Box, out: "Array | None" = None) -> Array:
        """`out` has the shape of `box` and the raw dtype, and may be strided."""
        if out is None:
            import numpy

            out = numpy.empty(box.shape, tensor.dtype.raw)
        for piece, overlap in tensor.overlapping(box):
            self._read_source(piece.source, tensor, overlap.within(piece.box), out[overlap.within(box).slices])
        return out

    def read_bytes(self, tensor: Tensor, box: Box, data: memoryview) -> None:
        """In row-major order. Plain copies go without numpy, whose import takes as long as copying 400 MB."""
        width, strides, out = tensor.dtype.itemsize, dense_strides(box.shape), None
        for (place, source), overlap in tensor.overlapping(box):
            source = source.locate() if isinstance(source, Deferred) else source
            region, target = overlap.within(place), overlap.within(box)
            if isinstance(source, Stored) and is_dense(region.shape, strides):
                start = sum(map(mul, target.offset, strides)) * width
                if read_run(source, width, region, data[start : start + region.size * width], self.ledger):
                    continue
            if out is None:
                import numpy

                out = numpy.frombuffer(data, tensor.dtype.raw).reshape(box.shape)
            self._read_source(source, tensor, region, out[target.slices])

    def borrowed(self, tensor: Tensor, box: Box) -> "Array | None":
        """The region without a copy, if it lies in one run of this process's memory."""
        if self._lend is None:
            return None
        piece, overlap = next(tensor.overlapping(box))
        array = self._lend(piece.source) if isinstance(piece.source, Held) and overlap == box else None
        region = None if array is None else array[box.within(piece.box).slices]
        return region if region is not None and region.flags.c_contiguous else None

    def _read_source(self, source: Source, tensor: Tensor, box: Box, out: Array) -> None:
        if isinstance(source, Stored):
            read_stored(source, tensor.dtype, box, out, self.ledger)
        elif isinstance(source, Held):
            assert self._fetch is not None
            self._fetch(source, box, out)
        elif isinstance(source, Deferred):
            read_stored(source.locate(), tensor.dtype, box, out, self.ledger)
        else:
            source.evaluate(box, out, self)

    def visit(self, regions: Sequence[tuple[T, Tensor, Box]], work: Callable[[T, Tensor, Box], None]) -> None:
        """Calls `work`, which is to read the region, for each in turn. What is remote is fetched together first."""
        if self.budget.remote:
            with_prefetch(regions, work, 2 * self.budget.block + self.budget.block // 4)
        else:
            for region in regions:
                work(*region)

    def block_elements(self, tensor: Tensor) -> int:
        """How much of this tensor to read at a time."""
        block = self.budget.block
        if tensor.nbytes > block and tensor.pieces and tensor.pieces[0].box.shape[1:] != tensor.shape[1:]:
            # Each block takes a read from every column shard, so it grows with their number.
            across = prod(tensor.shape[1:]) // max(prod(tensor.pieces[0].box.shape[1:]), 1)
            block = min(min(max(across // 2, 1), 4) * block, self.budget.large_block)
        elif tensor.nbytes > 16 * block:
            source = next(tensor.sources(), None)
            stored = source.locate() if isinstance(source, Deferred) else source
            if isinstance(stored, Stored) and stored.strides and stored.strides[0] < max(stored.strides):
                block = self.budget.large_block
        return block // tensor.dtype.itemsize

    def threads_for(self, nbytes: int, pieces: int) -> int:
        """Threads that each read a few kilobytes at a time only take the GIL from each other."""
        worthwhile = nbytes > self.budget.block and (self.budget.remote or nbytes > pieces * _SMALL_PIECE)
        return self.budget.threads if worthwhile else 1

    def mention(self, message: str, name: str) -> None:
        self._mentions.setdefault(message, {})[name] = None

    def complete(self, most: int | None = None) -> None:
        """Reads the rest of each checksum block that was read in part, where that rest is at most `most` bytes."""
        step = self.budget.block if self.budget.remote else min(self.budget.block, _CHECKED_AT_ONCE)
        ranges = list(self.ledger.unread(most, step))
        run(ranges, lambda unread: self.ledger.read(*unread), min(self.budget.threads, len(ranges)))

    def findings(self, files: Sequence[Readable]) -> Findings:
        """So far. A reader of the same `files`, on another rank or in a later attempt, can `absorb` them."""
        mentions = {message: list(names) for message, names in list(self._mentions.items())}
        return Findings(self.ledger.tallies(files), mentions)

    def absorb(self, findings: Findings, files: Sequence[Readable]) -> None:
        self.ledger.absorb(findings.tallies, files)
        for message, names in findings.mentions.items():
            for name in names:
                self.mention(message, name)

    def finish(self, most: int | None = None) -> None:
        self.complete(most)
        if unproven := sorted({str(span.file) for span, _ in self.ledger.open}):
            notice(
                f"Checksums in {listed(unproven, 2)} cover more than the slices that were read, and were not checked. "
                "`unshard verify` checks them."
            )
        for message, names in self._mentions.items():
            notice(message.format(listed(sorted(names))))

    def read_whole(self, name: str, tensor: Tensor) -> Array:
        """For small tensors that a reader must look at, such as a step count."""
        if tensor.nbytes > 1 << 24:
            raise UnshardError(f"{name!r} should be a few numbers, and is {tensor}.")
        self.prove([(name, tensor)])
        array = self.read(tensor, tensor.box)
        self.complete(1 << 24)
        return array.view(tensor.dtype.numpy)
