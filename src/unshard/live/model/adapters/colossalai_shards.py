"""ColossalAI's parameters look whole. Attributes say that one is a shard, or has a padded vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from unshard.catalog import Box, Shape
from unshard.catalog.placement import Cut, local_places
from unshard.errors import UnsupportedError
from unshard.live.model.local import Local, Regions, plain

_MARKS = ("dist_layout", "shard_fn", "_padding_dim", "ep_group", "dist_spec")


class Placement(NamedTuple):
    """Where a rank's shard lies in the whole tensor."""

    shape: Shape  # of the whole, without padding
    places: list[tuple[Box, Box]]  # each region of the rank's tensor, and its place in the whole

    def placed(self, regions: Regions) -> Regions:
        """Maps regions of the rank's tensor to regions of the whole."""
        return [
            (shared.within(source).moved(target.offset), view[shared.within(box).slices])
            for box, view in regions
            for source, target in self.places
            if (shared := box.overlap(source))
        ]

    def local(self, tensor: torch.Tensor) -> Local:
        """Returns the `Local` of a tensor that is placed in this way."""
        shard_box = Box.whole(tuple(tensor.shape))

        def regions_of(other: torch.Tensor) -> Regions | None:
            return self.placed([(shard_box, plain(other))]) if tuple(other.shape) == shard_box.shape else None

        return Local(self.shape, regions_of(tensor) or [], tensor, regions_of)


def is_marked(tensor: torch.Tensor) -> bool:
    return any(hasattr(tensor, mark) for mark in _MARKS)


def placement_of(tensor: Any, module: Any = None) -> Placement:
    """Works out a tensor's placement from its attributes. `module` is the layer that has it."""
    shape = tuple(tensor.shape)
    if hasattr(tensor, "ep_group") or hasattr(tensor, "dist_spec"):
        raise UnsupportedError(
            "it is an expert or a legacy ColoTensor of ColossalAI; save with booster.save_model instead"
        )
    if hasattr(tensor, "dist_layout"):
        placement = _by_layout(tensor.dist_layout, shape)
    elif hasattr(tensor, "shard_fn"):
        placement = _by_function(tensor.shard_fn, shape, getattr(module, "split_sizes", None))
    else:
        placement = Placement(shape, [(Box.whole(shape), Box.whole(shape))])
    if not hasattr(tensor, "_padding_dim"):
        return placement
    real = Box.whole(placement.shape).along(tensor._padding_dim, 0, tensor._origin_length)
    kept = [(source, unpadded) for source, target in placement.places if (unpadded := target.overlap(real))]
    return Placement(real.shape, [(Box(source.offset, unpadded.shape), unpadded) for source, unpadded in kept])


def _by_layout(layout: Any, own_shape: Shape) -> Placement:
    """Returns the placement that a tensor's `dist_layout` describes."""
    cuts = []
    for dim, axes in layout.sharding_spec.dim_partition_dict.items():
        for group in map(layout.device_mesh.get_process_group, axes):
            cuts.append(Cut(dim, dist.get_world_size(group), dist.get_rank(group)))
    shape = tuple(layout.global_shape)
    expected, places = local_places(shape, cuts)
    if expected != own_shape:
        raise UnsupportedError(f"its shard is {list(own_shape)} where its layout gives {list(expected)}")
    return Placement(shape, places)


def _by_function(shard: Any, own_shape: Shape, split_sizes: list[int] | None) -> Placement:
    """Returns the placement that a tensor's `shard_fn` gives.

    A fused layer has a slice of each of its segments. Sharding the indices of a dimension shows which.
    """
    length, shard_box = sum(split_sizes or ()), Box.whole(own_shape)
    for dim in range(len(own_shape)) if length else ():
        indices = torch.arange(length, device="cpu").view([-1 if d == dim else 1 for d in range(len(own_shape))])
        try:
            kept = shard(indices).flatten().tolist()
        except RuntimeError:  # it splits another dimension
            continue
        if len(kept) == own_shape[dim]:
            starts = [at for at in range(len(kept)) if at == 0 or kept[at] != kept[at - 1] + 1]
            runs = [(start, stop - start) for start, stop in zip(starts, [*starts[1:], len(kept)], strict=True)]
            places = [
                (shard_box.along(dim, start, size), shard_box.along(dim, kept[start], size)) for start, size in runs
            ]
            return Placement(shard_box.along(dim, 0, length).shape, places)
    raise UnsupportedError("it is sharded by a function of its own; save with booster.save_model instead")
