"""Every copy between the host and a device, and torch's memory as the engine sees it.

A stream belongs to a thread, and the engine's threads are not the caller's. So each copy runs on a stream of our own,
which first waits for the caller's; and the thread waits for the copy, which puts the caller's next work after it. While
one thread waits, the others compute checksums and do I/O. The host's side is always pinned memory.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch

from unshard.catalog import Array, Box
from unshard.catalog.dtypes import dtype_named
from unshard.errors import UsageError

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_BUFFER_BYTES = 4 << 20  # a power of two, to which torch rounds pinned memory up
_BUFFERS = 4


def usable_device(device: torch.device | str) -> torch.device:
    """Checks a caller's `device=`, and returns it with its index, which another thread would not know."""
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} cannot be used: {str(error).splitlines()[0][:200]}") from error
    if found.type == "meta":
        raise UsageError("device='meta' has no memory to hold values. Give a real device.")
    return found


def as_array(view: torch.Tensor) -> "Array | None":
    """Returns the same memory in the engine's raw dtype, where numpy can reach it."""
    if view.device.type != "cpu" or view.is_conj() or view.is_neg():
        return None
    return view.view(_SAME_WIDTH[view.element_size()]).numpy().view(dtype_named(view.dtype).raw)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a contiguous tensor as bytes. gloo refuses several dtypes, so only those travel."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def as_read(view: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous tensor on the same device, with its bits as they read. It copies only where it must."""
    return view.resolve_conj().resolve_neg().contiguous()


def blocks_of(view: torch.Tensor, nbytes: int) -> Iterator[Box]:
    return Box.whole(tuple(view.shape)).blocks(nbytes // view.element_size())


def host_bytes(size: int, *, pinned: bool) -> torch.Tensor:
    with torch.inference_mode(False):  # it outlives the call
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def shaped_like(view: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Returns the first bytes of `memory` as a tensor."""
    return memory[: view.numel() * view.element_size()].view(view.dtype).view(view.shape)


def to_host(view: torch.Tensor) -> torch.Tensor:
    """Works like `as_read`, with the result on the CPU. It is for the caller's thread."""
    if not has_streams(view.device):
        return as_read(view).to("cpu")
    Bus([view.device]).read(view, to_host_array(result := torch.empty(view.shape, dtype=view.dtype, device="cpu")))
    return result


def to_host_array(view: torch.Tensor) -> Array:
    array = as_array(view)
    array = as_array(to_host(view)) if array is None else array
    assert array is not None
    return array


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return tensor.to(device)


def assign(view: torch.Tensor, values: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Writes in place, wherever each side is, on this thread's stream. `values` may be broadcast and cast."""
    with torch.inference_mode(view.is_inference()), torch.no_grad():
        view.copy_(values, non_blocking=non_blocking)


@cache
def has_streams(device: torch.device) -> bool:
    """Says whether it is an accelerator of CUDA's kind. With any other, torch's plain copies are used."""
    if device.type in ("cpu", "meta") or getattr(torch.accelerator.current_accelerator(), "type", None) != device.type:
        return False
    return all(hasattr(torch.get_device_module(device), name) for name in ("Stream", "device"))


class Bus:
    """Copies for one caller, from any thread."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._callers: dict[torch.device, torch.Stream] = {}
        self.follow(devices)

    def follow(self, devices: Iterable[torch.device] | None = None) -> None:
        """Is for the caller's thread, whose streams it notes: on these devices, or again on those that it knows."""
        for device in list(self._callers) if devices is None else devices:
            if has_streams(device):
                self._callers[device] = torch.accelerator.current_stream(device)

    @contextmanager
    def as_caller(self) -> Iterator[None]:
        """Makes this thread's kernels run in order with the caller's."""
        with ExitStack() as stack:
            for stream in self._callers.values():
                stack.enter_context(_running_on(stream))
            yield

    @contextmanager
    def copying(self, device: torch.device) -> Iterator[None]:
        """Copies in the block come after the caller's work so far, and are complete when it ends."""
        stream = _copy_stream(device)
        with _running_on(stream):
            stream.wait_stream(self._callers[device])
            try:
                yield
            finally:
                stream.synchronize()

    def read(self, view: torch.Tensor, out: Array) -> None:
        if not has_streams(view.device):
            out[...] = to_host_array(view)
            return
        for box in blocks_of(view, _BUFFER_BYTES):
            with _ring.buffer(view.device) as buffer:
                with self.copying(view.device):
                    staged = shaped_like(block := view[box.slices], buffer).copy_(block, non_blocking=True)
                out[box.slices] = to_host_array(staged)

    def write(self, view: torch.Tensor, values: torch.Tensor) -> None:
        """`values` are on the CPU, and have the view's shape and dtype."""
        if not has_streams(view.device):
            assign(view, values)
            return
        for box in blocks_of(view, _BUFFER_BYTES):
            with _ring.buffer(view.device) as buffer:
                staged = shaped_like(block := view[box.slices], buffer)
                to_host_array(staged)[...] = to_host_array(values)[box.slices]
                with self.copying(view.device):
                    assign(block, staged, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    with torch.get_device_module(device).device(device):
        return torch.Stream(device)


@contextmanager
def _running_on(stream: torch.Stream) -> Iterator[None]:
    """A new thread's device is 0, and selecting that again would make a CUDA context there. The guard avoids that."""
    with torch.get_device_module(stream.device).device(stream.device):
        before = torch.accelerator.current_stream(stream.device)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


class _Ring:
    """A few pinned buffers, made when they are first needed and then kept."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._turns = threading.Semaphore(_BUFFERS)

    @contextmanager
    def buffer(self, device: torch.device) -> Iterator[torch.Tensor]:
        with self._turns:
            buffer = self._take(device)
            try:
                yield buffer
            finally:
                self._free.append(buffer)

    def _take(self, device: torch.device) -> torch.Tensor:
        with suppress(IndexError):
            return self._free.pop()
        with torch.get_device_module(device).device(device):
            return host_bytes(_BUFFER_BYTES, pinned=True)


_ring = _Ring()
