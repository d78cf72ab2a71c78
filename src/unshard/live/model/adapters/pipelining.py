"""torch.distributed.pipelining: schedules, stages and the tracer's `Pipe`."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed.pipelining import Pipe
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import _PipelineStage, _PipelineStageBase

from unshard.errors import UsageError
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.preserve import kept_buffers
from unshard.live.model.rng import kept_rng
from unshard.live.model.walk import Stage


def pipeline_stages(model: Any) -> list[Any] | None:
    """Returns torch's own stage objects for a schedule or a stage, and None for anything else."""
    if isinstance(model, _PipelineSchedule):
        schedule: Any = model
        return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]
    return [model] if isinstance(model, _PipelineStageBase) else None


class _Pipelining(Adapter):
    def stages(self, model: Any) -> list[Stage] | None:
        if isinstance(model, Pipe):
            if dist.is_initialized() and dist.get_world_size() > 1:
                raise UsageError(
                    "A Pipe does not know which of its stages this rank trained, and the others are stale. "
                    "Pass the schedule, or the stage from build_stage."
                )
            modules = list(map(model.get_stage_module, range(model.num_stages)))
            return [Stage(m, n, len(modules), traced=True) for n, m in enumerate(modules)]
        stages = pipeline_stages(model)
        divisor = None
        if isinstance(model, _PipelineSchedule):
            divisor = model._n_microbatches if model.scale_grads else 1
        return None if stages is None else [_described(stage)._replace(divisor=divisor) for stage in stages]


def _described(stage: Any) -> Stage:
    traced, guard = isinstance(stage, _PipelineStage), partial(keep_buffers_while_inferring, stage)
    return Stage(stage.submod, stage.stage_index, stage.num_stages, stage.group_size, traced, after_load=guard)


def keep_buffers_while_inferring(stage: Any) -> None:
    """Patches a stage so that its shape inference changes no buffer and no random generator.

    A new schedule learns its shapes by running the stages on uninitialised memory, which BatchNorm would count.
    """
    prepare = type(stage)._prepare_forward_infra

    def harmless(*args: Any, **kwargs: Any) -> Any:
        # The run that is taken up made this pass long ago, so it must not draw random numbers either.
        with kept_buffers([stage.submod]), kept_rng():
            return prepare(stage, *args, **kwargs)

    stage._prepare_forward_infra = harmless


ADAPTER = _Pipelining()
