"""ColossalAI's Booster: its wrappers, its tensor-parallel shards, and the masters of its ZeRO and 16-bit optimizers."""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from unshard.errors import UnshardError, UnsupportedError, UsageError, reworded
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.colossalai_shards import Placement, is_marked, placement_of
from unshard.live.model.device import assign
from unshard.live.model.local import Gradient, Local, Regions, attached_gradient, plain
from unshard.live.model.masters import MasteredOptimizer, run_regions
from unshard.live.model.walk import Stage, Walk

_CLASSES = {
    "ModelWrapper": "interface.model",
    "OptimizerWrapper": "interface.optimizer",
    "HybridParallelModule": "booster.plugin.hybrid_parallel_plugin",
    "ParallelModule": "shardformer.layer.parallel_module",
    "MixedPrecisionOptimizer": "amp.naive_amp.mixed_precision_optimizer",
    "LowLevelZeroOptimizer": "zero.low_level.low_level_optim",
    "GeminiDDP": "zero.gemini.gemini_ddp",
    "LazyTensor": "lazy.lazy_init",
}


def _is(value: Any, name: str) -> bool:
    """Says whether a value is of the ColossalAI class of this name.

    It imports nothing, since some of ColossalAI's modules need packages that the user may lack.
    """
    return isinstance(value, getattr(sys.modules.get(f"colossalai.{_CLASSES[name]}"), name, ()))


class _MixedPrecision:
    """The masters of the 16-bit optimizer: one in fp32 for each parameter, in its shape."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        to_working = optimizer.master_to_working_map
        self.working = [[to_working[master] for master in group["params"]] for group in optimizer.param_groups]

    def local(self, parameter: Any, placement: Placement, group: int) -> Local:
        master = self.optimizer.working_to_master_map[parameter]

        def gradient() -> Gradient | None:
            attached = attached_gradient(placement.local(parameter))
            return attached and attached._replace(scale=_loss_scale(self.optimizer.mixed_precision))

        return replace(placement.local(master), owner=parameter, master=master, find_gradient=gradient)

    def update_working_copies(self) -> None:
        for parameter, master in self.optimizer.working_to_master_map.items():
            assign(plain(parameter), plain(master))


class _Zero:
    """The masters of the ZeRO optimizer, which flattens each parameter, pads it and cuts it into equal runs."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.working = [optimizer._working_param_groups[group] for group in range(optimizer.num_param_groups)]

    def local(self, parameter: Any, placement: Placement, group: int) -> Local:
        optimizer = self.optimizer
        master, store = optimizer.working_to_master_param[id(parameter)], optimizer.pid_to_grad_store[id(parameter)]

        def regions(run: torch.Tensor) -> Regions:
            return placement.placed(run_regions(tuple(parameter.shape), store.local_rank * master.numel(), run))

        def regions_of(other: torch.Tensor) -> Regions | None:
            return regions(other) if other.shape == master.shape else None

        def gradient() -> Gradient | None:
            if not (runs := store.get_partitioned_gradients_by_param_id(group, id(parameter))):
                return None
            run = runs[0 if optimizer._partition_grads else store.local_rank]
            return Gradient(regions(run), run.dtype, _loss_scale(optimizer.mixed_precision_mixin))

        return Local(placement.shape, regions(master), parameter, regions_of, master=master, find_gradient=gradient)

    def update_working_copies(self) -> None:
        """Gathers all ranks' masters into the model's parameters. All ranks call it."""
        from colossalai.zero.low_level._utils import all_gather_into_flat_tensor_nd

        optimizer = self.optimizer
        for parameter in (parameter for group in self.working for parameter in group):
            padded = optimizer._working_param_to_padded_working_param[parameter]
            master = plain(optimizer.working_to_master_param[id(parameter)])
            assign(run := torch.empty(master.shape, dtype=padded.dtype, device=padded.device), master)
            all_gather_into_flat_tensor_nd(padded, run, optimizer.param_to_pg[parameter])


def _loss_scale(precision: Any) -> float:
    return 1.0 if precision is None else float(precision.get_grad_div_scale())


def _masters_of(optimizer: Any) -> _MixedPrecision | _Zero | None:
    if _is(optimizer, "LowLevelZeroOptimizer"):
        return _Zero(optimizer)
    return _MixedPrecision(optimizer) if _is(optimizer, "MixedPrecisionOptimizer") else None


def _optimizer_of(wrapper: Any) -> Any:
    """Returns a boosted model's optimizer. The plugins leave no link to it but a method that they bind to the model."""
    method = vars(wrapper).get("update_master_params")
    return getattr(getattr(method, "__func__", None), "__self__", None)


def _placement(name: str, parameter: Any, module: nn.Module) -> Placement:
    try:
        return placement_of(parameter, module)
    except UnshardError as error:
        raise reworded(error, f"{name!r} of a {type(module).__name__} cannot be used: {error.message}.") from None


def _claim(wrapper: Any, walk: Walk) -> None:
    """Describes the parameters of which the wrapper knows more than they do: their masters, and ties across stages."""
    masters = _masters_of(_optimizer_of(wrapper))
    groups = {id(p): number for number, group in enumerate(masters.working if masters else ()) for p in group}
    shared = enumerate(vars(wrapper).get("shared_params") or ())
    ties = {id(p): ("shared", number) for number, by_stage in shared for p in by_stage.values()}
    made: dict[int, Local] = {}
    for module in wrapper.modules():
        for name, parameter in module._parameters.items():
            if parameter is None or ((key := id(parameter)) not in groups and key not in ties):
                continue
            if key not in made:
                placement = _placement(name, parameter, module)
                mastered = masters and key in groups and masters.local(parameter, placement, groups[key])
                made[key] = replace(mastered or placement.local(parameter), tie=ties.get(key))
            walk.claimed.setdefault(id(module), {})[name] = made[key]
    if masters:
        walk.after_load.append(masters.update_working_copies)


def _claim_fused(layer: nn.Module, walk: Walk) -> None:
    """Describes the parameters of a parallel layer that a function has sharded.

    A claim, even of nothing, also keeps the layer's own `state_dict` from being called, which would gather it.
    """
    claimed = walk.claimed.setdefault(id(layer), {})
    for name, parameter in layer._parameters.items():
        if parameter is not None and name not in claimed and hasattr(parameter, "shard_fn"):
            claimed[name] = _placement(name, parameter, layer).local(parameter)


class _ColossalAI(Adapter):
    def stages(self, model: Any) -> list[Stage] | None:
        if not _is(model, "HybridParallelModule") or (manager := model.stage_manager) is None:
            return None
        return [Stage(model, manager.stage, manager.num_stages, manager.num_stages)]

    def inner(self, module: nn.Module) -> nn.Module | None:
        wrapper: Any = module
        return wrapper.module if _is(wrapper, "ModelWrapper") else None

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        wrapper: Any = module
        if _is(wrapper, "GeminiDDP"):
            raise UnsupportedError(
                "A running Gemini model is not supported. Call booster.save_model, and give its files to unshard."
            )
        if _is(wrapper, "ModelWrapper"):
            getattr(wrapper, "_force_wait_all_gather", lambda: None)()
            _claim(wrapper, walk)
        if _is(module, "ParallelModule"):
            _claim_fused(module, walk)

    def local(self, tensor: torch.Tensor) -> Local | None:
        if _is(tensor, "LazyTensor"):
            raise UsageError("it is one of ColossalAI's lazy tensors; boost or materialize the model first")
        return placement_of(tensor).local(tensor) if is_marked(tensor) else None

    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        wrapper: Any = module
        return dist.get_process_group_ranks(wrapper.dp_group) if _is(wrapper, "HybridParallelModule") else ()

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        if not _is(optimizer, "OptimizerWrapper"):
            return None
        masters = _masters_of(optimizer)
        return [MasteredOptimizer(optimizer.optim, masters.working)] if masters else [optimizer.optim]


ADAPTER = _ColossalAI()
