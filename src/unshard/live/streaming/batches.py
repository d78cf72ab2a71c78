"""Making a stream's tensors, a batch at a time."""

from collections.abc import Callable
from functools import partial

import numpy
import torch

from unshard.catalog import Tensor
from unshard.engine import Reader
from unshard.engine.plan import batched
from unshard.live.model.device import has_streams
from unshard.live.model.local import torch_dtype, whole
from unshard.live.streaming.ahead import Ahead
from unshard.live.streaming.weights import Item
from unshard.live.transfer.collective import Collective
from unshard.live.transfer.fill import fill
from unshard.live.transfer.memory import BLOCK
from unshard.live.transfer.on_device import BATCH


def read_ahead(
    tensors: dict[str, Tensor],
    reader: Reader,
    device: torch.device,
    ahead: Ahead[Item],
    patience: float | None = None,
    *,
    check_slices: bool = True,
) -> list[Item]:
    """Reads the tensors in batches, offers each but the last to the consumer, and returns the last.

    Holding that back means that a consumer who has it knows that no rank still reads its weights.
    """
    items: list[Item] = []
    for names in batched(tensors, lambda name: tensors[name].nbytes, BATCH if has_streams(device) else BLOCK):
        if items and not ahead.offer(items, patience):
            return []
        items = [(name, _empty_like(tensors[name], device)) for name in names]
        fill([(name, tensors[name], whole(tensor)) for name, tensor in items], reader)
        reader.complete(None if check_slices else 0)
    reader.finish(0)
    return items


def read_together(
    tensors: dict[str, Tensor], collective: Collective, device: torch.device, wants_more: Callable[[list[Item]], bool]
) -> list[Item]:
    """Reads the tensors in batches over the job's backend, on all ranks, and returns the last batch.

    `wants_more` hands over a batch, and waits until the next is asked for. Nothing is read ahead, so the collectives
    keep their order with those that the consumer starts on the same group.
    """
    items: list[Item] = []

    def next_batch(names: list[str]) -> list[Item]:
        return [(name, _empty_like(tensors[name], device)) for name in names] if wants_more(items) else []

    for names in batched(tensors, lambda name: tensors[name].nbytes, BATCH):
        items, is_wanted = collective.memory.team.run_and_reduce(partial(next_batch, names), bool, any)
        if not is_wanted:
            break
        collective.fill([(name, tensors[name]) for name in names], [tensor for _, tensor in items] or None)
    return items


def _empty_like(tensor: Tensor, device: torch.device) -> torch.Tensor:
    dtype = torch_dtype(tensor.dtype)
    if device.type != "cpu" or tensor.nbytes < BLOCK:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    # Unlike torch, numpy asks for huge pages. Touching small ones costs more than the transfer.
    return torch.from_numpy(numpy.empty(tensor.shape, tensor.dtype.raw).view("u1")).view(dtype).detach()
