"""Giving every rank the values of rank 0's tensors.

Without a backend for their device, the ranks form a binary tree. Each asks its parent for one batch after another,
which that answers as soon as it has the batch itself. So no rank sends the tensors more than twice, and all levels work
at the same time.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from unshard.catalog import Held, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.engine.plan import batched
from unshard.live.model.device import blocks_of, host_bytes, shaped_like
from unshard.live.model.local import Local, whole
from unshard.live.ranks.requests import Requests
from unshard.live.ranks.team import Team
from unshard.live.transfer.bus import Bus, aligned, to_host_array
from unshard.live.transfer.collective import Collective
from unshard.live.transfer.memory import BLOCK, RankMemory


class _Batch(NamedTuple):
    """A request for the bytes of one batch."""

    number: int

    @property
    def purpose(self) -> str:
        return "pass the model on"


def broadcast(team: Team, tensors: Sequence[Local], *, over_backend: bool = False) -> None:
    """Copies rank 0's tensors into those of all other ranks, which all call it.

    The tensors are whole, and alike in shape and dtype on all ranks.
    """
    views = [view for local in dict.fromkeys(tensors) for _, view in local.regions]
    if not over_backend:
        _along_tree(team, views)
        return
    memory = RankMemory(team)
    for view in views:
        memory.add(whole(view))
    sources = [Tensor.of(tuple(view.shape), dtype_named(view.dtype), Held(0, key)) for key, view in enumerate(views)]
    Collective(memory, range(1, team.size)).fill([("", source) for source in sources], views if team.rank else None)


def _along_tree(team: Team, views: Sequence[torch.Tensor]) -> None:
    """Passes rank 0's views down a binary tree of the ranks, a batch at a time."""
    bus = Bus(view.device for view in views)
    blocks = (view[box.slices] for view in views for box in blocks_of(view, BLOCK))
    batches = list(batched(blocks, lambda block: aligned(block.nbytes), BLOCK))
    arrivals: list[Future[None]] = [Future() for _ in batches]

    def new_message(number: int) -> torch.Tensor:
        return host_bytes(sum(aligned(block.nbytes) for block in batches[number]), pinned=False)

    def cut(number: int, message: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for block in batches[number]:
            yield block, shaped_like(block, message)
            message = message[aligned(block.nbytes) :]

    def handle(request: _Batch, _: torch.Tensor) -> torch.Tensor:
        arrivals[request.number].result()
        message = new_message(request.number)
        bus.read([(block, to_host_array(values)) for block, values in cut(request.number, message)])
        return message

    def fetch(number: int) -> None:
        requests.ask((team.rank - 1) // 2, _Batch(number), reply=(message := new_message(number)))
        for block, values in cut(number, message):
            bus.write(block, values)

    def fetch_all() -> None:
        for number, arrival in enumerate(arrivals):
            try:
                if team.rank:
                    fetch(number)
            except BaseException as error:
                for later in arrivals[number:]:
                    later.set_exception(team.portable(error))
                raise
            arrival.set_result(None)

    requests = Requests(team, handle)
    requests.run(fetch_all, range(team.size))
