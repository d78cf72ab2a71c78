"""What DDP and FSDP remember of a forward pass that no backward pass follows."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn


@contextmanager
def kept(models: list[nn.Module], ranks: Sequence[int]) -> Iterator[None]:
    """Readies DDP and FSDP for an evaluation by `ranks`, and puts their state back when the block ends."""
    replicas = instances(models, nn.parallel.DistributedDataParallel)
    flags = [ddp.require_forward_param_sync for ddp in replicas]
    try:
        for ddp in replicas:
            # All replicas evaluate with rank 0's buffers. After that each may run as many batches as it likes.
            all_here = set(dist.get_process_group_ranks(ddp.process_group)) <= set(ranks)
            syncs = ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
            if all_here and syncs and ddp.modules_buffers:
                ddp._sync_buffers()
            ddp.require_forward_param_sync = False
        yield
    finally:
        for ddp, flag in zip(replicas, flags, strict=True):
            ddp.require_forward_param_sync = flag
        reshard(models)


def reshard(models: list[nn.Module]) -> None:
    """Drops FSDP's gathered copies, which would hide the next update, and ends a forward pass that has raised."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in instances(models, fsdp.FSDPModule):
        state = module._get_fsdp_state()
        if state._state_ctx.iter_forward_root is state:
            _end_forward(state)
        module.reshard()
    for wrapper in instances(models, fsdp.FullyShardedDataParallel):
        _reshard_flat(wrapper)


def parameter_groups(state: Any) -> list[Any]:
    """Returns the groups of a `fully_shard` state. Older releases have at most one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def is_gathered(handle: Any) -> bool:
    """Says whether an FSDP1 unit holds a copy of its whole flat parameter."""
    return hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard()


def _end_forward(root: Any) -> None:
    """Resets `fully_shard` after a forward pass that was cut short.

    It avoids `reset_iter_state`, which also drops the gradients that are being accumulated.
    """
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        for holder in (state, *parameter_groups(state)):
            holder._training_state = type(holder._training_state).IDLE
    root._state_ctx.iter_forward_root = None


def _reshard_flat(wrapper: Any) -> None:
    """Makes an FSDP1 unit idle, and drops its gathered copy."""
    if wrapper.training_state.name == "SUMMON_FULL_PARAMS":  # which reshards on leaving
        return
    wrapper.training_state = type(wrapper.training_state).IDLE
    if (handle := wrapper._handle) is None:
        return
    interrupted = handle._training_state.name == "FORWARD"
    handle._training_state = type(handle._training_state).IDLE
    gathered = is_gathered(handle)
    if gathered or interrupted:
        handle.reshard(gathered)
        handle.post_reshard()
        handle._prefetched = False


def instances(models: list[nn.Module], kind: type) -> list[Any]:
    """Returns all modules of a class inside the models."""
    return [module for model in models for module in model.modules() if isinstance(module, kind)]
