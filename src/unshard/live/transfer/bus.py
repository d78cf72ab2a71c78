"""Every copy between the host and a device.

A stream belongs to a thread, and the engine's threads are not the caller's. So the copies run on a stream of our own,
which first waits for the caller's. A thread queues all copies of its batch, and then waits for one event, or leaves
that to the next user of its buffer. The host's side is always pinned memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy
import torch

from unshard.catalog import Array
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.operations.arithmetic import cast_numbers
from unshard.engine.plan import batched
from unshard.live.model.device import as_array, as_bytes, as_read, assign, blocks_of, has_streams, shaped_like
from unshard.live.transfer.pinned import Pinned, pinned

ALIGNMENT = 16  # of the tensors that share a buffer, so that each can be viewed in any dtype
SMALL = 256 << 10  # a copy or a message of its own would take such a tensor longer than its bytes do
_STAGED = 4 << 20


def aligned(size: int) -> int:
    """Rounds a size up to a multiple of `ALIGNMENT`."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class Copy(NamedTuple):
    target: torch.Tensor
    values: torch.Tensor
    name: str | None = None  # of the tensor, if the dtypes differ


def copy_all(copies: Sequence[Copy]) -> None:
    """Makes the copies on this thread's streams. A cast gives the bits and the refusals that it would on the host.

    Devices agree with the host on finite results, so only a cast with any other is made again there.
    """
    sums: dict[torch.device, list[tuple[Copy, torch.Tensor]]] = {}
    for copy in copies:
        assign(copy.target, copy.values)
        if copy.target.dtype != copy.values.dtype:
            sums.setdefault(copy.target.device, []).append((copy, copy.target.sum(dtype=torch.float32)))
    for casts in sums.values():
        totals = to_host(torch.stack([total for _, total in casts]))
        for ((target, values, name), _), is_finite in zip(casts, totals.isfinite().tolist(), strict=True):
            if not is_finite:
                result = torch.empty(target.shape, dtype=target.dtype, device="cpu")
                cast_on_host(str(name), values, to_host_array(result), target.dtype)
                Bus([target.device]).write(target, result)


def cast_on_host(name: str, values: torch.Tensor, out: Array, dtype: torch.dtype) -> None:
    cast_numbers(name, to_host_array(values).view(dtype_named(values.dtype).numpy), out, dtype_named(dtype))


def to_host(view: torch.Tensor) -> torch.Tensor:
    """Returns a view's values as a contiguous tensor on the CPU, after the work on this thread's stream."""
    if not has_streams(view.device):
        return as_read(view).to("cpu")
    result = torch.empty(view.shape, dtype=view.dtype, device="cpu")
    Bus([view.device]).read([(view, to_host_array(result))])
    return result


def to_host_array(view: torch.Tensor) -> Array:
    """Returns a view as an array in the raw dtype: the same memory where numpy can reach it, and else a copy."""
    array = as_array(view)
    array = as_array(to_host(view)) if array is None else array
    assert array is not None
    return array


class Upload(NamedTuple):
    """A tensor to fill, and where its values are in a pinned buffer."""

    target: torch.Tensor
    start: int
    dtype: torch.dtype  # in the buffer
    name: str | None = None  # as in `Copy`

    @property
    def end(self) -> int:
        return self.start + self.target.numel() * self.dtype.itemsize


class Bus:
    """Copies between the host and devices, from any thread, in order with the work of one calling thread."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._callers: dict[torch.device, torch.Stream] = {}
        self.follow(devices)

    @property
    def devices(self) -> list[torch.device]:
        return list(self._callers)

    def follow(self, devices: Iterable[torch.device] | None = None) -> None:
        """Records the current stream of each device, so that later copies wait for it. Call it on the caller's thread.

        Without `devices`, it records those that it knows again.
        """
        for device in self.devices if devices is None else devices:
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
    def copying(self, device: torch.device, ends: list[torch.Event] | None = None) -> Iterator[None]:
        """Queues the block's copies after the caller's work so far, and then waits for them or adds to `ends`."""
        stream = _copy_stream(device)
        with _running_on(stream):
            if self._callers[device] != stream:
                stream.wait_stream(self._callers[device])
            try:
                yield
            finally:
                (end := torch.Event(device)).record(stream)
                end.synchronize() if ends is None else ends.append(end)

    def finish(self) -> None:
        """Waits for all uploads."""
        for device in self._callers:
            with self.copying(device):
                pass

    def narrowed(self, casts: Sequence[tuple[torch.Tensor, torch.dtype, str]]) -> list[torch.Tensor]:
        """Casts views on their devices, and returns the results for `read` to take."""
        results: dict[int, torch.Tensor] = {}
        for device in {view.device for view, *_ in casts}:
            with self.copying(device, []):
                here = {place: cast for place, cast in enumerate(casts) if cast[0].device == device}
                results |= {place: view.new_empty(view.shape, dtype=dtype) for place, (view, dtype, _) in here.items()}
                copy_all([Copy(results[place], view, name) for place, (view, _, name) in here.items()])
        return [results[place] for place in range(len(casts))]

    def read(self, downloads: Sequence[tuple[torch.Tensor, Array]]) -> None:
        """Fills each array with a view's bits. A large one that is pinned gets them directly."""
        by_device: dict[torch.device, list[tuple[torch.Tensor, Array]]] = {}
        for view, out in downloads:
            if has_streams(view.device):
                by_device.setdefault(view.device, []).append((view, out))
            else:
                out[...] = to_host_array(view)
        for device, on_device in by_device.items():
            staged, ends = [], list[torch.Event]()
            with self.copying(device, ends):
                for view, out in on_device:
                    if view.nbytes > SMALL and (target := _if_pinned(out)) is not None:
                        target.copy_(as_bytes(as_read(view)), non_blocking=True)
                    else:
                        staged += [(view[box.slices], out[box.slices]) for box in blocks_of(view, _STAGED)]
            for batch in batched(staged, lambda download: download[0].nbytes, _STAGED):
                self._read_joined(batch, device)
            if not staged:  # those come later on the same stream
                ends[0].synchronize()

    def _read_joined(self, downloads: Sequence[tuple[torch.Tensor, Array]], device: torch.device) -> None:
        """Downloads several views in one copy, through a pinned buffer."""
        with pinned(size := sum(view.nbytes for view, _ in downloads), device) as buffer:
            with self.copying(device):
                segments = [as_bytes(as_read(view)) for view, _ in downloads]
                buffer.tensor[:size].copy_(torch.cat(segments) if len(segments) > 1 else segments[0], non_blocking=True)
            data, at = buffer.data, 0
            for _, out in downloads:
                out[...] = numpy.ndarray(out.shape, out.dtype, data, at)
                at += out.nbytes

    def upload(self, buffer: Pinned, uploads: Sequence[Upload]) -> None:
        """Queues one copy of the buffer to each device, from which the tensors take their values. `finish` waits."""
        for device in {upload.target.device for upload in uploads}:
            on_device = [upload for upload in uploads if upload.target.device == device]
            with self.copying(device, buffer.copies):
                (target, start, dtype, _), end = on_device[0], on_device[-1].end
                if len(on_device) == 1 and dtype == target.dtype:
                    assign(target, shaped_like(target, buffer.tensor[start:]), non_blocking=True)
                    continue
                joined = buffer.tensor[start:end].to(device, non_blocking=True)
                segments = (joined[u.start - start : u.end - start].view(u.dtype) for u in on_device)
                copy_all(
                    [Copy(u.target, p.view(u.target.shape), u.name) for u, p in zip(on_device, segments, strict=True)]
                )

    def write(self, view: torch.Tensor, values: torch.Tensor) -> None:
        """Copies values from the CPU, which have the view's shape and dtype, and waits for that."""
        if not has_streams(view.device):
            assign(view, values)
            return
        for box in blocks_of(view, _STAGED):
            with pinned((block := view[box.slices]).nbytes, view.device) as buffer:
                to_host_array(shaped_like(block, buffer.tensor))[...] = to_host_array(values)[box.slices]
                self.upload(buffer, [Upload(block, 0, block.dtype)])
        self.finish()


def _if_pinned(array: Array) -> torch.Tensor | None:
    """Returns an array's memory as a tensor of bytes, or None unless it is contiguous and pinned."""
    if not array.flags.c_contiguous:
        return None
    tensor = torch.from_numpy(array.reshape(-1).view("u1"))
    return tensor if tensor.is_pinned() else None


@cache
def _copy_stream(device: torch.device) -> torch.Stream:
    with torch.get_device_module(device).device(device):
        return torch.Stream(device)


@contextmanager
def _running_on(stream: torch.Stream) -> Iterator[None]:
    """Makes a stream this thread's current one.

    A new thread's device is 0, and selecting that again would make a CUDA context there. The guard avoids that.
    """
    with torch.get_device_module(stream.device).device(stream.device):
        before = torch.accelerator.current_stream(stream.device)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)
