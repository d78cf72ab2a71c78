"""The empty tensors that stand in for parameters under ZeRO-3 and FSDP, and get saved when nobody gathers them."""

import re
from collections.abc import Mapping

from unshard.catalog import Catalog, Shape, Tensor
from unshard.edits.adapters.peft import plain_name
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UnsupportedError
from unshard.messages import listed, notice
from unshard.options import flag

_MATRIX = re.compile(r"(embed_tokens|word_embeddings|wte|lm_head|_proj|lora_[AB](\.\w+)?)\.weight$")


def refuse_placeholders(parts: list[Catalog], edits: Edits) -> list[Catalog]:
    """Refuses empty or flattened tensors that stand in for parameters which were not gathered.

    A model may have an empty tensor of its own, so one that nothing contradicts gets only a notice.
    """
    _refuse_flattened(parts, edits)
    empty = [name for part in parts for name, tensor in part.model.items() if tensor.shape == (0,)]
    if not empty:
        return parts
    shapes = {name: tensor.shape for part in parts for name, tensor in part.model.items()}
    floating = {name for part in parts for name, t in part.model.items() if t.dtype.is_floating}
    empty = [name for name in dict.fromkeys(empty) if shapes[name] == (0,) and name in floating and edits.selects(name)]
    expected = {name: tensor.shape for name, tensor in (edits.base or {}).items()}
    expected |= edits.reference.shapes if edits.reference else {}
    weights = [name for name in empty if name.endswith("weight")]
    is_common = len(weights) > max(1, sum(name.endswith("weight") for name in shapes) // 3)
    filled = {name for part in parts for name, tensor in part.model.items() if tensor.shape != (0,)}
    empty = [name for name in empty if name not in filled]  # a rank's share of a short tensor may be empty
    suspect = [name for name in empty if _is_contradicted(name, shapes, expected)]
    if lost := (weights if is_common else suspect):
        raise UnsupportedError(
            f"{listed(lost, 3)} have no elements: they are the placeholders of a ZeRO-3 or FSDP job, saved without "
            "being gathered. Give the folder that the framework's own save_checkpoint wrote."
        )
    # Transformer Engine keeps an empty bias for a layer without one.
    doubtful = [name for name in empty if name not in expected and not name.endswith(("bias", "_extra_state"))]
    if doubtful and not all(part.plain for part in parts):
        notice(f"{listed(doubtful, 3)} have no elements. If the job used ZeRO-3 or FSDP, their values were not saved.")
    return parts


def _refuse_flattened(parts: list[Catalog], edits: Edits) -> None:
    """Refuses weights that look like flattened matrices.

    Under FSDP's use_orig_params, a parameter that is not empty is a flat slice of itself.
    """
    flat = {
        name: None
        for part in parts
        if not part.plain
        for name, tensor in part.model.items()
        if len(tensor.shape) == 1 and tensor.shape[0] > 1 and name.endswith("weight")
        if _MATRIX.search(name) or _outgrows_bias(name, part.model)
    }
    if flat and edits.reference is None and edits.purpose is not Purpose.REFERENCE and any(map(edits.selects, flat)):
        raise UnsupportedError(
            f"{listed(flat, 3)} have one dimension, and look like flattened matrices. If an FSDP job saved them "
            "without gathering them, they are only one rank's slices: give the folder that its own save wrote. If the "
            f"model really has them so, {flag('like')} with the plain model shows that."
        )


def _outgrows_bias(name: str, model: Mapping[str, Tensor]) -> bool:
    """Says whether a weight has more elements than its bias, as a matrix has and a norm has not."""
    bias = model.get(f"{name.removesuffix('weight')}bias")
    return bias is not None and 0 < bias.box.size < model[name].box.size


def _is_contradicted(name: str, shapes: Mapping[str, Shape], expected: Mapping[str, Shape]) -> bool:
    """Says whether an empty tensor should have elements: by the expected shapes, by its bias, or as PEFT wraps it."""
    plain = plain_name(name)
    if plain is not None and plain in expected:
        return expected[plain] != (0,)
    if not name.endswith("weight"):
        return False
    return plain != name or shapes.get(f"{name.removesuffix('weight')}bias", (0,)) != (0,)
