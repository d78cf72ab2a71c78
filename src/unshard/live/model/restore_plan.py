"""Saved state on its way into a running job. It is prepared first, so that a refusal changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from unshard.catalog import Tensor
from unshard.live.loading.fill import Fill
from unshard.live.model.local import torch_dtype, whole


@dataclass
class Restoration:
    """The job has the state once `fills` are read and `commits` have run."""

    fills: list[Fill] = field(default_factory=list)
    commits: list[Callable[[], None]] = field(default_factory=list)

    def new_tensor(self, name: str, saved: Tensor, device: Any = "cpu") -> torch.Tensor:
        tensor = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device=device)
        self.fills.append((name, saved, whole(tensor)))
        return tensor
