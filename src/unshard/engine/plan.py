"""Lowering a region of a tensor to a plan: plain data that says which bytes go where, and what is computed from them.

This is the only place that follows a tensor's pieces. It reads nothing, and lowers a block only when that is wanted.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import NamedTuple, TypeAlias, TypeVar

from unshard.catalog import Box, Computation, Deferred, DType, Held, Move, Piece, Place, Stored, Tensor
from unshard.catalog.operations.arithmetic import Cast
from unshard.catalog.operations.moves import Crop
from unshard.catalog.tensor import FilePieces
from unshard.engine.budget import Budget

T = TypeVar("T")
_LEAST_BLOCK = 64 << 10  # some scratch memory, such as a LoRA factor, does not shrink with the block
_SMALL_PIECE = 128 << 10  # up to here, one more copy costs less than making and locating a piece


class Transfer(NamedTuple):
    """Copies a region of a file's or a rank's tensor."""

    source: Stored | Deferred | Held
    box: Box  # in the source
    dtype: DType  # of what arrives
    target: Place
    cast: str | None = None  # the tensor's name, if its rank narrows it before it travels

    @property
    def nbytes(self) -> int:
        return self.box.size * self.dtype.itemsize


class Transfers(NamedTuple):
    """Copies many small pieces in files, each whole. A large job has millions, so they stay columns."""

    pieces: FilePieces
    dtype: DType
    start: int
    runs: list[tuple[int, int, int]]  # each piece's number, and its first and its end element, counted from `start`

    def one(self, number: int, first: int) -> Transfer:
        """Returns the transfer of piece `number` alone, whose first element goes to `first`, counted from `start`."""
        shape = self.pieces.tiling.boxes[number].shape
        target = Place.dense(shape)._replace(start=self.start + first)
        return Transfer(self.pieces.source(number), Box.whole(shape), self.dtype, target)


class Compute(NamedTuple):
    """Evaluates a box of a computation into a place in the buffer."""

    operation: Computation
    box: Box
    dtype: DType
    target: Place
    inputs: "list[Plan]"  # each is run when the operation asks for it, into memory of its own


Task: TypeAlias = Transfer | Transfers | Compute


class Plan(NamedTuple):
    """Fills a buffer with a region's elements in row-major order. Its tasks can run in any order."""

    box: Box
    dtype: DType
    tasks: list[Task]

    @property
    def nbytes(self) -> int:
        return self.box.size * self.dtype.itemsize

    @property
    def scratch(self) -> int:
        """The most bytes that it holds at a time, beside the buffer."""
        computes = (task for task in self.tasks if type(task) is Compute)
        needs = (c.operation.scratch(c.box) + max((plan.scratch for plan in c.inputs), default=0) for c in computes)
        return max(needs, default=0)

    def transfers(self) -> Iterator[Transfer]:
        """Yields every transfer of the plan, including those for the inputs of its computations."""
        for task in self.tasks:
            if isinstance(task, Transfer):
                yield task
            elif isinstance(task, Transfers):
                yield from (task.one(number, first) for number, first, _ in task.runs)
            else:
                for plan in task.inputs:
                    yield from plan.transfers()


def lower(tensor: Tensor, box: Box) -> Plan:
    """Returns the plan that fills a buffer with `box` of a tensor. It reads nothing."""
    return Plan(box, tensor.dtype, list(_tasks(tensor, box, Place.dense(box.shape))) if box.size else [])


def _tasks(tensor: Tensor, box: Box, target: Place) -> Iterator[Task]:
    """Yields the tasks that put `box` of a tensor at `target`, following moves down to their sources."""
    pieces, dtype = tensor.pieces, tensor.dtype
    overlaps: Iterable[tuple[Piece, Box | None]]
    if isinstance(pieces, FilePieces) and tensor.nbytes <= len(pieces) * _SMALL_PIECE and target.is_dense:
        whole, remaining = pieces.tiling.runs(box)
        yield Transfers(pieces, dtype, target.start, whole)
        overlaps = ((piece, piece.box.overlap(box)) for piece in map(pieces.__getitem__, remaining))
    else:
        overlaps = tensor.overlapping(box)
    for (outer, source), overlap in overlaps:
        assert overlap is not None
        inner, place = overlap.within(outer), target.part(overlap.within(box))
        if isinstance(source, Stored | Deferred):
            yield Transfer(source, inner, dtype, place)
            continue
        inner = inner.from_corner(source.corner)
        place = place.with_dims(len(inner.shape))
        if isinstance(source, Held):
            yield Transfer(Held(source.rank, source.key), inner, dtype, place)
        elif isinstance(source, Move):
            for region, region_place in source.placed(inner, place):
                yield from _tasks(*region, region_place)
        elif isinstance(source, Cast) and (narrowed := _narrowed_where_held(source, inner, place)):
            yield from narrowed
        else:
            assert isinstance(source, Computation)
            yield Compute(source, inner, dtype, place, [lower(*region) for region in source.needs(inner)])


def _narrowed_where_held(cast: Cast, box: Box, target: Place) -> list[Task] | None:
    """Returns tasks that leave a cast to the ranks that hold its input, so that fewer bytes travel.

    Returns None if the cast widens, differs between devices, or has an input that is not in a rank's memory.
    """
    (tensor,) = cast.inputs
    if not cast.is_portable or cast.dtype.itemsize > tensor.dtype.itemsize or isinstance(tensor.pieces, FilePieces):
        return None

    def narrowed(tasks: Iterable[Task]) -> list[Task] | None:
        result: list[Task] = []
        for task in tasks:
            if isinstance(task, Transfer) and isinstance(task.source, Held):
                result.append(task._replace(dtype=cast.dtype, cast=cast.name))
            elif isinstance(task, Compute) and isinstance(task.operation, Crop):
                if (inner := narrowed(task.inputs[0].tasks)) is None:
                    return None
                result.append(task._replace(dtype=cast.dtype, inputs=[Plan(task.inputs[0].box, cast.dtype, inner)]))
            else:
                return None
        return result

    return narrowed(_tasks(tensor, box, target))


def bytes_by_rank(tensor: Tensor) -> Counter[int]:
    """Returns how much of each rank's memory goes into the tensor."""
    sizes: Counter[int] = Counter()
    for transfer in lower(tensor, tensor.box).transfers():
        if isinstance(transfer.source, Held):
            sizes[transfer.source.rank] += transfer.nbytes
    return sizes


def blocks(tensor: Tensor, box: Box, budget: Budget) -> Iterator[Plan]:
    """Cuts a region, in row-major order, into blocks that one thread can fill within its share of the budget."""
    elements = _block_bytes(tensor, budget) // tensor.dtype.itemsize
    if not tensor.is_computed:
        yield from (lower(tensor, block) for block in box.blocks(elements))
        return
    most, source = budget.per_thread, tensor.pieces[0].source
    band = source.band * tensor.shape[-1] if isinstance(source, Computation) and source.band > 1 else 1
    elements, least = max(elements // band, 1) * band, max(_LEAST_BLOCK, band * tensor.dtype.itemsize)

    def affordable(region: Box) -> Iterator[Plan]:
        nonlocal elements  # the next block will be much like this one
        for block in region.blocks(elements):
            if block.size > elements:
                yield from affordable(block)
            elif (plan := lower(tensor, block)).nbytes <= least or plan.nbytes + plan.scratch <= most:
                yield plan
            else:
                elements = max(-(-block.size // 2) // band, 1) * band
                yield from affordable(block)

    yield from affordable(box)


def _block_bytes(tensor: Tensor, budget: Budget) -> int:
    """Returns the size of the blocks to cut a tensor into, which depends on how it is stored or computed."""
    block = budget.block
    cached = block if budget.remote else max(block // 2, tensor.dtype.itemsize)  # leaves room there for scratch memory
    if tensor.nbytes <= cached or not tensor.pieces:
        return block
    if (columns := tensor.tiling.boxes[0].shape[1:]) != tensor.shape[1:]:
        # Each block takes a read from every column shard, so it grows with their number.
        across = prod(tensor.shape[1:]) // max(prod(columns), 1)
        return min(min(max(across // 2, 1), 4) * cached, budget.large_block)
    if tensor.nbytes > 16 * block:
        source = next(tensor.sources(), None)
        stored = source.locate() if isinstance(source, Deferred) else source
        if isinstance(stored, Stored) and stored.strides and stored.strides[0] < max(stored.strides):
            return budget.large_block
    return cached if tensor.is_computed and not _only_moves(tensor) else block


def _only_moves(tensor: Tensor) -> bool:
    return not any(isinstance(source, Computation) for _, source in tensor.pieces)


def batched(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Puts neighbours together, up to `most` bytes, so that small tensors share a turn. A larger item stays alone."""
    batch: list[T] = []
    size = 0
    for item in items:
        size += (item_size := size_of(item))
        if batch and size > most:
            yield batch
            batch, size = [], item_size
        batch.append(item)
    if batch:
        yield batch
