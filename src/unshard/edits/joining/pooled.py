"""One tensor for what many ranks hold under a name, until it is joined. A large job needs no object for each piece."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unshard.catalog import Box, Held, Piece, Shape, Tensor
from unshard.catalog.held import HeldCopies, HeldPieces
from unshard.catalog.tiling import Tiling


class _Holders(NamedTuple):
    numbers: list[int]  # of the pieces that have one box
    ranks: list[int]
    labels: list[str]


class Cut:
    """Which rank has which box of a shape. Layers that are cut alike share one."""

    def __init__(self, shape: Shape, boxes: list[Box], ranks: list[int], labels: Mapping[int, str]) -> None:
        self.boxes, self.ranks, self.labels = boxes, ranks, labels
        self.holders: dict[Box, _Holders] = {}
        for number, (box, rank) in enumerate(zip(boxes, ranks, strict=True)):
            holders = self.holders.setdefault(box, _Holders([], [], []))
            holders.numbers.append(number)
            holders.ranks.append(rank)
            holders.labels.append(labels[rank])
        self.tiling = Tiling(shape, self.holders)


@dataclass(eq=False)
class Pooled(Tensor):
    """What many ranks hold under one name, before it is joined.

    Its `pieces` are those of the first rank, in whose part it stands.
    """

    cut: Cut
    keys: Sequence[int]  # for each of the cut's boxes

    @property
    def is_overfull(self) -> bool:
        """Whether the distinct boxes have more elements than the tensor, so that some must overlap."""
        return self.cut.tiling.size > self.box.size

    def by_rank(self) -> list[tuple[str, Tensor]]:
        """Returns what each rank holds, with its label."""
        pieces: dict[int, list[Piece]] = {rank: [] for rank in self.cut.labels}
        for box, rank, key in zip(self.cut.boxes, self.cut.ranks, self.keys, strict=True):
            pieces[rank].append(Piece(box, Held(rank, key)))
        return [
            (self.cut.labels[rank], Tensor(self.shape, self.dtype, rank_pieces)) for rank, rank_pieces in pieces.items()
        ]

    def joined(self, choose_replica: Callable[[Sequence[Tensor], Sequence[str]], Tensor]) -> Tensor:
        """Returns the whole tensor. `choose_replica` gets the replicas of a box and their labels."""
        if len(self.cut.holders) == len(self.cut.boxes):
            return Tensor(self.shape, self.dtype, HeldPieces(self.cut.tiling, self.cut.ranks, self.keys))
        pieces = []
        for box, (numbers, ranks, labels) in self.cut.holders.items():
            copies = HeldCopies(box.shape, self.dtype, ranks, list(map(self.keys.__getitem__, numbers)))
            pieces.append(Piece(box, choose_replica(copies, labels).pieces[0].source))
        return Tensor(self.shape, self.dtype, pieces)
