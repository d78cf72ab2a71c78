"""Wrappers that hold the model as a child and leave its tensors alone."""

import sys
from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import nn

from unshard.errors import UsageError
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.walk import Walk

# By module and class, so that none of them has to be imported.
_MODULE_SHELLS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
    ("lightning.fabric.wrappers", "_FabricModule", "_forward_module"),
    ("lightning_fabric.wrappers", "_FabricModule", "_forward_module"),
    ("opacus.grad_sample.gsm_base", "AbstractGradSampleModule", "_module"),
    ("opacus.distributed", "DifferentiallyPrivateDistributedDataParallel", "module"),
)
_OPTIMIZER_SHELLS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer", "optimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer", "optimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer", "optimizer"),
    ("opacus.optimizers.optimizer", "DPOptimizer", "original_optimizer"),
)
# DDP's communication hooks that take the optimizer's step themselves.
_STEPPING_HOOKS = ("hook_then_optimizer_wrapper", "hook_with_zero_fn", "hook_with_zero_interleaved_fn")


def _inside(outer: Any, shells: tuple[tuple[str, str, str], ...]) -> Any:
    """Returns what `outer` wraps, if it is one of these shells."""
    for module, name, child in shells:
        if isinstance(outer, getattr(sys.modules.get(module), name, ())):
            return getattr(outer, child)
    return None


def _stepped_in_backward(module: nn.Module) -> list[nn.Parameter]:
    """Returns the module's parameters that an optimizer steps during the backward pass."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        hooks = {getattr(hook, "__name__", "") for hook, _ in module._comm_hooks}
        return list(module.parameters()) if hooks.intersection(_STEPPING_HOOKS) else []
    return [p for p in module._parameters.values() if p is not None and hasattr(p, "_in_backward_optimizers")]


class _Shells(Adapter):
    def inner(self, module: nn.Module) -> nn.Module | None:
        return _inside(module, _MODULE_SHELLS)

    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        return dist.get_process_group_ranks(module.process_group) if is_ddp else ()  # type: ignore[arg-type]

    def gradient_problem(self, module: nn.Module) -> str | None:
        parameters = module._parameters.values()
        if any(
            getattr(p, "grad_sample", None) is not None and getattr(p, "summed_grad", 0) is None for p in parameters
        ):
            return (
                "Opacus computes the gradients anew from those of the samples when it steps, so an edit would be lost. "
                "Make it in a hook from optimizer.attach_step_hook."
            )
        return None

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        hook = vars(module).get("_hf_hook")
        if any(getattr(member, "offload", False) for member in getattr(hook, "hooks", [hook])):
            raise UsageError(
                f"Accelerate has offloaded the weights of a {type(module).__name__}, and left placeholders. Call "
                "accelerate.hooks.remove_hook_from_submodules(model) first, which brings them back."
            )
        walk.fused.update(map(id, _stepped_in_backward(module)))
        if isinstance(module, nn.parallel.DistributedDataParallel):
            inner, ignored = module.module, module.parameters_to_ignore
            if module.broadcast_buffers:
                walk.broadcast_buffers.update(id(b) for name, b in inner.named_buffers() if name not in ignored)
            if dist.is_initialized() and module.process_group is dist.group.WORLD:
                walk.replicated.update(id(p) for name, p in inner.named_parameters() if name not in ignored)

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        inner = _inside(optimizer, _OPTIMIZER_SHELLS)
        return None if inner is None else [inner]


ADAPTER = _Shells()
