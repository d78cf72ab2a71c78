"""The insides of `nn.Module`, which are the only way to its tensors that runs no wrapper's hooks."""

from collections.abc import Iterator

import torch
from torch import nn


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Parameters and buffers, each with whether it belongs in a state dict."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield name, tensor, name not in module._non_persistent_buffers_set


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a module that is there twice under both names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def has_own_state_dict(module: nn.Module) -> bool:
    """Whether its state dict may be something other than its parameters and buffers under their names."""
    kind = type(module)
    overrides = kind.state_dict is not nn.Module.state_dict or "state_dict" in vars(module)
    return overrides or kind._save_to_state_dict is not nn.Module._save_to_state_dict or bool(module._state_dict_hooks)


def uses_storage(tensor: torch.Tensor) -> bool:
    """False for a subclass that only wraps other tensors, such as a quantized one."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
