"""Operations that compute: casts and means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from unshard.catalog import Array, Box, Catalog, DType, Operation, Piece, Reads, Tensor
from unshard.catalog.names import matches

_CACHED = 1 << 18  # so many float32 stay in the processor's cache through several passes


def values(reader: Reads, tensor: Tensor, box: Box) -> Array:
    return reader.read(tensor, box).view(tensor.dtype.numpy)


def store(numbers: Array, out: Array, dtype: DType) -> None:
    """Rounds as torch does: to a narrow type through float32, and saturating where the type has no infinity."""
    import numpy

    if dtype.name == "bfloat16" and numbers.dtype == "float32" and numbers.ndim and not numpy.isnan(numbers.max()):
        for part in Box.whole(numbers.shape).blocks(_CACHED):
            _round_to_bfloat16(numbers[part.slices].view("u4"), out[part.slices])
        return
    with numpy.errstate(all="ignore"):
        if dtype.is_floating and dtype.itemsize < 4:
            numbers = numbers.astype("float32", copy=False)
        if dtype.name == "float8_e4m3fn":
            numbers = numbers.clip(-448, 448)
        out.view(dtype.numpy)[...] = numbers


def _round_to_bfloat16(bits: Array, out: Array) -> None:
    """To the nearest even, in integer steps that numpy vectorises and runs without the GIL. Not for NaN."""
    out[...] = bits >> 16
    dropped = bits.astype("u2")
    dropped |= out & 1  # tips a tie over where the kept half is odd
    out += dropped > 0x8000


@dataclass(eq=False)
class Cast(Operation):
    inputs: tuple[Tensor]
    dtype: DType
    name: str

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        numbers = values(reader, self.inputs[0], box)
        store(numbers, out, self.dtype)
        limit = _LARGEST.get(self.dtype.name)
        if limit and self.dtype.itemsize <= numbers.itemsize and _exceeds(numbers, limit):
            reader.mention(f"Values in {{}} are too large for {self.dtype}. --keep-dtype keeps them.", self.name)


_LARGEST = {
    "float16": 65520,
    "float8_e4m3fn": 464,
    "float8_e4m3fnuz": 248,
    "float8_e5m2": 61440,
    "float8_e5m2fnuz": 61440,
}


def _exceeds(numbers: Array, limit: int) -> bool:
    numbers = numbers.astype("float32") if numbers.itemsize < 4 else numbers
    if numbers.max() < limit and numbers.min() > -limit:
        return False
    sizes = abs(numbers)
    return bool(((sizes >= limit) & (sizes < float("inf"))).any())


@dataclass(eq=False)
class Mean(Operation):
    inputs: tuple[Tensor, ...]

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        dtype = self.inputs[0].dtype
        wide = "complex128" if dtype.name.startswith("complex") else "float64"
        total = values(reader, self.inputs[0], box).astype(wide)
        for copy in self.inputs[1:]:
            total += values(reader, copy, box).astype(wide)
        total /= len(self.inputs)
        store(total, out, dtype)


def cast_whole(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else Tensor.of(tensor.shape, dtype, Cast((tensor,), dtype, name))


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """Piece by piece, so that a rank can still write its own."""
    if tensor.dtype == dtype:
        return tensor
    pieces = [Piece(piece.box, Cast((tensor.alone(piece),), dtype, name)) for piece in tensor.pieces]
    return Tensor(tensor.shape, dtype, pieces)


def with_dtype(catalog: Catalog, dtype: DType | None, keep: Sequence[str]) -> Catalog:
    """Casts the model's floating-point tensors. A tie keeps its dtype if any of its names is to."""
    if dtype is None:
        return catalog
    changed = {tensor: tensor for name, tensor in catalog.model.items() if matches(name, keep)}
    for name, tensor in catalog.model.items():
        if tensor not in changed:
            changed[tensor] = cast(name, tensor, dtype) if tensor.dtype.is_floating else tensor
    return replace(catalog, model={name: changed[tensor] for name, tensor in catalog.model.items()})
