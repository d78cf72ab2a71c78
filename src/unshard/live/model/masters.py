"""Parameters that are only working copies: the optimizer steps a master, often in fp32 and inside a flat buffer.

The master is what has been trained, so it is what is saved and loaded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from unshard.catalog import Box, Shape
from unshard.catalog.box import flat_range
from unshard.errors import MismatchError, UnsupportedError, UsageError
from unshard.live.model.local import Local, Regions, plain
from unshard.live.model.optimizers import LiveOptimizer, require_nothing_hidden
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.walk import Walk
from unshard.messages import counted


def run_regions(shape: Shape, first: int, run: torch.Tensor) -> Regions:
    """Cuts `run`, a flattened tensor's elements from `first` on, into boxes of `shape`. It may end in padding."""
    boxes = flat_range(shape, first, min(first + run.numel(), Box.whole(shape).size))
    sizes = [box.size for box in boxes]
    views = plain(run).view(-1)[: sum(sizes)].split(sizes) if boxes else ()
    return [(box, view.view(box.shape)) for box, view in zip(boxes, views, strict=True)]


class MasteredOptimizer(LiveOptimizer):
    """An optimizer that has state for masters. `working` are each group's parameters as the model has them."""

    def __init__(self, optimizer: Any, working: Sequence[Sequence[torch.Tensor]]) -> None:
        super().__init__(optimizer)
        require_nothing_hidden(optimizer)
        self._working = working
        self._masters: list[dict[torch.Tensor, None]] = []

    def members(self, walk: Walk) -> list[list[Local]]:
        mastered = {id(local.owner): local for _, local in walk if local.master is not None}
        if strangers := sum(id(parameter) not in mastered for group in self._working for parameter in group):
            raise UsageError(
                f"The optimizer has {counted(strangers, 'parameter')} that the model lacks. Pass the engine or "
                "the boosted model that it trains."
            )
        members = [[mastered[id(parameter)] for parameter in group] for group in self._working]
        self._masters = [dict.fromkeys(self.stepped(local).owner for local in group) for group in members]
        return members

    def stepped(self, local: Local) -> Local:
        """Returns a parameter as the optimizer has it."""
        assert local.master is not None
        return replace(local, owner=local.master)

    def state_of(self, parameter: Local) -> dict[str, Any]:
        state = super().state_of(self.stepped(parameter))
        for kind, value in state.items():
            if isinstance(value, torch.Tensor) and value.numel() > 1:
                raise UnsupportedError(
                    f"The optimizer's {kind!r} does not have one value per element, so it cannot be told apart by "
                    "parameter. Save without the optimizer."
                )
        return state

    def states_in(self, number: int) -> list[dict[str, Any]]:
        return [state for master in self._masters[number] if (state := self.optimizer.state.get(master))]

    def has_state(self, parameter: Local) -> bool:
        return super().has_state(self.stepped(parameter))

    def restore_states(
        self, number: int, saved: list[tuple[str, Local, dict[str, Any], bool]], into: RestorePlan
    ) -> None:
        stepped = [(name, self.stepped(local), values, same_dtype) for name, local, values, same_dtype in saved]
        firsts: dict[torch.Tensor, tuple[str, set[str]]] = {}
        for name, local, values, _ in stepped:
            first, kinds = firsts.setdefault(local.owner, (name, set(values)))
            if kinds != set(values):
                raise MismatchError(
                    f"The optimizer keeps one state for {first!r} and {name!r}, and their saved states are of "
                    "different kinds, or one is absent. Give them separate parameter groups, or load without it."
                )
        super().restore_states(number, stepped, into)

    def restored(self) -> None:
        """Lets the optimizer update its state, with the masters in its groups.

        ZeRO-3 lists them there only during a step.
        """
        listed = [group["params"] for group in self.groups]
        try:
            for group, masters in zip(self.groups, self._masters, strict=True):
                group["params"] = list(masters)
            super().restored()
        finally:
            for group, parameters in zip(self.groups, listed, strict=True):
                group["params"] = parameters
