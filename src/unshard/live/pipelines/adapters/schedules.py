"""Detaching from a torch.distributed.pipelining schedule, and switching to another."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from unshard.errors import UsageError
from unshard.live.model.adapters.pipelining import keep_buffers_while_inferring, pipeline_stages
from unshard.live.model.inventory import require_all_stages
from unshard.live.pipelines.adapters import traced
from unshard.live.pipelines.chain import Chain, Signature
from unshard.live.pipelines.pipeline import Pipeline
from unshard.live.pipelines.relay import Placement, Relay
from unshard.live.ranks.team import Team
from unshard.options import Options


class _Facts(NamedTuple):
    """What the other ranks need to know of a stage."""

    rank: int
    signature: Signature
    fixing: list[str]  # the operators in which tracing may have fixed the batch size


class Schedule(Pipeline):
    """A schedule, a stage or a list of them. Between steps it holds nothing, so there is nothing to undo."""

    @property
    def _stages(self) -> list[Any]:
        items = self.held if isinstance(self.held, list | tuple) else [self.held]
        return [stage for item in items for stage in pipeline_stages(item) or ()]

    def detach(self, team: Team, everywhere: bool, timeout: float) -> nn.Module:
        team.run(self._check)
        stages = self._stages
        first = stages[0]
        graph = traced.Graph(first.pipe_info.graph) if hasattr(first, "pipe_info") else None

        def describe() -> dict[int, _Facts]:
            return {
                s.stage_index: _Facts(s.group_rank, Signature.of(s.submod), graph.fixing(s.submod) if graph else [])
                for s in stages
            }

        def in_order(facts_by_rank: list[dict[int, _Facts]]) -> list[_Facts]:
            known = {number: facts for of_rank in facts_by_rank for number, facts in of_rank.items()}
            require_all_stages(known, first.num_stages)
            return [known[number] for number in range(first.num_stages)]

        facts = Team.assemble("detach", Options().but(group=first.group, timeout=timeout)).reduce(describe, in_order)
        if graph:
            graph.fixed_by = [name for stage in facts for name in stage.fixing]
        route = graph or Chain([stage.signature for stage in facts])
        placement = Placement(first.group, first.device, [stage.rank for stage in facts])
        relay = Relay({stage.stage_index: stage.submod for stage in stages}, route, placement, everywhere, timeout)
        relay.stands_for = stages
        return relay

    def _check(self) -> None:
        """Refuses a `Pipe`, and stages that were traced in training mode."""
        if not self._stages:
            raise UsageError("A Pipe is not a running pipeline. Pass the schedule, or take a copy with into=.")
        for stage in self._stages:
            if hasattr(stage, "pipe_info"):
                traced.require_eval_mode(stage.submod)

    def is_own(self, model: nn.Module) -> bool:
        return isinstance(model, Relay) and list(model.stages.values()) == self.modules

    def switch(self, new: "Schedule", batches: Iterable[Any]) -> Iterator[Any]:
        for stage in new._stages:
            keep_buffers_while_inferring(stage)
        return iter(batches)
