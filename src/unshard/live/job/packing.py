"""How descriptions travel to rank 0: without an object for each tensor, since a large job has millions.

A rank sends its model and optimizers as a form, in which each tensor is a number, and its pieces as columns. Ranks in a
row with equal forms are a pool. Rank 0 unpickles their form once, and gives it to the first of them, with `Pooled`
tensors that stand for all. The parts of the others keep only what each rank has for itself.
"""

import pickle
from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import add
from typing import Any, NamedTuple

from unshard.catalog import Box, Held, Piece, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.values import map_leaves, map_tensors
from unshard.edits.joining.pooled import Cut, Pooled
from unshard.live.job.description import Description

_Share = tuple[tuple[Box, int], ...]  # a rank's boxes of one tensor, each with its key counted from the first one's
_TREES = ("state", "groups", "rests")


class _Slot(int):
    """Stands for a tensor in a form."""

    __slots__ = ()


class Packed(NamedTuple):
    """A description as it travels to rank 0."""

    description: Description  # without what is in the form
    form: bytes = b""
    shares: Sequence[_Share] = ()  # the distinct ones
    first_keys: Sequence[int] = ()  # for each tensor


def pack(description: Description) -> Packed:
    """Splits a description into a form, which many ranks have in common, and this rank's boxes and keys."""
    slots: dict[Tensor, _Slot] = {}

    def slot(value: Any) -> Any:
        return slots.setdefault(value, _Slot(len(slots))) if isinstance(value, Tensor) else value

    bare = [replace(part, model={}, model_values={}, optimizers=[]) for part in description.parts]
    contents = [
        (
            part.origin.stage,
            map_leaves([part.model, part.model_values], slot),
            [replace(o, **map_leaves({name: getattr(o, name) for name in _TREES}, slot)) for o in part.optimizers],
        )
        for part in description.parts
    ]
    shares: dict[tuple[object, _Share], int] = {}
    kinds, first_keys = [], array("I")
    for tensor in slots:
        keys = [(box, held.key) for box, held in tensor.pieces if isinstance(held, Held) and box.size]
        first_keys.append(keys[0][1] if keys else 0)
        share = tuple((box, key - first_keys[-1]) for box, key in keys)
        kinds.append((tensor.dtype.name, shares.setdefault((tensor.shape, share), len(shares))))
    form = pickle.dumps((contents, kinds, [shape for shape, _ in shares]))
    return Packed(description._replace(parts=bare), form, [share for _, share in shares], first_keys)


def unpack(everyone: Sequence[Packed], *, pooling: bool) -> list[Description]:
    """Rebuilds the ranks' descriptions. With `pooling`, the first rank of each pool gets the tensors of all."""
    descriptions = [packed.description for packed in everyone]
    for _, run in groupby(range(len(everyone)), lambda rank: everyone[rank].form if pooling else rank):
        first, *_ = ranks = list(run)
        if everyone[first].form:
            descriptions[first] = _Pool(ranks, everyone).description()
    return descriptions


class _Pool:
    """Consecutive ranks with equal forms."""

    def __init__(self, ranks: list[int], everyone: Sequence[Packed]) -> None:
        self._ranks, self._members = ranks, [everyone[rank] for rank in ranks]
        self._contents, self._kinds, self._shapes = pickle.loads(self._members[0].form)
        self._first_keys = array("I")  # a row for each rank
        for member in self._members:
            self._first_keys.extend(member.first_keys)
        self._tensors: dict[int, Tensor] = {}
        self._cuts: dict[tuple[int, int], tuple[Cut, list[int], list[int]]] = {}

    def description(self) -> Description:
        """Returns the first rank's description, with tensors that stand for those of the whole pool."""
        first = self._members[0].description
        return first._replace(parts=[replace(part, **self._filled(place)) for place, part in enumerate(first.parts)])

    def _filled(self, place: int) -> dict[str, Any]:
        """Returns the model and the optimizers of the part at `place`, with tensors in place of their slots."""

        def tensor(value: Any) -> Any:
            if type(value) is not _Slot:
                return value
            if value not in self._tensors:
                self._tensors[value] = self._tensor(value, place)
            return self._tensors[value]

        def unpooled(tree: Any) -> Any:
            """Fills the slots with the first rank's tensors, since only weights and optimizer state are joined."""
            return map_tensors(
                map_leaves(tree, tensor), lambda pooled: Tensor(pooled.shape, pooled.dtype, pooled.pieces)
            )

        _, (model, values), optimizers = self._contents[place]
        filled = [
            replace(
                o,
                state=map_leaves(o.state, tensor),
                groups=unpooled(o.groups),
                rests=map_leaves(o.rests, tensor),
            )
            for o in optimizers
        ]
        return {"model": map_leaves(model, tensor), "model_values": unpooled(values), "optimizers": filled}

    def _tensor(self, slot: int, place: int) -> Tensor:
        """Returns the tensor that a slot stands for, with the pieces of all ranks in the pool."""
        (dtype, share), first_keys = self._kinds[slot], self._first_keys[slot :: len(self._kinds)]
        shape, first_share = self._shapes[share], self._members[0].shares[share]
        pieces = [Piece(box, Held(self._ranks[0], first_keys[0] + offset)) for box, offset in first_share]
        if len(self._ranks) == 1:
            return Tensor(shape, DTYPES[dtype], pieces)
        if (share, place) not in self._cuts:
            self._cuts[share, place] = self._cut(share, place)
        cut, rows, offsets = self._cuts[share, place]
        return Pooled(
            shape, DTYPES[dtype], pieces, cut, array("I", map(add, map(first_keys.__getitem__, rows), offsets))
        )

    def _cut(self, share: int, place: int) -> tuple[Cut, list[int], list[int]]:
        """Returns how the pool cuts a tensor, and for each box its rank's row and its key's offset from the first."""
        rows = [row for row, member in enumerate(self._members) for _ in member.shares[share]]
        held = [piece for member in self._members for piece in member.shares[share]]
        labels = {
            self._ranks[row]: member.description.parts[place].origin.label for row, member in enumerate(self._members)
        }
        cut = Cut(self._shapes[share], [box for box, _ in held], [self._ranks[row] for row in rows], labels)
        return cut, rows, [offset for _, offset in held]
