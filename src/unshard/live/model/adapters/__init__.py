"""One small adapter per wrapper. They hold the private names of torch and the frameworks that the walk needs."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unshard.live.model.adapters.base import Adapter

# Each adapter's module, which defines `ADAPTER`, and the module that the user must have imported for it to matter.
# The first adapter that answers a question wins.
_ADAPTERS = {
    "torchrec": "torchrec.distributed",
    "deepspeed": "deepspeed",
    "colossalai": "colossalai",
    "megatron": "megatron.core",
    "torchtitan": "torchtitan",
    "pipelining": "torch.distributed.pipelining",
    "fsdp1": "torch.distributed.fsdp",
    "fsdp2": "torch.distributed.fsdp",
    "dtensor": "torch.distributed.tensor",
    "sharded_tensor": "torch.distributed._shard.sharded_tensor",
    "zero_redundancy": "torch.distributed.optim",
    "float8": "torchao.float8",
    "diffusers": "diffusers.models.modeling_utils",
    "transformers": "transformers.modeling_utils",
    "shells": "torch",
}


def active() -> "list[Adapter]":
    """Returns the adapters whose frameworks the user has imported."""
    names = [name for name, needed in _ADAPTERS.items() if needed in sys.modules]
    return [import_module(f"{__name__}.{name}").ADAPTER for name in names]
