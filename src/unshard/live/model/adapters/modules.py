"""The insides of `nn.Module`, which are the only way to its tensors that runs no wrapper's hooks."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# Attributes that mark a plain-looking tensor as a shard of a larger one.
SHARD_MARKS = {
    "ds_id": "a ZeRO-3 placeholder; pass the DeepSpeed engine",
    "dist_layout": "a ColossalAI shard; pass the boosted model",
    "_is_flat_param": "an FSDP flat parameter; pass the FullyShardedDataParallel wrapper",
    "_fsdp_flattened": "a part of an FSDP flat parameter; pass the FullyShardedDataParallel wrapper",
    "quant_state": "quantized",
}


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Yields a module's own parameters and buffers, each with whether it belongs in a state dict."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield name, tensor, name not in module._non_persistent_buffers_set


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Lists a module's children. Unlike `named_children`, it lists one that is there twice under both names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def has_own_state_dict(module: nn.Module) -> bool:
    """Says whether a module's state dict may be other than its parameters and buffers under their names."""
    kind = type(module)
    overrides = kind.state_dict is not nn.Module.state_dict or "state_dict" in vars(module)
    return overrides or kind._save_to_state_dict is not nn.Module._save_to_state_dict or bool(module._state_dict_hooks)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the weight inside torchao's wrapper for float8 training, which is cast only when it is gathered."""
    kind = type(tensor)
    is_wrapper = kind.__name__ == "WeightWithDynamicFloat8CastTensor" and kind.__module__.startswith("torchao.")
    return vars(tensor)["_tensor"] if is_wrapper else tensor


def storage_kind(tensor: torch.Tensor) -> str | None:
    """Names the subclass of a tensor, or of a DTensor's shard, that has no storage of its own."""
    tensor = unwrapped(getattr(tensor, "_local_tensor", tensor))
    is_known = uses_storage(tensor) or type(tensor).__module__.startswith(("torch.", "torchrec.", "colossalai."))
    return None if is_known else type(tensor).__name__


def uses_storage(tensor: torch.Tensor) -> bool:
    """Says whether a tensor has memory of its own, unlike a subclass that wraps others, such as a quantized one."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def own_class(module: nn.Module) -> type:
    """Returns a module's class as it was before `fully_shard` gave it one that is named after it."""
    return next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


def peft_adapter_names(module: nn.Module) -> set[str]:
    """Returns the names of all PEFT adapters in a model, such as `default`. Their tensors have them in their names."""
    configs = (vars(inner).get("peft_config") or vars(inner).get("_peft_config") for inner in module.modules())
    return {name for config in configs if isinstance(config, dict) for name in config}


def peft_config(module: nn.Module) -> dict[str, Any] | None:
    """Returns the adapter_config.json of a model that has one adapter."""
    adapters = list((getattr(module, "peft_config", None) or {}).values())
    return json.loads(json.dumps(adapters[0].to_dict(), default=sorted)) if len(adapters) == 1 else None
