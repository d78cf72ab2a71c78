"""What an adapter can tell about a wrapper. It overrides only the questions that it has an answer to."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from unshard.live.model.local import Local

if TYPE_CHECKING:
    from unshard.live.model.inventory import Inventory
    from unshard.live.model.optimizers import LiveOptimizer

UNREDUCED = (
    "The last backward pass did not reduce its gradients across the ranks, as under no_sync. Edit them after the last "
    "micro-batch of the step."
)


class Stage(NamedTuple):
    """A module of this rank. A model without a pipeline is one stage without a number."""

    module: nn.Module
    number: int | None = None
    total: int = 1
    ranks: int = 1  # how many ranks the stages are spread over
    traced: bool = False  # the tracer drops what is unused, and makes every buffer persistent
    unused: frozenset[str] = frozenset()  # parameters that no graph reads: the tracer's copies of tied weights
    in_flight: int = 0  # batches that the pipeline has drawn from its loader and not yet trained on
    after_load: Callable[[], None] | None = None


class Adapter:
    def stages(self, model: Any) -> list[Stage] | None:
        """The modules of something that is not a module, such as a schedule."""
        return None

    def inner(self, module: nn.Module) -> nn.Module | None:
        """The module inside a shell. The shell adds nothing to its names."""
        return None

    def is_sharded(self, module: nn.Module) -> bool:
        """Whether even looking at this module's tensors concerns other ranks."""
        return False

    def prepare(self, module: nn.Module, inventory: "Inventory") -> None:
        """Called for each module and shell, outermost first, before its tensors are listed."""

    def local(self, tensor: torch.Tensor) -> Local | None:
        """What this rank has of a tensor that is sharded in this adapter's way."""
        return None

    def gradient_ranks(self, module: nn.Module) -> Collection[int]:
        """The global ranks that keep copies of this module's tensors, and so must get the same gradients."""
        return ()

    def gradient_problem(self, module: nn.Module) -> str | None:
        """Why the gradients inside this module cannot be edited now, and the way out."""
        return None

    def optimizers(self, optimizer: Any) -> "list[LiveOptimizer] | None":
        return None
