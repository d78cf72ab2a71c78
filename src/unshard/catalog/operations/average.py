"""The weighted mean of several checkpoints' values.

A float32 sum of float32 values rounds at each addition, so a frozen weight would change. A float64 sum takes half as
long again. The mean is therefore formed as the heaviest input less the mean distance from that. Checkpoints of one run
lie close together, so those distances are exact, and an element that is the same in all comes out as it went in.
"""

from dataclasses import dataclass
from functools import cached_property

from unshard.catalog import Array, Box, Computation, DType
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import store
from unshard.catalog.tensor import Inputs

_MOST_TERMS = 256  # float32 has room for the sum of this many 16-bit values


@dataclass(eq=False)
class Average(Computation):
    """The weighted mean of its inputs, accumulated in float32 or wider and rounded once, to `dtype`."""

    weights: tuple[float, ...]
    dtype: DType

    @cached_property
    def _wide(self) -> str:
        """The name of the dtype in which the mean is accumulated."""
        names = {self.dtype.name, *(tensor.dtype.name for tensor in self.inputs)}
        if any(name.startswith("complex") for name in names):
            return "complex128"
        return "float64" if "float64" in names else "float32"

    @cached_property
    def _is_mixed(self) -> bool:
        """Whether an input or the result has another dtype than the accumulator."""
        return any(dtype.name != self._wide for dtype in (self.dtype, *(tensor.dtype for tensor in self.inputs)))

    @cached_property
    def _can_sum(self) -> bool:
        """Says whether a plain sum, which is faster, loses nothing: that of narrow values, or one that is halved."""
        is_narrow = all(tensor.dtype.itemsize <= 2 for tensor in self.inputs)
        are_counts = all(weight.is_integer() for weight in self.weights) and sum(self.weights) <= _MOST_TERMS
        return (is_narrow and are_counts) or self.weights == (1, 1)

    @cached_property
    def _heaviest_first(self) -> list[int]:
        return sorted(range(len(self.inputs)), key=self.weights.__getitem__, reverse=True)

    def scratch(self, box: Box) -> int:
        return box.size * DTYPES[self._wide].itemsize * (4 if self._is_mixed else 2)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        """Computes the mean of `box`. It reads one input at a time, so the memory does not grow with their number."""
        import numpy

        is_direct = self.dtype.name == self._wide and out.flags.c_contiguous
        # One allocation, which malloc hands out again. Several would go back to the system after each block.
        buffers = numpy.empty((2 if is_direct else 3, *box.shape), self._wide)
        term, origin = buffers[0, ...], buffers[1, ...]
        total = out.view(self._wide) if is_direct else buffers[2, ...]
        float_errors: list[object] = []
        with numpy.errstate(call=lambda *what: float_errors.append(what), over="call", invalid="call", under="ignore"):
            if self._can_sum:
                self._by_sum(inputs, total, term)
            else:
                self._by_distance(inputs, total, term, origin)
            if not is_direct:
                store(total, out, self.dtype)
        if float_errors:
            self._mend(inputs, out, term)

    def _read(self, inputs: Inputs, index: int, buffer: Array) -> Array:
        """Reads one input into `buffer`, which has the accumulator's dtype, and returns that."""
        dtype = self.inputs[index].dtype
        if dtype.name == self._wide:
            inputs.read(index, buffer.view(dtype.raw))
        elif dtype.name == "bfloat16" and self._wide == "float32":  # twice as fast as the dtype's own cast
            bits = buffer.view("u4")
            bits[...] = inputs.read(index)
            bits <<= 16
        else:
            buffer[...] = inputs.numbers(index)
        return buffer

    def _by_sum(self, inputs: Inputs, total: Array, term: Array) -> None:
        """Computes the mean into `total` as a plain weighted sum."""
        _scale(self._read(inputs, 0, total), self.weights[0])
        for index, weight in enumerate(self.weights[1:], 1):
            total += _scale(self._read(inputs, index, term), weight)
        total /= sum(self.weights)

    def _by_distance(self, inputs: Inputs, total: Array, term: Array, origin: Array) -> None:
        """Computes the mean into `total` as the heaviest input less the mean distance from it."""
        import numpy

        heaviest, first, *others = self._heaviest_first
        self._read(inputs, heaviest, origin)
        _scale(numpy.subtract(origin, self._read(inputs, first, total), total), self.weights[first])
        for index in others:
            total += _scale(numpy.subtract(origin, self._read(inputs, index, term), term), self.weights[index])
        total /= sum(self.weights)
        numpy.subtract(origin, total, total)

    def _mend(self, inputs: Inputs, out: Array, term: Array) -> None:
        """Recomputes in double precision the elements of `out` that are not finite.

        Infinities, as in a mask, have no distance; and a sum or a distance may overflow where the mean does not.
        """
        import numpy

        with numpy.errstate(all="ignore"):
            lost = ~numpy.isfinite(out.view(self.dtype.numpy))
            means = numpy.zeros(lost.sum(), numpy.promote_types(self._wide, "float64"))
            for index, weight in enumerate(self.weights):
                means += self._read(inputs, index, term)[lost].astype(means.dtype) * (weight / sum(self.weights))
        if means.size:
            store(means, mended := out[lost], self.dtype)
            out[lost] = mended


def _scale(values: Array, weight: float) -> Array:
    if weight != 1:
        values *= weight
    return values
