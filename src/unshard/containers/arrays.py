"""Long lists, arrays and bytes as tensors, so that a manifest stays small and a save need not spell them out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from unshard.catalog import Array, Tensor
from unshard.catalog.values import Unread, is_long_and_plain
from unshard.schema import expect

_TYPE, _VALUES = "unshard.type", "unshard.values"
_LEAST = 4096
_UNPACKERS: dict[str, Callable[[Array], Any]] = {
    "list": lambda array: array.tolist(),
    "tuple": lambda array: tuple(array.tolist()),
    "bytes": lambda array: array.tobytes(),
    "ndarray": lambda array: array,
}


def packed(tree: Any, as_tensor: Callable[[Array], Any]) -> Any:
    """Returns a copy of the tree in which each long list, array or bytes is a dict of its type and a tensor."""
    if (array := _as_array(tree)) is not None:
        return {_TYPE: type(tree).__name__, _VALUES: as_tensor(array)}
    if type(tree) in (list, tuple) and not is_long_and_plain(tree):
        return type(tree)(packed(item, as_tensor) for item in tree)
    return {key: packed(value, as_tensor) for key, value in tree.items()} if type(tree) is dict else tree


def _as_array(value: Any) -> "Array | None":
    """Returns a long and uniform value as a numpy array, and None for any other."""
    import numpy

    if type(value) is numpy.ndarray:
        is_plain = value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.itemsize <= 8
        return numpy.array(value, order="C") if is_plain and value.size >= _LEAST else None
    if type(value) not in (list, tuple, bytes) or len(value) < _LEAST:
        return None
    if type(value) is bytes:
        return numpy.frombuffer(value, "u1").copy()
    if (kinds := set(map(type, value))) == {int} and min(value) >= -(2**63) and max(value) < 2**63:
        return numpy.array(value, "i8")
    return numpy.array(value, "f8") if kinds == {float} else None


def unpacked(tree: Any, read: Callable[[Tensor], Array]) -> Any:
    """Undoes `packed`. Each value is read when it is wanted."""
    if type(tree) is dict and tree.keys() == {_TYPE, _VALUES}:
        expect(tree, {_TYPE: _UNPACKERS.keys(), _VALUES: Tensor})
        return Unread(partial(_unpack, tree[_TYPE], tree[_VALUES], read))
    if type(tree) in (list, tuple) and not is_long_and_plain(tree):
        return type(tree)(unpacked(item, read) for item in tree)
    return {key: unpacked(value, read) for key, value in tree.items()} if type(tree) is dict else tree


def _unpack(kind: str, tensor: Tensor, read: Callable[[Tensor], Array]) -> Any:
    return _UNPACKERS[kind](read(tensor))
