"""Rectangular regions of a tensor, and their places in a buffer."""

from collections.abc import Iterator
from itertools import product
from math import prod
from operator import add, mul, sub
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular region of a tensor: the index of its first element, and its length in each dimension."""

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def end(self) -> Shape:
        return tuple(map(add, self.offset, self.shape))

    @property
    def slices(self) -> tuple[Any, ...]:
        """The region as an index for numpy or torch. The ellipsis gives a view even when there are no dimensions."""
        return (*map(slice, self.offset, self.end), ...)

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.offset, other.offset))
        shape = tuple(map(sub, map(min, self.end, other.end), start))
        return Box(start, shape) if min(shape, default=1) > 0 else None

    def within(self, outer: "Box") -> "Box":
        """Returns this region with its offset counted from the corner of `outer`."""
        return Box(tuple(map(sub, self.offset, outer.offset)), self.shape)

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(map(add, self.offset, by)), self.shape)

    def from_corner(self, corner: Shape) -> "Box":
        """Returns this region as it lies in a larger tensor, where it is counted from `corner`.

        A longer corner also fixes leading dimensions, as an index does. An empty one changes nothing.
        """
        if not corner:
            return self
        fixed = len(corner) - len(self.shape)
        return Box((0,) * fixed + self.offset, (1,) * fixed + self.shape).moved(corner)

    def along(self, dim: int, start: int, length: int) -> "Box":
        """Returns the same region, with another extent in one dimension."""
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]), (*self.shape[:dim], length, *self.shape[dim + 1 :])
        )

    def blocks(self, most: int) -> Iterator["Box"]:
        """Cuts the region into boxes of at most `most` elements, which follow each other in row-major order."""
        if self.size <= most:
            if self.size:
                yield self
            return
        strides = dense_strides(self.shape)
        dim = next(dim for dim, stride in enumerate(strides) if stride <= most)
        inner, end = most // strides[dim], self.end
        for outer in product(*map(range, self.offset[:dim], end[:dim])):
            for start in range(self.offset[dim], end[dim], inner):
                shape = (*(1,) * dim, min(inner, end[dim] - start), *self.shape[dim + 1 :])
                yield Box((*outer, start, *self.offset[dim + 1 :]), shape)

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{end}' for start, end in zip(self.offset, self.end, strict=True))}]"


class Place(NamedTuple):
    """Where the elements of a region lie in a flat buffer. All of its numbers count elements."""

    start: int
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(shape: Shape) -> "Place":
        return Place(0, shape, dense_strides(shape))

    @property
    def is_dense(self) -> bool:
        return is_dense(self.shape, self.strides)

    def part(self, box: Box) -> "Place":
        """Returns where a box inside this region lies in the same buffer."""
        return Place(self.start + sum(map(mul, box.offset, self.strides)), box.shape, self.strides)

    def with_dims(self, count: int) -> "Place":
        """Returns the same place with dimensions of length one put in front, until there are `count`."""
        added = count - len(self.shape)
        return Place(self.start, (1,) * added + self.shape, (0,) * added + self.strides)

    def flat_stride(self, first: int, stop: int) -> int | None:
        """Returns the stride of dimensions `first:stop` when flattened, or None if their spacing is uneven."""
        shape, strides = self.shape[first:stop], self.strides[first:stop]
        inner = next((stride for length, stride in zip(shape[::-1], strides[::-1], strict=True) if length > 1), 1)
        even = (inner * stride for stride in dense_strides(shape))
        return inner if all(n == 1 or a == b for n, a, b in zip(shape, strides, even, strict=True)) else None


def dense_strides(shape: Shape) -> Shape:
    """Returns the strides, in elements, of a contiguous row-major tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Says whether the elements lie in row-major order without gaps."""
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True


def reach(shape: Shape, strides: Shape) -> int:
    """Returns how many elements lie from the first of a strided view to its last."""
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def flat_range(shape: Shape, start: int, stop: int) -> list[Box]:
    """Returns the few boxes, in order, that make up the elements `start:stop` of a flattened tensor."""
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    row = prod(shape[1:])

    def inside(index: int) -> list[Box]:
        boxes = flat_range(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
        return [Box((index, *box.offset), (1, *box.shape)) for box in boxes]

    first, last = -(-start // row), stop // row
    if first > last:
        return inside(last)
    rows = [Box.whole(shape).along(0, first, last - first)] if first < last else []
    return [*(inside(first - 1) if start % row else []), *rows, *inside(last)]
