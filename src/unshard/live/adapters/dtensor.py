"""DTensors, and so tensor parallelism and FSDP2's parameters."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from unshard.catalog import Box, Shape
from unshard.catalog.placement import Cut, local_places
from unshard.errors import UnshardError
from unshard.live.adapters.base import Adapter
from unshard.live.local import Local, plain

if TYPE_CHECKING:
    from unshard.live.inventory import Inventory


def places_of(spec: Any) -> tuple[Shape, list[tuple[Box, Box]]]:
    """As `local_places`, for a `DTensorSpec`."""
    shape, coordinate = tuple(spec.shape), spec.mesh.get_coordinate()
    if coordinate is None:
        return (0,), []
    cuts = {}
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts[axis] = Cut(placement.dim, spec.mesh.size(axis), coordinate[axis], factor)
        elif not placement.is_replicate() and spec.mesh.size(axis) > 1:
            raise UnshardError(f"it is a DTensor with the placement {placement}; redistribute it first")
    order = list(cuts)
    if getattr(spec, "shard_order", None) and all(cut.split_factor == 1 for cut in cuts.values()):
        order = [axis for entry in spec.shard_order for axis in entry.mesh_dims]
    return local_places(shape, [cuts[axis] for axis in order])


def _regions(tensor: DTensor) -> list[tuple[Box, torch.Tensor]]:
    expected, places = places_of(tensor._spec)
    local = tensor._local_tensor
    local = local.wait() if hasattr(local, "wait") else local  # the result of a collective may still be on its way
    if type(local) not in (torch.Tensor, nn.Parameter):
        raise UnshardError(f"its shard is a {type(local).__name__}, whose values only its own code can compute")
    if tuple(local.shape) != expected and (local.numel() or places):
        raise UnshardError(f"its shard is {list(local.shape)} where its placements give {list(expected)}")
    return [(target, plain(local)[region.slices]) for region, target in places]


class _DTensors(Adapter):
    def prepare(self, module: nn.Module, inventory: "Inventory") -> None:
        for mesh in {
            id(p.device_mesh): p.device_mesh for p in module._parameters.values() if isinstance(p, DTensor)
        }.values():
            names = mesh.mesh_dim_names or [f"dim{axis}" for axis in range(mesh.ndim)]
            inventory.note_mesh(dict(zip(names, mesh.shape, strict=True)), mesh.device_type)

    def local(self, tensor: torch.Tensor) -> Local | None:
        if not isinstance(tensor, DTensor):
            return None

        def regions_of(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
            return _regions(other) if isinstance(other, DTensor) and other.shape == tensor.shape else None

        return Local(tuple(tensor.shape), _regions(tensor), tensor, regions_of)


ADAPTER = _DTensors()
