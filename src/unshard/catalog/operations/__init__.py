"""Tensors that are made of other tensors without arithmetic: windows, reshapes, joins and replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from operator import mul

from unshard.catalog.box import Box, Shape, dense_strides, is_dense, reach
from unshard.catalog.tensor import Array, Operation, Piece, Reads, Tensor
from unshard.errors import DamageError, UnshardError


@dataclass(eq=False)
class Window(Operation):
    """Part of a tensor, from `corner` on. It may have fewer dimensions: the leading ones are then fixed."""

    inputs: tuple[Tensor]
    corner: Shape

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        fixed = len(self.corner) - len(box.shape)
        region = Box((0,) * fixed + box.offset, (1,) * fixed + box.shape).moved(self.corner)
        reader.read(self.inputs[0], region, out[(None,) * fixed + (...,)])


@dataclass(eq=False)
class Unflattened(Operation):
    """A run of a one-dimensional tensor, read in row-major order as `shape`."""

    inputs: tuple[Tensor]
    start: int
    shape: Shape

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        strides = dense_strides(self.shape)
        start = self.start + sum(map(mul, box.offset, strides))
        if is_dense(box.shape, strides):
            run = Box((start,), (box.size,))
            if out.flags.c_contiguous:
                reader.read(self.inputs[0], run, out.reshape(-1))
            else:
                out[...] = reader.read(self.inputs[0], run).reshape(box.shape)
            return
        dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
        if reach(box.shape, strides) * out.itemsize <= 1 << 20:
            # Reading the rows whole is cheaper than reading each one's part.
            rows = Box((*box.offset[: dim + 1], *(0,) * (len(strides) - dim - 1)), box.shape[: dim + 1])
            rows = Box(rows.offset, rows.shape + self.shape[dim + 1 :])
            run = Box((self.start + sum(map(mul, rows.offset, strides)),), (rows.size,))
            out[...] = reader.read(self.inputs[0], run).reshape(rows.shape)[box.within(rows).slices]
            return
        half = box.shape[dim] // 2
        for first, length in ((0, half), (half, box.shape[dim] - half)):
            part = box.along(dim, box.offset[dim] + first, length)
            self.evaluate(part, out[part.within(box).slices], reader)


@dataclass(eq=False)
class Replicas(Operation):
    """Copies that should be equal, and are compared as they are read."""

    inputs: tuple[Tensor, ...]
    name: str
    labels: Sequence[str]  # where each copy is
    may_differ: bool = False  # as BatchNorm statistics do; the first copy then counts

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        reader.read(self.inputs[0], box, out)
        for index, copy in enumerate(self.inputs[1:], 1):
            if not (reader.read(copy, box) == out).all():
                if not self.may_differ:
                    raise self.refusal(index)
                reader.mention(DRIFTED, self.name)
                return

    def refusal(self, index: int) -> UnshardError:
        return DamageError(
            f"The copies of {self.name!r} in {self.labels[0]} and {self.labels[index]} differ. If they are renumbered "
            "layers or hand-split shards, pass --like with a checkpoint of the plain model. If they are one tensor "
            f"whose copies drifted apart, choose with --replicas '{self.name}=first' (or last, or mean)."
        )


DRIFTED = "Running statistics differ between ranks, as they do by design. The lowest rank's are used for {}."


@dataclass(eq=False)
class Constant(Operation):
    """Elements that are already in memory, in the raw dtype."""

    array: Array
    inputs = ()

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        out[...] = self.array[box.slices]


def window(tensor: Tensor, box: Box) -> Tensor:
    if box == tensor.box:
        return tensor
    if box.size and tensor.box.overlap(box) != box:
        raise DamageError(f"The checkpoint asks for {box} of a tensor that is {tensor}. Its files do not agree.")
    return Tensor.of(box.shape, tensor.dtype, Window((tensor,), box.offset))


def unstacked(tensor: Tensor, *index: int) -> Tensor:
    """`tensor[index]`, over the leading dimensions."""
    shape = tensor.shape[len(index) :]
    return Tensor.of(shape, tensor.dtype, Window((tensor,), index + (0,) * len(shape)))


def unflattened(flat: Tensor, start: int, shape: Shape) -> Tensor:
    """`flat[start : start + prod(shape)].view(shape)`"""
    if len(flat.shape) != 1 or start < 0 or start + prod(shape) > flat.shape[0]:
        raise DamageError(
            f"The checkpoint places a tensor of shape {list(shape)} at element {start:,} of a buffer that is {flat}. "
            "Its files do not agree."
        )
    return Tensor.of(shape, flat.dtype, Unflattened((flat,), start, shape))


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
    """A tensor of which only some regions are at hand. Each place is a region of `local` and where that belongs."""
    pieces = [
        Piece(box.moved(target.offset), source)
        for region, target in places
        for box, source in window(local, region).pieces
    ]
    return Tensor(shape, local.dtype, pieces)
