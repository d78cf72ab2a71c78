"""A model without its values: names, shapes and ties."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from unshard.catalog.box import Shape


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True)
class Skeleton:
    """A model's names, shapes and ties. Iterating over it gives the names."""

    shapes: Mapping[str, Shape]
    ties: Mapping[str, str] = field(default_factory=dict)  # for each further name of a tensor, its first name
    ordered: bool = False  # the order is known to be the model's, and not that of a file which sorts its names

    @staticmethod
    def of(tensors: Mapping[str, Shaped], *, ordered: bool = False) -> "Skeleton":
        """Returns the skeleton of named tensors. Names that lead to one object are tied."""
        return Skeleton({name: tensor.shape for name, tensor in tensors.items()}, ties_among(tensors), ordered)

    def first_name(self, name: str) -> str:
        """Returns the first name of the tensor that `name` is tied to, or else `name` itself."""
        return self.ties.get(name, name)

    def tie_groups(self) -> list[list[str]]:
        """Returns the names of each tensor that has several."""
        groups: dict[str, list[str]] = {first: [] for first in self.ties.values()}
        for name in self:
            groups.get(self.first_name(name), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes


def ties_among(tensors: Mapping[str, object]) -> dict[str, str]:
    """Returns, for each further name of an object, its first name."""
    first: dict[int, str] = {}
    return {name: kept for name, tensor in tensors.items() if (kept := first.setdefault(id(tensor), name)) != name}
