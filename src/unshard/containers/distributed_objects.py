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
from unshard.catalog.operations.moves import placed
from unshard.catalog.placement import Cut, in_shard_order, local_places
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.values import Unreadable
from unshard.containers.unpickle import Global, Instance, fields_of
from unshard.errors import Malformed, UnsupportedError
from unshard.schema import expect

Build = Callable[[Any], Any]
_RANK = range(limits.RANKS)


@dataclass(eq=False)
class SavingJob:
    """What a file's sharded tensors say about the job that saved it."""

    rank: int | None = None
    ranks: set[int] = field(default_factory=set)  # all that took part, as far as the file knows
    stage: int | None = None  # the first rank of the largest mesh, which the ranks of a pipeline stage share
    mesh: dict[str, int] = field(default_factory=dict)
    seen: set[int] = field(default_factory=set)  # meshes that are already counted


def dtensor(raw: Instance, build: Build, job: SavingJob) -> Tensor | Unreadable:
    """Returns a pickled DTensor as a whole tensor with only this rank's pieces, and notes its mesh in `job`."""
    fields = fields_of(raw, {"_spec": Instance, "_local_tensor": object})
    spec = fields_of(fields["_spec"], {"mesh": Instance, "placements": [Instance], "shard_order?": [Instance]})
    _, dtype, shape = expect(raw.args[:3], (object, object, object))
    shape, dtype = checked_shape(shape), _dtype(dtype)
    mesh = fields_of(spec["mesh"], {"_coordinate_on_dim": object})
    sizes = _mesh_shape(mesh, build)
    coordinate = mesh["_coordinate_on_dim"]
    if coordinate is None:  # this rank is outside the mesh
        return Tensor(shape, dtype, [])
    expect(coordinate, tuple(map(range, sizes)))
    _note_mesh(job, mesh, sizes)
    if (shards := _local_shards(fields["_local_tensor"])) is not None:
        return _of_shards(shape, dtype, [(build(shard), box) for shard, box in shards], "DTensor")
    local = build(fields["_local_tensor"])
    if not isinstance(local, Tensor):
        return local if isinstance(local, Unreadable) else Unreadable("a DTensor whose shard is not a plain tensor")

    cuts, placements = {}, expect(spec["placements"], (Instance,) * len(sizes))
    for axis, (placement, ranks, position) in enumerate(zip(placements, sizes, coordinate, strict=True)):
        kind = placement.maker.name
        if kind in ("Shard", "_StridedShard"):
            cuts[axis] = checked_cut(placement.fields, ranks, position)
        elif kind != "Replicate" and ranks > 1:
            return Unreadable(f"a DTensor with the placement {kind}; redistribute it to Shard or Replicate, and save")
    order = [expect(entry.args, (object, [cuts.keys()])) for entry in spec.get("shard_order") or ()]
    axes = [axis for _, mesh_axes in order for axis in mesh_axes]
    return placed_shard(shape, local, in_shard_order(cuts, axes))


def checked_cut(placement: dict[str, Any], ranks: int, position: int) -> Cut:
    """Returns the `Cut` for the fields of a `Shard` or a `_StridedShard`, once they are checked."""
    return Cut(expect(placement.get("dim"), int), ranks, position, expect(placement.get("split_factor", 1), int))


def _dtype(value: Any) -> DType:
    if expect(value, Global).name not in DTYPES:
        raise UnsupportedError(
            f"The checkpoint has a tensor of the dtype {str(value)!r:.60}, which unshard does not know. "
            "Load it with torch, and save that tensor in another dtype."
        )
    return DTYPES[value.name]


def dtype_in(properties: Instance) -> DType:
    """Returns the dtype of a `TensorProperties`, which most releases pickle as a tuple."""
    if properties.fields:
        return _dtype(properties.fields.get("dtype"))
    return _dtype(*expect(expect(properties.state, tuple)[:1], (object,)))


def placed_shard(shape: Shape, local: Tensor, cuts: list[Cut]) -> Tensor | Unreadable:
    """Returns the DTensor of which `local` is one rank's shard."""
    if prod(cut.split_factor for cut in cuts) > limits.RANKS:
        raise Malformed("a split factor is too large")
    expected, places = local_places(shape, cuts)
    if local.shape != expected and not (0 in local.shape and 0 in expected):
        return Unreadable(f"a DTensor whose shard is {list(local.shape)} where its placements give {list(expected)}")
    return placed(shape, local, places)


def _local_shards(local: Any) -> list[tuple[Any, Box]] | None:
    """Returns each shard of TorchRec's `LocalShardsWrapper` with its box, or None for any other local tensor.

    It has any number of shards, and their offsets count, not the placements.
    """
    if type(local) is not Instance or local.maker.name != "_rebuild_from_type_v2":
        return None
    _, kind, _, state = expect(local.args, (object, Global, object, object))
    if kind.name != "LocalShardsWrapper":
        return None
    fields = fields_of(Instance(kind, (), state), {"_local_shards": [object]})
    shards = fields["_local_shards"]
    chunks = fields_of(fields.get("_storage_meta"), {"chunks": (Instance,) * len(shards)})["chunks"] if shards else []
    boxes = [checked_box(chunk.fields.get("offsets"), chunk.fields.get("sizes")) for chunk in chunks]
    return list(zip(shards, boxes, strict=True))


def _mesh_shape(mesh: dict[str, Any], build: Build) -> Shape:
    if "_layout" in mesh:
        return checked_shape([prod(length for length, _ in axis) for axis in _axes(mesh)])
    return checked_shape(expect(build(mesh.get("mesh", mesh.get("_mesh"))), Tensor).shape)


def _axes(mesh: dict[str, Any]) -> list[list[tuple[int, int]]]:
    """Returns the lengths and strides of each axis of a mesh.

    Since torch 2.9 a mesh is a strided view of all ranks. A flattened axis has several lengths and strides.
    """
    view = fields_of(mesh.get("_layout"), {"axes?": [Instance]})
    if view.get("axes") is not None:
        return [_levels(axis.fields.get("shape"), axis.fields.get("stride")) for axis in view["axes"]]
    lengths = expect(view.get("shape"), tuple | list)
    return list(map(_levels, lengths, expect(view.get("stride"), (object,) * len(lengths))))


def _levels(lengths: Any, strides: Any) -> list[tuple[int, int]]:
    """Returns one axis of a mesh as checked pairs of a length and a stride."""
    if type(lengths) is int:
        lengths, strides = (lengths,), (strides,)
    lengths, strides = checked_shape(lengths), checked_shape(strides)
    if len(lengths) != len(strides) or 0 in lengths:
        raise Malformed("an axis of a mesh is malformed")
    return list(zip(lengths, strides, strict=True))


def _offset(mesh: dict[str, Any]) -> int:
    """Returns how far this rank is from the first one of the mesh, in the list of all ranks."""
    offset, axes = 0, _axes(mesh)
    for axis, position in zip(axes, expect(mesh.get("_coordinate_on_dim"), (int,) * len(axes)), strict=True):
        for length, stride in reversed(axis):
            position, index = divmod(position, length)
            offset += index * stride
    return offset


def _note_mesh(job: SavingJob, mesh: dict[str, Any], sizes: Shape) -> None:
    """Adds to `job` what a mesh says: the saving rank, the other ranks, and the largest mesh so far."""
    if id(mesh) in job.seen:
        return
    job.seen.add(id(mesh))
    first = None
    if "_layout" in mesh and (ranks := mesh.get("_flatten_rank_map")):
        index = _offset(expect(mesh["_root_mesh"], Instance).fields if mesh.get("_root_mesh") else mesh)
        job.rank, first = _ranks_at(ranks, index, index - _offset(mesh))
    elif ranks := mesh.get("_flatten_mesh_list"):
        job.rank, first = _ranks_at(ranks, sum(map(mul, mesh["_coordinate_on_dim"], dense_strides(sizes))), 0)
    job.ranks.update(ranks or ())
    if not job.mesh or prod(sizes) > prod(job.mesh.values()):
        names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names") or [None] * len(sizes)
        expect(names, (object,) * len(sizes))
        job.mesh = {name if type(name) is str else f"dim{n}": sizes[n] for n, name in enumerate(names)}
        job.stage = first


def _ranks_at(ranks: Any, *places: int) -> list[int]:
    """Returns the ranks at these places in a mesh's list of ranks, once both are checked."""
    if type(ranks) not in (tuple, list) or any(type(rank) is not int or rank not in _RANK for rank in ranks):
        raise Malformed("a rank is malformed")
    return [ranks[place] for place in expect(places, [range(len(ranks))])]


def sharded_tensor(state: Any, build: Build, job: SavingJob) -> Tensor | Unreadable:
    """Returns a pickled ShardedTensor as a whole tensor with only this rank's pieces, and notes the rank in `job`."""
    shards, metadata, group = expect(expect(state, tuple)[:3], ([Instance], Instance, object))
    if job.rank is None:
        group = fields_of(group, {"global_rank": _RANK, "global_world_size": _RANK})
        job.rank = group["global_rank"]
        job.ranks.update(range(group["global_world_size"]))
    metadata = fields_of(metadata, {"size": object, "tensor_properties": Instance})
    shape, dtype = checked_shape(metadata["size"]), dtype_in(metadata["tensor_properties"])
    shards = [fields_of(shard, {"metadata": Instance, "tensor": object}) for shard in shards]
    places = [shard["metadata"].fields for shard in shards]
    boxes = [checked_box(place.get("shard_offsets"), place.get("shard_sizes")) for place in places]
    tensors = [build(shard["tensor"]) for shard in shards]
    return _of_shards(shape, dtype, list(zip(tensors, boxes, strict=True)), "ShardedTensor")


def _of_shards(shape: Shape, dtype: DType, shards: list[tuple[Any, Box]], kind: str) -> Tensor | Unreadable:
    """Returns a tensor whose pieces are these shards, each at its box. `kind` names its class in a message."""
    pieces: list[Piece] = []
    for local, box in shards:
        if not isinstance(local, Tensor) or local.dtype != dtype or (box.size and local.shape != box.shape):
            return Unreadable(f"a {kind} whose shard is not what its metadata says")
        if box.size:
            pieces += placed(shape, local, [(local.box, box)]).pieces
    return Tensor(shape, dtype, pieces)
