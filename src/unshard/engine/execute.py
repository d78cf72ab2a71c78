"""Running a plan into this process's memory."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Array, Box, Deferred, DType, Held, Place, Stored, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.tensor import Readable
from unshard.engine.budget import Budget
from unshard.engine.checksums import OpenBlock, Verifier
from unshard.engine.plan import Compute, Plan, Transfer, Transfers, lower
from unshard.engine.stages import Stages
from unshard.engine.strided import bytes_of, is_run, read_run, read_stored
from unshard.errors import UnsupportedError
from unshard.messages import listed, notice
from unshard.storage.buffers import mapped
from unshard.storage.threads import run

_SMALL_PIECE = 32 << 10
_FETCHED_PIECE = 256 << 10
_CHECKED_AT_ONCE = 512 << 10


class Memory(Protocol):
    """The tensors that `Held` sources stand for, on this rank and on the others. Arrays have the raw dtype."""

    def lend(self, held: Held) -> "Array | None":
        """Returns the whole tensor's own memory, if this process can reach it as an array."""

    def buffer(self, size: int) -> AbstractContextManager[memoryview] | None:
        """Lends memory that `read` fills faster than any other, if there is such."""

    def read(self, transfers: Sequence[tuple[Transfer, Array]]) -> None:
        """Runs the transfers together, each into its array."""

    def write(self, held: Held, box: Box, data: Array) -> None:
        """Writes `data` into `box` of a rank's tensor."""


class PendingChecks(NamedTuple):
    """What a reader would have left to do in `finish`, as plain data."""

    open_blocks: list[OpenBlock]
    mentions: dict[str, list[str]]
    errors: Mapping[str, Sequence[float]] = {}  # as in `Inputs.note_error`


class Reader:
    """Runs plans for one pass over some tensors, on any number of threads. Trust what it read only after `finish`."""

    def __init__(self, budget: Budget, memory: Memory | None = None, earlier: Verifier | None = None) -> None:
        self.budget = budget
        self.verifier = Verifier(earlier)
        self.stages = Stages.of(budget)
        self.memory = memory
        self._buffers = threading.local()
        self._prover = Prover()
        self._mentions: dict[str, dict[str, None]] = {}
        self._errors: dict[str, tuple[float, float]] = {}
        self._lock = threading.Lock()

    def prove(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Proves that pieces cover each tensor exactly. Call it before any read, or a gap is uninitialised memory."""
        for name, tensor in tensors:
            self._prover.prove(name, tensor)

    def read(self, tensor: Tensor, box: Box) -> Array:
        """Reads a region that is no larger than a block, and returns it in the raw dtype."""
        return self.run(lower(tensor, box))

    def run(self, plan: Plan, out: "Array | None" = None) -> Array:
        """Runs a plan and returns its elements in the raw dtype: in `out`, which may be strided, or in a new array."""
        if out is not None and out.flags.c_contiguous:
            self.fill([(plan, bytes_of(out))])
            return out
        import numpy

        dense = self.run(plan, numpy.empty(plan.box.shape, plan.dtype.raw))
        if out is None:
            return dense
        out[...] = dense
        return out

    def fill(self, jobs: Iterable[tuple[Plan, memoryview]]) -> None:
        """Runs each plan into its buffer: first all transfers, and then all computations."""
        from_ranks, computes = [], []
        with self.stages.read:
            for plan, data in jobs:
                for task in plan.tasks:
                    if isinstance(task, Compute):
                        computes.append((task, data))
                    elif isinstance(task, Transfers):
                        self._from_small_pieces(task, data)
                    elif isinstance(task.source, Held):
                        from_ranks.append((task, _array_at(data, task.target, task.dtype)))
                    else:
                        self._from_file(task, data)
            if from_ranks:
                assert self.memory is not None
                self.memory.read(from_ranks)
        for task, data in computes:
            with self.stages.compute:
                task.operation.evaluate(task.box, _array_at(data, task.target, task.dtype), _Inputs(self, task.inputs))

    def _from_file(self, transfer: Transfer, data: memoryview) -> None:
        """Runs one transfer from a file into `data`.

        Plain copies go without numpy, whose import takes as long as copying 400 MB.
        """
        source, box, dtype, target, _ = transfer
        stored = source.locate() if isinstance(source, Deferred) else source
        assert isinstance(stored, Stored)
        if target.is_dense and is_run(stored, box):
            start = target.start * dtype.itemsize
            read_run(stored, dtype.itemsize, box, data[start : start + transfer.nbytes], self.verifier)
        else:
            read_stored(stored, dtype, box, _array_at(data, target, dtype), self.verifier)

    def _from_small_pieces(self, transfers: Transfers, data: memoryview) -> None:
        """Copies many small pieces into `data`. One that fails its checksum is read again alone, which reports it."""
        width, fetch = transfers.dtype.itemsize, transfers.pieces.fetch
        target, most = data[transfers.start * width :], _FETCHED_PIECE // width
        for number, first, end in transfers.runs:
            if end - first <= most and (fetched := fetch(number)) and crc32(fetched[0]) == fetched[1]:
                target[first * width : end * width] = fetched[0]
            else:
                self._from_file(transfers.one(number, first), data)

    def in_place(self, plan: Plan) -> "Array | None":
        """Returns what a plan would copy, if that lies in one run of this process's memory already."""
        task = plan.tasks[0] if len(plan.tasks) == 1 else None
        if not (self.memory and isinstance(task, Transfer) and isinstance(task.source, Held)) or task.cast is not None:
            return None
        if not task.target.is_dense or (array := self.memory.lend(task.source)) is None:
            return None
        region = array[task.box.slices]
        return region.reshape(plan.box.shape) if region.flags.c_contiguous else None

    def buffer(self, size: int) -> AbstractContextManager[memoryview]:
        """Lends this thread memory for one batch of plans."""
        if self.memory and (lease := self.memory.buffer(size)):
            return lease
        buffer = getattr(self._buffers, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers.buffer = memoryview(mapped(max(size, self.budget.block)))
        return nullcontext(buffer[:size])

    def threads_for(self, nbytes: int, pieces: int) -> int:
        """Returns how many threads should read `nbytes` in so many pieces.

        Small local pieces get one, since threads that each read a few kilobytes only take the GIL from each other.
        """
        worthwhile = nbytes > self.budget.block and (self.budget.remote or nbytes > pieces * _SMALL_PIECE)
        return self.budget.threads if worthwhile else 1

    def mention(self, message: str, name: str) -> None:
        """Records a notice about a tensor for `finish`, as in `Inputs.mention`."""
        self._mentions.setdefault(message, {})[name] = None

    def note_error(self, name: str, error: float, total: float) -> None:
        """Adds to a tensor's quantization error for `finish`, as in `Inputs.note_error`."""
        with self._lock:
            before = self._errors.get(name, (0, 0))
            self._errors[name] = before[0] + error, before[1] + total

    def complete(self, most: int | None = None) -> None:
        """Reads the rest of each checksum block that was partly read, where that rest is at most `most` bytes."""
        read_size = self.budget.block if self.budget.remote else min(self.budget.block, _CHECKED_AT_ONCE)
        ranges = list(self.verifier.unread(most, read_size))
        run(ranges, lambda unread: self.verifier.read(*unread), min(self.budget.threads, len(ranges)))

    def pending_checks(self, files: Sequence[Readable]) -> PendingChecks:
        """Returns the checks and notices left for `finish`. Another reader of the same `files` can `absorb` them."""
        mentions = {message: list(names) for message, names in list(self._mentions.items())}
        return PendingChecks(self.verifier.open_blocks(files), mentions, dict(self._errors))

    def absorb(self, pending_checks: PendingChecks, files: Sequence[Readable]) -> None:
        """Takes over the checks and notices that another reader of the same `files` left."""
        self.verifier.absorb(pending_checks.open_blocks, files)
        for message, names in pending_checks.mentions.items():
            for name in names:
                self.mention(message, name)
        for name, sums in pending_checks.errors.items():
            self.note_error(name, *sums)

    def finish(self, most: int | None = None) -> None:
        """Checks the partly read checksum blocks, as `complete` does, and gives the notices that were collected."""
        self.complete(most)
        for message, names in self._mentions.items():
            notice(message.format(listed(sorted(names))))
        if errors := {name: (error / (total or 1)) ** 0.5 for name, (error, total) in sorted(self._errors.items())}:
            worst = max(errors, key=errors.__getitem__)
            notice(f"The largest relative error of a quantized weight is {errors[worst]:.3g}, in {worst!r}.")

    def read_whole(self, name: str, tensor: Tensor) -> Array:
        """Reads a small tensor that a format must look at, such as a task count."""
        if tensor.nbytes > 1 << 24:
            raise UnsupportedError(f"{name!r} should be a few numbers, and is {tensor}.")
        self.prove([(name, tensor)])
        array = self.read(tensor, tensor.box)
        self.complete(1 << 24)
        return array.view(tensor.dtype.numpy)


def _array_at(data: memoryview, place: Place, dtype: DType) -> Array:
    """Returns a place in the buffer `data` as an array in the raw dtype, without a copy."""
    import numpy

    width = dtype.itemsize
    return numpy.ndarray(
        place.shape, dtype.raw, data, place.start * width, [stride * width for stride in place.strides]
    )


class _Inputs(NamedTuple):
    """The `Inputs` of one computation. While it reads, the thread gives up its turn in the compute stage."""

    reader: Reader
    plans: list[Plan]

    def read(self, index: int, out: "Array | None" = None) -> Array:
        computing = self.reader.stages.compute
        computing.leave()
        try:
            return self.reader.run(self.plans[index], out)
        finally:
            computing.enter()

    def numbers(self, index: int) -> Array:
        return self.read(index).view(self.plans[index].dtype.numpy)

    def mention(self, message: str, name: str) -> None:
        self.reader.mention(message, name)

    def note_error(self, name: str, error: float, total: float) -> None:
        self.reader.note_error(name, error, total)
