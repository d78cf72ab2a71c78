"""Reading any region of any tensor, whatever its pieces are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap, takewhile
from operator import mul
from typing import NamedTuple, Protocol, TypeVar

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Array, Box, Deferred, Held, Operation, Piece, PieceSource, Region, Stored, Tensor
from unshard.catalog.box import dense_strides, is_dense
from unshard.catalog.coverage import Prover
from unshard.catalog.tensor import MOST_TILE_BYTES, FilePieces, Readable, TileReader
from unshard.engine.budget import Budget
from unshard.engine.checksums import OpenBlock, Verifier
from unshard.engine.cursor import cursor, local_ranges
from unshard.engine.prefetch import with_prefetch
from unshard.engine.strided import bytes_of, read_run, read_stored
from unshard.errors import UnsupportedError
from unshard.messages import listed, notice
from unshard.storage.threads import run

T = TypeVar("T")
_SMALL_PIECE = 32 << 10
_FETCHED_PIECE = 128 << 10  # up to here, one more copy costs less than making and locating a piece
_CACHED_TILE_BYTES = 384 << 10  # three fit a core's own cache; smaller ones spend their gain on the GIL
_CHECKED_AT_ONCE = 512 << 10


class Memory(Protocol):
    """The tensors that `Held` sources stand for, on this rank and on the others. Arrays have the raw dtype."""

    def lend(self, held: Held) -> "Array | None":
        """Returns the whole tensor's own memory, if this process can reach it as an array."""

    def read(self, held: Held, box: Box, out: Array) -> None: ...

    def write(self, held: Held, box: Box, data: Array) -> None: ...


class PendingChecks(NamedTuple):
    """What a reader would have left to do in `finish`, as plain data."""

    open_blocks: list[OpenBlock]
    mentions: dict[str, list[str]]


class Reader:
    """One pass over some tensors, from any number of threads. What it read is trustworthy only after `finish`."""

    def __init__(self, budget: Budget, memory: Memory | None = None, earlier: Verifier | None = None) -> None:
        self.budget = budget
        self.verifier = Verifier(earlier)
        self._memory = memory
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
        can_fetch = _has_small_pieces(tensor) and out.size and out.flags.c_contiguous
        for piece, overlap in _fetch(tensor, box, bytes_of(out)) if can_fetch else tensor.overlapping(box):
            self._read_source(piece.source, tensor, overlap.within(piece.box), out[overlap.within(box).slices])
        return out

    def read_bytes(self, tensor: Tensor, box: Box, data: memoryview) -> None:
        """Reads in row-major order. Plain copies go without numpy, whose import takes as long as copying 400 MB."""
        width, out = tensor.dtype.itemsize, None
        rest = _fetch(tensor, box, data) if _has_small_pieces(tensor) else tensor.overlapping(box)
        for (place, source), overlap in rest:
            source = source.locate() if isinstance(source, Deferred) else source
            region, target, strides = overlap.within(place), overlap.within(box), dense_strides(box.shape)
            if is_dense(region.shape, strides):
                start = sum(map(mul, target.offset, strides)) * width
                if self._copy_bytes(source, width, region, data[start : start + region.size * width]):
                    continue
            if out is None:
                import numpy

                out = numpy.frombuffer(data, tensor.dtype.raw).reshape(box.shape)
            self._read_source(source, tensor, region, out[target.slices])

    def _copy_bytes(self, source: PieceSource, width: int, box: Box, data: memoryview) -> bool:
        """Reads the region if it is made of runs of bytes, and says whether it is."""
        if isinstance(source, Stored):
            return read_run(source, width, box, data, self.verifier)
        if not isinstance(source, Operation) or not source.only_joins(box := box.from_corner(source.corner)):
            return False
        for tensor, part in source.needs(box):
            self.read_bytes(tensor, part, data[: part.size * width])
            data = data[part.size * width :]
        return True

    def borrow(self, tensor: Tensor, box: Box) -> "Array | None":
        """Returns the region without a copy, if it lies in one run of this process's memory."""
        if self._memory is None:
            return None
        (place, source), overlap = next(tensor.overlapping(box))
        if not isinstance(source, Held) or overlap != box or (array := self._memory.lend(source)) is None:
            return None
        region = array[box.within(place).from_corner(source.corner).slices]
        return region.reshape(box.shape) if region.flags.c_contiguous else None

    def _read_source(self, source: PieceSource, tensor: Tensor, box: Box, out: Array) -> None:
        if isinstance(source, Stored | Deferred):
            read_stored(
                source if isinstance(source, Stored) else source.locate(), tensor.dtype, box, out, self.verifier
            )
            return
        box = box.from_corner(source.corner)
        out = out[(None,) * (len(box.shape) - out.ndim) + (...,)]
        if isinstance(source, Held):
            assert self._memory is not None
            self._memory.read(source, box, out)
        else:
            source.evaluate(box, out, _Inputs(self, source.needs(box)))

    def visit(self, regions: Sequence[tuple[T, Tensor, Box]], work: Callable[[T, Tensor, Box], None]) -> None:
        """Calls `work`, which is to read the region, for each in turn. What is remote is fetched together first."""
        if self.budget.remote:
            with_prefetch(regions, work, 2 * self.budget.block + self.budget.block // 4)
        else:
            for region in regions:
                work(*region)

    def threads_for(self, nbytes: int, pieces: int) -> int:
        """Threads that each read a few kilobytes at a time only take the GIL from each other."""
        worthwhile = nbytes > self.budget.block and (self.budget.remote or nbytes > pieces * _SMALL_PIECE)
        return self.budget.threads if worthwhile else 1

    def mention(self, message: str, name: str) -> None:
        self._mentions.setdefault(message, {})[name] = None

    def complete(self, most: int | None = None) -> None:
        """Reads the rest of each checksum block that was read in part, where that rest is at most `most` bytes."""
        step = self.budget.block if self.budget.remote else min(self.budget.block, _CHECKED_AT_ONCE)
        ranges = list(self.verifier.unread(most, step))
        run(ranges, lambda unread: self.verifier.read(*unread), min(self.budget.threads, len(ranges)))

    def pending_checks(self, files: Sequence[Readable]) -> PendingChecks:
        """Returns what is open so far. A reader of the same `files`, on another rank or later, can `absorb` it."""
        mentions = {message: list(names) for message, names in list(self._mentions.items())}
        return PendingChecks(self.verifier.open_blocks(files), mentions)

    def absorb(self, pending_checks: PendingChecks, files: Sequence[Readable]) -> None:
        self.verifier.absorb(pending_checks.open_blocks, files)
        for message, names in pending_checks.mentions.items():
            for name in names:
                self.mention(message, name)

    def finish(self, most: int | None = None) -> None:
        self.complete(most)
        for message, names in self._mentions.items():
            notice(message.format(listed(sorted(names))))

    def read_whole(self, name: str, tensor: Tensor) -> Array:
        """Reads a small tensor that a format must look at, such as a step count."""
        if tensor.nbytes > 1 << 24:
            raise UnsupportedError(f"{name!r} should be a few numbers, and is {tensor}.")
        self.prove([(name, tensor)])
        array = self.read(tensor, tensor.box)
        self.complete(1 << 24)
        return array.view(tensor.dtype.numpy)


def _has_small_pieces(tensor: Tensor) -> bool:
    return isinstance(tensor.pieces, FilePieces) and tensor.nbytes <= len(tensor.pieces) * _FETCHED_PIECE


def _fetch(tensor: Tensor, box: Box, data: memoryview) -> Iterator[tuple[Piece, Box]]:
    """Puts the pieces that can be fetched whole in `data`, and gives the others as `Tensor.overlapping` does.

    One that fails its checksum is among the others, and is reported when it is read as they are.
    """
    pieces, width = tensor.pieces, tensor.dtype.itemsize
    assert isinstance(pieces, FilePieces)
    (whole, others), fetch, most = pieces.tiling.runs(box), pieces.fetch, 2 * _FETCHED_PIECE // width
    for number, start, end in whole:
        if end - start <= most and (fetched := fetch(number)) and crc32(fetched[0]) == fetched[1]:
            data[start * width : end * width] = fetched[0]
        else:
            piece = pieces[number]
            yield piece, piece.box
    for piece in map(pieces.__getitem__, others):
        if overlap := piece.box.overlap(box):
            yield piece, overlap


class _Inputs(NamedTuple):
    reader: Reader
    regions: list[Region]

    def read(self, index: int, out: "Array | None" = None) -> Array:
        return self.reader.read(*self.regions[index], out)

    def numbers(self, index: int) -> Array:
        return self.read(index).view(self.regions[index].tensor.dtype.numpy)

    def in_tiles(self, out: Array, itemsize: int) -> tuple[list[Array], list[TileReader]]:
        step = _CACHED_TILE_BYTES // itemsize
        if out.size > step and out.flags.c_contiguous and not any(_has_small_pieces(t) for t, _ in self.regions):
            ranges = list(takewhile(bool, starmap(local_ranges, self.regions)))
            if len(ranges) == len(self.regions):
                flat = out.reshape(-1)
                tiles = [flat[start : start + step] for start in range(0, out.size, step)]
                return tiles, [cursor(own, self.reader.verifier) for own in ranges]
        most = MOST_TILE_BYTES // itemsize
        readers: list[TileReader] = [partial(self._read_next, tensor, box.blocks(most)) for tensor, box in self.regions]
        return [out[box.slices] for box in Box.whole(out.shape).blocks(most)], readers

    def _read_next(self, tensor: Tensor, boxes: Iterator[Box], out: Array) -> None:
        self.reader.read(tensor, box := next(boxes), out.view(tensor.dtype.raw).reshape(box.shape))

    def mention(self, message: str, name: str) -> None:
        self.reader.mention(message, name)
