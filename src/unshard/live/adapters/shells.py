"""Wrappers that hold the model as a child and leave its tensors alone."""

import sys
from typing import TYPE_CHECKING, Any

from torch import nn

from unshard.live.adapters.base import Adapter

if TYPE_CHECKING:
    from unshard.live.inventory import Inventory
    from unshard.live.optimizers import LiveOptimizer

# By module and class, so that none of them has to be imported.
_MODULE_SHELLS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    ("lightning.fabric.wrappers", "_FabricModule", "_forward_module"),
    ("lightning_fabric.wrappers", "_FabricModule", "_forward_module"),
)
_OPTIMIZER_SHELLS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer", "optimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer", "optimizer"),
)


def _inside(outer: Any, shells: tuple[tuple[str, str, str], ...]) -> Any:
    for module, name, child in shells:
        if isinstance(outer, getattr(sys.modules.get(module), name, ())):
            return getattr(outer, child)
    return None


class _Shells(Adapter):
    def inner(self, module: nn.Module) -> nn.Module | None:
        return _inside(module, _MODULE_SHELLS)

    def prepare(self, module: nn.Module, inventory: "Inventory") -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
            ignored = module.parameters_to_ignore
            inventory.broadcast_buffers.update(
                id(b) for name, b in module.module.named_buffers() if name not in ignored
            )

    def optimizers(self, optimizer: Any) -> "list[LiveOptimizer] | None":
        from unshard.live.optimizers import live_optimizers

        inner = _inside(optimizer, _OPTIMIZER_SHELLS)
        return None if inner is None else live_optimizers(inner)


ADAPTER = _Shells()
