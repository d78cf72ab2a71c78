"""The tree of values beside the tensors: plain Python, numpy, and the stand-ins below."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from unshard.catalog.tensor import Tensor

T = TypeVar("T")
_SCALARS = frozenset((type(None), bool, int, float, str))
_LONG = 64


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
    """Stands for a pickled `torch.device`, so that reading one needs no torch."""

    type: str
    index: int | None


def is_long_and_plain(tree: Any) -> bool:
    """Says whether `tree` is a long list or tuple of only numbers and text, which no walk needs to enter."""
    return type(tree) in (list, tuple) and len(tree) > _LONG and _SCALARS.issuperset(map(type, tree))


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of `tree` with `change` applied to each leaf, and the same container types.

    Keys, the members of sets and long plain lists stay as they are.
    """
    if isinstance(tree, dict):
        copy = tree.copy()
        for key, value in tree.items():
            copy[key] = map_leaves(value, change)
        return copy
    if type(tree) in (list, tuple):
        return type(tree)(tree if is_long_and_plain(tree) else (map_leaves(value, change) for value in tree))
    if type(tree) is Namespace:
        return Namespace(**map_leaves(vars(tree), change))
    return change(tree)


def leaves(tree: Any, kind: type[T], path: str = "") -> Iterator[tuple[str, T]]:
    """Returns the values of one kind, with their dotted paths."""
    if isinstance(tree, kind):
        yield path, tree
    elif isinstance(tree, dict | list | tuple | Namespace) and not is_long_and_plain(tree):
        tree = vars(tree) if isinstance(tree, Namespace) else tree
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, kind, f"{path}.{key}" if path else str(key))


def is_hollow(tree: Any) -> bool:
    """Says whether `tree` is an empty dict, or nests only empty dicts in dicts and lists. DCP drops those."""
    if isinstance(tree, dict):
        return all(map(is_hollow, tree.values()))
    return type(tree) is list and bool(tree) and all(map(is_hollow, tree))


def merged_into(tree: Any, path: tuple[Any, ...], entries: dict[Any, Any]) -> dict[Any, Any]:
    """Returns a copy of a tree of dicts, with `entries` added at `path`. Dicts that both have there are joined."""
    if path:
        return {**tree, path[0]: merged_into(tree.get(path[0], {}), path[1:], entries)}
    shared = [key for key in entries if isinstance(tree.get(key), dict) and isinstance(entries[key], dict)]
    return {**tree, **entries, **{key: merged_into(tree[key], (), entries[key]) for key in shared}}


def has_tensors(tree: Any) -> bool:
    return any(leaves(tree, Tensor))


def is_sharded(tree: Any) -> bool:
    """Says whether any tensor in `tree` has only some of its elements."""
    return any(tensor.is_partial for _, tensor in leaves(tree, Tensor))


def fully_read(tree: Any) -> Any:
    """Returns a copy of `tree` in which each `Unread` value has been read."""
    return map_leaves(tree, lambda value: value.read() if isinstance(value, Unread) else value)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    """Returns a copy of `tree` with `change` applied once to each tensor, so that ties stay."""
    changed: dict[Tensor, Any] = {}

    def once(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in changed:
            changed[value] = change(value)
        return changed[value]

    return map_leaves(tree, once)
