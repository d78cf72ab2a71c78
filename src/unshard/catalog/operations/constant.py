"""Tensors whose elements are already in this process's memory."""

from dataclasses import dataclass
from typing import Any

from unshard.catalog import Tensor
from unshard.catalog.box import Box
from unshard.catalog.dtypes import DTYPES, DType
from unshard.catalog.tensor import Array, Computation, Inputs
from unshard.errors import UnsupportedError


@dataclass(eq=False)
class Constant(Computation):
    array: Array  # in the raw dtype

    def scratch(self, box: Box) -> int:
        return 0

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        out[...] = self.array[box.slices]


def of_array(array: Array, dtype: DType) -> Tensor:
    """Returns a tensor whose elements are those of `array`, which has the raw dtype and is not copied."""
    return Tensor.of(array.shape, dtype, Constant((), array))


def constant(value: Any) -> Tensor:
    """Makes a tensor of a number or a numeric numpy array."""
    import numpy

    array = numpy.asarray(value)
    if array.dtype.name not in DTYPES:
        raise UnsupportedError(f"No tensor can hold {value!r:.60}.")
    dtype = DTYPES[array.dtype.name]
    return of_array(array.astype(array.dtype.name, order="C").view(dtype.raw), dtype)
