"""The tree along which ranks exchange messages. Rank 0 is its root, and each subtree is a run of consecutive ranks."""

from itertools import pairwise
from typing import NamedTuple

FAN_OUT = 8


class Node(NamedTuple):
    """One rank's place in the tree."""

    parent: int | None
    subtrees: list[range]  # each begins with a child

    @staticmethod
    def of(rank: int, size: int) -> "Node":
        parent, subtree = None, range(size)
        while subtree[0] != rank:
            parent, subtree = subtree[0], next(branch for branch in _split(subtree[1:]) if rank in branch)
        return Node(parent, _split(subtree[1:]))

    @property
    def neighbours(self) -> list[int]:
        return [subtree[0] for subtree in self.subtrees] + ([] if self.parent is None else [self.parent])

    def towards(self, rank: int) -> int:
        """Returns the neighbour on the way to another rank."""
        neighbour = next((subtree[0] for subtree in self.subtrees if rank in subtree), self.parent)
        assert neighbour is not None
        return neighbour


def _split(ranks: range) -> list[range]:
    """Cuts the ranks into at most `FAN_OUT` runs of about equal length."""
    cuts = (len(ranks) * number // FAN_OUT for number in range(FAN_OUT + 1))
    return [ranks[start:end] for start, end in pairwise(cuts) if start < end]
