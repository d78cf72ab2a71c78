"""A tensor is a shape, a dtype and pieces. A piece is a region and the source of its elements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from unshard import limits
from unshard.catalog.box import Box, Shape
from unshard.catalog.dtypes import DType
from unshard.catalog.tiling import Tiling
from unshard.errors import DamageError

if TYPE_CHECKING:
    import numpy

Array: TypeAlias = "numpy.ndarray[Any, Any]"


class Readable(Protocol):
    """A file, as far as a catalog needs to know."""

    @property
    def size(self) -> int: ...
    @property
    def is_remote(self) -> bool: ...
    def read_into(self, start: int, buffer: memoryview) -> None: ...


class Checksums(NamedTuple):
    """The CRC32 of each `block` bytes of a span."""

    block: int
    values: tuple[int, ...]


class Span(NamedTuple):
    file: Readable
    start: int
    size: int
    checksums: Checksums | None = None


class Stored(NamedTuple):
    """A strided view of bytes in a file."""

    span: Span
    offset: int  # in bytes, from the start of the span
    strides: Shape  # in elements
    conjugate: bool = False
    negate: bool = False


class Deferred(ABC):
    """Bytes in a file whose exact place costs a read to find, so it is found only when they are wanted."""

    __slots__ = ()

    @property
    @abstractmethod
    def around(self) -> Span:
        """A range that holds them."""

    @abstractmethod
    def locate(self) -> Stored: ...


class Held(NamedTuple):
    """A tensor in the memory of a rank."""

    rank: int
    key: int


class Reads(Protocol):
    """What the engine lends to an operation."""

    def read(self, tensor: "Tensor", box: Box, out: "Array | None" = None) -> Array: ...
    def mention(self, message: str, name: str) -> None:
        """Gives one notice per message at the end, with the names it was mentioned for in place of `{}`."""


class Operation(ABC):
    """Elements that are computed from other tensors, block by block."""

    inputs: "tuple[Tensor, ...]"

    @abstractmethod
    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        """Fills `out`, of the raw dtype, with `box` of the piece. Holds little more than a few such blocks."""


Source: TypeAlias = Stored | Deferred | Held | Operation


class Piece(NamedTuple):
    box: Box
    source: Source


@dataclass(eq=False, slots=True)
class LazyPieces:
    """Pieces in files, each made when it is wanted: a rank of a large job needs a thousand of a million."""

    tiling: Tiling
    stored: Callable[[int], Stored]

    def __len__(self) -> int:
        return len(self.tiling.boxes)

    def __getitem__(self, number: int) -> Piece:
        return Piece(self.tiling.boxes[number], self.stored(number))

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))


@dataclass(eq=False)
class Tensor:
    """Identity matters: two names that lead to one `Tensor` are tied."""

    shape: Shape
    dtype: DType
    pieces: Sequence[Piece] | LazyPieces

    @staticmethod
    def of(shape: Shape, dtype: DType, source: Source) -> "Tensor":
        return Tensor(shape, dtype, [Piece(Box.whole(shape), source)] if prod(shape) else [])

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @cached_property
    def tiling(self) -> Tiling:
        if isinstance(self.pieces, LazyPieces):
            return self.pieces.tiling
        return Tiling(self.shape, [piece.box for piece in self.pieces])

    @property
    def is_partial(self) -> bool:
        boxes = self.pieces.tiling.boxes if isinstance(self.pieces, LazyPieces) else (box for box, _ in self.pieces)
        return sum(prod(box.shape) for box in boxes) < prod(self.shape)

    def alone(self, piece: Piece) -> "Tensor":
        """One piece as a tensor of its own."""
        return Tensor.of(piece.box.shape, self.dtype, piece.source)

    def sources(self) -> Iterator[Stored | Deferred | Held]:
        """Where the elements come from in the end, through all operations."""
        for _, source in self.pieces:
            if isinstance(source, Operation):
                for tensor in source.inputs:
                    yield from tensor.sources()
            else:
                yield source

    @property
    def is_remote(self) -> bool:
        source = next(self.sources(), None)
        if isinstance(source, Deferred):
            return source.around.file.is_remote
        return isinstance(source, Stored) and source.span.file.is_remote

    def overlapping(self, box: Box) -> Iterator[tuple[Piece, Box]]:
        """The pieces that have elements in `box`, each with the region that it shares with it."""
        if box.shape == self.shape:
            return ((piece, piece.box) for piece in self.pieces if 0 not in piece.box.shape)
        return ((self.pieces[number], overlap) for number, overlap in self.tiling.overlapping(box))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def checked_shape(values: Any) -> Shape:
    """A shape from a file."""
    if isinstance(values, list | tuple) and len(values) <= limits.DIMENSIONS:
        size = 1
        for value in values:
            if type(value) is not int or value < 0:
                break
            size *= value or 1
        else:
            if size <= limits.TENSOR_ELEMENTS:
                return tuple(values)
    raise DamageError(
        f"The checkpoint declares a tensor whose shape is malformed, or past the limits of {limits.DIMENSIONS} "
        f"dimensions and {limits.TENSOR_ELEMENTS:,} elements. Try another copy of it."
    )


def checked_box(offset: Any, shape: Any) -> Box:
    """A region from a file. Whether it lies inside its tensor is for the proof of coverage to say."""
    box = Box(tuple(offset), checked_shape(shape))
    if len(box.offset) != len(box.shape) or any(type(start) is not int for start in box.offset):
        raise ValueError("an offset does not fit its shape")
    return box
