"""The proof that a tensor's pieces cover each element exactly once.

Give every corner of every piece a sign that flips with each far side it lies on. Summing these marks over all
positions up to an element counts the pieces that hold it. So the pieces tile the tensor exactly when all marks cancel
but one, at the origin, and the first mark that does not cancel is the first gap or overlap. That takes linear time.
"""

from collections import Counter

from unshard.catalog.held import HeldCopies
from unshard.catalog.tensor import LazyPieces, Operation, Tensor
from unshard.errors import DamageError, UnsupportedError

_MOST_SPLIT_DIMS = 8  # a piece has up to 2**n corners


class Prover:
    """Proves that pieces cover their tensors exactly once.

    It remembers its proofs, since many tensors are cut alike or are windows of one flat buffer.
    """

    def __init__(self) -> None:
        self._tensors: set[Tensor] = set()
        self._proved_tilings: set[object] = set()

    def prove(self, name: str, tensor: Tensor) -> None:
        """Raises `DamageError` if the tensor, or one that it is made from, has a gap, an overlap or a stray piece."""
        if tensor in self._tensors:
            return
        if isinstance(tensor.pieces, LazyPieces):
            if not tensor.tiling.is_proven:
                _prove_tiling(name, tensor)
                tensor.tiling.is_proven = True
            return
        tiling_key = (tensor.shape, *(piece.box for piece in tensor.pieces))
        if tiling_key not in self._proved_tilings:
            _prove_tiling(name, tensor)
            self._proved_tilings.add(tiling_key)
        for _, source in tensor.pieces:
            if isinstance(source, Operation) and not isinstance(source.inputs, HeldCopies):
                for operand in source.inputs:
                    self.prove(name, operand)
        self._tensors.add(tensor)


def _prove_tiling(name: str, tensor: Tensor) -> None:
    shape, boxes = tensor.shape, tensor.tiling.boxes
    if stray := tensor.tiling.stray_box:
        raise DamageError(f"{name!r} is {tensor}, but has a piece at {stray}. Its files do not belong together.")
    if 0 in shape:
        return
    dims = tensor.tiling.split_dims
    if len(dims) > _MOST_SPLIT_DIMS:
        raise UnsupportedError(f"{name!r} is split along {len(dims)} dimensions; the limit is {_MOST_SPLIT_DIMS}.")

    marks = Counter({(0,) * len(dims): -1})
    for box in boxes:
        corners: list[tuple[tuple[int, ...], int]] = [((), 1)]
        for dim in dims:
            start, end = box.offset[dim], box.offset[dim] + box.shape[dim]
            sides = [(start, 1), (end, -1)] if end < shape[dim] else [(start, 1)] if start < end else []
            corners = [((*corner, side), sign * flip) for corner, sign in corners for side, flip in sides]
        for corner, sign in corners:
            marks[corner] += sign

    first = min((corner for corner, mark in marks.items() if mark), default=None)
    if first is not None:
        element = [dict(zip(dims, first, strict=True)).get(dim, 0) for dim in range(len(shape))]
        if marks[first] < 0:
            raise DamageError(
                f"{name!r} ({tensor}) has a gap: no piece holds element {element}. "
                "A rank's file is missing; give the folder with all of them."
            )
        raise DamageError(
            f"{name!r} ({tensor}) has pieces that overlap at element {element}. "
            "Files of different checkpoints may be mixed; keep only one checkpoint's files in the folder."
        )
