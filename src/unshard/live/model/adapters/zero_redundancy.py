"""ZeroRedundancyOptimizer: every rank lists all parameters, and has the state of some in an optimizer inside."""

from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from unshard.errors import UnsupportedError
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.optimizers import LiveOptimizer, require_nothing_hidden


class _Partitioned(LiveOptimizer):
    is_sharded = True

    def __init__(self, outer: Any) -> None:
        super().__init__(outer.optim)
        require_nothing_hidden(outer.optim)
        self._outer = outer
        self._own = {id(parameter) for group in outer.optim.param_groups for parameter in group["params"]}

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._outer.param_groups

    def holds(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._own

    def restored(self) -> None:
        self._outer._sync_param_groups(self._outer.param_groups, self.optimizer.param_groups)
        super().restored()


class _ZeroRedundancy(Adapter):
    def optimizers(self, optimizer: Any) -> list[Any] | None:
        if not isinstance(optimizer, ZeroRedundancyOptimizer):
            return None
        if optimizer._overlap_with_ddp:
            raise UnsupportedError("ZeroRedundancyOptimizer with overlap_with_ddp=True keeps its state out of reach.")
        return [_Partitioned(optimizer)]


ADAPTER = _ZeroRedundancy()
