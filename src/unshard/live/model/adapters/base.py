"""What an adapter can tell about a wrapper. It overrides only the questions that it has an answer to."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from unshard.edits.configs import Configs
from unshard.live.model.local import Local
from unshard.live.model.walk import Stage, Walk

UNREDUCED = (
    "The last backward pass did not reduce its gradients across the ranks, as under no_sync. Edit them after the last "
    "micro-batch of the step."
)


class Adapter:
    """Answers questions about one wrapper or framework. By default it has no answer to any."""

    def stages(self, model: Any) -> list[Stage] | None:
        """Returns the modules of something that is not a module, such as a schedule."""
        return None

    def inner(self, module: nn.Module) -> nn.Module | None:
        """Returns the module inside a shell. The shell adds nothing to its names."""
        return None

    def is_sharded(self, module: nn.Module) -> bool:
        """Says whether even looking at this module's tensors concerns other ranks."""
        return False

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        """Readies a module for the walk, and adds what it knows to `walk`.

        It is called for each module and shell, outermost first, before its tensors are listed.
        """

    def local(self, tensor: torch.Tensor) -> Local | None:
        """Returns what this rank has of a tensor that is sharded in this adapter's way."""
        return None

    def configs(self, module: nn.Module) -> Configs | None:
        """Returns the configs that say how this whole model computes, as `Configs.source`."""
        return None

    def has_added_tokens(self, module: nn.Module) -> bool:
        """Says whether this whole model is known to have a larger vocabulary than the one that it was loaded from."""
        return False

    def initialiser(self, module: nn.Module) -> Callable[[Collection[torch.Tensor]], None] | None:
        """Returns a function that fills those of this model's buffers that it computes when it is built."""
        return None

    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        """Returns the global ranks that keep copies of this module's tensors, and so must get the same gradients."""
        return ()

    def gradient_problem(self, module: nn.Module) -> str | None:
        """Says why the gradients inside this module cannot be edited now, and the way out. None means they can."""
        return None

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        """Returns what this optimizer stands for: `LiveOptimizer`s, or the optimizers inside a shell."""
        return None
