"""From the keys of a Megatron checkpoint to the tensors of the model that wrote it.

Megatron stores all layers under one key, stacked on a leading axis, and a layer's experts on the next. It also cuts
some fused tensors into components. Both are undone here.
"""

import re
from collections.abc import Mapping
from functools import partial
from itertools import product
from math import prod
from operator import floordiv, mul, sub
from typing import Any

from unshard import limits
from unshard.catalog import Box, Piece, Shape, Tensor
from unshard.catalog.names import natural_order
from unshard.catalog.operations.moves import unflattened, unstacked
from unshard.catalog.tensor import checked_shape
from unshard.catalog.values import Unread
from unshard.errors import Malformed
from unshard.formats.fused_parts import join_sections

# Each matches the place where a number belongs and is not.
_LAYER = re.compile(r"(?<![^.])layers\.(?![0-9]+\.)(?=.+\.)")
_EXPERT = re.compile(r"(?<![^.])experts\.local_experts\.(?![0-9]+\.)")
_OBJECT = re.compile(r"(?P<key>.*_extra_state)/shard_(?P<index>[0-9]+(\.[0-9]+)*)_[0-9.]+")


def plain_tensors(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under the model's names, with layers and experts unstacked and fused tensors joined."""
    tensors = {}
    for key, tensor in stored.items():
        key = _with_local_experts(key)
        axes = _stacked_axes(key)
        # Each layer is written by itself. A thicker chunk shows a module that is merely called `layers`.
        if _LAYER in axes and (not tensor.shape or any(piece.box.shape[0] > 1 for piece in tensor.pieces)):
            axes.remove(_LAYER)
        for index, member in _unstack(tensor, len(axes)).items():
            tensors[_numbered(key, axes, index)] = member
    tensors = join_sections(tensors)
    return {name: tensors[name] for name in sorted(tensors, key=natural_order)}


def plain_objects(stored: Mapping[str, Unread]) -> tuple[dict[str, Unread], dict[str, Unread]]:
    """Returns the modules' `_extra_state` by name, and all other objects by key."""
    extra_states, others = {}, {}
    for key, entry in stored.items():
        value = Unread(partial(_only_item, entry))
        if match := _OBJECT.fullmatch(key):
            name, index = _with_local_experts(match["key"]), tuple(map(int, match["index"].split(".")))
            axes = _stacked_axes(name)
            if len(index) >= len(axes) and not any(index[len(axes) :]):
                extra_states[_numbered(name, axes, index[: len(axes)])] = value
                continue
        others[key] = value
    return extra_states, others


def unflattened_grid(stored: Tensor, whole: Any) -> Tensor:
    """Returns a tensor in its shape `whole`, from a grid of shards that are each flattened on a last axis.

    Older distributed optimizers store their state like that.
    """
    shape, grid = checked_shape(whole), stored.shape[:-1]
    if not stored.shape or 0 in grid:
        raise Malformed(f"a flattened tensor that is {stored} has no grid of shards")
    local = tuple(map(floordiv, shape, grid))
    if len(grid) != len(shape) or tuple(map(mul, local, grid)) != shape or prod(local) != stored.shape[-1]:
        raise Malformed(f"a flattened tensor that is {stored} does not fit the shape {list(shape)}")
    pieces = [
        Piece(piece.box.moved(tuple(map(mul, index, local))), piece.source)
        for index, flat in _unstack(stored, len(grid)).items()
        for piece in unflattened(flat, 0, local).pieces
    ]
    return Tensor(shape, stored.dtype, pieces)


def _only_item(entry: Unread) -> Any:
    """Reads an object, and takes it out of the list of one item that Megatron wraps it in."""
    value = entry.read()
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _with_local_experts(key: str) -> str:
    """Spells an expert's key as `SequentialMLP` names it. All kinds of expert MLP share one key."""
    return key.replace("experts.experts.", "experts.local_experts.")


def _stacked_axes(key: str) -> list[re.Pattern[str]]:
    """Returns a pattern for each number that the key lacks, a layer's or an expert's, in the order of the axes."""
    return [axis for axis in (_LAYER, _EXPERT) if axis.search(key)]


def _numbered(key: str, axes: list[re.Pattern[str]], index: Shape) -> str:
    """Puts the numbers of `index` into the key, at the places that `axes` match."""
    for axis, number in zip(axes, index, strict=True):
        key = axis.sub(rf"\g<0>{number}.", key, count=1)
    return key


def _unstack(stacked: Tensor, dims: int) -> dict[Shape, Tensor]:
    """Returns `stacked[index]` for each index of the leading dimensions.

    Each gets only its own pieces: there may be many.
    """
    if not dims:
        return {(): stacked}
    if len(stacked.shape) < dims:
        raise Malformed(f"a tensor that is {stacked} has too few dimensions for its key")
    if prod(stacked.shape[:dims]) > limits.TENSORS:
        raise Malformed(f"a key stacks more than {limits.TENSORS:,} tensors")
    pieces: dict[Shape, list[Piece]] = {index: [] for index in product(*map(range, stacked.shape[:dims]))}
    for piece in stacked.pieces:
        box, alone = piece.box, stacked.alone(piece)
        if stacked.box.overlap(box) != box:
            raise Malformed(f"a chunk at {box} lies outside a tensor that is {stacked}")
        for index in product(*map(range, box.offset[:dims], box.end[:dims])):
            source = unstacked(alone, *map(sub, index, box.offset)).pieces[0].source
            pieces[index].append(Piece(Box(box.offset[dims:], box.shape[dims:]), source))
    return {index: Tensor(stacked.shape[dims:], stacked.dtype, its_pieces) for index, its_pieces in pieces.items()}
