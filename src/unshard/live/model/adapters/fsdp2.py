"""`fully_shard`. Its parameters are DTensors, except while it holds a gathered copy."""

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from unshard.live.model.adapters.base import UNREDUCED, Adapter
from unshard.live.model.adapters.wrapper_state import parameter_groups
from unshard.live.model.walk import Walk


def _is_accumulating(group: Any) -> bool:
    """Says whether a group holds gradients that are not yet reduced.

    It does after `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)`.
    """
    return group._partial_reduce_output is not None or any(
        parameter.unsharded_accumulated_grad is not None
        or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        for parameter in group.fsdp_params
    )


class _FullyShard(Adapter):
    def is_sharded(self, module: nn.Module) -> bool:
        return isinstance(module, FSDPModule)

    def gradient_problem(self, module: nn.Module) -> str | None:
        if not isinstance(module, FSDPModule):
            return None
        return UNREDUCED if any(map(_is_accumulating, parameter_groups(module._get_fsdp_state()))) else None

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        # A forward pass without a backward leaves gathered copies, which would hide the shards and any load.
        if isinstance(module, FSDPModule):
            module.reshard()
            for group in parameter_groups(module._get_fsdp_state()):
                walk.offloaded.update(
                    id(parameter.sharded_param) for parameter in group.fsdp_params if parameter.offload_to_cpu
                )


ADAPTER = _FullyShard()
