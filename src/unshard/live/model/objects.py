"""Helper objects in an optimizer's state, such as a projector, as plain values.

No pickle is involved. An object is its class's name and its attributes, and comes back only if that class is in the
running optimizer's own package. None of its code runs.
"""

import sys
from collections import deque
from enum import Enum
from typing import Any

import torch

from unshard.catalog.values import is_long_and_plain, map_leaves
from unshard.errors import MismatchError

_CLASS = "unshard.class"
_DEQUE, _GENERATOR = "collections:deque", "torch:Generator"


def as_values(tree: Any, optimizer: Any = None) -> Any:
    """Returns a copy with plain values for deques, generators, and objects of the optimizer's package."""

    def change(value: Any) -> Any:
        kind = type(value)
        if kind is deque:
            return {_CLASS: _DEQUE, "items": as_values(list(value), optimizer), "maxlen": value.maxlen}
        if kind is torch.Generator:
            return {_CLASS: _GENERATOR, "state": bytes(value.get_state().numpy()), "device": value.device}
        if kind.__module__.partition(".")[0] not in _packages(optimizer) or isinstance(value, torch.Tensor):
            return value
        name = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, Enum):
            return {_CLASS: name, "member": value.name}
        is_plain = (
            not isinstance(value, tuple | list | set | str | int)
            and hasattr(value, "__dict__")
            and not hasattr(kind, "__setstate__")
        )
        return {_CLASS: name, "attributes": as_values(vars(value), optimizer)} if is_plain else value

    return map_leaves(tree, change)


def as_objects(tree: Any, optimizer: Any = None) -> Any:
    """Rebuilds the objects that `as_values` turned into plain values."""
    if type(tree) in (list, tuple) and not is_long_and_plain(tree):
        return type(tree)(as_objects(item, optimizer) for item in tree)
    if not isinstance(tree, dict):
        return tree
    fields = tree.copy()
    for key, value in tree.items():
        fields[key] = as_objects(value, optimizer)
    if (name := fields.get(_CLASS)) is None:
        return fields
    if name == _DEQUE:
        return deque(fields["items"], fields["maxlen"])
    if name == _GENERATOR:
        return torch.Generator(fields["device"]).set_state(torch.tensor(list(fields["state"]), dtype=torch.uint8))
    kind = _class_called(str(name), optimizer)
    if issubclass(kind, Enum):
        return kind[fields["member"]]
    result = object.__new__(kind)
    vars(result).update(fields["attributes"])
    return result


def _packages(optimizer: Any) -> set[str]:
    """Returns the packages that define the optimizer's class and its bases, apart from torch and Python's own."""
    return {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__} - {
        "torch",
        "builtins",
        "abc",
        "typing",
    }


def _class_called(name: str, optimizer: Any) -> type:
    """Returns the imported class of this name, and refuses one from outside the optimizer's packages."""
    module, _, path = name.partition(":")
    kind: Any = sys.modules.get(module)
    for word in path.split("."):
        kind = vars(kind).get(word) if hasattr(kind, "__dict__") else None
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] not in _packages(optimizer):
        raise MismatchError(
            f"The saved optimizer state holds a {name}, which is no class of {type(optimizer).__name__}'s package. Use "
            "the kind of optimizer that saved it, or load without the optimizer."
        )
    return kind
