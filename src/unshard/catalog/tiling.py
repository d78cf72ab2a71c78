"""How a tensor is cut. Tensors that are cut alike can share one tiling, and with it an index and a proof."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from operator import gt, mul
from typing import NamedTuple

from unshard.catalog.box import Box, Shape, dense_strides, is_dense

_FEW = 4  # boxes that are faster tried than looked up


class Runs(NamedTuple):
    """The boxes that have elements in a region, divided by whether each can be copied as one contiguous run."""

    # Those that lie wholly in it, as one run of its elements in row-major order: each one's number, start and end.
    whole: list[tuple[int, int, int]]
    others: list[int]


class Tiling:
    """The boxes that a tensor is cut into, with an index for finding those that overlap a region."""

    def __init__(self, shape: Shape, boxes: Iterable[Box]) -> None:
        self.shape, self.boxes = shape, tuple(boxes)
        self.is_proven = False  # whether the boxes are known to cover the shape exactly

    @cached_property
    def sizes(self) -> list[int]:
        return [box.size for box in self.boxes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def split_dims(self) -> list[int]:
        """The dimensions in which some box is shorter than the tensor."""
        shapes = {box.shape for box in self.boxes if len(box.shape) == len(self.shape)}  # the rest are damaged
        return [dim for dim, length in enumerate(self.shape) if any(shape[dim] != length for shape in shapes)]

    @cached_property
    def stray_box(self) -> Box | None:
        """A box that does not lie inside the shape, if there is one."""
        shape = self.shape
        for box in self.boxes:
            if len(box.shape) != len(shape) or min(box.offset, default=0) < 0 or any(map(gt, box.end, shape)):
                return box
        return None

    def overlapping(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Returns the numbers of the boxes that have elements in `box`, each with the region that it shares with it."""
        for number in self._candidates(box):
            if overlap := self.boxes[number].overlap(box):
                yield number, overlap

    def runs(self, box: Box) -> Runs:
        """Returns the boxes that have elements in `box`, with those that are one contiguous run of it set apart."""
        return self._own_runs if box.shape == self.shape else self._runs(box)

    @cached_property
    def _own_runs(self) -> Runs:
        return self._runs(Box.whole(self.shape))

    def _runs(self, box: Box) -> Runs:
        runs, strides = Runs([], []), dense_strides(box.shape)
        origin = sum(map(mul, box.offset, strides))
        for number, overlap in self.overlapping(box):
            if overlap == self.boxes[number] and is_dense(overlap.shape, strides):
                start = sum(map(mul, overlap.offset, strides)) - origin
                runs.whole.append((number, start, start + overlap.size))
            else:
                runs.others.append(number)
        return runs

    def _candidates(self, box: Box) -> Iterable[int]:
        """Returns the numbers of the boxes that may overlap `box`."""
        if len(self.boxes) <= _FEW or not self.shape:
            return range(len(self.boxes))
        dim, order, starts, ends = self._index
        return order[bisect_right(ends, box.offset[dim]) : bisect_left(starts, box.offset[dim] + box.shape[dim])]

    @cached_property
    def _index(self) -> tuple[int, list[int], list[int], list[int]]:
        """The dimension that tells most boxes apart; their order along it; their starts; their running ends."""
        boxes = self.boxes
        dim = max(range(len(self.shape)), key=lambda dim: len({box.offset[dim] for box in boxes}))
        order = sorted(range(len(boxes)), key=lambda number: boxes[number].offset[dim])
        ends = accumulate((boxes[number].offset[dim] + boxes[number].shape[dim] for number in order), max)
        return dim, order, [boxes[number].offset[dim] for number in order], list(ends)
