"""Megatron-Core's optimizers, and the masters that they step in place of half-precision parameters.

Under the distributed optimizer, a master is this rank's run of its flattened parameter, and so is its state.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import ChainedOptimizer, Float16OptimizerWithFloat16Params, FP32Optimizer

from unshard.catalog import Box
from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.local import Local, Regions
from unshard.live.model.masters import MasteredOptimizer, run_regions
from unshard.live.model.walk import Walk
from unshard.messages import counted


def first_elements(ddp: Any) -> dict[int, int]:
    """Returns, by the id of each parameter that has masters, the element at which this rank's master starts.

    It assumes that ranks divide each bucket evenly, and is empty unless each master has the length that follows.
    """
    firsts = {}
    for buffer in (*ddp.buffers, *ddp.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for parameter, (start, end, number) in buffer.param_index_map.items():
            bucket = buffer.buckets[number]
            share = bucket.grad_data.numel() // group.size()
            own_start = bucket.offset + share * group.rank()
            if parameter.dtype == torch.float32 or not getattr(parameter, "main_param_sharded", False):
                continue
            length = 0 if parameter.main_param is None else parameter.main_param.numel()
            if length != max(min(end, own_start + share) - max(start, own_start), 0):
                return {}
            firsts[id(parameter)] = max(own_start - start, 0)
    return firsts


def with_master(local: Local, walk: Walk) -> Local:
    """Returns a parameter as its master holds it, if it has one. A load fills both."""
    parameter: Any = local.owner
    master = getattr(parameter, "main_param", None)
    if id(parameter) in walk.first_elements:
        run = torch.empty(0, device=parameter.device) if master is None else master
        return replace(
            _run_of(local, walk.first_elements[id(parameter)], run), owner=parameter, master=run, working=local
        )
    if parameter.dtype == torch.float32:
        return local
    if getattr(parameter, "main_param_sharded", False):
        walk.load_problem = (
            "Megatron's distributed optimizer keeps masters of these weights, and its next step would undo the load. "
            "Pass the model in Megatron's DistributedDataParallel, with an optimizer that is not precision-aware."
        )
    elif master is not None:
        return replace(local, regions=local.regions_of(master) or [], master=master, working=local)
    return local


def _run_of(local: Local, first: int, run: torch.Tensor) -> Local:
    """Describes `run`, which holds the elements of `local.owner` from `first` on."""

    def regions_of(other: torch.Tensor) -> Regions | None:
        if other.shape != run.shape:
            return None
        regions = []
        for box, view in local.regions:
            if not view.is_contiguous():
                raise UnsupportedError("Megatron's distributed optimizer has cut a weight that is split by columns.")
            start = view.storage_offset() - local.owner.storage_offset() - first  # of the region, in the run
            if start < other.numel() and start + box.size > 0:
                inside = run_regions(box.shape, max(-start, 0), other[max(start, 0) :])
                regions += [
                    (Box(inner.from_corner(box.offset).offset, inner.shape), values) for inner, values in inside
                ]
        return regions

    return Local(
        local.shape,
        regions_of(run) or [],
        run,
        regions_of,
        lambda dtype: torch.zeros_like(run, dtype=dtype),
        tie=local.tie,
    )


class _Optimizer(MasteredOptimizer):
    def __init__(self, outer: Any, working: dict[torch.Tensor, torch.Tensor]) -> None:
        """Wraps Megatron's `outer`. `working` maps each tensor that it steps to the model's parameter."""
        groups = [
            [working.get(stepped, stepped) for stepped in group["params"]] for group in outer.optimizer.param_groups
        ]
        super().__init__(outer.optimizer, groups)
        self._outer, self._stepped_for = outer, {id(parameter): stepped for stepped, parameter in working.items()}
        self.is_sharded = isinstance(outer, DistributedOptimizer)
        if scaler := getattr(outer, "grad_scaler", None):
            self.companions = {"loss scale": scaler}

    def members(self, walk: Walk) -> list[list[Local]]:
        by_owner = {id(local.owner): local for _, local in walk}
        if strangers := sum(id(parameter) not in by_owner for group in self._working for parameter in group):
            raise UsageError(
                f"The optimizer has {counted(strangers, 'parameter')} that the model lacks. Pass all chunks."
            )
        if walk.load_problem:
            raise UsageError(walk.load_problem)
        members = [[by_owner[id(parameter)] for parameter in group] for group in self._working]
        self._masters = [dict.fromkeys(group["params"]) for group in self.groups]
        return members

    def stepped(self, local: Local) -> Local:
        stepped = self._stepped_for.get(id(local.owner), local.owner)
        if self.is_sharded and local.master is None:
            return _run_of(local, self._outer._get_model_param_range_map(local.owner)["param"].start, stepped)
        return replace(local, owner=stepped, working=None)


def optimizers_in(outer: Any) -> list[Any] | None:
    """Returns the optimizers inside one of Megatron's, or None for any other kind."""
    if type(outer) is ChainedOptimizer:
        return list(outer.chained_optimizers)
    if not isinstance(
        outer, ChainedOptimizer | DistributedOptimizer | Float16OptimizerWithFloat16Params | FP32Optimizer
    ):
        return None
    config = outer.config
    if isinstance(outer, ChainedOptimizer) or config.use_precision_aware_optimizer or config.optimizer_cpu_offload:
        raise UnsupportedError(
            "Megatron's layer-wise, precision-aware and offloading optimizers keep their state out of reach. Save with "
            "Megatron's own dist_checkpointing."
        )
    if outer.is_stub_optimizer:
        return []
    if isinstance(outer, DistributedOptimizer):
        stepped = [*outer.shard_fp32_from_float16_groups, *outer.shard_fp32_groups]
        working = [*outer.model_float16_groups, *outer.model_fp32_groups]
    else:
        stepped, working = getattr(outer, "fp32_from_float16_groups", []), getattr(outer, "float16_groups", [])
    pairs = (pair for groups in zip(stepped, working, strict=True) for pair in zip(*groups, strict=True))
    return [_Optimizer(outer, dict(pairs))]
