"""torchao's float8 training. Its weights wrap ordinary ones, which `modules.unwrapped` gives, and keep a scale."""

from functools import partial

from torch import nn

from unshard.live.model.adapters import modules
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.walk import Walk


def _forget_scales(module: nn.Module) -> None:
    """Drops the scales that were computed ahead from the old values. The next forward pass computes new ones."""
    for _, tensor, _ in modules.own_tensors(module):
        if hasattr(shard := getattr(tensor, "_local_tensor", tensor), "_precomputed_scale"):
            vars(shard)["_precomputed_scale"] = None


class _Float8(Adapter):
    def prepare(self, module: nn.Module, walk: Walk) -> None:
        shards = (getattr(tensor, "_local_tensor", tensor) for _, tensor, _ in modules.own_tensors(module))
        if any(modules.unwrapped(shard) is not shard for shard in shards):
            walk.after_load.append(partial(_forget_scales, module))


ADAPTER = _Float8()
