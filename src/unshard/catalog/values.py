"""The tree of values beside the tensors: plain Python, numpy, and the stand-ins below."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from unshard.catalog.tensor import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Placeholder:
    """Stands for a pickled object of a class that unshard does not know. Its code was never imported or run."""

    name: str

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Unread:
    """A value that is stored on its own, and is read only when it is wanted."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


@dataclass(frozen=True)
class Unreadable:
    """Stands for a tensor that cannot be read. It is an error only where it is wanted."""

    reason: str


@dataclass(frozen=True)
class TorchDevice:
    type: str
    index: int | None


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of `tree` with the same container types. Keys and the members of sets stay as they are."""
    if isinstance(tree, dict):
        copy = tree.copy()
        for key, value in tree.items():
            copy[key] = map_leaves(value, change)
        return copy
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, change) for value in tree)
    if type(tree) is Namespace:
        return Namespace(**map_leaves(vars(tree), change))
    return change(tree)


def leaves(tree: Any, kind: type[T], path: str = "") -> Iterator[tuple[str, T]]:
    """Returns the values of one kind, with their dotted paths."""
    if isinstance(tree, kind):
        yield path, tree
    elif isinstance(tree, dict | list | tuple | Namespace):
        tree = vars(tree) if isinstance(tree, Namespace) else tree
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, kind, f"{path}.{key}" if path else str(key))


def has_tensors(tree: Any) -> bool:
    return any(leaves(tree, Tensor))


def is_sharded(tree: Any) -> bool:
    return any(tensor.is_partial for _, tensor in leaves(tree, Tensor))


def fully_read(tree: Any) -> Any:
    return map_leaves(tree, lambda value: value.read() if isinstance(value, Unread) else value)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    """Changes each tensor once, so that ties stay."""
    changed: dict[Tensor, Any] = {}

    def once(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in changed:
            changed[value] = change(value)
        return changed[value]

    return map_leaves(tree, once)
