"""Lightning's entries in a format that has no pickle.

A checkpoint may hold any object. One that the format refuses is pickled by itself and stored as a tensor of bytes, so
nothing is lost, everything around it stays readable, and only Lightning's own rule, `weights_only`, unpickles it.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from unshard.catalog.values import Placeholder
from unshard.containers.document import encode
from unshard.errors import UnshardError, UnsupportedError

_PICKLED, _ATTRIBUTES = "unshard.pickled", "unshard.attribute_dict"
_LEAVE_OUT = "Save plain values in its place, or leave it out, as with save_hyperparameters(ignore=...)."


def packed(value: Any, path: str, pickled: list[str]) -> Any:
    """Returns `value` with each object that the format refuses pickled into a tensor. Adds their paths to `pickled`."""
    kind = type(value)
    if kind is AttributeDict:
        return {_ATTRIBUTES: packed(dict(value), path, pickled)}
    if kind in (dict, OrderedDict) and _is_plain(list(value)) and not _is_tagged(value):
        return kind({key: packed(item, f"{path}[{key!r}]", pickled) for key, item in value.items()})
    if kind in (list, tuple):
        return kind(packed(item, f"{path}[{index}]", pickled) for index, item in enumerate(value))
    if isinstance(value, torch.Tensor | torch.dtype | torch.device) or (_is_plain(value) and not _is_tagged(value)):
        return value
    pickled.append(path)
    return {_PICKLED: _pickle(value, path)}


def unpacked(value: Any, path: str, weights_only: bool | None) -> Any:
    """Reverses `packed`, unpickling under the rule of `weights_only`."""
    kind = type(value)
    if kind is Placeholder:
        raise UnsupportedError(f"{path} is a pickled {value.name}, which only the strategy that saved it can restore.")
    if kind in (list, tuple):
        return kind(unpacked(item, f"{path}[{index}]", weights_only) for index, item in enumerate(value))
    if kind not in (dict, OrderedDict):
        return value
    if _ATTRIBUTES in value:
        return AttributeDict(unpacked(value[_ATTRIBUTES], path, weights_only))
    if _PICKLED in value:
        with unpickling(path):
            return torch.load(io.BytesIO(value[_PICKLED].numpy()), map_location="cpu", weights_only=weights_only)
    return kind({key: unpacked(item, f"{path}[{key!r}]", weights_only) for key, item in value.items()})


@contextmanager
def unpickling(what: object) -> Iterator[None]:
    """Turns torch's refusal to unpickle `what` into an error that says how to allow it."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UnsupportedError(
            f"{what} cannot be unpickled safely. If you trust the checkpoint, pass weights_only=False (under "
            f"UnshardStrategy, to its constructor), or use torch.serialization.add_safe_globals.\n{error}"
        ) from error


def _is_plain(value: Any) -> bool:
    """Says whether the format can store the value without a pickle."""
    try:
        encode(value, lambda _: 0)
    except UnshardError:
        return False
    return True


def _is_tagged(value: Any) -> bool:
    """Says whether the value is a dict with one of the keys that `packed` uses as markers."""
    return isinstance(value, dict) and bool(value.keys() & {_PICKLED, _ATTRIBUTES})


def _pickle(value: Any, path: str) -> torch.Tensor:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Exception as error:  # a class's own pickling code may raise anything
        raise UnsupportedError(f"{path} cannot be pickled ({error}). {_LEAVE_OUT}") from error
    if b"torch.distributed.tensor" in buffer.getvalue():
        raise UnsupportedError(
            f"{path} is an object with sharded tensors, and its pickle has only one rank's. {_LEAVE_OUT}"
        )
    return torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)
