"""A weight times its scales, and the 4-bit numbers that some quantized weights are made of."""

from dataclasses import dataclass

from unshard.catalog import Array, Box, Computation, DType, Inputs, Region, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import require_range, store


@dataclass(eq=False)
class Scaled(Computation):
    """Multiplies a quantized weight by its scales. Those are the inputs, and each scale is for one `block`."""

    block: Shape
    dtype: DType

    def needs(self, box: Box) -> list[Region]:
        weight, scale = self.inputs
        if scale.box.size == 1:
            return [Region(weight, box), Region(scale, scale.box)]
        spans = [(a // n, -(-b // n)) for a, b, n in zip(box.offset, box.end, self.block, strict=True)]
        spans = spans[: len(scale.shape)]  # a scale for each row may have one dimension only
        blocks = Box(tuple(first for first, _ in spans), tuple(end - first for first, end in spans))
        return [Region(weight, box), Region(scale, blocks)]

    def scratch(self, box: Box) -> int:
        return 16 * box.size

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        scales = inputs.numbers(1).astype("float32")
        if scales.size == 1:
            scales = scales.reshape(())
        else:
            scales = scales.reshape(scales.shape + (1,) * (len(box.shape) - scales.ndim))
            for axis, (start, end, length) in enumerate(zip(box.offset, box.end, self.block, strict=True)):
                if scales.shape[axis] > 1:
                    scales = scales.take(numpy.arange(start, end) // length - start // length, axis)
        numbers = inputs.numbers(0).astype("float32") * scales
        require_range(numbers, self.dtype, "a scaled weight")
        store(numbers, out, self.dtype)


_FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


@dataclass(eq=False)
class _Float4(Computation):
    """Decodes bytes that each hold two float4 (E2M1) numbers to float32."""

    def needs(self, box: Box) -> list[Region]:
        first = box.offset[-1] // 2
        return [Region(self.inputs[0], box.along(len(box.shape) - 1, first, -(-box.end[-1] // 2) - first))]

    def scratch(self, box: Box) -> int:
        return 9 * box.size

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        values, byte = numpy.array([*_FLOAT4, *(-value for value in _FLOAT4)], "float32"), numpy.arange(256)
        pairs = numpy.stack([values[byte & 15], values[byte >> 4]], -1).view("u8").reshape(-1)
        skipped = box.offset[-1] % 2
        out[...] = pairs.take(inputs.read(0)).view("u4")[..., skipped : skipped + box.shape[-1]]


def unpacked_float4(packed: Tensor) -> Tensor:
    """Returns packed float4 numbers as float32. Each byte gives two along the last dimension, its low half first."""
    return Tensor.of((*packed.shape[:-1], 2 * packed.shape[-1]), DTYPES["float32"], _Float4((packed,)))
