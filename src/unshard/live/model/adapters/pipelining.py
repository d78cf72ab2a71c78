"""torch.distributed.pipelining: schedules, stages and the tracer's `Pipe`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import Pipe
from torch.distributed.pipelining.schedules import _PipelineSchedule
from torch.distributed.pipelining.stage import _PipelineStage, _PipelineStageBase

from unshard.errors import UnshardError
from unshard.live.model.adapters.base import Adapter, Stage
from unshard.live.model.inventory import unwrap
from unshard.live.model.preserve import kept_buffers
from unshard.live.pipelines.adapters.traced import unread_parameters
from unshard.live.pipelines.relay import Relay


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
            modules = list(map(model.get_stage_module, range(model.num_stages)))
            return [Stage(m, n, len(modules), traced=True, unused=unread_parameters(m)) for n, m in enumerate(modules)]
        stages = model.stands_for if isinstance(model, Relay) else pipeline_stages(model)
        return None if stages is None else list(map(_described, stages))


def _described(stage: Any) -> Stage:
    traced, guard = isinstance(stage, _PipelineStage), partial(keep_buffers_while_inferring, stage)
    unused = unread_parameters(unwrap(stage.submod)) if traced else frozenset()
    return Stage(stage.submod, stage.stage_index, stage.num_stages, stage.group_size, traced, unused, after_load=guard)


def keep_buffers_while_inferring(stage: Any) -> None:
    """A new schedule learns its shapes by running the stages on uninitialised memory, which BatchNorm would count."""
    prepare = type(stage)._prepare_forward_infra

    def harmless(*args: Any, **kwargs: Any) -> Any:
        # The run that is taken up made this pass long ago, so it must not draw random numbers either.
        with kept_buffers([stage.submod]), torch.random.fork_rng(devices=[stage.device] * (stage.device.type != "cpu")):
            return prepare(stage, *args, **kwargs)

    stage._prepare_forward_infra = harmless


ADAPTER = _Pipelining()
