"""One tensor out of what several ranks or stages hold under its name."""

from collections.abc import Sequence
from typing import NamedTuple

from unshard.catalog import Box, Origin, Piece, Shape, Tensor
from unshard.catalog.names import is_running_statistic
from unshard.catalog.operations.replicas import MakeError
from unshard.edits.joining.hand_split import join_hand_split, split_dim
from unshard.edits.joining.pooled import Pooled
from unshard.edits.joining.replicas import error_maker_for, one_of
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError
from unshard.options import flag


class Copy(NamedTuple):
    """What one rank or stage holds under a name: a shard or a replica."""

    origin: Origin
    tensor: Tensor


def join(
    name: str,
    copies: Sequence[Copy],
    edits: Edits,
    shape: Shape | None = None,
    state: str = "",
    make_error: MakeError | None = None,
) -> Tensor:
    """Returns one tensor from the shards and replicas that ranks or stages hold under a name.

    `shape` is the reference's, if there is one. For optimizer state, `name` is the parameter and `state` the kind.
    """
    label = f"{name}.{state}" if state else name

    def choose_replica(replicas: Sequence[Tensor], labels: Sequence[str]) -> Tensor:
        choice, may_differ = edits.replica_choice(name, label), is_running_statistic(name)
        return one_of(
            label, replicas, labels, choice, may_differ=may_differ, make_error=make_error or error_maker_for(edits)
        )

    if len(copies) == 1 and isinstance(pooled := copies[0].tensor, Pooled) and not pooled.is_overfull:
        return pooled.joined(choose_replica)
    first, *others = copies = [rank_copy for copy in copies for rank_copy in _by_rank(copy)]
    if not others:
        return first.tensor
    shards = [copy.tensor for copy in copies]
    if (dim := split_dim(copies, shape, edits)) is not None:
        return join_hand_split(name, shards, dim, edits)
    for copy in copies:
        if (copy.tensor.shape, copy.tensor.dtype) != (first.tensor.shape, first.tensor.dtype):
            advice = f"If those are hand-split shards or renumbered layers, pass {flag('like')} with the plain model."
            if edits.reference is not None or edits.options.like is not None:
                advice = "They do not make up the plain model's. Check that the files are all those of one step."
            raise AmbiguityError(
                f"{label!r} is {first.tensor} in {first.origin.label} and {copy.tensor} in {copy.origin.label}. "
                + advice
            )
    pieces = [piece for shard in shards for piece in shard.pieces]
    boxes = {box for box, _ in pieces}
    overfull = sum(box.size for box in boxes) > first.tensor.box.size
    if len(boxes) == len(pieces) and not overfull:
        return Tensor(first.tensor.shape, first.tensor.dtype, pieces)

    # Copies of one box are replicas. Where stages shard a tensor differently, each stage's whole is a copy.
    by_box: dict[Box, list[tuple[Origin, Piece]]] = {}
    for origin, tensor in copies:
        for piece in tensor.pieces:
            by_box.setdefault(piece.box, []).append((origin, piece))
    if overfull and (wholes := _wholes(copies, name, edits)):
        return choose_replica([whole.tensor for whole in wholes], [whole.origin.label for whole in wholes])
    pieces = []
    for box, held in by_box.items():
        if len(held) == 1:
            pieces.append(held[0][1])
        elif box.size:
            replicas = [first.tensor.alone(piece) for _, piece in held]
            pieces.append(Piece(box, choose_replica(replicas, [origin.label for origin, _ in held]).pieces[0].source))
    return Tensor(first.tensor.shape, first.tensor.dtype, pieces)


def _by_rank(copy: Copy) -> list[Copy]:
    """Returns a pooled copy as one copy for each rank, and any other as it is."""
    if not isinstance(copy.tensor, Pooled):
        return [copy]
    return [Copy(copy.origin._replace(label=label), tensor) for label, tensor in copy.tensor.by_rank()]


def _wholes(copies: Sequence[Copy], name: str, edits: Edits) -> list[Copy]:
    """Returns one joined tensor for each stage and each copy that is whole already, or [] if that makes only one."""
    stages: dict[object, list[Copy]] = {}
    for number, copy in enumerate(copies):
        stages.setdefault((copy.origin.stage,) if copy.tensor.is_partial else number, []).append(copy)
    if len(stages) == 1:
        return []
    return [Copy(held[0].origin, join(name, held, edits)) for held in stages.values()]
