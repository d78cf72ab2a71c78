"""DTensors, and so tensor parallelism and FSDP2's parameters."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from unshard.catalog import Box, Shape
from unshard.catalog.placement import Cut, in_shard_order, local_places
from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.modules import unwrapped
from unshard.live.model.local import Gradient, Local, plain
from unshard.live.model.walk import Walk


def places_of(spec: Any, *, terms: bool = False) -> tuple[Shape, list[tuple[Box, Box]]]:
    """Returns the shape of this rank's shard of a `DTensorSpec`, and each of its regions' place in the whole.

    With `terms`, the values may be one term of a sum or a mean.
    """
    shape, coordinate = tuple(spec.shape), spec.mesh.get_coordinate()
    if coordinate is None:
        return (0,), []
    cuts = {}
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts[axis] = Cut(placement.dim, spec.mesh.size(axis), coordinate[axis], factor)
        elif not (placement.is_replicate() or (terms and _adds_up(placement))) and spec.mesh.size(axis) > 1:
            raise UnsupportedError(f"it is a DTensor with the placement {placement}; redistribute it first")
    axes = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims]
    return local_places(shape, in_shard_order(cuts, axes))


def _adds_up(placement: Any) -> bool:
    """Says whether a placement makes each rank's values one term of a sum or a mean."""
    return type(placement) is Partial and placement.reduce_op in ("sum", "avg")


def _regions(tensor: DTensor, *, terms: bool = False) -> list[tuple[Box, torch.Tensor]]:
    expected, places = places_of(tensor._spec, terms=terms)
    local = unwrapped(tensor._local_tensor)
    local = local.wait() if hasattr(local, "wait") else local  # the result of a collective may still be on its way
    if type(local) not in (torch.Tensor, nn.Parameter):
        raise UnsupportedError(f"its shard is a {type(local).__name__}, whose values only its own code can compute")
    if tuple(local.shape) != expected and (local.numel() or places):
        raise UnsupportedError(f"its shard is {list(local.shape)} where its placements give {list(expected)}")
    return [(target, plain(local)[region.slices]) for region, target in places]


def _gradient(parameter: DTensor) -> Gradient | None:
    """Describes a DTensor's gradient, which has placements of its own.

    That of a replicated weight on sharded inputs is `Partial` until the step.
    """
    if (grad := parameter.grad) is None:
        return None
    if not isinstance(grad, DTensor):
        raise UsageError("it is a plain tensor, and its parameter is a DTensor")
    mesh, term, terms, scale = grad.device_mesh, 0, 1, 1
    placements: Any = grad.placements
    for axis, position in enumerate(mesh.get_coordinate() or ()):
        if _adds_up(placements[axis]):
            term, terms = term * mesh.size(axis) + position, terms * mesh.size(axis)
            scale *= mesh.size(axis) if placements[axis].reduce_op == "avg" else 1
    return Gradient(_regions(grad, terms=True), grad.dtype, scale, term, terms)


def _meshes(module: nn.Module) -> Collection[Any]:
    parameters: Collection[Any] = module._parameters.values()
    return {id(p.device_mesh): p.device_mesh for p in parameters if isinstance(p, DTensor)}.values()


class _DTensors(Adapter):
    def ranks_sharing_gradients(self, module: nn.Module) -> Collection[int]:
        return [rank for mesh in _meshes(module) for rank in mesh.mesh.flatten().tolist()]

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        for mesh in _meshes(module):
            names = mesh.mesh_dim_names or [f"dim{axis}" for axis in range(mesh.ndim)]
            walk.note_mesh(dict(zip(names, mesh.shape, strict=True)), mesh.device_type)

    def local(self, tensor: torch.Tensor) -> Local | None:
        if not isinstance(tensor, DTensor):
            return None

        def regions_of(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
            return _regions(other) if isinstance(other, DTensor) and other.shape == tensor.shape else None

        return Local(
            tuple(tensor.shape), _regions(tensor), tensor, regions_of, find_gradient=partial(_gradient, tensor)
        )


ADAPTER = _DTensors()
