"""FullyShardedDataParallel. Each wrapped unit is one flat parameter, of which a rank has one run.

A parameter's share of that run is a few boxes, so nothing is gathered and none of FSDP's state-dict code runs.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from unshard.catalog import Box, Shape
from unshard.catalog.box import flat_range
from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.adapters.base import UNREDUCED, Adapter
from unshard.live.model.adapters.dtensor import places_of
from unshard.live.model.adapters.wrapper_state import is_gathered
from unshard.live.model.local import Local, plain
from unshard.live.model.walk import Walk


class _FullyShardedDataParallel(Adapter):
    def inner(self, module: nn.Module) -> nn.Module | None:
        return module._fsdp_wrapped_module if isinstance(module, FullyShardedDataParallel) else None

    def is_sharded(self, module: nn.Module) -> bool:
        handle = module._handle if isinstance(module, FullyShardedDataParallel) else None
        return handle is not None and bool(handle.uses_sharded_strategy)

    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        if not isinstance(module, FullyShardedDataParallel):
            return ()
        groups: list[Any] = [module.process_group, getattr(module, "_inter_node_pg", None)]
        return [rank for group in groups if group is not None for rank in dist.get_process_group_ranks(group)]

    def gradient_problem(self, module: nn.Module) -> str | None:
        if not self.is_sharded(module):
            return None
        wrapper: Any = module
        flat = wrapper._handle.flat_param
        return UNREDUCED if flat.grad is not None and flat.grad.shape != flat._sharded_size else None

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        if not isinstance(module, FullyShardedDataParallel) or module._handle is None:
            return
        handle: Any = module._handle
        flat = handle.flat_param
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise UsageError("The model is inside summon_full_params. Call unshard outside of it.")
        # A forward pass without a backward leaves a gathered copy, which would hide a load.
        if is_gathered(handle):
            handle.reshard(True)
            handle.post_reshard()
        walk.hidden.add(id(flat))
        made = {}
        for index, (name, owner, _) in enumerate(flat._param_infos):
            made[id(owner), name] = walk.claimed.setdefault(id(owner), {})[name] = _local(handle, index)
        for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
            walk.claimed.setdefault(id(owner), {})[name] = made[id(first_owner), first_name]


def _local(handle: Any, index: int) -> Local:
    """Describes this rank's share of the parameter at `index` in a flat parameter."""
    flat = handle.flat_param
    shard = plain(getattr(flat, "_local_shard", flat))
    info = flat._shard_param_infos[index]
    start, count = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
    first = info.intra_param_start_idx or 0
    shape, corner = _whole_and_corner(flat, index)
    own_shape = tuple(flat._shapes[index])
    # FSDP flattens a dense parameter in the order of its memory, as for channels_last.
    strides = flat._strides[index] if not flat._contiguities[index] else range(len(own_shape), 0, -1)
    order = sorted(range(len(own_shape)), key=lambda dim: -strides[dim])
    back = [order.index(dim) for dim in range(len(order))]
    boxes = flat_range(tuple(own_shape[dim] for dim in order), first, first + count)

    def regions(run: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        views = run.split([box.size for box in boxes]) if boxes else ()
        return [
            (Box(*(tuple(side[dim] for dim in back) for side in box)).moved(corner), view.view(box.shape).permute(back))
            for box, view in zip(boxes, views, strict=True)
        ]

    if not handle._use_orig_params:

        def in_flat(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
            return regions(plain(other)[start : start + count]) if other.shape == shard.shape else None

        return Local(shape, regions(shard[start : start + count]), flat, in_flat, is_flat=True)

    parameter = flat._params[index]

    def in_own(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
        if other.shape != parameter.shape:
            return None
        if not handle.uses_sharded_strategy and tuple(other.shape) == own_shape:
            return [(Box(corner, own_shape), plain(other))] if count else []
        return regions(plain(other).view(-1))

    return Local(shape, regions(shard[start : start + count]), parameter, in_own)


def _whole_and_corner(flat: Any, index: int) -> tuple[Shape, Shape]:
    """Returns a parameter's whole shape, and the offset in it of what FSDP flattened.

    Over tensor parallelism, that is itself one box of the parameter.
    """
    shape, spec = tuple(flat._shapes[index]), flat._param_extensions[index]
    if spec is None:
        return shape, (0,) * len(shape)
    places = places_of(spec)[1] if hasattr(spec, "placements") else None
    if places is None or len(places) > 1:
        raise UnsupportedError(f"{flat._fqns[index]!r} is sharded under FSDP in a way that unshard does not know.")
    return tuple(spec.shape), places[0][1].offset if places else (0,) * len(shape)


ADAPTER = _FullyShardedDataParallel()
