"""Quantized weights, which mean nothing without their scales. Either both stay as they are, or the scale is applied."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, DType, Held, Operation, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.names import matches
from unshard.catalog.operations.scaled import Scaled, unpacked_float4
from unshard.catalog.operations.views import reshaped, transposed
from unshard.edits.configs import Config, model_config
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UsageError
from unshard.messages import counted, listed, notice

_SCALE = re.compile(r"scale|absmax|zeros|zero_point|quant_|^SCB$|^g_idx$", re.IGNORECASE)
_OF_ACTIVATIONS = re.compile(r"input|output|(?<![a-z])(act|kv|[qkv]_scale)")
_HOLDS_WEIGHTS = re.compile(r"weight|blocks|packed|kernel|^[wW]")
_FACTOR = re.compile(r"(.+_)?scale(_inv)?|scale_weight")  # every producer of float8 multiplies by these
_USUAL_BLOCK, _MXFP4_BLOCK = 128, 32


def find_scales(model: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Returns, for each quantized weight, the tensors that give its numbers their meaning."""
    narrow = [name for name, tensor in model.items() if len(tensor.shape) > 1 and may_be_quantized(tensor)]
    modules: dict[str, list[str]] = {_module(name): [] for name in narrow}
    for name in model if narrow else ():
        modules.get(_module(name), []).append(name)
        if _module(name) in model:  # bitsandbytes hangs them on the weight: `weight.absmax`
            modules.get(_module(_module(name)), []).append(name)
    found = {}
    for name in narrow:
        siblings = [other for other in modules[_module(name)] if other != name]
        if _SCALE.search(_leaf(name)):
            continue
        if scale := _scale_of_mxfp4(name, model):
            found[name] = [scale]
            continue
        is_float8 = model[name].dtype.is_floating
        own = [other for other in siblings if other.startswith((f"{name}_", f"{name}.")) and "bias" not in _leaf(other)]
        if not is_float8 and not any(_SCALE.search(_leaf(other)) for other in own):
            own = []
        if not own and (is_float8 or _HOLDS_WEIGHTS.search(_leaf(name))):
            own = [other for other in siblings if _SCALE.search(_leaf(other))]
            own = [other for other in own if not _OF_ACTIVATIONS.search(_leaf(other))]
        # A model that was cast to float8 as a whole has no scales, whatever its tensors are called.
        if own := [other for other in own if not is_float8 or model[other].dtype != model[name].dtype]:
            found[name] = own
    return found


def may_be_quantized(tensor: Tensor) -> bool:
    return (tensor.dtype.itemsize == 1 and tensor.dtype.name != "bool") or tensor.dtype.name in ("int32", "uint32")


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def require_scales_kept(before: Sequence[Catalog], after: Sequence[Catalog], edits: Edits) -> None:
    """Checks the parts after a choice of names. A scale under a name that hides it would be lost by a later step."""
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
    """Checks what a reference or a model takes of the checkpoint."""
    left = set(unused)
    for name, scales in find_scales(model).items() if left else ():
        if name in used and (lost := [scale for scale in scales if scale in left]):
            raise MismatchError(
                f"{name!r} is quantized ({model[name]}), and the model has no place for {listed(lost)}, which unshard "
                "cannot apply. Dequantize it with the library that quantized it, or quantize the model alike.",
                unexpected=lost,
            )


def apply_scales(catalog: Catalog, edits: Edits) -> Catalog:
    """Dequantizes the weights that are to be cast, or whose scale the reference has no place for."""
    model, reference, done = catalog.model, edits.reference, dict[Tensor, Tensor]()
    spent, plain_names = set[str](), dict[str, str]()
    for name, scales in find_scales(model).items():
        is_mxfp4 = bool(_scale_of_mxfp4(name, model))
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
        elif block := _block_of(weight, scale, scales, _stated_block(model_config(edits.configs.own) or {})):
            done.setdefault(weight, Tensor.of(weight.shape, dtype, Scaled((weight, scale), block, dtype)))
        else:
            continue
        spent.update(scales)
        plain_names[name] = plain
    if not done:
        return catalog
    names, modules = list(plain_names.values()), set(map(_module, plain_names))
    idle = [name for name in model if _module(name) in modules and _is_activation_scale(name, reference or ())]
    notice(f"Multiplied by their scales, which are then left out: {counted(len(names), 'weight')}, {listed(names, 3)}.")
    if idle:
        notice(f"Left out, since activations are no longer quantized: {listed(idle, 3)}.")
    spent.update(idle)
    return replace(catalog, model={plain_names.get(n, n): done.get(t, t) for n, t in model.items() if n not in spent})


def _as_factors(scale: Tensor) -> Tensor:
    """A byte stands for a power of two."""
    return replace(scale, dtype=DTYPES["float8_e8m0fnu"]) if scale.dtype.name == "uint8" else scale


def _scale_of_mxfp4(name: str, model: Mapping[str, Tensor]) -> str | None:
    """gpt-oss keeps each expert's rows in blocks of 32 numbers, two to a byte."""
    blocks, scale = model[name], f"{name.removesuffix('_blocks')}_scales"
    is_packed = name.endswith("_blocks") and blocks.dtype.name == "uint8" and blocks.shape[3:] == (_MXFP4_BLOCK // 2,)
    return scale if is_packed and scale in model and str(model[scale]) == f"uint8 {list(blocks.shape[:3])}" else None


def _from_mxfp4(blocks: Tensor, scale: Tensor, dtype: DType) -> Tensor:
    experts, rows, count, size = blocks.shape
    numbers = unpacked_float4(reshaped(blocks, (experts, rows, count * size)))
    scaled = Tensor.of(numbers.shape, dtype, Scaled((numbers, scale), (1, 1, _MXFP4_BLOCK), dtype))
    return transposed(scaled, 1, 2)  # as the unquantized model has its experts


def _stated_block(config: Config) -> Shape:
    """The shapes alone cannot tell how large a block is where the last one is partial."""
    settings: Any = config.get("quantization_config")
    if not isinstance(settings, dict):
        return ()
    groups = settings["config_groups"].values() if isinstance(settings.get("config_groups"), dict) else ()
    sizes = [
        settings.get("weight_block_size"),
        *((group.get("weights") or {}).get("block_structure") for group in groups),
    ]
    return next(
        (tuple(size) for size in sizes if isinstance(size, list) and all(type(n) is int and n > 0 for n in size)), ()
    )


def _is_activation_scale(name: str, wanted: Iterable[str]) -> bool:
    return bool(_SCALE.search(_leaf(name)) and _OF_ACTIVATIONS.search(_leaf(name))) and name not in wanted


def _block_of(weight: Tensor, scale: Tensor, names: list[str], stated: Shape) -> Shape | None:
    """Returns how much of the weight each scale is for, if it is float8 with one factor of a clear shape."""
    is_float8 = weight.dtype.is_floating and scale.dtype.is_floating
    if not is_float8 or len(names) > 1 or not _FACTOR.fullmatch(_leaf(names[0])):
        return None
    if scale.box.size == 1:
        return weight.shape
    counts = (*scale.shape, *(1,) * (len(weight.shape) - 1)) if len(scale.shape) == 1 else scale.shape
    if len(counts) != len(weight.shape) or (len(scale.shape) == 1 and counts[0] != weight.shape[0]):
        return None
    block = ((1,) * len(counts) + stated)[-len(counts) :]
    if counts != tuple(-(-length // each) for length, each in zip(weight.shape, block, strict=True)):
        block = tuple(map(_block_length, weight.shape, counts))
    return block if all(block) else None


def _block_length(length: int, count: int) -> int:
    if count in (1, length):
        return length // max(count, 1)
    if count == -(-length // _USUAL_BLOCK):
        return _USUAL_BLOCK
    each, rest = divmod(length, max(count, 1))
    return each if count and not rest and each.bit_count() == 1 else 0


def is_dequantized(tensor: Tensor) -> bool:
    operations = [source for _, source in tensor.pieces if isinstance(source, Operation)] if tensor.is_computed else []
    return any(isinstance(one, Scaled) or any(map(is_dequantized, one.inputs)) for one in operations)


def find_uncastable(model: Mapping[str, Tensor]) -> set[str]:
    """Returns the quantized weights and their scales, which a cast would take out of their kernels' formats."""
    pairs = find_scales(model)
    if pairs:
        notice(f"Not cast, since they are quantized and go with their scales: {listed(pairs, 3)}.")
    bare = [name for name, t in model.items() if t.dtype.is_floating and t.dtype.itemsize == 1 and len(t.shape) > 1]
    names = {*pairs, *(scale for scales in pairs.values() for scale in scales)}
    if bare := [name for name in bare if name not in names]:
        notice(f"No scale is found for the float8 weights {listed(bare, 3)}, so their numbers are taken as they are.")
    return names
