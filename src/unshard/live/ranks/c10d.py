"""What torch.distributed offers only under private names."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def store_of(group: Any) -> Any:
    return dist.PrefixStore("unshard", dist.distributed_c10d._get_process_group_store(group))


def private_gloo_group(store: Any, prefix: str, rank: int, size: int, seconds: float) -> Any:
    """A group that torch does not know of, so that making it needs no other rank of the world and renumbers nothing."""
    return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timedelta(seconds=seconds))
