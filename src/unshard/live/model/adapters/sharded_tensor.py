"""ShardedTensors, which say where each of their shards lies."""

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from unshard.catalog import Box
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.local import Local, plain


def _regions(tensor: ShardedTensor) -> list[tuple[Box, torch.Tensor]]:
    return [
        (Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes)), plain(shard.tensor))
        for shard in tensor.local_shards()
        if shard.tensor.numel()
    ]


class _ShardedTensors(Adapter):
    def local(self, tensor: torch.Tensor) -> Local | None:
        if not isinstance(tensor, ShardedTensor):
            return None

        def regions_of(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
            return _regions(other) if isinstance(other, ShardedTensor) and other.size() == tensor.size() else None

        return Local(tuple(tensor.size()), _regions(tensor), tensor, regions_of)


ADAPTER = _ShardedTensors()
