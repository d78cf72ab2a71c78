"""What `stream` returns."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch

from unshard.live.model.device import has_streams

Item = tuple[str, torch.Tensor]


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Stream(Generator[Item, None, None]):
    """A generator of names and whole tensors.

    Attributes:
        specs: The name, shape and dtype of each tensor, in their order. Every rank has them before any has moved.
    """

    def __init__(self, specs: list[TensorSpec], items: Iterable[Item]) -> None:
        self.specs = specs
        self._items = items if isinstance(items, Generator) else (item for item in items)

    def send(self, value: None) -> Item:
        name, tensor = self._items.send(value)
        if has_streams(tensor.device):  # its memory must outlast the kernels that the consumer queues on it
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))
        return name, tensor

    def throw(self, *error: Any) -> Item:
        return self._items.throw(*error)

    def close(self) -> None:
        self._items.close()
