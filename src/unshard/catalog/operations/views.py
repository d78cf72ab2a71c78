"""Reshaping and transposing. Pieces in files get other strides where that is enough; the rest become operations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import mul

from unshard.catalog.box import Box, Place, Shape, dense_strides, flat_range
from unshard.catalog.operations.moves import concatenated, cropped, in_file
from unshard.catalog.tensor import Deferred, Move, Piece, Region, Stored, Tensor


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Returns `tensor.permute(order)`."""
    pieces = []
    for piece in tensor.pieces:
        box, source = Box(_pick(piece.box.offset, order), _pick(piece.box.shape, order)), piece.source
        if isinstance(source, Stored | Deferred):
            pieces.append(Piece(box, in_file(source, partial(_pick_strides, order))))
        else:
            pieces.append(Piece(box, _Permuted((tensor.alone(piece),), tuple(order))))
    return Tensor(_pick(tensor.shape, order), tensor.dtype, pieces)


def transposed(tensor: Tensor, first: int, second: int) -> Tensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return permuted(tensor, order)


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """Returns `tensor.reshape(shape)`."""
    assert prod(shape) == prod(tensor.shape)
    if shape == tensor.shape:
        return tensor
    if [n for n in shape if n != 1] != [n for n in tensor.shape if n != 1]:
        return Tensor.of(shape, tensor.dtype, _Reshaped((tensor,), shape))
    # Only dimensions of length one come or go, so each piece stays one.
    kept = iter(dim for dim, length in enumerate(tensor.shape) if length != 1)
    order = [None if length == 1 else next(kept) for length in shape]
    pieces = []
    for piece in tensor.pieces:
        box, source = Box(_pick(piece.box.offset, order), _pick(piece.box.shape, order, 1)), piece.source
        if not piece.box.size:
            continue
        if isinstance(source, Stored | Deferred):
            pieces.append(Piece(box, in_file(source, partial(_pick_strides, order))))
        else:
            pieces.append(Piece(box, _Reshaped((tensor.alone(piece),), box.shape)))
    return Tensor(shape, tensor.dtype, pieces)


def stacked(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return concatenated([reshaped(tensor, (*tensor.shape[:dim], 1, *tensor.shape[dim:])) for tensor in tensors], dim)


def _pick(values: Shape, order: Sequence[int | None], new: int = 0) -> Shape:
    """Returns `values` in the given order of dimensions, with `new` wherever that has None."""
    return tuple(new if dim is None else values[dim] for dim in order)


def _pick_strides(order: Sequence[int | None], stored: Stored) -> Stored:
    return stored._replace(strides=_pick(stored.strides, order))


@dataclass(eq=False)
class _Permuted(Move):
    order: Shape

    def placed(self, box: Box, target: Place) -> Iterator[tuple[Region, Place]]:
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        region = Box(_pick(box.offset, inverse), _pick(box.shape, inverse))
        yield Region(self.inputs[0], region), Place(target.start, region.shape, _pick(target.strides, inverse))


@dataclass(eq=False)
class _Reshaped(Move):
    """Its input in another shape.

    Dimensions at either end that both shapes have are read exactly, and those between as one flat run.
    """

    shape: Shape

    def __post_init__(self) -> None:
        before, after = self.inputs[0].shape, self.shape
        shortest = min(len(before), len(after))
        self._start = next((dim for dim in range(shortest) if before[dim] != after[dim]), shortest)
        rest = shortest - self._start
        self._trailing = next((n for n in range(rest) if before[-1 - n] != after[-1 - n]), rest)

    def _changed(self, values: Shape) -> Shape:
        """Returns the entries of a shape or an offset for the dimensions that the reshape changes."""
        return values[self._start : len(values) - self._trailing]

    def _with(self, box: Box, middle: Box) -> Box:
        """Returns `box` with other dimensions in place of those that change."""
        start, stop = self._start, len(box.shape) - self._trailing
        return Box(*((*outer[:start], *inner, *outer[stop:]) for outer, inner in zip(box, middle, strict=True)))

    def _run(self, box: Box) -> Box:
        """Returns, in the dimensions that change, the smallest box around `box` whose elements follow each other."""
        offset, shape = self._changed(box.offset), self._changed(box.shape)
        cut = next((dim + 1 for dim, length in enumerate(shape) if length > 1), len(shape))
        inner = self._changed(self.shape)[cut:]
        return Box(offset[:cut] + (0,) * len(inner), shape[:cut] + inner)

    def _parts(self, run: Box) -> list[Box]:
        """Returns the boxes of the input, in the dimensions that change, that make up a contiguous `run`."""
        first = sum(map(mul, run.offset, dense_strides(self._changed(self.shape))))
        return flat_range(self._changed(self.inputs[0].shape), first, first + run.size)

    def placed(self, box: Box, target: Place) -> Iterator[tuple[Region, Place]]:
        run, stop = self._run(box), len(box.shape) - self._trailing
        around, spacing = self._with(box, run), target.flat_stride(self._start, stop)
        if around != box or spacing is None:
            yield cropped(self, self.shape, box, around), target
            return
        start = target.start
        for input_box in self._parts(run):
            middle = (spacing * stride for stride in dense_strides(input_box.shape))
            region, strides = (
                self._with(box, input_box),
                (*target.strides[: self._start], *middle, *target.strides[stop:]),
            )
            yield Region(self.inputs[0], region), Place(start, region.shape, strides)
            start += spacing * input_box.size
