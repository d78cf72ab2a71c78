"""Pickled DTensors and ShardedTensors, as tensors of which the file holds only some pieces.

Class paths and the mesh's fields change between releases of torch, so classes go by their bare names.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from operator import mul
from typing import Any

from unshard import limits
from unshard.catalog import Box, DType, Piece, Shape, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations import placed
from unshard.catalog.placement import Cut, in_shard_order, local_places
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.values import Unreadable
from unshard.containers.unpickle import Instance

Build = Callable[[Any], Any]


@dataclass
class Job:
    """What a file's sharded tensors say about the job that saved it."""

    rank: int | None = None
    ranks: set[int] = field(default_factory=set)  # all that took part, as far as the file knows
    stage: int | None = None  # the first rank of the largest mesh, which the ranks of a pipeline stage share
    mesh: dict[str, int] = field(default_factory=dict)
    seen: set[int] = field(default_factory=set)  # meshes that are already counted


def dtensor(raw: Instance, build: Build, job: Job) -> Tensor | Unreadable:
    spec = raw.fields["_spec"].fields
    shape, dtype = checked_shape(raw.args[2]), DTYPES[raw.args[1].name]
    mesh = spec["mesh"].fields
    sizes = _mesh_shape(mesh, build)
    coordinate = mesh["_coordinate_on_dim"]
    if coordinate is None:  # this rank is outside the mesh
        return Tensor(shape, dtype, [])
    if any(type(position) is not int or not 0 <= position < n for position, n in zip(coordinate, sizes, strict=True)):
        raise ValueError("a mesh coordinate is malformed")
    _note_mesh(job, mesh, sizes)
    if (shards := _local_shards(raw.fields["_local_tensor"])) is not None:
        return _of_shards(shape, dtype, [(build(shard), box) for shard, box in shards], "DTensor")
    local = build(raw.fields["_local_tensor"])
    if not isinstance(local, Tensor):
        return local if isinstance(local, Unreadable) else Unreadable("a DTensor whose shard is not a plain tensor")

    cuts = {}
    for axis, (placement, ranks, position) in enumerate(zip(spec["placements"], sizes, coordinate, strict=True)):
        kind = placement.maker.name
        if kind in ("Shard", "_StridedShard"):
            cuts[axis] = Cut(placement.fields["dim"], ranks, position, placement.fields.get("split_factor", 1))
        elif kind != "Replicate" and ranks > 1:
            return Unreadable(f"a DTensor with the placement {kind}; redistribute it to Shard or Replicate, and save")
    axes = [axis for entry in spec.get("shard_order") or () for axis in entry.args[1]]
    return placed_shard(shape, local, in_shard_order(cuts, axes))


def placed_shard(shape: Shape, local: Tensor, cuts: list[Cut]) -> Tensor | Unreadable:
    """A DTensor of which `local` is one rank's shard."""
    if prod(cut.split_factor for cut in cuts) > limits.RANKS:
        raise ValueError("a split factor is too large")
    expected, places = local_places(shape, cuts)
    if local.shape != expected and not (0 in local.shape and 0 in expected):
        return Unreadable(f"a DTensor whose shard is {list(local.shape)} where its placements give {list(expected)}")
    return placed(shape, local, places)


def _local_shards(local: Any) -> list[tuple[Any, Box]] | None:
    """TorchRec's `LocalShardsWrapper` has any number of shards. Their offsets count, not the placements."""
    if type(local) is not Instance or local.maker.name != "_rebuild_from_type_v2":
        return None
    _, kind, _, state = local.args
    if kind.name != "LocalShardsWrapper":
        return None
    fields = Instance(kind, (), state).fields
    shards = fields["_local_shards"]
    chunks = fields["_storage_meta"].fields["chunks"] if shards else []
    boxes = [checked_box(chunk.fields["offsets"], chunk.fields["sizes"]) for chunk in chunks]
    return list(zip(shards, boxes, strict=True))


def _mesh_shape(mesh: dict[str, Any], build: Build) -> Shape:
    if "_layout" in mesh:
        return checked_shape([prod(length for length, _ in axis) for axis in _axes(mesh)])
    return checked_shape(build(mesh["mesh"] if "mesh" in mesh else mesh["_mesh"]).shape)


def _axes(mesh: dict[str, Any]) -> list[list[tuple[int, int]]]:
    """Since torch 2.9 a mesh is a strided view of all ranks. A flattened axis has several lengths and strides."""
    layout = mesh["_layout"].fields
    if "axes" in layout:
        axes = [(axis.fields["shape"], axis.fields["stride"]) for axis in layout["axes"]]
    else:
        axes = list(zip(layout["shape"], layout["stride"], strict=True))
    return [
        [(_rank(n), _rank(s))] if type(n) is int else list(zip(checked_shape(n), checked_shape(s), strict=True))
        for n, s in axes
    ]


def _offset(mesh: dict[str, Any]) -> int:
    """How far this rank is from the first one of the mesh, in the list of all ranks."""
    offset = 0
    for axis, position in zip(_axes(mesh), mesh["_coordinate_on_dim"], strict=True):
        for length, stride in reversed(axis):
            position, index = divmod(position, length)
            offset += index * stride
    return offset


def _note_mesh(job: Job, mesh: dict[str, Any], sizes: Shape) -> None:
    if id(mesh) in job.seen:
        return
    job.seen.add(id(mesh))
    first = None
    if "_layout" in mesh and (ranks := mesh.get("_flatten_rank_map")):
        index = _offset(mesh["_root_mesh"].fields if mesh.get("_root_mesh") else mesh)
        job.rank, first = _rank(ranks[index]), _rank(ranks[index - _offset(mesh)])
    elif ranks := mesh.get("_flatten_mesh_list"):
        index = sum(map(mul, mesh["_coordinate_on_dim"], dense_strides(sizes)))
        job.rank, first = _rank(ranks[index]), _rank(ranks[0])
    job.ranks.update(map(_rank, ranks or ()))
    if not job.mesh or prod(sizes) > prod(job.mesh.values()):
        names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names") or [None] * len(sizes)
        job.mesh = {name if type(name) is str else f"dim{n}": sizes[n] for n, name in enumerate(names)}
        job.stage = first


def _rank(value: Any) -> int:
    if type(value) is not int or not 0 <= value < limits.RANKS:
        raise ValueError("a rank is malformed")
    return value


def sharded_tensor(state: Any, build: Build, job: Job) -> Tensor | Unreadable:
    shards, metadata, group, *_ = state
    if job.rank is None:
        job.rank = _rank(group.fields["global_rank"])
        job.ranks.update(range(_rank(group.fields["global_world_size"])))
    shape = checked_shape(metadata.fields["size"])
    properties = metadata.fields["tensor_properties"]
    dtype = DTYPES[(properties.fields["dtype"] if properties.fields else properties.state[0]).name]
    places = [shard.fields["metadata"].fields for shard in shards]
    boxes = [checked_box(place["shard_offsets"], place["shard_sizes"]) for place in places]
    tensors = [build(shard.fields["tensor"]) for shard in shards]
    return _of_shards(shape, dtype, list(zip(tensors, boxes, strict=True)), "ShardedTensor")


def _of_shards(shape: Shape, dtype: DType, shards: list[tuple[Any, Box]], kind: str) -> Tensor | Unreadable:
    pieces: list[Piece] = []
    for local, box in shards:
        if not isinstance(local, Tensor) or local.dtype != dtype or (box.size and local.shape != box.shape):
            return Unreadable(f"a {kind} whose shard is not what its metadata says")
        if box.size:
            pieces += placed(shape, local, [(local.box, box)]).pieces
    return Tensor(shape, dtype, pieces)
