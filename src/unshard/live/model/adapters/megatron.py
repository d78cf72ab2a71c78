"""Megatron-Core's GPT model. Its `sharded_state_dict` says where each rank's shards belong."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import Float16Module
from torch import nn

from unshard.catalog import Box
from unshard.edits.configs import MEGATRON, Configs
from unshard.edits.recipes.frameworks.megatron_settings import EMBEDDING, HEAD, settings_from
from unshard.errors import UnsupportedError
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.megatron_optimizers import first_elements, optimizers_in, with_master
from unshard.live.model.adapters.modules import storage_kind
from unshard.live.model.local import Local, Regions, plain
from unshard.live.model.walk import Walk

_LAYER = re.compile(r"^decoder\.layers\.([0-9]+)\.")
_EXPERT = re.compile(r"\.experts\.(?:local_experts\.[0-9]+\.)?(linear_fc[12]\.(?:weight|bias))[0-9]*$")
_SIZES = {"pp": "pipeline_model_parallel_size", "tp": "tensor_model_parallel_size", "ep": "expert_model_parallel_size"}


def _mesh(module: Any) -> dict[str, int]:
    """Returns the sizes of the axes that a GPT model is split along. For any other module it is empty."""
    sizes = (
        {axis: getattr(module.config, size) for axis, size in _SIZES.items()} if isinstance(module, GPTModel) else {}
    )
    return {axis: size for axis, size in sizes.items() if size > 1}


def _tensors(model: Any) -> Iterator[tuple[str, Local]]:
    """Yields a GPT model's tensors by their own names, with layers and experts numbered through the whole model."""
    owners = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
    for name, entry in model.sharded_state_dict().items():
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory) or name.endswith("_extra_state"):
            continue
        shards = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        if name not in owners or not isinstance(shards, list) or len({shard.key for shard in shards}) > 1:
            raise UnsupportedError(f"Megatron keeps {name!r} in a form that unshard does not know.")
        first, local = shards[0], _local(name, owners[name], shards)
        name = _LAYER.sub(lambda layer: f"decoder.layers.{model.decoder.layers[int(layer[1])].layer_number - 1}.", name)
        if expert := _EXPERT.search(name):
            number = first.global_offset[first.prepend_axis_num - 1]
            name = f"{name[: expert.start()]}.experts.local_experts.{number}.{expert[1]}"
        yield EMBEDDING if name == HEAD and first.key == EMBEDDING else name, local


def _local(name: str, owner: torch.Tensor, shards: list[Any]) -> Local:
    """Describes a tensor by the shards that `sharded_state_dict` lists for it."""
    if storage_kind(owner) or any(shard.data.untyped_storage() is not owner.untyped_storage() for shard in shards):
        raise UnsupportedError(f"Megatron saves a copy of {name!r} in another form, which unshard cannot load into.")
    stacked = shards[0].prepend_axis_num

    def regions_of(other: torch.Tensor) -> Regions | None:
        if (other.shape, other.stride()) != (owner.shape, owner.stride()):
            return None
        shift = other.storage_offset() - owner.storage_offset()
        return [
            (
                Box(tuple(shard.global_offset[stacked:]), tuple(shard.data.shape)),
                plain(other).as_strided(shard.data.shape, shard.data.stride(), shard.data.storage_offset() + shift),
            )
            for shard in shards
        ]

    return Local(tuple(shards[0].global_shape[stacked:]), regions_of(owner) or [], owner, regions_of)


class _Megatron(Adapter):
    def inner(self, module: nn.Module) -> nn.Module | None:
        return module.module if isinstance(module, DistributedDataParallel | Float16Module) else None

    def is_sharded(self, module: nn.Module) -> bool:
        return bool(_mesh(module))

    def prepare(self, module: nn.Module, walk: Walk) -> None:
        if isinstance(module, DistributedDataParallel) and module.ddp_config.use_distributed_optimizer:
            walk.first_elements |= first_elements(module)
        if (mesh := _mesh(module)) or (isinstance(module, GPTModel) and module.config.moe_grouped_gemm):
            walk.claimed[id(module)] = {name: with_master(local, walk) for name, local in _tensors(module)}
            walk.hidden.add(id(module))
            walk.note_mesh(mesh, next(module.parameters()).device.type)
            walk.has_global_names = True
            return
        for name, parameter in module._parameters.items():
            if parameter is not None and hasattr(parameter, "main_param"):
                tied = (
                    local for claimed in walk.claimed.values() for local in claimed.values() if local.owner is parameter
                )
                local = next(tied, None) or with_master(walk.local(name, parameter), walk)
                walk.claimed.setdefault(id(module), {})[name] = local

    def optimizers(self, optimizer: Any) -> list[Any] | None:
        return optimizers_in(optimizer) if type(optimizer).__module__.startswith("megatron.") else None

    def configs(self, module: nn.Module) -> Configs | None:
        if not isinstance(module, GPTModel):
            return None
        names = ("position_embedding_type", "rotary_percent", "rotary_base", "max_position_embeddings")
        settings = {name: getattr(module, name, None) for name in (*names, "share_embeddings_and_output_weights")}
        settings["seq_len_interpolation_factor"] = getattr(
            getattr(module, "rotary_pos_emb", None), "seq_len_interpolation_factor", None
        )
        return Configs(
            source={MEGATRON: settings_from(vars(module.config) | settings | {"rope_scaling": module.rotary_scaling})}
        )

    def gradient_problem(self, module: nn.Module) -> str | None:
        is_elsewhere = _mesh(module) or isinstance(module, DistributedDataParallel)
        return "Megatron keeps and reduces gradients in its own way. Edit each rank's there." if is_elsewhere else None


ADAPTER = _Megatron()
