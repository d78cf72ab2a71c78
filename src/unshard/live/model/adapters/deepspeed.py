"""A DeepSpeed engine, with ZeRO 0 to 3. `deepspeed_masters` says where each of its optimizers keeps what."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.adapters.base import UNREDUCED, Adapter
from unshard.live.model.adapters.deepspeed_counters import EngineCounters
from unshard.live.model.adapters.deepspeed_masters import masters_of, refresh_partitioned, untrained
from unshard.live.model.local import Local
from unshard.live.model.masters import MasteredOptimizer
from unshard.live.model.walk import Walk


def _is_engine(value: Any) -> bool:
    from deepspeed import DeepSpeedEngine  # not at the top: the package may be only partly imported by then

    return isinstance(value, DeepSpeedEngine)


def _engine_around(module: nn.Module) -> Any:
    """Returns the engine that wraps a module, if any. Its only trace there is the closure of a forward hook."""
    for hook in module._forward_hooks.values():
        if getattr(hook, "__qualname__", "").startswith("DeepSpeedEngine."):
            for cell in hook.__closure__ or ():
                if _is_engine(engine := cell.cell_contents) and engine.module is module:
                    return engine
    return None


def _unsupported(engine: Any) -> str | None:
    """Names the feature of an engine that unshard cannot handle, if there is one."""
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if engine.pipeline_parallelism:
        return "pipeline parallelism"
    if engine.mp_world_size > 1 or getattr(engine, "autotp_size", int)() > 1:
        return "tensor parallelism"
    if any(vars(module).get("ep_size", 1) > 1 for module in engine.module.modules()):
        return "expert parallelism"
    if any(offload is not None and offload.device == "nvme" for offload in offloads):
        return "NVMe offload"
    return None


def _uses_muon(optimizer: Any) -> bool:
    """Says whether any group uses Muon.

    DeepSpeed arranges its momentum in a way of its own, and puts its updates in place of the gradients.
    """
    return any(group.get("use_muon") for group in optimizer.param_groups)


def _claim(engine: Any, walk: Walk) -> None:
    """Describes an engine's parameters by their masters, and plans to refresh the working copies after a load."""
    if feature := _unsupported(engine):
        raise UnsupportedError(
            f"A running DeepSpeed engine with {feature} is not supported. Call engine.save_checkpoint, and give that "
            "folder to unshard."
        )
    walk.companions["DeepSpeed engine"] = EngineCounters(engine)
    masters = masters_of(engine.optimizer)
    made = {id(local.owner): local for local in masters.locals()} if masters else {}
    walk.claimed[id(engine.module)] = {}
    for module in engine.module.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                if id(parameter) not in made:
                    made[id(parameter)] = untrained(name, parameter, walk)
                walk.claimed.setdefault(id(module), {})[name] = made[id(parameter)]
    if masters:
        walk.after_load.append(masters.update_working_copies)
    if engine.zero_optimization_partition_weights():
        walk.after_load.append(lambda: refresh_partitioned(engine))


class _Optimizer(MasteredOptimizer):
    def restored(self) -> None:
        super().restored()
        if type(self.optimizer).__module__.startswith("deepspeed."):  # their kernels take the step as an integer
            for state in self.optimizer.state.values():
                state.update({"step": int(state["step"])} if "step" in state else {})


class _DeepSpeed(Adapter):
    def inner(self, module: nn.Module) -> nn.Module | None:
        engine: Any = module
        return engine.module if _is_engine(engine) else None

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        if _is_engine(module):
            _claim(module, walk)
        engine = None if id(module) in walk.claimed else _engine_around(module)
        if engine is not None and (_unsupported(engine) or masters_of(engine.optimizer)):
            raise UsageError(
                "This module has only working copies of what DeepSpeed trains, so pass the DeepSpeed engine. If "
                "training is over and the module's own values are meant, call engine.destroy() first."
            )

    def local(self, tensor: torch.Tensor) -> Local | None:
        """Refuses a parameter of ZeRO that comes without its engine.

        Only the engine leads to the masters, and a load that missed them would be undone by the next step.
        """
        if hasattr(tensor, "ds_id"):
            raise UsageError("it is a ZeRO-3 placeholder; pass the DeepSpeed engine")
        if getattr(tensor, "_hp_mapping", None) is not None:
            raise UsageError("it is a working copy of a master that ZeRO trains; pass the DeepSpeed engine")
        return None

    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        engine: Any = module
        return dist.get_process_group_ranks(engine.seq_data_parallel_group) if _is_engine(engine) else ()

    def gradient_problem(self, module: nn.Module) -> str | None:
        engine: Any = module
        if not _is_engine(engine) or engine.optimizer is None:
            return None
        optimizer = engine.optimizer
        scaler = getattr(optimizer, "torch_autocast_gradscaler", getattr(engine, "torch_autocast_z0_gradscaler", None))
        obstacles = {
            "offload_optimizer, which takes their norm during the backward pass": engine.zero_use_cpu_optimizer(),
            "Muon under ZeRO": engine.zero_optimization() and masters_of(optimizer) and _uses_muon(optimizer),
            "torch_autocast in fp16": scaler is not None,
        }
        for obstacle, applies in obstacles.items():
            if applies:
                return f"DeepSpeed's gradients are out of reach with {obstacle}. Train without it to edit them."
        return None if engine.is_gradient_accumulation_boundary() else UNREDUCED

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        if _is_engine(optimizer):
            if optimizer.basic_optimizer is None:
                raise UsageError("This DeepSpeed engine has no optimizer. Pass it only as the model.")
            return [optimizer.optimizer]
        if (masters := masters_of(optimizer)) is None:
            return None
        devices = getattr(optimizer, "subgroup_to_device", {}).values()
        if _uses_muon(optimizer) or any(device != "cpu" for device in devices):
            raise UnsupportedError(
                "DeepSpeed's optimizer state is not supported with Muon or a partial offload. Pass only the model, or "
                "use engine.save_checkpoint."
            )
        return [_Optimizer(optimizer.optimizer, masters.working)]


ADAPTER = _DeepSpeed()
