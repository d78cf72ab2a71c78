"""A tensor is a shape, a dtype and pieces. A piece is a region and the source of its elements."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from unshard import limits
from unshard.catalog.box import Box, Place, Shape
from unshard.catalog.dtypes import DType
from unshard.catalog.tiling import Tiling
from unshard.errors import DamageError, Malformed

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
    """A range of bytes in a file, with its checksums if the format stores any."""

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


# This and `Operation` are not ABCs, because `isinstance` is slow for those and is called on every piece.
class Deferred:
    """Bytes in a file whose exact place costs a read to find, so it is found only when they are wanted."""

    __slots__ = ()

    @property
    @abstractmethod
    def around(self) -> Span:
        """A range of the file that contains the bytes, and is known without a read."""

    @abstractmethod
    def locate(self) -> Stored:
        """Finds the exact place of the bytes, which may read from the file."""


class Held(NamedTuple):
    """A tensor in the memory of a rank."""

    rank: int
    key: int  # identifies the tensor on that rank
    corner: Shape = ()  # where the piece starts in that tensor, as `Box.from_corner` takes it


class Region(NamedTuple):
    """A box of a particular tensor."""

    tensor: "Tensor"
    box: Box


class Inputs(Protocol):
    """A computation's access to the regions that its `needs` listed, by index. Each is read when it is asked for."""

    def read(self, index: int, out: "Array | None" = None) -> Array:
        """Returns an input's elements in the raw dtype (`DType.raw`), in `out` if that is given."""

    def numbers(self, index: int) -> Array:
        """Returns an input's elements in their real dtype, for arithmetic."""

    def mention(self, message: str, name: str) -> None:
        """Records a notice about a tensor.

        Each message is shown once at the end, with all its names in place of `{}`.
        """

    def note_error(self, name: str, error: float, total: float) -> None:
        """Adds to a quantized tensor's sums of squared errors and squared values, for a notice at the end."""


@dataclass(eq=False)
class Operation:
    """Elements that come from other tensors: a `Move` or a `Computation`.

    An operation declares what it needs, and can read nothing else. So the engine knows beforehand which bytes to fetch,
    which rank has them, and how large a block the budget allows.
    """

    inputs: "Sequence[Tensor]"
    corner: Shape = field(default=(), kw_only=True)  # as in `Held`; the engine has applied it to the boxes below


class Move(Operation):
    """An operation that only rearranges elements. A plan has no task for it: it changes where the transfers go."""

    @abstractmethod
    def placed(self, box: Box, target: Place) -> Iterable[tuple[Region, Place]]:
        """Returns the input regions that make up `box`, each with its place in a buffer that has `box` at `target`."""


class Computation(Operation):
    """An operation that computes new values from regions of its inputs."""

    @property
    def band(self) -> int:
        """How many rows are computed together. A block that ends inside a band reads all of it."""
        return 1

    def needs(self, box: Box) -> list[Region]:
        """Returns the regions that `box` is computed from. By default those are the same elements of each input."""
        return [Region(tensor, box) for tensor in self.inputs]

    @abstractmethod
    def scratch(self, box: Box) -> int:
        """Returns the most bytes that `evaluate` holds at a time beside `out`."""

    @abstractmethod
    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        """Computes the elements of `box` into `out`, which has the raw dtype and may be strided."""


PieceSource: TypeAlias = Stored | Deferred | Held | Operation


class Piece(NamedTuple):
    """A box of a tensor, and the source of its elements."""

    box: Box
    source: PieceSource


Fetched: TypeAlias = tuple[memoryview, int]  # elements in row-major order, and the CRC32 that they should have


@dataclass(eq=False, slots=True)
class LazyPieces:
    """A tensor's pieces, kept as columns of numbers. A large job has millions, so a `Piece` is made only on demand."""

    tiling: Tiling

    @abstractmethod
    def source(self, number: int) -> Stored | Deferred | Held: ...

    def __len__(self) -> int:
        return len(self.tiling.boxes)

    def __getitem__(self, number: int) -> Piece:
        return Piece(self.tiling.boxes[number], self.source(number))

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))


class FilePieces(LazyPieces):
    """Lazy pieces that are all in files."""

    __slots__ = ()

    @abstractmethod
    def files(self) -> Iterable[Readable]: ...

    @abstractmethod
    def fetch(self, number: int) -> Fetched | None:
        """Reads a whole piece's bytes and stored CRC32, or returns None if it must be read in the usual way.

        This saves making a `Piece`, which for a small one costs more than the read.
        """


@dataclass(eq=False)
class Tensor:
    """A tensor's shape, dtype and pieces, without its data. Two names that lead to one `Tensor` object are tied."""

    shape: Shape
    dtype: DType
    pieces: Sequence[Piece] | LazyPieces

    @staticmethod
    def of(shape: Shape, dtype: DType, source: PieceSource) -> "Tensor":
        """Returns a tensor that is a single piece from `source`."""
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
        """Whether the pieces hold fewer elements than the shape has, as in one rank's shard."""
        if isinstance(self.pieces, LazyPieces):
            return self.tiling.size < prod(self.shape)
        return sum(prod(box.shape) for box, _ in self.pieces) < prod(self.shape)

    @cached_property
    def is_computed(self) -> bool:
        """Whether any piece comes from an operation, which may be only a move."""
        return not isinstance(self.pieces, LazyPieces) and any(isinstance(s, Operation) for _, s in self.pieces)

    def alone(self, piece: Piece) -> "Tensor":
        """Returns one piece as a tensor of its own."""
        return Tensor.of(piece.box.shape, self.dtype, piece.source)

    def sources(self) -> Iterator[Stored | Deferred | Held]:
        """Yields the file ranges and rank memory that the elements come from, looking through all operations."""
        for _, source in self.pieces:
            if isinstance(source, Operation):
                for tensor in source.inputs:
                    yield from tensor.sources()
            else:
                yield source

    def files(self) -> set[Readable]:
        """Returns the files that the elements come from, looking through all operations."""
        if isinstance(self.pieces, FilePieces):
            return set(self.pieces.files())
        files: set[Readable] = set()
        for _, source in self.pieces:
            if isinstance(source, Operation):
                files.update(*map(Tensor.files, source.inputs))
            elif not isinstance(source, Held):
                files.add((source.span if isinstance(source, Stored) else source.around).file)
        return files

    @property
    def is_remote(self) -> bool:
        """Whether the tensor's first source is in a remote file."""
        source = next(self.sources(), None)
        if isinstance(source, Deferred):
            return source.around.file.is_remote
        return isinstance(source, Stored) and source.span.file.is_remote

    def overlapping(self, box: Box) -> Iterator[tuple[Piece, Box]]:
        """Returns the pieces that have elements in `box`, each with the region that it shares with it."""
        if box.shape == self.shape:
            return ((piece, piece.box) for piece in self.pieces if 0 not in piece.box.shape)
        return ((self.pieces[number], overlap) for number, overlap in self.tiling.overlapping(box))

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def checked_shape(values: Any) -> Shape:
    """Returns a shape that a file declares as a tuple. Raises `DamageError` if it is malformed or past the limits."""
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
    """Returns an offset and a shape that a file declares as a `Box`, and raises if they are malformed.

    Whether the box lies inside its tensor is left to the proof of coverage.
    """
    if type(offset) not in (tuple, list):
        raise Malformed("an offset is not a list")
    box = Box(tuple(offset), checked_shape(shape))
    if len(box.offset) != len(box.shape) or any(type(start) is not int for start in box.offset):
        raise Malformed("an offset does not fit its shape")
    return box
