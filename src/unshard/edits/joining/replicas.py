"""One tensor out of copies that should be equal, for files, running jobs, tied names and gradients alike.

`one_of` applies the user's choice, or else makes the copies a `Replicas`, which the engine compares as it reads them.
In a running job that would send every copy, so a `ReplicaChooser` compares their checksums instead, and keeps one copy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from unshard.catalog import Held, Operation, Piece, PieceSource, Tensor
from unshard.catalog.held import HeldCopies, HeldPieces
from unshard.catalog.operations.arithmetic import mean
from unshard.catalog.operations.replicas import MakeError, Replicas, copies_differ
from unshard.edits.settings import Edits
from unshard.options import Choice


def one_of(
    name: str,
    copies: Sequence[Tensor],
    labels: Sequence[str],
    choice: Choice | None,
    *,
    may_differ: bool = False,
    make_error: MakeError = copies_differ,
) -> Tensor:
    """Returns one tensor for whole copies: the user's `choice`, or else the first, checked against the rest when read.

    `labels` say where each copy is.
    """
    shape, dtype = copies[0].shape, copies[0].dtype
    if len(copies) == 1 or choice == "first":
        return copies[0]
    if choice == "last":
        return copies[-1]
    if choice == "mean" and (dtype.is_floating or dtype.name.startswith("complex")):
        return mean(copies)
    return Tensor.of(shape, dtype, Replicas(copies, name, labels, may_differ, make_error))


def error_maker_for(edits: Edits) -> MakeError:
    """Returns what makes the error for differing copies, whose advice depends on whether there is a reference."""
    return copies_differ if edits.reference is None else _differ_despite_reference


_differ_despite_reference = partial(copies_differ, has_reference=True)


def keys_to_compare(tensors: Iterable[Tensor], ranks: int) -> list[list[int]]:
    """Returns, for each rank, the keys of its memory whose checksums a `ReplicaChooser` of these tensors needs."""
    keys: list[dict[int, None]] = [{} for _ in range(ranks)]
    for tensor in tensors:
        for copies in _replicated(tensor):
            for rank, key in zip(copies.ranks, copies.keys, strict=True):
                keys[rank][key] = None
    return list(map(list, keys))


def _replicated(tensor: Tensor) -> Iterator[HeldCopies]:
    """Yields each set of replicas in ranks' memory that a tensor is made from."""
    for _, source in tensor.pieces if tensor.is_computed else ():
        if copies := _comparable(source):
            yield copies
        elif isinstance(source, Operation):
            for operand in source.inputs:
                yield from _replicated(operand)


def _comparable(source: PieceSource) -> HeldCopies | None:
    """Returns the copies of a `Replicas`, if each is one tensor in a rank's memory. The engine compares any others."""
    if not isinstance(source, Replicas):
        return None
    if isinstance(source.inputs, HeldCopies):
        return source.inputs
    sources = [piece.source for copy in source.inputs for piece in copy.pieces]
    held = [origin for origin in sources if isinstance(origin, Held) and not origin.corner]
    if not len(held) == len(sources) == len(source.inputs):
        return None
    first = source.inputs[0]
    return HeldCopies(first.shape, first.dtype, [memory.rank for memory in held], [memory.key for memory in held])


# Takes the replicas, their copies, and the places of those that differ from the first. It chooses, or raises.
WhenDifferent = Callable[[Replicas, list[Held], list[int]], Choice]


class ReplicaChooser:
    """Chooses among replicas in a running job by their checksums, so that only one copy is read.

    Of equal copies it keeps the first; or, to `spread` the work, that of the rank with the least to write so far.
    """

    def __init__(self, checksums: Sequence[Mapping[int, int]], when_different: WhenDifferent, *, spread: bool) -> None:
        self._checksums, self._when_different, self._spread = checksums, when_different, spread
        self._loads = defaultdict[int, int](int)
        self.equal_copies: list[HeldCopies] = []  # of which the first was kept

    def count_load(self, tensor: Tensor) -> None:
        """Notes the bytes that only one rank has, and that it must therefore write."""
        if isinstance(tensor.pieces, HeldPieces):
            for rank, size in zip(tensor.pieces.ranks, tensor.tiling.sizes, strict=True):
                self._loads[rank] += size * tensor.dtype.itemsize
            return
        for box, source in tensor.pieces:
            if isinstance(source, Held):
                self._loads[source.rank] += box.size * tensor.dtype.itemsize
            elif isinstance(source, Operation) and not isinstance(source, Replicas):
                for operand in source.inputs:
                    self.count_load(operand)

    def choose(self, tensor: Tensor) -> Tensor:
        """Returns the tensor with each set of replicas in ranks' memory replaced by what is chosen from them."""
        if not tensor.is_computed:
            return tensor
        return Tensor(tensor.shape, tensor.dtype, [Piece(box, self._source(source)) for box, source in tensor.pieces])

    def _source(self, source: PieceSource) -> PieceSource:
        if not isinstance(source, Operation):
            return source
        if not isinstance(source, Replicas) or not (copies := _comparable(source)):
            return replace(source, inputs=tuple(map(self.choose, source.inputs)))
        crcs = [self._checksums[rank][key] for rank, key in zip(copies.ranks, copies.keys, strict=True)]
        if different := [place for place, crc in enumerate(crcs) if crc != crcs[0]]:
            choice = self._when_different(source, list(map(Held, copies.ranks, copies.keys)), different)
            chosen = one_of(source.name, source.inputs, source.labels, choice)
        elif not self._spread:
            chosen = source.inputs[0]
            self.equal_copies.append(copies)
        else:
            loads = list(map(self._loads.__getitem__, copies.ranks))
            chosen = source.inputs[loads.index(min(loads))]
        self.count_load(chosen)
        kept = chosen.pieces[0].source
        assert isinstance(kept, Held | Operation)
        return kept._replace(corner=source.corner) if isinstance(kept, Held) else replace(kept, corner=source.corner)
