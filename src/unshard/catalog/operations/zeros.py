"""Zeros that one layout has and another lacks."""

from dataclasses import dataclass

from unshard.catalog import Array, Box, Computation, DType, Inputs, Region, Shape, Tensor
from unshard.errors import UnsupportedError


@dataclass(eq=False)
class _Zeros(Computation):
    def scratch(self, box: Box) -> int:
        return 0

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        out[...] = 0


def zeros(shape: Shape, dtype: DType) -> Tensor:
    return Tensor.of(shape, dtype, _Zeros(()))


@dataclass(eq=False)
class _IfZero(Computation):
    """Gives its first input, and raises `refusal` unless the second is all zeros."""

    refusal: str

    def needs(self, box: Box) -> list[Region]:
        kept, dropped = self.inputs
        return [Region(kept, box), Region(dropped, dropped.box)]

    def scratch(self, box: Box) -> int:
        return self.inputs[1].nbytes

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        if inputs.numbers(1).any():
            raise UnsupportedError(self.refusal)
        inputs.read(0, out)


def if_zero(kept: Tensor, dropped: Tensor, refusal: str) -> Tensor:
    """Returns `kept`, which cannot be read unless the small tensor `dropped` is all zeros."""
    return Tensor.of(kept.shape, kept.dtype, _IfZero((kept, dropped), refusal))
