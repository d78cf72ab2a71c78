"""From several checkpoints of one model, in one layout, to their mean."""

from collections.abc import Sequence

from unshard.catalog import Catalog, DType, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.names import matches
from unshard.catalog.operations.average import Average
from unshard.edits.adapters.peft import has_adapters
from unshard.edits.quantized.scales import find_scales
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import listed
from unshard.options import flag


def average_models(
    catalogs: Sequence[Catalog], labels: Sequence[str], weights: Sequence[float], edits: Edits
) -> dict[str, Tensor]:
    """Returns the weighted mean of the catalogs' models.

    What cannot be averaged is taken from the last. `labels` name the catalogs in messages.
    """
    last = catalogs[-1].model
    for catalog, label in zip(catalogs[:-1], labels, strict=False):
        _require_alike(catalog.model, label, last, labels[-1])
    quantized = _equal_quantized(catalogs, edits)
    if has_adapters(last):
        raise UnsupportedError(
            "The checkpoints hold LoRA adapters, and the mean of their factors is not that of the models that they "
            f"give. Pass {flag('merge_lora')}, and for adapters without their base {flag('fill_from')}."
        )
    # In this unit the usual weights are exact in float32, and many are 1.
    shares = tuple(weight / min(weights) for weight in weights)
    means: dict[tuple[Tensor, ...], Tensor] = {}  # by their inputs, so that ties stay
    model = {}
    for name, tensor in last.items():
        inputs = tuple(catalog.model[name] for catalog in catalogs)
        if name in quantized or not _is_number(tensor.dtype) or len(set(inputs)) == 1:
            model[name] = tensor
            continue
        dtype = _dtype_before_cast(name, tensor.dtype, edits)
        model[name] = means.setdefault(inputs, Tensor.of(tensor.shape, dtype, Average(inputs, shares, dtype)))
    return model


def _is_number(dtype: DType) -> bool:
    """Says whether tensors of this dtype are averaged: floating-point and complex ones are."""
    return dtype.is_floating or (dtype.name.startswith("complex") and not dtype.is_packed)


def _dtype_before_cast(name: str, stored: DType, edits: Edits) -> DType:
    """Returns the dtype to compute a mean in: its own, or a wide one if a cast follows, so that it rounds only once."""
    wanted = edits.dtype
    if wanted in (None, stored) or not stored.is_floating or matches(name, edits.options.keep_dtype):
        return stored
    return DTYPES["float64" if "float64" in (stored.name, str(wanted)) else "float32"]


def _require_alike(model: dict[str, Tensor], label: str, last: dict[str, Tensor], last_label: str) -> None:
    """Refuses a model whose names, shapes or kinds of dtype differ from the last one's."""
    missing, unexpected = [n for n in last if n not in model], [n for n in model if n not in last]
    if missing or unexpected:
        raise MismatchError(
            f"Only checkpoints of one model can be averaged. Only {label} has: {listed(unexpected, 3) or 'nothing'}. "
            f"Only {last_label} has: {listed(missing, 3) or 'nothing'}. If those are the same tensors, match the "
            f"names with {flag('rename')}.",
            missing=missing,
            unexpected=unexpected,
        )
    for name, tensor in last.items():
        earlier = model[name]
        if earlier.shape != tensor.shape or (
            earlier.dtype != tensor.dtype and not _are_alike(earlier.dtype, tensor.dtype)
        ):
            raise MismatchError(
                f"{name!r} is {earlier} in {label} and {tensor} in {last_label}. Only checkpoints of one model can be "
                "averaged."
            )


def _are_alike(first: DType, second: DType) -> bool:
    return (first.is_floating, _is_number(first)) == (second.is_floating, _is_number(second))


def _equal_quantized(catalogs: Sequence[Catalog], edits: Edits) -> set[str]:
    """Returns the quantized weights with their scales, which must be the same everywhere, as a frozen base's are."""
    pairs = {name: scales for catalog in catalogs for name, scales in find_scales(catalog.model).items()}
    last = catalogs[-1].model
    pairs = {name: [] for name, tensor in last.items() if tensor.dtype.is_packed} | pairs
    for weight, scales in pairs.items():
        for name in (*scales, weight):
            if not edits.comparisons.are_equal(name, [(catalog.model[name], last[name]) for catalog in catalogs[:-1]]):
                can_dequantize = last[weight].dtype.is_floating and edits.dtype is None
                advice = f"Pass {flag('dtype', 'bfloat16')}" if can_dequantize else "Dequantize each checkpoint first"
                raise UnsupportedError(
                    f"{weight!r} is quantized and differs between the checkpoints. The mean of its codes and scales "
                    f"would not be that of its values. {advice}."
                )
    return {*pairs, *(scale for scales in pairs.values() for scale in scales)}
