"""Which of a rank's memory the files of a save are made of, and so must be in its snapshot."""

from collections.abc import Collection, Iterable

import torch

from unshard.catalog import DType, Held, Tensor
from unshard.catalog.output import OutputFile
from unshard.engine.plan import lower
from unshard.live.model.device import has_streams
from unshard.live.model.local import torch_dtype
from unshard.live.transfer.memory import RankMemory
from unshard.live.transfer.snapshot import Wanted

_Read = tuple[int, DType, str | None]  # a key, with the dtype and the cast of a transfer from it


def reads_of_own_memory(memory: RankMemory, files: Iterable[OutputFile], clients: Collection[int]) -> dict[int, Wanted]:
    """Returns, by key, the views of this rank that any rank will read.

    All ranks call it. `files` are those that this rank writes, and `clients` the ranks that read from others.
    """
    team, by_holder = memory.team, dict[int, set[_Read]]()
    for tensor in (segment for file in files for segment in file.segments if isinstance(segment, Tensor)):
        if tensor.is_computed:
            reads = [(read.source, read.dtype, read.cast) for read in lower(tensor, tensor.box).transfers()]
        else:
            reads = [(source, tensor.dtype, None) for source in tensor.sources()]
        for source, dtype, cast in reads:
            if isinstance(source, Held):
                by_holder.setdefault(source.rank, set()).add((source.key, dtype, cast))
    own_reads = by_holder.pop(team.rank, set())

    def for_holders(asked: list[dict[int, set[_Read]]]) -> list[set[_Read]]:
        return [{read for client in clients for read in asked[client].get(rank, ())} for rank in range(team.size)]

    if clients:
        own_reads |= team.exchange(lambda: by_holder, for_holders)
    by_key: dict[int, dict[DType, str | None]] = {}
    for key, dtype, cast in own_reads:
        by_key.setdefault(key, {})[dtype] = cast
    return {key: _wanted(memory.views[key], casts) for key, casts in sorted(by_key.items())}


def _wanted(view: torch.Tensor, casts: dict[DType, str | None]) -> Wanted:
    """Chooses the dtype of a view's copy. A device narrows it before the bus, if all who read it want it so."""
    (dtype, name), *others = casts.items()
    if others or name is None or not has_streams(view.device):
        return Wanted(view, view.dtype)
    return Wanted(view, torch_dtype(dtype), name)
