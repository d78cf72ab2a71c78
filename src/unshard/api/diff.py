"""`diff`: compares two checkpoints by their plain names, whatever their formats and world sizes."""

import threading
from dataclasses import dataclass, field, replace
from typing import NoReturn, Unpack

import numpy

from unshard.api.source import ReadOptions, Source, Sources
from unshard.catalog import Array, Box, Catalog, Tensor
from unshard.catalog.values import leaves
from unshard.containers.entries import NoSuchKey
from unshard.discovery.steps import Found
from unshard.edits.naming import all_names
from unshard.edits.options import parse_size
from unshard.edits.parts import Part, checked_part, only, optimizer_tensors
from unshard.edits.peft import has_adapters
from unshard.engine import Budget, Reader, for_each_block
from unshard.errors import UnshardError
from unshard.notices import reported


@dataclass
class Difference:
    """How one tensor differs."""

    a: str  # dtype and shape
    b: str
    elements: int | None = None  # None where the shapes or dtypes already differ
    largest: float | None = None  # absolute


@dataclass
class Comparison:
    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different: dict[str, Difference] = field(default_factory=dict)

    @property
    def equal(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different)

    def __bool__(self) -> NoReturn:
        raise UnshardError("The result of diff is neither true nor false, since both readings are natural. Use .equal.")


def diff(
    a: Sources,
    b: Sources,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    part: Part = "model",
    memory: int | str | None = None,
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Bit for bit; or, given a tolerance, by `|a - b| <= atol + rtol * |b|`, whatever the dtypes.

    The options apply to both sides. `key` and `merge_lora` apply to each side that has such an entry or adapters.
    """
    checked_part(part)
    if not ((atol or 0) >= 0 and (rtol or 0) >= 0):
        raise UnshardError("A tolerance cannot be negative.")
    tolerance = None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)
    with reported():
        sources = [Source.of(side, options) for side in (a, b)]
        left, right = (_tensors(catalog, part) for catalog in _catalogs(sources))
        budget = parse_size("--memory", memory)
        reader = Reader(Budget.of(budget, remote=any(source.is_remote for source in sources)))
        reader.prove([*left.items(), *right.items()])
        result = Comparison(len(left.keys() & right.keys()))
        result.only_in_a = [name for name in left if name not in right]
        result.only_in_b = [name for name in right if name not in left]
        result.different = _differences(left, right, tolerance, reader)
        reader.finish()
    return result


def _catalogs(sources: list[Source]) -> list[Catalog]:
    """One side is often the other's export, which has neither its several entries nor its adapters."""
    found = _found(sources)
    adapted = [has_adapters(all_names(one.parts)) for one in found]
    for source, is_adapted in zip(sources, adapted, strict=True):
        if any(adapted) and not is_adapted:
            source.edits = replace(source.edits, merge_lora=False, base=None)
    return [source.plain(one) for source, one in zip(sources, found, strict=True)]


def _found(sources: list[Source]) -> list[Found]:
    found = []
    for source in sources:
        try:
            found.append(source.find())
        except NoSuchKey:
            source.key = None
            if not any(other.key for other in sources):
                raise
            found.append(source.find())
    return found


def _tensors(catalog: Catalog, part: Part) -> dict[str, Tensor]:
    catalog = only(catalog, part)
    return catalog.model | optimizer_tensors(catalog) | dict(leaves(catalog.extra, Tensor, "extra"))


def _differences(
    left: dict[str, Tensor],
    right: dict[str, Tensor],
    tolerance: tuple[float, float] | None,
    reader: Reader,
) -> dict[str, Difference]:
    found: dict[str, Difference] = {}
    comparable = []
    for name in (name for name in left if name in right):
        if left[name].shape == right[name].shape and (tolerance or left[name].dtype == right[name].dtype):
            comparable.append((name, left[name], left[name].box))
        else:
            found[name] = Difference(str(left[name]), str(right[name]))
    lock = threading.Lock()

    def compare(name: str, tensor: Tensor, box: Box) -> None:
        other = right[name]
        raw = reader.read(tensor, box).reshape(-1), reader.read(other, box).reshape(-1)
        unequal = raw[0] != raw[1] if tensor.dtype == other.dtype else numpy.ones(box.size, bool)
        if not unequal.any():
            return
        x, y = _numbers(raw[0][unequal], tensor), _numbers(raw[1][unequal], other)
        with numpy.errstate(all="ignore"):
            far = ~numpy.isclose(x, y, tolerance[1], tolerance[0], equal_nan=True) if tolerance else slice(None)
            gaps = abs(x[far] - y[far])
        if gaps.size:
            with lock:
                difference = found.setdefault(name, Difference(str(tensor), str(other), 0, 0.0))
                difference.elements = (difference.elements or 0) + gaps.size
                difference.largest = float(numpy.maximum(difference.largest or 0, gaps.max()))

    for_each_block(reader, comparable, compare)
    return {name: found[name] for name in left if name in found}


def _numbers(raw: Array, tensor: Tensor) -> Array:
    values = raw if tensor.dtype.is_packed else raw.view(tensor.dtype.numpy)
    wide = {"c": "complex128", "i": "longdouble", "u": "longdouble"}.get(values.dtype.kind, "float64")
    with numpy.errstate(invalid="ignore"):
        return values.astype(wide)
