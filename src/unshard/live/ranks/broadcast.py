"""Giving every rank the values of rank 0's tensors.

The ranks form a binary tree, and each asks its parent for one block after another, which that answers as soon as it has
the block itself. So no rank sends the tensors more than twice, and all levels work at the same time.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy
import torch

from unshard.catalog import Array, Box, Held, Tensor
from unshard.live.model.local import Local
from unshard.live.ranks.memory import BLOCK, RankMemory
from unshard.live.ranks.requests import Requests


class _Block(NamedTuple):
    number: int

    @property
    def purpose(self) -> str:
        return "pass the model on"


class _Part(NamedTuple):
    tensor: Tensor
    box: Box
    start: int  # in its block

    @property
    def end(self) -> int:
        return self.start + self.box.size * self.tensor.dtype.itemsize

    @property
    def held(self) -> Held:
        source = self.tensor.pieces[0].source
        assert isinstance(source, Held)
        return source

    def within(self, block: Array) -> Array:
        return block[self.start : self.end].view(self.tensor.dtype.raw).reshape(self.box.shape)


def broadcast(memory: RankMemory, tensors: Sequence[Local]) -> None:
    """Is collective. The tensors are whole, and alike in shape and dtype on all ranks."""
    team, blocks = memory.team, list(_blocks([memory.add(local) for local in tensors]))
    arrivals: list[Future[None]] = [Future() for _ in blocks]

    def handle(request: _Block, _: torch.Tensor) -> torch.Tensor:
        arrivals[request.number].result()
        data = numpy.empty(blocks[request.number][-1].end, "u1")
        for part in blocks[request.number]:
            memory.read(part.held, part.box, part.within(data))
        return torch.from_numpy(data)

    def fetch(number: int) -> None:
        data = numpy.empty(blocks[number][-1].end, "u1")
        requests.ask((team.rank - 1) // 2, _Block(number), reply=torch.from_numpy(data))
        for part in blocks[number]:
            memory.write(part.held, part.box, part.within(data))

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
    requests.step(fetch_all, range(team.size))


def _blocks(tensors: list[Tensor]) -> Iterator[list[_Part]]:
    """Small tensors share a block."""
    parts: list[_Part] = []
    for tensor in (tensor for tensor in tensors if tensor.nbytes):
        width = tensor.dtype.itemsize
        for box in tensor.box.blocks(BLOCK // width):
            start = -(-parts[-1].end // width) * width if parts else 0
            if start + box.size * width > BLOCK:
                yield parts
                parts, start = [], 0
            parts.append(_Part(tensor, box, start))
    if parts:
        yield parts
