"""Pinned host memory, which a device copies to and from without the processor. Pinning is slow, so buffers are kept."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from unshard.live.model.device import host_bytes

_LEAST = 1 << 20
_AHEAD = 4  # so many buffers of a size may wait for the device before a thread waits too


@dataclass(eq=False)
class Pinned:
    """A buffer of pinned memory."""

    tensor: torch.Tensor  # of bytes
    copies: list[torch.Event] = field(default_factory=list)  # the ends of those that may still read it

    @property
    def data(self) -> memoryview:
        return self.tensor.numpy().data


class _Pool:
    def __init__(self) -> None:
        self._free: dict[int, deque[Pinned]] = {}
        self._lock = threading.Lock()

    def take(self, size: int, device: torch.device) -> Pinned:
        """Returns a buffer of at least `size` bytes that no copy still reads."""
        size = max(1 << (size - 1).bit_length(), _LEAST)  # torch rounds up to a power of two anyway
        with self._lock:
            free = self._free.setdefault(size, deque())
            is_usable = free and (len(free) >= _AHEAD or all(copy.query() for copy in free[0].copies))
            buffer = free.popleft() if is_usable else None
        if buffer is None:
            with torch.get_device_module(device).device(device):
                return Pinned(host_bytes(size, pinned=True))
        while buffer.copies:
            buffer.copies.pop().synchronize()
        return buffer

    def give_back(self, buffer: Pinned) -> None:
        self._free[len(buffer.tensor)].append(buffer)


_pool = _Pool()


@contextmanager
def pinned(size: int, device: torch.device) -> Iterator[Pinned]:
    """Lends at least `size` bytes. A copy from them may outlast the block, if its event is in `copies`."""
    buffer = _pool.take(size, device)
    try:
        yield buffer
    finally:
        _pool.give_back(buffer)
