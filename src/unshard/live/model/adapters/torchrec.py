"""TorchRec: `DistributedModelParallel`, its train pipelines and its optimizers."""

from functools import partial
from typing import Any

from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.train_pipeline.postproc import PipelinedPostproc
from torchrec.distributed.types import ShardedModule

from unshard.errors import UnsupportedError
from unshard.live.model.adapters import torchrec_optimizers, torchrec_queue, torchrec_tables
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.torchrec_fused import FusedTables
from unshard.live.model.walk import Stage, Walk
from unshard.messages import notice


class _TorchRec(Adapter):
    def stages(self, model: Any) -> list[Stage] | None:
        if not torchrec_queue.is_pipeline(model):
            return None
        return [Stage(model._model, in_flight=torchrec_queue.count_in_flight(model))]

    def inner(self, module: nn.Module) -> nn.Module | None:
        if isinstance(module, PipelinedPostproc):
            return module.postproc_module
        return module._dmp_wrapped_module if isinstance(module, DistributedModelParallel) else None

    def is_sharded(self, module: nn.Module) -> bool:
        return isinstance(module, ShardedModule)

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        if isinstance(module, DistributedModelParallel):
            torchrec_optimizers.add_dense_in_backward(module, walk)
        elif isinstance(module, torchrec_tables.COLLECTIONS):
            _add_tables(module, walk)
        elif isinstance(module, ShardedModule) and type(module) is not ShardedFeatureProcessedEmbeddingBagCollection:
            raise UnsupportedError(
                f"unshard does not know how a {type(module).__name__} is sharded. Save this model with "
                "torch.distributed.checkpoint."
            )

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        return torchrec_optimizers.unpacked(optimizer)


def _add_tables(collection: Any, walk: Walk) -> None:
    """Describes a sharded collection's tables and their fused optimizers to the walk."""
    if id(collection) in walk.claimed:  # it is in the model under two names
        return
    tables = torchrec_tables.tables_of(collection)
    walk.claimed[id(collection)] = {table.path: table.local for table in tables}
    walk.hidden.add(id(collection))
    fused = [table for table in tables if table.is_fused]
    walk.hidden.update(id(table.parameter) for table in fused)
    walk.fused.update(id(table.local.owner) for table in fused)
    if fused:
        walk.optimizers.append(FusedTables(fused, torchrec_queue.is_looked_up_ahead(collection)))
    for kernel in torchrec_tables.kernels_of(collection):
        # Rows that are cached on the device are newer than the table before a flush, and older after a load.
        kernel.flush()
        walk.after_load.append(kernel.purge)
    walk.after_load.append(partial(_mention_old_batches, collection))


def _mention_old_batches(collection: Any) -> None:
    if torchrec_queue.has_batch_queued(collection):
        notice(
            "The pipeline still holds batches that it drew before the load, and trains on them next. To resume from "
            "the loader's saved position, call pipeline.reset()."
        )


ADAPTER = _TorchRec()
