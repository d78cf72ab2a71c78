"""Saved state on its way into a running job. It is prepared first, so that a refusal changes nothing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from unshard.catalog import Tensor
from unshard.live.model.local import Local, torch_dtype, whole

Fill = tuple[str, Tensor, Local]  # a name for messages, the values, and where they go


@dataclass
class RestorePlan:
    """What a load will do. The job has the state once `fills` are read and `commits` have run."""

    local_of: Callable[[str, torch.Tensor], Local]  # finds what this rank has of a tensor, however it is sharded
    fills: list[Fill] = field(default_factory=list)
    commits: list[Callable[[], None]] = field(default_factory=list)
    devices: Mapping[str, torch.device] = field(default_factory=dict)  # by the paths of `Catalog.devices`

    def fill_tensor(self, name: str, saved: Tensor, target: torch.Tensor) -> None:
        """Plans to fill a live tensor with a saved one."""
        self.fills.append((name, saved, self.local_of(name, target)))

    def new_tensor(self, name: str, saved: Tensor, device: Any = "cpu") -> torch.Tensor:
        """Returns an empty tensor, and plans to fill it with the saved one."""
        tensor = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device=device)
        self.fills.append((name, saved, whole(tensor)))
        return tensor
