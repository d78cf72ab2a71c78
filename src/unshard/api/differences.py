"""How far pairs of tensors are apart, and which tensors of two checkpoints are the same under other names."""

import math
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy

from unshard.catalog import Array, Box, DType, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.names import natural_order
from unshard.catalog.operations.arithmetic import store
from unshard.engine import Reader, for_each_block
from unshard.engine.plan import Plan
from unshard.results import Difference

Tolerance = tuple[float, float] | None  # absolute and relative

_CACHED = 1 << 15  # so many float64 of each operand stay in the processor's cache
_SAMPLE = 1024


@dataclass
class _Tally:
    """The running totals of comparing two tensors, block by block."""

    elements: int = 0  # that differ
    largest: float = 0.0
    distance: float = 0.0  # the squared L2 norm of a - b
    size: float = 0.0  # the squared L2 norm of b
    is_cast: bool = True
    equal_blocks: list[Box] = field(default_factory=list)  # whose size is worked out only if others differ

    def add(self, other: "_Tally") -> None:
        self.elements += other.elements
        self.largest = float(numpy.maximum(self.largest, other.largest))
        self.distance += other.distance
        self.size += other.size
        self.is_cast &= other.is_cast
        self.equal_blocks += other.equal_blocks

    @property
    def relative(self) -> float:
        if self.size:
            return math.sqrt(self.distance / self.size)
        return self.distance * math.inf if self.distance else 0.0


def differences(
    pairs: Mapping[str, tuple[Tensor, Tensor]], tolerance: Tolerance, reader: Reader
) -> dict[str, Difference]:
    """Compares each pair of tensors, and returns a `Difference` for those that differ, in the order of `pairs`."""
    tallies, lock = {name: _Tally() for name, (a, b) in pairs.items() if _are_comparable(a, b)}, threading.Lock()

    def compare(plan: Plan, name: str) -> None:
        (a, b), box = pairs[name], plan.box
        x, y = reader.run(plan).reshape(-1), reader.read(b, box).reshape(-1)
        tally = _Tally()
        if a.dtype == b.dtype and (x == y).all():
            tally.equal_blocks.append(box)
        else:
            for at in range(0, box.size, _CACHED):
                tally.add(
                    _tally(x[at : at + _CACHED], a.dtype, y[at : at + _CACHED], b.dtype, tolerance, tally.is_cast)
                )
        with lock:
            tallies[name].add(tally)

    def measure(plan: Plan, name: str) -> None:
        y = reader.run(plan).reshape(-1)
        size = sum(_size(_numbers(y[at : at + _CACHED], plan.dtype)) for at in range(0, y.size, _CACHED))
        with lock:
            tallies[name].size += size

    for_each_block(reader, [(name, pairs[name][0], pairs[name][0].box) for name in tallies], compare)
    rest = [
        (name, pairs[name][1], box)
        for name, totals in tallies.items()
        if totals.elements
        for box in totals.equal_blocks
    ]
    for_each_block(reader, rest, measure)
    result = {}
    for name, (a, b) in pairs.items():
        if (tally := tallies.get(name)) is None:
            result[name] = Difference(str(a), str(b))
        elif a.dtype != b.dtype and not tolerance:
            result[name] = Difference(str(a), str(b), None, None, tally.relative, tally.is_cast)
        elif tally.elements:
            result[name] = Difference(str(a), str(b), tally.elements, tally.largest, tally.relative, tally.is_cast)
    return result


def _are_comparable(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or not (a.dtype.is_packed or b.dtype.is_packed))


def _tally(raw_x: Array, x_type: DType, raw_y: Array, y_type: DType, tolerance: Tolerance, may_be_cast: bool) -> _Tally:
    """Compares two flat arrays in their raw dtypes, and returns the totals."""
    x, y = _numbers(raw_x, x_type), _numbers(raw_y, y_type)
    with numpy.errstate(all="ignore"):
        gaps = abs(x - y)
        is_same = raw_x == raw_y if x_type == y_type else (x == y) | ((x != x) & (y != y))
        if not numpy.isfinite(gaps.max()):
            gaps[is_same] = 0  # an infinity or a NaN that both have
        is_off = ~numpy.isclose(x, y, tolerance[1], tolerance[0], equal_nan=True) if tolerance else ~is_same
        largest = gaps[is_off].max(initial=0) if tolerance else gaps.max()
        is_cast = may_be_cast and x_type != y_type and bool(is_same.all() or _is_rounded(x, x_type, y, y_type))
        return _Tally(int(numpy.count_nonzero(is_off)), float(largest), float(gaps @ gaps), _size(y), is_cast)


def _is_rounded(x: Array, x_type: DType, y: Array, y_type: DType) -> bool:
    """Says whether either is what a cast makes of the other."""
    if not (x_type.is_floating and y_type.is_floating):
        return False
    ways = ((x, y, y_type), (y, x, x_type))
    return any(numpy.array_equal(_rounded(source, dtype), result, equal_nan=True) for source, result, dtype in ways)


def _rounded(numbers: Array, dtype: DType) -> Array:
    store(numbers, raw := numpy.empty(numbers.shape, dtype.raw), dtype)
    return _numbers(raw, dtype)


def _size(numbers: Array) -> float:
    """Returns the square of the L2 norm, without any infinities and NaNs, which would hide all else."""
    with numpy.errstate(all="ignore"):
        size = numpy.vdot(numbers, numbers).real
        if not numpy.isfinite(size):
            size = numpy.vdot(finite := numbers[numpy.isfinite(numbers)], finite).real
    return float(size)


def _numbers(raw: Array, dtype: DType) -> Array:
    """Returns raw elements as numbers of a wide type, for comparing across dtypes."""
    values = raw if dtype.is_packed else raw.view(dtype.numpy)
    wide = {"c": "complex128", "i": "longdouble", "u": "longdouble"}.get(values.dtype.kind, "float64")
    with numpy.errstate(invalid="ignore"):
        return values.astype(wide)


def pair_by_values(left: Mapping[str, Tensor], right: Mapping[str, Tensor], reader: Reader) -> dict[str, str] | None:
    """Pairs each name of `left` with one of `right` by shape and first elements, or returns None if it cannot.

    The pairs are only a guess until their tensors are compared in full.
    """
    if Counter(tensor.shape for tensor in left.values()) != Counter(tensor.shape for tensor in right.values()):
        return None
    narrowest: dict[Shape, DType] = {}
    for tensor in (*left.values(), *right.values()):
        if tensor.dtype.is_floating:
            known = narrowest.get(tensor.shape, DTYPES["float64"])
            narrowest[tensor.shape] = min(known, tensor.dtype, key=lambda dtype: (dtype.itemsize, dtype.name))

    def mark(tensor: Tensor) -> object:
        """Returns a key that a tensor shares with its copies and casts."""
        if not tensor.nbytes:
            return tensor.shape
        raw = reader.read(tensor, next(tensor.box.blocks(_SAMPLE))).reshape(-1)
        if tensor.dtype.is_floating:
            raw = _rounded(_numbers(raw, tensor.dtype), narrowest[tensor.shape])
        return tensor.shape, hash(raw.tobytes())

    waiting: dict[object, list[str]] = {}
    for name in sorted(right, key=natural_order, reverse=True):
        waiting.setdefault(mark(right[name]), []).append(name)
    pairs = {}
    for name in sorted(left, key=natural_order):
        if not (candidates := waiting.get(mark(left[name]))):
            return None
        pairs[name] = candidates.pop()
    return {name: pairs[name] for name in left}
