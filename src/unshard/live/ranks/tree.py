"""The tree along which ranks exchange messages. Rank 0 is its root, and each subtree is a run of consecutive ranks."""

from itertools import pairwise
from typing import NamedTuple

FAN_OUT = 8


class Node(NamedTuple):
    parent: int | None
    subtrees: list[range]  # each begins with a child

    @staticmethod
    def of(rank: int, size: int) -> "Node":
        parent, subtree = None, range(size)
        while subtree[0] != rank:
            parent, subtree = subtree[0], next(part for part in _split(subtree[1:]) if rank in part)
        return Node(parent, _split(subtree[1:]))

    @property
    def neighbours(self) -> list[int]:
        return [subtree[0] for subtree in self.subtrees] + ([] if self.parent is None else [self.parent])

    def towards(self, rank: int) -> int:
        """Returns the neighbour on the way to another rank."""
        found = next((subtree[0] for subtree in self.subtrees if rank in subtree), self.parent)
        assert found is not None
        return found


def _split(ranks: range) -> list[range]:
    cuts = (len(ranks) * part // FAN_OUT for part in range(FAN_OUT + 1))
    return [ranks[start:end] for start, end in pairwise(cuts) if start < end]
