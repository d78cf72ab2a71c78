"""The weighted mean of several checkpoints' values.

A float32 sum of float32 values rounds at each step, so a frozen weight would change. A float64 sum takes half as long
again. The mean is therefore formed as the heaviest input less the mean distance from that. Checkpoints of one run lie
close together, so those distances are exact, and an element that is the same in all of them comes out as it went in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from unshard.catalog import Array, Box, DType, Operation
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import store
from unshard.catalog.tensor import Inputs

_Read = Callable[[int, Array], Array]  # fills the buffer with that input's values
_MOST_TERMS = 256  # of 16 bits, whose sum float32 has room for


@dataclass(eq=False)
class Average(Operation):
    """It is accumulated in float32 or wider, and rounded once, to `dtype`."""

    weights: tuple[float, ...]
    dtype: DType

    @cached_property
    def _wide(self) -> str:
        names = {self.dtype.name, *(tensor.dtype.name for tensor in self.inputs)}
        if any(name.startswith("complex") for name in names):
            return "complex128"
        return "float64" if "float64" in names else "float32"

    @cached_property
    def _is_mixed(self) -> bool:
        return any(dtype.name != self._wide for dtype in (self.dtype, *(tensor.dtype for tensor in self.inputs)))

    @cached_property
    def _can_sum(self) -> bool:
        """Says whether a plain sum, which is faster, loses nothing: that of narrow values, or one that is halved."""
        is_narrow = all(tensor.dtype.itemsize <= 2 for tensor in self.inputs)
        are_counts = all(weight.is_integer() for weight in self.weights) and sum(self.weights) <= _MOST_TERMS
        return (is_narrow and are_counts) or self.weights == (1, 1)

    def scratch(self, box: Box) -> int:
        return box.size * DTYPES[self._wide].itemsize * (5 if self._is_mixed else 3)  # with one for the rounding

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        """Reads one input at a time, so the memory does not grow with their number."""
        import numpy

        # One allocation, which malloc hands out again. Several would go back to the system after each block.
        total, origin, term, *narrow = numpy.empty((4 if self._is_mixed else 3, box.size), self._wide)
        if is_direct := self.dtype.name == self._wide and out.flags.c_contiguous:
            total = out.reshape(-1).view(self._wide)

        def read(index: int, buffer: Array) -> Array:
            dtype = self.inputs[index].dtype
            raw = (buffer if dtype.name == self._wide else narrow[0]).view(dtype.raw)[: box.size]
            inputs.read(index, raw.reshape(box.shape))
            if dtype.name != self._wide:
                _widen(raw.view(dtype.numpy), buffer)
            return buffer

        troubles: list[object] = []
        with numpy.errstate(call=lambda *what: troubles.append(what), over="call", invalid="call", under="ignore"):
            if self._can_sum:
                self._by_sum(read, total, term)
            else:
                self._by_distance(read, total, term, origin)
        if troubles:
            self._mend(read, total, term)
        if not is_direct:
            store(total.reshape(box.shape), out, self.dtype)

    def _by_sum(self, read: _Read, total: Array, term: Array) -> None:
        _scale(read(0, total), self.weights[0])
        for index in range(1, len(self.inputs)):
            total += _scale(read(index, term), self.weights[index])
        total /= sum(self.weights)

    def _by_distance(self, read: _Read, total: Array, term: Array, origin: Array) -> None:
        import numpy

        heaviest, first, *others = sorted(range(len(self.inputs)), key=self.weights.__getitem__, reverse=True)
        read(heaviest, origin)
        _scale(numpy.subtract(origin, read(first, total), out=total), self.weights[first])
        for index in others:
            total += _scale(numpy.subtract(origin, read(index, term), out=term), self.weights[index])
        total /= sum(self.weights)
        numpy.subtract(origin, total, out=total)

    def _mend(self, read: _Read, total: Array, term: Array) -> None:
        """Infinities, as in a mask, have no distance; and a sum or a distance may overflow where the mean does not."""
        import numpy

        lost, wider = ~numpy.isfinite(total), numpy.promote_types(total.dtype, "float64")
        shares = [weight / sum(self.weights) for weight in self.weights]
        with numpy.errstate(all="ignore"):
            total[lost] = sum(read(index, term)[lost].astype(wider) * share for index, share in enumerate(shares))


def _scale(values: Array, weight: float) -> Array:
    if weight != 1:
        values *= weight
    return values


def _widen(values: Array, buffer: Array) -> None:
    if values.dtype.name == "bfloat16" and buffer.dtype == "float32":  # twice as fast as the dtype's own cast
        bits = buffer.view("u4")
        bits[...] = values.view("u2")
        bits <<= 16
    else:
        buffer[...] = values
