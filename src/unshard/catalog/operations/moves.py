"""Windows, reshapes and joins. They only move elements, so they give the same sources new boxes.

The result's pieces therefore say which file or rank has each element, and are read as directly as the original's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from operator import add, mul

from unshard.catalog.box import Box, Place, Shape, dense_strides, flat_range, is_dense, reach
from unshard.catalog.tensor import (
    Array,
    Computation,
    Deferred,
    Held,
    Inputs,
    Move,
    Piece,
    PieceSource,
    Region,
    Span,
    Stored,
    Tensor,
)
from unshard.errors import DamageError

_WHOLE_ROWS_BYTES = 1 << 20  # up to here, reading rows whole is cheaper than reading some of each


def window(tensor: Tensor, box: Box) -> Tensor:
    """Returns `box` of a tensor as a tensor of its own."""
    if box == tensor.box:
        return tensor
    if box.size and tensor.box.overlap(box) != box:
        raise DamageError(f"The checkpoint asks for {box} of a tensor that is {tensor}. Its files do not agree.")
    return _select(tensor, box, 0)


def unstacked(tensor: Tensor, *index: int) -> Tensor:
    """Returns `tensor[index]`, over the leading dimensions."""
    shape = tensor.shape[len(index) :]
    return _select(tensor, Box.whole(shape).from_corner(index + (0,) * len(shape)), len(index))


def unflattened(flat: Tensor, start: int, shape: Shape) -> Tensor:
    """Returns `flat[start : start + prod(shape)].view(shape)`."""
    if len(flat.shape) != 1 or start < 0 or start + prod(shape) > flat.shape[0]:
        raise DamageError(
            f"The checkpoint places a tensor of shape {list(shape)} at element {start:,} of a buffer that is {flat}. "
            "Its files do not agree."
        )
    run, strides, pieces = window(flat, Box((start,), (prod(shape),))), dense_strides(shape), []
    for piece in run.pieces:
        (first,), (stop,) = piece.box.offset, piece.box.end
        for box in flat_range(shape, first, stop):
            if isinstance(piece.source, Stored | Deferred):
                skipped = (sum(map(mul, box.offset, strides)) - first) * flat.dtype.itemsize
                pieces.append(Piece(box, in_file(piece.source, partial(_unflatten_stored, skipped, strides))))
            else:
                pieces.append(Piece(box, _Unflattened((run,), shape, corner=box.offset)))
    return Tensor(shape, flat.dtype, pieces)


def concatenated(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    first = tensors[0]
    pieces: list[Piece] = []
    length = 0
    for tensor in tensors:
        if tensor.dtype != first.dtype or tensor.box.along(dim, 0, 0) != first.box.along(dim, 0, 0):
            raise DamageError(f"Shards that are {first} and {tensor} cannot be joined along dimension {dim}.")
        corner = tensor.box.along(dim, length, 0).offset
        pieces += [Piece(box.moved(corner), source) for box, source in tensor.pieces]
        length += tensor.shape[dim]
    return Tensor(first.box.along(dim, 0, length).shape, first.dtype, pieces)


def placed(shape: Shape, local: Tensor, places: Sequence[tuple[Box, Box]]) -> Tensor:
    """Returns a tensor of `shape` that has only the regions which `local` holds.

    Each of `places` is a box of `local`, and the box of the whole tensor where it belongs.
    """
    pieces = [
        Piece(box.moved(target.offset), source)
        for region, target in places
        for box, source in window(local, region).pieces
    ]
    return Tensor(shape, local.dtype, pieces)


def _select(tensor: Tensor, box: Box, fixed: int) -> Tensor:
    """Returns `box` of the tensor, without its first `fixed` dimensions."""
    if stray := tensor.tiling.stray_box:
        raise DamageError(f"A tensor that is {tensor} has a piece at {stray}. Its files do not belong together.")
    pieces = []
    for (place, source), overlap in tensor.overlapping(box) if box.size else ():
        offset, shape = overlap.within(box)
        narrowed = _from_corner(source, overlap.within(place).offset, fixed, tensor.dtype.itemsize)
        pieces.append(Piece(Box(offset[fixed:], shape[fixed:]), narrowed))
    return Tensor(box.shape[fixed:], tensor.dtype, pieces)


def _from_corner(source: PieceSource, corner: Shape, fixed: int, itemsize: int) -> PieceSource:
    """Returns the source of what a piece holds from `corner` on, without its first `fixed` dimensions."""
    if not fixed and not any(corner):
        return source
    if isinstance(source, Stored | Deferred):
        return in_file(source, partial(_narrow_stored, corner, fixed, itemsize))
    if source.corner:
        corner = tuple(map(add, source.corner, (0,) * (len(source.corner) - len(corner)) + corner))
    return source._replace(corner=corner) if isinstance(source, Held) else replace(source, corner=corner)


def _narrow_stored(corner: Shape, fixed: int, itemsize: int, stored: Stored) -> Stored:
    """Returns a view that starts at `corner` of `stored`, without its first `fixed` dimensions."""
    skipped = sum(map(mul, corner, stored.strides)) * itemsize
    return stored._replace(offset=stored.offset + skipped, strides=stored.strides[fixed:])


def _unflatten_stored(skipped: int, strides: Shape, stored: Stored) -> Stored:
    """Returns a view of a flat `stored` that skips some elements and has `strides`. `skipped` counts their bytes."""
    (spacing,) = stored.strides
    return stored._replace(
        offset=stored.offset + skipped * spacing, strides=tuple(stride * spacing for stride in strides)
    )


def in_file(source: Stored | Deferred, change: Callable[[Stored], Stored]) -> Stored | Deferred:
    """Applies `change` to a source in a file: at once, or for a `Deferred` when it is located."""
    return change(source) if isinstance(source, Stored) else _DeferredView(source, change)


@dataclass(slots=True, eq=False)
class _DeferredView(Deferred):
    whole: Deferred
    change: Callable[[Stored], Stored]

    @property
    def around(self) -> Span:
        return self.whole.around

    def locate(self) -> Stored:
        return self.change(self.whole.locate())


@dataclass(eq=False)
class Crop(Computation):
    """Reads the larger box `around` of its input and copies a region out of it.

    It is for elements that cannot be transferred straight to their place.
    """

    around: Box

    def needs(self, box: Box) -> list[Region]:
        return [Region(self.inputs[0], self.around)]

    def scratch(self, box: Box) -> int:
        return self.around.size * self.inputs[0].dtype.itemsize

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        out[...] = inputs.read(0)[box.within(self.around).slices]


def cropped(move: Move, shape: Shape, box: Box, around: Box) -> Region:
    """Returns `box` of the result of a move, by way of a copy of `around`. `shape` is that of the whole result."""
    dtype = move.inputs[0].dtype
    whole = Tensor.of(shape, dtype, replace(move, corner=()))
    return Region(Tensor.of(shape, dtype, Crop((whole,), around)), box)


@dataclass(eq=False)
class _Unflattened(Move):
    """A flat tensor, read in row-major order as `shape`. Only sources outside files need this: they have no strides."""

    shape: Shape

    def placed(self, box: Box, target: Place) -> Iterator[tuple[Region, Place]]:
        strides = dense_strides(self.shape)
        for section, rows in self._runs(box):
            place = target.part(section.within(box))
            if section == rows and (spacing := place.flat_stride(0, len(strides))) is not None:
                run = Box((sum(map(mul, rows.offset, strides)),), (rows.size,))
                yield Region(self.inputs[0], run), Place(place.start, run.shape, (spacing,))
            else:
                yield cropped(self, self.shape, section, rows), place

    def _runs(self, box: Box) -> Iterator[tuple[Box, Box]]:
        """Cuts `box` into smaller boxes, and yields each with a box around it that is contiguous in the flat input."""
        strides = dense_strides(self.shape)
        if is_dense(box.shape, strides):
            yield box, box
            return
        dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
        if reach(box.shape, strides) * self.inputs[0].dtype.itemsize <= _WHOLE_ROWS_BYTES:
            inner = self.shape[dim + 1 :]
            yield box, Box(box.offset[: dim + 1] + (0,) * len(inner), box.shape[: dim + 1] + inner)
            return
        half = box.shape[dim] // 2
        yield from self._runs(box.along(dim, box.offset[dim], half))
        yield from self._runs(box.along(dim, box.offset[dim] + half, box.shape[dim] - half))
