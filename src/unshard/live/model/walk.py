"""The walk over a model's modules, as adapters and optimizers see it. `inventory` does the walking."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from unshard.live.model.local import Local


class Stage(NamedTuple):
    """A module of this rank. A model without a pipeline is one stage without a number."""

    module: nn.Module
    number: int | None = None
    total: int = 1
    ranks: int = 1  # how many ranks the stages are spread over
    traced: bool = False  # the tracer drops what is unused, and makes every buffer persistent
    in_flight: int = 0  # batches that the pipeline has drawn from its loader and not yet trained on
    after_load: Callable[[], None] | None = None
    divisor: int | None = 1  # the schedule divides this stage's gradients by this; None for a stage passed without it


class StandIn(nn.Module):
    """A module that every verb takes for the pipeline stages behind it."""

    stands_for: list[Any]


class Walk(ABC):
    """What is known of a model so far. Adapters add to its attributes while the modules are walked."""

    def __init__(self) -> None:
        self.claimed: dict[int, dict[str, Local]] = {}  # by id of a module: tensors that an adapter describes
        self.hidden: set[int] = set()  # ids of tensors, or of modules with all below them, that are not to be listed
        self.broadcast_buffers: set[int] = set()  # ids of buffers for which rank 0's values count
        self.replicated: set[int] = set()  # ids of parameters that DDP keeps equal on all ranks of the job
        self.fused: set[int] = set()  # ids of parameters whose gradients are applied during the backward pass
        self.offloaded: set[int] = set()  # ids of parameters that belong on the CPU, wherever the model computes
        self.optimizers: list[Any] = []  # those inside the model, which go along with the one that is passed
        self.after_load: list[Callable[[], None]] = []
        # By name, objects with a state dict that are saved and restored whenever an optimizer is, such as a loss scale.
        self.companions: dict[str, Any] = {}
        self.load_problem: str | None = None  # why a load would not last
        # Where ranks divide flattened parameters among their masters: by id, the element at which this rank's starts.
        self.first_elements: dict[int, int] = {}
        self.has_global_names = False  # layers and experts are numbered through the whole model, not per rank
        self.mesh: dict[str, int] = {}
        self.device_type: str | None = None

    def note_mesh(self, mesh: dict[str, int], device_type: str) -> None:
        """Records a device mesh, unless one with as many ranks is known."""
        if not self.mesh or prod(mesh.values()) > prod(self.mesh.values()):
            self.mesh, self.device_type = mesh, device_type

    @abstractmethod
    def local(self, name: str, tensor: torch.Tensor) -> Local:
        """Returns what this rank has of a tensor: the same `Local` each time, so that ties show."""

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[str, Local]]:
        """Yields the tensors that have been found, under their plain names."""
