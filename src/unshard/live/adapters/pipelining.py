"""torch.distributed.pipelining: schedules, stages and the tracer's `Pipe`."""

from typing import Any

import torch.distributed as dist
from torch.distributed.pipelining import Pipe
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import _PipelineStage, _PipelineStageBase

from unshard.errors import UnshardError
from unshard.live.adapters.base import Adapter, Stage


def pipeline_stages(model: Any) -> list[Any] | None:
    """torch's own stage objects, for a schedule or a stage."""
    if isinstance(model, _PipelineSchedule):
        schedule: Any = model
        return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]
    return [model] if isinstance(model, _PipelineStageBase) else None


class _Pipelining(Adapter):
    def stages(self, model: Any) -> list[Stage] | None:
        if isinstance(model, Pipe):
            if dist.is_initialized() and dist.get_world_size() > 1:
                raise UnshardError(
                    "A Pipe does not know which of its stages this rank trained, and the others are stale. "
                    "Pass the schedule, or the stage from build_stage."
                )
            count = model.num_stages
            return [Stage(model.get_stage_module(number), number, count, traced=True) for number in range(count)]
        if (stages := pipeline_stages(model)) is None:
            return None
        return [
            Stage(s.submod, s.stage_index, s.num_stages, s.group_size, isinstance(s, _PipelineStage)) for s in stages
        ]


ADAPTER = _Pipelining()
