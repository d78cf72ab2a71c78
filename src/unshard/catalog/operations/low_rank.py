"""The arithmetic of a LoRA merge."""

from dataclasses import dataclass, field

from unshard.catalog import DType, Tensor
from unshard.catalog.box import Box
from unshard.catalog.operations.arithmetic import require_range, store
from unshard.catalog.tensor import Array, Computation, Inputs, Region

_SUMMED_AT_ONCE = 1 << 18


def _wide(inputs: Inputs, index: int) -> Array:
    """Reads an input as float32, or as float64 if it is that wide."""
    numbers = inputs.numbers(index)
    return numbers.astype("float64" if numbers.itemsize == 8 else "float32", copy=False)


def _wide_bytes(regions: list[Region]) -> int:
    """Returns the bytes that the regions take as they are read, plus their float32 copies."""
    return sum(box.size * (tensor.dtype.itemsize + 4) for tensor, box in regions)


@dataclass(eq=False)
class Adapted(Computation):
    """`base + scale * B @ A`, or with the product transposed. A convolution's kernel is part of A's columns."""

    inputs: tuple[Tensor, Tensor, Tensor]  # base, A, B
    scale: float
    transposed: bool
    dtype: DType

    def needs(self, box: Box) -> list[Region]:
        base, a, b = self.inputs
        product = Box(box.offset[::-1], box.shape[::-1]) if self.transposed else box
        columns, rows = product.along(0, 0, a.shape[0]), b.box.along(0, product.offset[0], product.shape[0])
        return [Region(base, box), Region(a, columns), Region(b, rows)]

    def scratch(self, box: Box) -> int:
        return _wide_bytes(self.needs(box)) + 2 * box.size * max(self.inputs[0].dtype.itemsize, 4)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        rank = self.inputs[1].shape[0]
        down, up = _wide(inputs, 1).reshape(rank, -1), _wide(inputs, 2).reshape(-1, rank)
        total = (down.T @ up.T if self.transposed else up @ down).reshape(box.shape)
        total *= self.scale
        total = total + _wide(inputs, 0)
        require_range(total, self.dtype, "a merged weight")
        store(total, out, self.dtype)


@dataclass(eq=False)
class Shifted(Computation):
    """A bias with a LoRA adapter's merged in: `bias + scale * B's bias`."""

    scale: float

    def scratch(self, box: Box) -> int:
        return 2 * _wide_bytes(self.needs(box))

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        store(_wide(inputs, 0) + self.scale * _wide(inputs, 1), out, self.inputs[0].dtype)


@dataclass(eq=False)
class DoraFactors(Computation):
    """DoRA's float32 factor for each output of a layer, along `axis`: its magnitude over the norm of its weights."""

    inputs: tuple[Tensor, Tensor]  # the adapted weight, and the magnitudes as a vector
    axis: int
    # The norm of a column takes every row to compute, and each block of rows asks for it again.
    known: dict[Box, Array] = field(default_factory=dict)

    def _blocks(self, box: Box) -> list[Box]:
        """Cuts the weights of the outputs in `box` into blocks that are small enough to sum at once."""
        outputs = self.inputs[0].box.along(self.axis, box.offset[self.axis], box.shape[self.axis])
        return list(outputs.blocks(_SUMMED_AT_ONCE))

    def needs(self, box: Box) -> list[Region]:
        if box in self.known:
            return []
        weight, magnitudes = self.inputs
        outputs = Box((box.offset[self.axis],), (box.shape[self.axis],))
        return [Region(magnitudes, outputs), *(Region(weight, block) for block in self._blocks(box))]

    def scratch(self, box: Box) -> int:
        return 16 * min(_SUMMED_AT_ONCE, self.inputs[0].box.size)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        if (factors := self.known.get(box)) is None:
            squares, summed_dims = (
                numpy.zeros(box.size),
                tuple(dim for dim in range(len(box.shape)) if dim != self.axis),
            )
            for index, block in enumerate(self._blocks(box), 1):
                first = block.offset[self.axis] - box.offset[self.axis]
                squares[first : first + block.shape[self.axis]] += numpy.square(inputs.numbers(index)).sum(
                    summed_dims, "f8"
                )
            factors = (_wide(inputs, 0) / numpy.sqrt(squares)).reshape(box.shape)
            if self.axis:
                self.known[box] = factors
        out.view("float32")[...] = factors
