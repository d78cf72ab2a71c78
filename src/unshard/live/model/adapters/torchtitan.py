"""torchtitan's container, which is an optimizer by its class, and keeps all state in one optimizer for each stage."""

import sys
from typing import Any

from unshard.live.model.adapters.base import Adapter


class _Torchtitan(Adapter):
    def optimizers(self, optimizer: Any) -> list[Any] | None:
        container = getattr(sys.modules["torchtitan.components.optimizer"], "OptimizersContainer", ())
        return list(optimizer.optimizers) if isinstance(optimizer, container) else None


ADAPTER = _Torchtitan()
