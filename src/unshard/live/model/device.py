"""torch's memory as the engine sees it, and what kind of device a tensor is on."""

from collections.abc import Iterator
from functools import cache

import torch

from unshard.catalog import Array, Box
from unshard.catalog.dtypes import dtype_named
from unshard.errors import UsageError

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def usable_device(device: torch.device | str) -> torch.device:
    """Checks a caller's `device=`, and returns it with its index, which another thread would not know."""
    try:
        resolved = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} cannot be used: {str(error).splitlines()[0][:200]}") from error
    if resolved.type == "meta":
        raise UsageError("device='meta' has no memory to hold values. Give a real device.")
    return resolved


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
    """Cuts a tensor's shape into boxes of about `nbytes` at most."""
    return Box.whole(tuple(view.shape)).blocks(nbytes // view.element_size())


def host_bytes(size: int, *, pinned: bool) -> torch.Tensor:
    """Allocates uninitialised bytes on the CPU."""
    with torch.inference_mode(False):  # it outlives the call
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def shaped_like(view: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Views the first bytes of `memory` as a tensor with the shape and dtype of `view`."""
    return memory[: view.numel() * view.element_size()].view(view.dtype).view(view.shape)


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return tensor.to(device)


def assign(view: torch.Tensor, values: torch.Tensor, *, non_blocking: bool = False) -> None:
    """Writes in place, wherever each side is, on this thread's stream. `values` may be broadcast and cast."""
    with torch.inference_mode(view.is_inference()), torch.no_grad():
        view.copy_(values, non_blocking=non_blocking)


@cache
def has_streams(device: torch.device) -> bool:
    """Says whether a device is an accelerator of CUDA's kind. With any other, torch's plain copies are used."""
    if device.type in ("cpu", "meta") or getattr(torch.accelerator.current_accelerator(), "type", None) != device.type:
        return False
    return all(hasattr(torch.get_device_module(device), name) for name in ("Stream", "device"))
