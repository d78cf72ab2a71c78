"""`fully_shard`. Its parameters are DTensors, except while it holds a gathered copy."""

from typing import TYPE_CHECKING

from torch import nn
from torch.distributed.fsdp import FSDPModule

from unshard.live.adapters.base import Adapter

if TYPE_CHECKING:
    from unshard.live.inventory import Inventory


class _FullyShard(Adapter):
    def is_sharded(self, module: nn.Module) -> bool:
        return isinstance(module, FSDPModule)

    def prepare(self, module: nn.Module, inventory: "Inventory") -> None:
        # A forward pass without a backward leaves gathered copies, which would hide the shards and any load.
        if isinstance(module, FSDPModule):
            module.reshard()


ADAPTER = _FullyShard()
