"""Multiplying quantized weights by their scales."""

import re
from dataclasses import replace

from unshard.catalog import Catalog, DType, Held, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.names import matches
from unshard.catalog.operations.scaled import Scaled, unpacked_float4
from unshard.catalog.operations.views import reshaped, transposed
from unshard.edits.configs import HEADER, Config, model_config, without_header_entries
from unshard.edits.quantized.methods import is_only_scaled, settings_of
from unshard.edits.quantized.scales import (
    MXFP4_BLOCK,
    find_scales,
    is_activation_scale,
    leaf_of,
    module_of,
    scale_of_mxfp4,
)
from unshard.edits.settings import Edits
from unshard.messages import counted, listed, notice

_FACTOR = re.compile(r"(.+_)?scale(_inv)?|scale_weight")  # every producer of float8 multiplies by these
_USUAL_BLOCK = 128
_TORCHAO = "tensor_names"  # in a header, which says how to put its tensor subclasses together again


def apply_scales(catalog: Catalog, edits: Edits) -> Catalog:
    """Dequantizes the weights that are to be cast, or whose scale the reference has no place for."""
    model, reference, done = catalog.model, edits.reference, dict[Tensor, Tensor]()
    settings = settings_of(edits.configs.source)
    if settings is None and edits.base is not None and not model_config(edits.configs.source):
        settings = settings_of(edits.configs.base)
    if not is_only_scaled(settings) or _TORCHAO in catalog.configs.get(HEADER, {}):
        return catalog
    spent, plain_names = set[str](), dict[str, str]()
    for name, scales in find_scales(model).items():
        is_mxfp4 = bool(scale_of_mxfp4(name, model))
        plain = name.removesuffix("_blocks") if is_mxfp4 else name
        dtype = None if matches(name, edits.options.keep_dtype) else edits.dtype
        is_cast = dtype is not None and dtype.itemsize > 1
        is_wanted = is_cast if reference is None else plain in reference and not any(s in reference for s in scales)
        if not is_wanted or any(isinstance(source, Held) for source in model[name].sources()):
            continue  # a running model must get its weights back
        dtype = dtype if dtype and is_cast else DTYPES["float32"]
        weight, scale = model[name], _as_factors(model[scales[0]])
        if is_mxfp4:
            done[weight] = _from_mxfp4(weight, scale, dtype)
        elif block := _block_of(weight, scale, scales, _stated_block(settings or {})):
            done.setdefault(weight, Tensor.of(weight.shape, dtype, Scaled((weight, scale), block, dtype)))
        else:
            continue
        spent.update(scales)
        plain_names[name] = plain
    if not done:
        return catalog
    names, modules = list(plain_names.values()), set(map(module_of, plain_names))
    modules |= set(map(module_of, modules))  # an attention has the scales of its cache
    idle = [name for name in model if module_of(name) in modules and is_activation_scale(name, reference or ())]
    notice(f"Multiplied by their scales, which are then left out: {counted(len(names), 'weight')}, {listed(names, 3)}.")
    if idle:
        notice(f"Left out, since activations are no longer quantized: {listed(idle, 3)}.")
    spent.update(idle)
    catalog = without_header_entries(catalog, "_quantization_metadata")  # ComfyUI's
    return replace(catalog, model={plain_names.get(n, n): done.get(t, t) for n, t in model.items() if n not in spent})


def _as_factors(scale: Tensor) -> Tensor:
    """Returns scales as floating-point numbers. A uint8 scale is the exponent of a power of two."""
    return replace(scale, dtype=DTYPES["float8_e8m0fnu"]) if scale.dtype.name == "uint8" else scale


def _from_mxfp4(blocks: Tensor, scale: Tensor, dtype: DType) -> Tensor:
    """Returns gpt-oss's MXFP4 experts dequantized to `dtype`, in the shape that the unquantized model has."""
    experts, rows, count, size = blocks.shape
    numbers = unpacked_float4(reshaped(blocks, (experts, rows, count * size)))
    scaled = Tensor.of(numbers.shape, dtype, Scaled((numbers, scale), (1, 1, MXFP4_BLOCK), dtype))
    return transposed(scaled, 1, 2)  # as the unquantized model has its experts


def _stated_block(settings: Config) -> Shape:
    """Returns the block size that a quantization config states, or () for none.

    The shapes alone cannot tell it where the last block is partial.
    """
    groups = settings["config_groups"].values() if isinstance(settings.get("config_groups"), dict) else ()
    sizes = [
        settings.get("weight_block_size"),
        *((group.get("weights") or {}).get("block_structure") for group in groups),
    ]
    return next(
        (tuple(size) for size in sizes if isinstance(size, list) and all(type(n) is int and n > 0 for n in size)), ()
    )


def _block_of(weight: Tensor, scale: Tensor, names: list[str], stated: Shape) -> Shape | None:
    """Returns how much of the weight each scale is for, if it is float8 with one factor of a clear shape."""
    is_float8 = weight.dtype.is_floating and scale.dtype.is_floating
    if not is_float8 or len(names) > 1 or leaf_of(names[0]).startswith("_") or not _FACTOR.fullmatch(leaf_of(names[0])):
        return None
    if scale.box.size == 1:
        return weight.shape
    counts = (*scale.shape, *(1,) * (len(weight.shape) - 1)) if len(scale.shape) == 1 else scale.shape
    if len(counts) != len(weight.shape) or (len(scale.shape) == 1 and counts[0] != weight.shape[0]):
        return None
    if len(counts) > 2 and counts[-1] == 1 < counts[-2] and not stated:
        return None  # of stacked experts, FBGEMM scales the columns with a tensor of this shape, and others the rows
    block = ((1,) * len(counts) + stated)[-len(counts) :]
    if counts != tuple(-(-length // each) for length, each in zip(weight.shape, block, strict=True)):
        block = tuple(map(_block_length, weight.shape, counts))
    return block if all(block) else None


def _block_length(length: int, count: int) -> int:
    """Returns the length of a block where `count` scales cover `length` elements, or 0 if that is unclear."""
    if count in (1, length):
        return length // max(count, 1)
    if count == -(-length // _USUAL_BLOCK):
        return _USUAL_BLOCK
    each, rest = divmod(length, max(count, 1))
    return each if count and not rest and each.bit_count() == 1 else 0
