"""Context managers that put back what running a model changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from unshard.live.model.adapters.modules import own_tensors
from unshard.live.model.device import assign, to_device


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts a model in eval mode for the block.

    Modes go back through `train`, which a module may override, and one by one: some may have been in eval mode.
    """
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            if module is model or module.training != mode:
                module.train(mode)


@contextmanager
def kept_buffers(models: Iterable[nn.Module]) -> Iterator[None]:
    """Restores the models' buffers when the block ends."""
    saved = [_Buffers(module) for model in models for module in model.modules()]
    try:
        yield
    finally:
        for buffers in saved:
            buffers.restore()


class _Buffers:
    """A copy of one module's buffers, which `restore` puts back."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tensors = {name: t for name, t, _ in own_tensors(module) if not isinstance(t, nn.Parameter)}
        self._values = [(tensor, _memory(tensor).clone()) for tensor in self._tensors.values() if _has_values(tensor)]
        # A module that replaces a buffer, such as a cache of rotary angles, often notes its length beside it.
        self._numbers = {key: v for key, v in vars(module).items() if type(v) in (int, float)} if self._tensors else {}

    def restore(self) -> None:
        for name, tensor in self._tensors.items():
            if getattr(self._module, name, None) is not tensor:
                setattr(self._module, name, tensor)
                vars(self._module).update(self._numbers)
        for tensor, value in self._values:
            memory = _memory(tensor)
            if memory.shape != value.shape:  # an observer resizes its statistics
                tensor.data = value
            elif not torch.equal(memory, to_device(value, memory.device).to(memory.dtype)):
                assign(memory, value)


def _has_values(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_meta and tensor.layout == torch.strided


def _memory(tensor: Any) -> torch.Tensor:
    """Returns this rank's memory of a tensor through `data`, so that a pending backward pass sees no change."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).data
