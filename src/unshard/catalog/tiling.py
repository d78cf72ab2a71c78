"""How a tensor is cut. Tensors that are cut alike can share one tiling, and with it an index and a proof."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate

from unshard.catalog.box import Box, Shape

_FEW = 4  # boxes that are faster tried than looked up


class Tiling:
    def __init__(self, shape: Shape, boxes: Iterable[Box]) -> None:
        self.shape, self.boxes = shape, tuple(boxes)
        self.is_proven = False  # to cover its shape exactly

    @cached_property
    def split_dims(self) -> list[int]:
        return [dim for dim, length in enumerate(self.shape) if any(box.shape[dim] != length for box in self.boxes)]

    def overlapping(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The numbers of the boxes that have elements in `box`, each with the region that it shares with it."""
        numbers: Iterable[int] = range(len(self.boxes))
        if len(self.boxes) > _FEW and self.shape:
            dim, order, starts, ends = self._index
            numbers = order[bisect_right(ends, box.offset[dim]) : bisect_left(starts, box.offset[dim] + box.shape[dim])]
        for number in numbers:
            if overlap := self.boxes[number].overlap(box):
                yield number, overlap

    @cached_property
    def _index(self) -> tuple[int, list[int], list[int], list[int]]:
        """The dimension that tells most boxes apart; their order along it; their starts; their running ends."""
        boxes = self.boxes
        dim = max(range(len(self.shape)), key=lambda dim: len({box.offset[dim] for box in boxes}))
        order = sorted(range(len(boxes)), key=lambda number: boxes[number].offset[dim])
        ends = accumulate((boxes[number].offset[dim] + boxes[number].shape[dim] for number in order), max)
        return dim, order, [boxes[number].offset[dim] for number in order], list(ends)
