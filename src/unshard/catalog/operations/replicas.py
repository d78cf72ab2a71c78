"""Copies that should be equal. `edits.joining.replicas` decides when to compare them, and what a difference means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unshard.catalog.box import Box
from unshard.catalog.dtypes import DType
from unshard.catalog.tensor import Array, Computation, Inputs
from unshard.errors import DamageError, UnshardError
from unshard.options import flag

DRIFTED = "Running statistics differ between ranks, as they do by design. The lowest rank's are used for {}."
_MEASURED = 1 << 16  # a gap is measured over this many elements, from the first that differs


class Gap(NamedTuple):
    """How far two copies are apart. It is NaN where that cannot be said in numbers."""

    largest: float = float("nan")
    relative: float = float("nan")  # |a - b| / |a|, as L2 norms
    # The same against the spread of the values, since unrelated norm weights are all near one.
    relative_to_spread: float = float("nan")

    @staticmethod
    def between(first: Array, other: Array, dtype: DType) -> "Gap":
        """Measures the gap between two arrays in the raw dtype, on a sample from their first difference on."""
        import numpy

        start = max(0, min(int((first != other).argmax()), first.size - _MEASURED))
        wide = complex if dtype.name.startswith("complex") else float
        with numpy.errstate(all="ignore"):
            try:
                a, b = (raw.flat[start : start + _MEASURED].view(dtype.numpy).astype(wide) for raw in (first, other))
            except (TypeError, ValueError, UnshardError):  # a packed dtype
                return Gap()
            norm = numpy.linalg.norm
            size, distance = max(norm(a), norm(b)), norm(a - b)
            return Gap(float(abs(a - b).max()), float(distance / size), float(distance / norm(a - a.mean())))

    @property
    def is_rounding(self) -> bool:
        return self.relative < 1e-5

    @property
    def is_drift(self) -> bool:
        """Says whether they are still nearly the same tensor."""
        return self.is_rounding or self.relative_to_spread < 0.05

    def __str__(self) -> str:
        if not self.relative >= 0:
            return "in bits that give no finite distance"
        return f"by {100 * self.relative:.3g}% of their size and up to {self.largest:.3g}"


# Makes the error from the tensor's name, the labels of two copies, and their gap. It may have to be pickled.
MakeError = Callable[[str, str, str, Gap], UnshardError]


def copies_differ(name: str, first: str, other: str, gap: Gap, *, has_reference: bool = False) -> UnshardError:
    """Returns the error for two copies of a tensor that differ, with advice that depends on how far apart they are.

    Choosing one is advised only for nearly equal copies: among slices or layers it would drop all but one.
    """
    choose = f"choose with {flag('replicas', f'{name}=first')}"
    if has_reference and gap.is_drift:
        advice = f"They are one tensor whose copies drifted apart: {choose}."
    elif has_reference:
        advice = (
            "The reference has room for only one, and they are too far apart for one to stand for all. Check that "
            "they are from one step of one run, and that the reference has all of its layers and experts."
        )
    elif gap.is_rounding:
        advice = f"That is only rounding: {choose}."
    else:
        advice = (
            f"Pass {flag('like')} with the plain model, which shows whether they are renumbered layers, hand-split "
            "shards or one tensor."
        )
    return DamageError(f"The copies of {name!r} in {first} and {other} differ {gap}. {advice}")


@dataclass(eq=False)
class Replicas(Computation):
    """Gives the first copy, and compares the others with it as it is read."""

    name: str
    labels: Sequence[str]  # where each copy is
    may_differ: bool = False  # as BatchNorm statistics do
    make_error: MakeError = copies_differ
    warning: str = DRIFTED  # the notice for copies that may differ, and do

    def scratch(self, box: Box) -> int:
        return box.size * (max(copy.dtype.itemsize for copy in self.inputs) + 1)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        inputs.read(0, out)
        for index in range(1, len(self.inputs)):
            if (gap := self._gap(index, out, inputs)) is None:
                continue
            if not self.may_differ:
                raise self.make_error(self.name, self.labels[0], self.labels[index], gap)
            inputs.mention(self.warning, self.name)
            return

    def _gap(self, index: int, first: Array, inputs: Inputs) -> Gap | None:
        """Reads copy `index` and returns its gap from `first`, or None if they are equal."""
        if (dtype := self.inputs[index].dtype) != self.inputs[0].dtype:
            return Gap()
        copy = inputs.read(index)
        return None if (copy == first).all() else Gap.between(first, copy, dtype)


@dataclass(eq=False)
class TrainedCopy(Replicas):
    """Gives the first copy, and lets the others differ from it where it equals a tensor that it may be tied to.

    Those tensors come after the copies among the inputs, and have no label.
    """

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        inputs.read(0, out)
        for index in range(1, len(self.labels)):
            if (gap := self._gap(index, out, inputs)) is None:
                continue
            if all(self._gap(twin, out, inputs) for twin in range(len(self.labels), len(self.inputs))):
                raise self.make_error(self.name, self.labels[0], self.labels[index], gap)
            inputs.mention(self.warning, self.name)
            return
