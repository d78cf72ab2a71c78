"""Element types, under the names that torch, safetensors and numpy give them."""

from typing import Any, NamedTuple

from unshard.errors import UnsupportedError, UsageError


class DType(NamedTuple):
    name: str  # as in `torch.float32`
    itemsize: int
    safetensors: str | None
    storage: str | None = None  # torch's typed storage class, which newer dtypes lack

    @property
    def is_floating(self) -> bool:
        return "float" in self.name and not self.is_packed

    @property
    def is_packed(self) -> bool:
        """Whether an element holds two numbers in a form that numpy has no type for."""
        return self.name in ("float4_e2m1fn_x2", "complex32")

    @property
    def raw(self) -> str:
        """A numpy type of the same width. Data travels as this, so that no bit is ever interpreted on the way."""
        return "V16" if self.itemsize == 16 else f"u{self.itemsize}"

    @property
    def numpy(self) -> Any:
        """The numpy type that interprets the elements as numbers. A packed dtype has none, and raises `UsageError`."""
        if self.is_packed:
            raise UsageError(f"numpy has no type for {self.name}. Use torch for this tensor.")
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes

            return getattr(ml_dtypes, self.name)
        return self.name

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "F64", "DoubleStorage"),
        DType("float32", 4, "F32", "FloatStorage"),
        DType("float16", 2, "F16", "HalfStorage"),
        DType("bfloat16", 2, "BF16", "BFloat16Storage"),
        DType("float8_e4m3fn", 1, "F8_E4M3"),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        DType("float8_e5m2", 1, "F8_E5M2"),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        DType("float4_e2m1fn_x2", 1, None),
        DType("complex128", 16, None, "ComplexDoubleStorage"),
        DType("complex64", 8, "C64", "ComplexFloatStorage"),
        DType("complex32", 4, None),
        DType("int64", 8, "I64", "LongStorage"),
        DType("int32", 4, "I32", "IntStorage"),
        DType("int16", 2, "I16", "ShortStorage"),
        DType("int8", 1, "I8", "CharStorage"),
        DType("uint64", 8, "U64"),
        DType("uint32", 4, "U32"),
        DType("uint16", 2, "U16"),
        DType("uint8", 1, "U8", "ByteStorage"),
        DType("bool", 1, "BOOL", "BoolStorage"),
    )
}
_SHORT_NAMES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


def dtype_named(name: object) -> DType:
    """Returns the dtype for a spelling such as `"bfloat16"`, `"bf16"` or `torch.bfloat16`."""
    text = str(name).lower().removeprefix("torch.")
    if dtype := DTYPES.get(_SHORT_NAMES.get(text, text)):
        return dtype
    raise UnsupportedError(f"The dtype {str(name)!r} is not supported. These are: {', '.join(DTYPES)}.")
