"""TorchRec's embedding tables, found in the kernels that own their memory, so that no collective is needed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.modules.embedding_configs import data_type_to_dtype

from unshard.catalog import Box, Shape
from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.local import Local, plain, whole

COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
_FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


class Shard(NamedTuple):
    """One box of a table on this rank, and the kernel that holds it."""

    box: Box
    weights: torch.Tensor
    kernel: Any
    state: dict[str, torch.Tensor]  # of the fused optimizer, under the names that torch's optimizers use


@dataclass
class Table:
    """What this rank has of one embedding table."""

    path: str  # within its collection
    local: Local
    parameter: torch.Tensor  # what TorchRec lists: this rank's shards stacked, or an empty placeholder
    is_fused: bool
    shards: list[Shard]
    columns: list[int]  # the first column of each column shard, on all ranks


def kernels_of(collection: Any) -> Iterator[Any]:
    for lookup in collection._lookups:
        while isinstance(lookup, nn.parallel.DistributedDataParallel):
            lookup = lookup.module
        yield from lookup._emb_modules


def tables_of(collection: Any) -> list[Table]:
    for name, plan in collection.module_sharding_plan.items():
        if plan.compute_kernel not in ("dense", *_FUSED_KERNELS):
            raise UnsupportedError(
                f"The table {name!r} uses the kernel {plan.compute_kernel!r}, which does not keep it as a tensor. Save "
                "this model with torch.distributed.checkpoint."
            )
    shards: dict[str, list[Shard]] = {name: [] for name in collection._table_names}
    for kernel in kernels_of(collection):
        for name, shard in _shards_in(kernel):
            shards[name].append(shard)
    return [_table(collection, name, table_shards) for name, table_shards in shards.items()]


def _shards_in(kernel: Any) -> Iterator[tuple[str, Shard]]:
    tables = kernel.config.embedding_tables
    if type(kernel).__name__.startswith("Sharded"):
        raise UnsupportedError(
            f"The table {tables[0].name!r} is fully sharded over replicas, which unshard cannot read."
        )
    states = kernel.emb_module.get_optimizer_state() if hasattr(kernel, "fused_optimizer") else []
    for table, weights, state in zip(
        tables, kernel.split_embedding_weights(), states or [{}] * len(tables), strict=True
    ):
        place = table.local_metadata
        box = Box(tuple(place.shard_offsets) if place else (0, 0), (table.local_rows, table.local_cols))
        if weights.is_meta:
            raise UsageError(f"The table {table.name!r} has no memory. Give DistributedModelParallel a real device.")
        if box.size and tuple(weights.shape) != box.shape:
            raise UnsupportedError(f"The table {table.name!r} is quantized, which unshard cannot read.")
        if box.size:
            yield table.name, Shard(box, plain(weights), kernel, state)


def _table(collection: Any, name: str, shards: list[Shard]) -> Table:
    holder = "embedding_bags" if isinstance(collection, ShardedEmbeddingBagCollection) else "embeddings"
    path, parameter = f"{holder}.{name}.weight", getattr(collection, holder)[name].weight
    config, plan = collection._table_name_to_config[name], collection.module_sharding_plan[name]
    if plan.sharding_type == "data_parallel":
        return Table(path, whole(parameter), parameter, False, shards, [0])
    is_fused = plan.compute_kernel in _FUSED_KERNELS
    # A fused table trains although its parameter requires no gradient, and a placeholder's dtype is not the table's.
    owner = nn.Parameter(torch.empty(0, dtype=data_type_to_dtype(config.data_type))) if is_fused else parameter
    local = _stacked((config.num_embeddings, config.embedding_dim), shards, owner)
    columns = sorted({shard.shard_offsets[1] for shard in plan.sharding_spec.shards})
    return Table(path, local, parameter, is_fused, shards, columns)


def _stacked(shape: Shape, shards: list[Shard], owner: torch.Tensor) -> Local:
    """Describes a table whose shards on this rank lie one after another in `owner`."""
    boxes = [shard.box for shard in shards]

    def regions_of(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
        if other.shape != owner.shape or other.numel() != sum(box.size for box in boxes):
            return None
        runs = plain(other).view(-1).split([box.size for box in boxes]) if boxes else ()
        return [(box, run.view(box.shape)) for box, run in zip(boxes, runs, strict=True)]

    return Local(shape, [(shard.box, shard.weights) for shard in shards], owner, regions_of)
