"""Running plans on a device, where they only move and cast memory that is on devices already."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from unshard.catalog import Held, Move, Place, Tensor
from unshard.catalog.held import HeldPieces
from unshard.catalog.operations.arithmetic import Cast
from unshard.catalog.operations.moves import Crop
from unshard.engine.plan import Compute, Plan, Transfer
from unshard.live.model.local import torch_dtype
from unshard.live.transfer.bus import Copy, copy_all

BATCH = 64 << 20  # the bytes of the plans that run together, with their scratch memory


def is_only_moved(tensor: Tensor) -> bool:
    """Says whether a tensor is the ranks' memory, in any order and perhaps cast. All else is computed on the host."""
    if isinstance(tensor.pieces, HeldPieces):
        return True
    for _, source in tensor.pieces:
        moves = isinstance(source, Move) or (isinstance(source, Cast) and source.is_portable)
        if not (isinstance(source, Held) or (moves and all(map(is_only_moved, source.inputs)))):  # type: ignore[union-attr]
            return False
    return True


def footprint(plan: Plan) -> int:
    """Returns the bytes that a plan needs, with its scratch memory."""
    return plan.nbytes + plan.scratch


def run_on_device(jobs: Iterable[tuple[Plan, torch.Tensor]], values_of: Callable[[Transfer], torch.Tensor]) -> None:
    """Fills each tensor by its plan, on this thread's stream."""
    copies: list[Copy] = []
    afterwards: list[Copy] = []  # from scratch memory, each after those that fill its values

    def add(plan: Plan, target: torch.Tensor) -> None:
        dense = target if target.is_contiguous() else target.new_empty(target.shape)
        view_at = partial(_view_at, dense)
        for task in plan.tasks:
            if isinstance(task, Transfer):
                copies.append(Copy(view_at(task.target), values_of(task), task.cast))
                continue
            assert isinstance(task, Compute)
            (inner,), operation = task.inputs, task.operation
            add(inner, scratch := target.new_empty(inner.box.shape, dtype=torch_dtype(inner.dtype)))
            if isinstance(operation, Crop):
                afterwards.append(Copy(view_at(task.target), scratch[task.box.within(operation.around).slices]))
            else:
                assert isinstance(operation, Cast)
                afterwards.append(Copy(view_at(task.target), scratch, operation.name))
        if dense is not target:
            afterwards.append(Copy(target, dense))

    for job in jobs:
        add(*job)
    copy_all(copies)
    for copy in afterwards:  # one at a time, since a cast may be made again
        copy_all([copy])


def _view_at(dense: torch.Tensor, place: Place) -> torch.Tensor:
    return dense.as_strided(place.shape, place.strides, int(dense.storage_offset()) + place.start)
