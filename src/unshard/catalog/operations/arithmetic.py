"""Operations that compute: casts and sums."""

from collections.abc import Sequence
from dataclasses import dataclass

from unshard.catalog import Array, Box, Computation, DType, Piece, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import FilePieces, Inputs
from unshard.errors import MismatchError
from unshard.options import flag

_CACHED = 1 << 18  # so many float32 stay in the processor's cache through several passes


def store(numbers: Array, out: Array, dtype: DType) -> None:
    """Rounds `numbers` to `dtype` and writes them into `out`, which has the raw dtype.

    It rounds as torch does: to a narrow type through float32, and saturating where the type has no infinity.
    """
    import numpy

    if dtype.name == "bfloat16" and numbers.dtype == "float32" and numbers.ndim and not numpy.isnan(numbers.max()):
        for chunk in Box.whole(numbers.shape).blocks(_CACHED):
            _round_to_bfloat16(numbers[chunk.slices].view("u4"), out[chunk.slices])
        return
    with numpy.errstate(all="ignore"):
        if dtype.is_floating and dtype.itemsize < 4:
            numbers = numbers.astype("float32", copy=False)
        if dtype.name == "float8_e4m3fn":
            numbers = numbers.clip(-448, 448)
        out.view(dtype.numpy)[...] = numbers


def _round_to_bfloat16(bits: Array, out: Array) -> None:
    """Rounds float32 bits to bfloat16, ties to even. The input has no NaN.

    It uses integer operations, which numpy runs without the GIL.
    """
    out[...] = bits >> 16
    dropped = bits.astype("u2")
    dropped |= out & 1  # tips a tie over where the kept half is odd
    out += dropped > 0x8000


@dataclass(eq=False)
class Cast(Computation):
    """Converts its input to `dtype`, and refuses values that are too large for it. `name` is for the message."""

    dtype: DType
    name: str

    @property
    def is_portable(self) -> bool:
        """Says whether every device casts finite numbers to the same bits as `cast_numbers`."""
        return {self.inputs[0].dtype.name, self.dtype.name} in ({"float32", "bfloat16"}, {"float32", "float16"})

    def scratch(self, box: Box) -> int:
        source = self.inputs[0].dtype
        return box.size * (source.itemsize + (0 if source.name == "float32" else 4))  # it may go through float32

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        cast_numbers(self.name, inputs.numbers(0), out, self.dtype)


def cast_numbers(name: str, numbers: Array, out: Array, dtype: DType) -> None:
    """Works like `store`, and refuses numbers that are too large."""
    if dtype.itemsize <= numbers.itemsize:
        require_range(numbers, dtype, repr(name))
    store(numbers, out, dtype)


def require_range(numbers: Array, dtype: DType, what: str) -> None:
    """Refuses finite numbers that `dtype` would make infinite, or clamp."""
    if (limit := _TOO_LARGE.get(dtype.name)) and numbers.dtype != dtype.name and _exceeds(numbers, limit):
        raise MismatchError(
            f"Values in {what} are too large for {dtype}. Choose a wider type, or keep theirs with "
            f"{flag('keep_dtype')}."
        )


# The least magnitude that no longer rounds to the largest number of each type.
_TOO_LARGE = {
    "float32": 2.0**128 - 2.0**103,
    "bfloat16": 2.0**128 - 2.0**119,
    "float16": 65520,
    "float8_e4m3fn": 464,
    "float8_e4m3fnuz": 248,
    "float8_e5m2": 61440,
    "float8_e5m2fnuz": 61440,
}


def _exceeds(numbers: Array, limit: float) -> bool:
    """Says whether any finite number has a magnitude of `limit` or more."""
    numbers = numbers.astype("float32") if numbers.itemsize < 4 else numbers
    if numbers.dtype.kind != "f" or not numbers.size:
        return False
    if numbers.max() < limit and numbers.min() > -limit:
        return False
    sizes = abs(numbers)
    return bool(((sizes >= limit) & (sizes < float("inf"))).any())


@dataclass(eq=False)
class Sum(Computation):
    """The inputs' sum, times `factor`, divided by `divisor` and plus `offset`. It is rounded once, to `dtype`."""

    dtype: DType
    factor: float = 1
    divisor: float = 1
    offset: float = 0

    @property
    def _wide(self) -> DType:
        """The dtype in which the sum is accumulated."""
        dtypes = [self.dtype, *(tensor.dtype for tensor in self.inputs)]
        if any(dtype.name.startswith("complex") for dtype in dtypes):
            return DTYPES["complex128"]
        return DTYPES["float64" if len(self.inputs) > 1 or any(d.itemsize == 8 for d in dtypes) else "float32"]

    def scratch(self, box: Box) -> int:
        return box.size * (2 * self._wide.itemsize + self.inputs[0].dtype.itemsize)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        wide = self._wide.name
        total = inputs.numbers(0).astype(wide)
        with numpy.errstate(all="ignore"):  # an overflow is the caller's to see, in the values
            for index in range(1, len(self.inputs)):
                total += inputs.numbers(index).astype(wide)
            if self.factor != 1:
                total *= self.factor
            if self.divisor != 1:
                total /= self.divisor
            if self.offset:
                total += self.offset
        store(total, out, self.dtype)


def mean(tensors: Sequence[Tensor]) -> Tensor:
    shape, dtype = tensors[0].shape, tensors[0].dtype
    return Tensor.of(shape, dtype, Sum(tuple(tensors), dtype, divisor=len(tensors)))


def cast_whole(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """Returns the tensor in `dtype`, as one computed piece."""
    return tensor if tensor.dtype == dtype else Tensor.of(tensor.shape, dtype, Cast((tensor,), dtype, name))


def cast(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """Returns the tensor in `dtype`, cast piece by piece so that a rank can still write its own.

    `FilePieces` are cast as a whole, so that they stay columns.
    """
    if tensor.dtype == dtype:
        return tensor
    if isinstance(tensor.pieces, FilePieces):
        return cast_whole(name, tensor, dtype)
    pieces = [Piece(piece.box, Cast((tensor.alone(piece),), dtype, name)) for piece in tensor.pieces]
    return Tensor(tensor.shape, dtype, pieces)
