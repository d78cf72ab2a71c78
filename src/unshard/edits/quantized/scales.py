"""Quantized weights, which mean nothing without their scales. Either both stay as they are, or the scale is applied."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from unshard.catalog import Catalog, Operation, Tensor
from unshard.catalog.operations.scaled import Scaled
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError, UsageError
from unshard.messages import listed, notice

_SCALE = re.compile(r"scale|absmax|zeros|zero_point|quant_|^SCB$|^g_idx$", re.IGNORECASE)
_OF_ACTIVATIONS = re.compile(r"input|output|(?<![a-z])(act|kv|[qkv]_scale)")
_HOLDS_WEIGHTS = re.compile(r"weight|blocks|packed|kernel|^[wW]")
MXFP4_BLOCK = 32


def find_scales(model: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Returns, for each quantized weight, the tensors that give its numbers their meaning."""
    narrow = [name for name, tensor in model.items() if len(tensor.shape) > 1 and may_be_quantized(tensor)]
    modules: dict[str, list[str]] = {module_of(name): [] for name in narrow}
    for name in model if narrow else ():
        modules.get(module_of(name), []).append(name)
        if module_of(name) in model:  # bitsandbytes hangs them on the weight: `weight.absmax`
            modules.get(module_of(module_of(name)), []).append(name)
    result = {}
    for name in narrow:
        siblings = [sibling for sibling in modules[module_of(name)] if sibling != name]
        if _SCALE.search(leaf_of(name)):
            continue
        if scale := scale_of_mxfp4(name, model):
            result[name] = [scale]
            continue
        is_float8 = model[name].dtype.is_floating
        scales = [
            sibling
            for sibling in siblings
            if sibling.startswith((f"{name}_", f"{name}.")) and "bias" not in leaf_of(sibling)
        ]
        if not is_float8 and not any(_SCALE.search(leaf_of(sibling)) for sibling in scales):
            scales = []
        if not scales and (is_float8 or _HOLDS_WEIGHTS.search(leaf_of(name))):
            scales = [sibling for sibling in siblings if _SCALE.search(leaf_of(sibling))]
            scales = [sibling for sibling in scales if not _OF_ACTIVATIONS.search(leaf_of(sibling))]
        # A model that was cast to float8 as a whole has no scales, whatever its tensors are called.
        if scales := [sibling for sibling in scales if not is_float8 or model[sibling].dtype != model[name].dtype]:
            result[name] = scales
    return result


def may_be_quantized(tensor: Tensor) -> bool:
    """Says whether a tensor has a dtype that quantizers store codes in: one byte wide, or 32-bit integers."""
    return (tensor.dtype.itemsize == 1 and tensor.dtype.name != "bool") or tensor.dtype.name in ("int32", "uint32")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def require_scales_kept(before: Sequence[Catalog], after: Sequence[Catalog], edits: Edits) -> None:
    """Refuses a selection or renaming that keeps a quantized weight and loses its scales.

    A scale under a name that hides it counts as lost, since a later edit would miss it.
    """
    for old, new in zip(before, after, strict=True):
        if not (pairs := find_scales(old.model)):
            continue
        kept = set(new.model.values())
        visible = kept
        if edits.dtype or edits.reference is not None:
            visible = {new.model[scale] for scales in find_scales(new.model).values() for scale in scales}
        for name, scales in pairs.items():
            if old.model[name] in kept and (lost := [scale for scale in scales if old.model[scale] not in visible]):
                raise UsageError(
                    f"{name!r} is quantized, and means nothing without {listed(lost)}. Keep them together, under "
                    "names that differ as these do."
                )


def require_scales_used(model: Mapping[str, Tensor], used: Collection[str], unused: Collection[str]) -> None:
    """Refuses a reference or a model that takes a quantized weight of the checkpoint and leaves its scales unused."""
    left = set(unused)
    for name, scales in find_scales(model).items() if left else ():
        if name in used and (lost := [scale for scale in scales if scale in left]):
            raise MismatchError(
                f"{name!r} is quantized ({model[name]}), and the model has no place for {listed(lost)}, which unshard "
                "cannot apply. Dequantize it with the library that quantized it, or quantize the model alike.",
                unexpected=lost,
            )


def scale_of_mxfp4(name: str, model: Mapping[str, Tensor]) -> str | None:
    """Returns the name of a tensor's scales if it is gpt-oss's MXFP4 blocks, or else None.

    Those hold each expert's rows in blocks of 32 numbers, two to a byte.
    """
    blocks, scale = model[name], f"{name.removesuffix('_blocks')}_scales"
    is_packed = name.endswith("_blocks") and blocks.dtype.name == "uint8" and blocks.shape[3:] == (MXFP4_BLOCK // 2,)
    return scale if is_packed and scale in model and str(model[scale]) == f"uint8 {list(blocks.shape[:3])}" else None


def is_activation_scale(name: str, wanted: Iterable[str]) -> bool:
    """Says whether a name is that of a scale for activations or a KV cache, and is not among the `wanted`."""
    return bool(_SCALE.search(leaf_of(name)) and _OF_ACTIVATIONS.search(leaf_of(name))) and name not in wanted


def is_dequantized(tensor: Tensor) -> bool:
    """Says whether a tensor is computed by multiplying a weight by its scales."""
    operations = [source for _, source in tensor.pieces if isinstance(source, Operation)] if tensor.is_computed else []
    return any(isinstance(operation, Scaled) or any(map(is_dequantized, operation.inputs)) for operation in operations)


def find_uncastable(model: Mapping[str, Tensor], *, is_described: bool) -> set[str]:
    """Returns the tensors that a cast would take out of their kernels' formats.

    Where a config describes a quantization, those are all but the plain weights and biases of plain layers.
    """
    if packed := [module_of(n) for n in model if n.endswith(".absmax") and _holds_numbers(model.get(module_of(n)))]:
        raise UnsupportedError(
            f"{listed(packed, 3)} are 4-bit codes in tensors of a floating-point type, which a cast would ruin. Leave "
            "the dtype as it is, or dequantize the model with bitsandbytes."
        )
    pairs = find_scales(model)
    names = {*pairs, *(scale for scales in pairs.values() for scale in scales)}
    if is_described and not any(map(is_dequantized, model.values())):
        odd = [name for name, tensor in model.items() if len(tensor.shape) > 1 and not _holds_numbers(tensor)]
        layers = set(map(module_of, odd))
        names |= {name for name in model if {module_of(name), module_of(module_of(name))} & layers}
        names |= {name for name in model if _SCALE.search(leaf_of(name))}
        names -= {name for name in names - pairs.keys() if leaf_of(name) == "bias"}
    if names:
        notice(f"Not cast, since they are quantized and go with their scales: {listed(pairs or sorted(names), 3)}.")
    bare = [name for name, t in model.items() if t.dtype.is_floating and t.dtype.itemsize == 1 and len(t.shape) > 1]
    if bare := [name for name in bare if name not in names]:
        notice(f"No scale is found for the float8 weights {listed(bare, 3)}, so their numbers are taken as they are.")
    return names


def _holds_numbers(tensor: Tensor | None) -> bool:
    """Says whether a tensor has a floating-point dtype of more than one byte."""
    return tensor is not None and tensor.dtype.is_floating and tensor.dtype.itemsize > 1
