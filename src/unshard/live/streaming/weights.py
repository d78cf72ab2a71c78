"""What `stream` returns."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch

from unshard.live.model.device import has_streams

Item = tuple[str, torch.Tensor]


class TensorSpec(NamedTuple):
    """One tensor of a stream, without its values.

    Attributes:
        name: The name that the stream gives it.
        shape: The shape of the whole tensor.
        dtype: Its dtype in the stream.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Stream(Generator[Item, None, None]):
    """A generator of names and whole tensors.

    Attributes:
        specs: A `TensorSpec` for each tensor, in the stream's order. Every rank has them before any tensor has moved.
    """

    def __init__(self, specs: list[TensorSpec], items: Iterable[Item]) -> None:
        self.specs = specs
        self._items = items if isinstance(items, Generator) else (item for item in items)

    def send(self, value: None) -> Item:
        """Returns the next name and tensor, and keeps its device memory alive for the caller's stream."""
        name, tensor = self._items.send(value)
        if has_streams(tensor.device):  # its memory must outlast the kernels that the consumer queues on it
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))
        return name, tensor

    def throw(self, *error: Any) -> Item:
        """Raises an exception inside the generator, which ends the stream."""
        return self._items.throw(*error)

    def close(self) -> None:
        """Ends the stream early, and releases the ranks that wait for this one to read."""
        self._items.close()
