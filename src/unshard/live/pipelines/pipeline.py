"""What the four verbs need from a pipeline. The base class is any model that has none."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from unshard.errors import UsageError
from unshard.live.model.inventory import stages_of
from unshard.live.pipelines.weights import prepare_copy
from unshard.live.ranks.team import Team


class Pipeline:
    """A running model without a pipeline, and the base class for those with one.

    Methods that take a team are collective, and refuse on all ranks before they change anything.
    """

    is_attached = True

    def __init__(self, held: Any) -> None:
        self.held = held  # what the user passed

    @property
    def modules(self) -> list[nn.Module]:
        return [stage.module for stage in stages_of(self.held)]

    def detach(self, team: Team, everywhere: bool, timeout: float) -> nn.Module:
        """Returns a module that is called like the plain model."""
        return team.run(self.only_module)

    def only_module(self) -> nn.Module:
        """Returns this rank's one module, and refuses several."""
        first, *others = self.modules
        if others:
            raise UsageError("A list of modules does not say how to call them. Pass the schedule, or into=.")
        return first

    def reattach(self) -> None:
        """Undoes `detach`, on this rank alone."""

    def keep_model(self) -> None:
        """Makes the present model the one that `attach` goes back to."""

    def is_own(self, model: nn.Module) -> bool:
        """Says whether a module is the pipeline's own, as `detach` returns it."""
        return self.modules == [model]

    def attach(self, team: Team, model: nn.Module | None, optimizer: Any) -> None:
        """Copies a plain model's weights into the pipeline, or with None puts the original back."""
        team.run(lambda: refuse_optimizer(optimizer))
        if model is not None:
            team.run(prepare_copy(team, model, self.held))

    def check_switch(self, new: "Pipeline", batches: Iterable[Any] | None) -> None:
        """Refuses a new pipeline that could not go on with this one's training."""

        def parameters(pipeline: Pipeline) -> set[int]:
            return {id(parameter) for module in pipeline.modules for parameter in module.parameters()}

        if type(new) is not type(self) or (new.modules != self.modules and parameters(new) != parameters(self)):
            raise UsageError(
                "The new pipeline must be of the same framework and be built on the same modules, or training would go "
                "on from other weights. To move the weights, use attach(new, detach(old, into=...))."
            )

    def switch(self, new: Any, batches: Iterable[Any]) -> Iterator[Any]:
        """Hands training over to `new`, and returns the batches that it is to train on."""
        return iter(batches)


def refuse_optimizer(optimizer: Any) -> None:
    if optimizer is not None:
        raise UsageError("optimizer= goes only with another sharded model for a TorchRec pipeline. Leave it out.")
