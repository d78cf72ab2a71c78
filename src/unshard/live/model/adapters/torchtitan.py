"""torchtitan's container, which is an optimizer by its class, and keeps all state in one optimizer for each stage."""

import sys
from typing import Any

from unshard.live.model.adapters.base import Adapter

_HOMES = ("torchtitan.components.optimizer", "torchtitan.components.optim.optimizer")  # it moved in release 0.4


class _Torchtitan(Adapter):
    def optimizers(self, optimizer: Any) -> list[Any] | None:
        containers = tuple(sys.modules[home].OptimizersContainer for home in _HOMES if home in sys.modules)
        return list(optimizer.optimizers) if isinstance(optimizer, containers) else None


ADAPTER = _Torchtitan()
