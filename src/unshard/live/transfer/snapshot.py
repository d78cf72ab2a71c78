"""Copies of live tensors in host memory, which is used again and again: new memory costs several times the copy."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from unshard.catalog import Box
from unshard.engine.plan import batched
from unshard.live.model.device import blocks_of, has_streams, host_bytes
from unshard.live.model.local import Regions
from unshard.live.transfer.bus import Bus

_ALIGNMENT = 64
# torch rounds pinned memory up to a power of two and never frees it, so one buffer could take twice the snapshot.
_CHUNK = 64 << 20
_BLOCK = _CHUNK // 16  # the most that is lost at the end of a chunk


class Wanted(NamedTuple):
    """A view that a snapshot is to copy."""

    view: torch.Tensor
    dtype: torch.dtype  # of its copy, which may be narrower if it is on a device
    name: str = ""  # for a cast's refusal


class Snapshot(NamedTuple):
    """Room for a copy of each tensor. That of one on a device may be in several pieces."""

    wanted: Mapping[int, Wanted]
    copies: dict[int, Regions]
    bus: Bus

    def take(self, keys: Collection[int]) -> None:
        """Fills the copies of some tensors, from any thread."""
        pieces = [(self.wanted[key], box, copy) for key in sorted(keys) for box, copy in self.copies[key]]
        for wanted, _, copy in pieces:
            if not has_streams(wanted.view.device):
                copy.copy_(wanted.view)
        for device in self.bus.devices:
            on_device = (piece for piece in pieces if piece[0].view.device == device)
            with self.bus.copying(device):
                for batch in batched(on_device, lambda piece: piece[2].nbytes, _CHUNK // 2):
                    casts = [(w.view[box.slices], w.dtype, w.name) for w, box, _ in batch if w.dtype != w.view.dtype]
                    narrowed = iter(self.bus.narrowed(casts))
                    for (view, dtype, _), box, copy in batch:
                        copy.copy_(view[box.slices] if dtype == view.dtype else next(narrowed), non_blocking=True)


class SnapshotBuffer:
    """The host memory that all snapshots reuse: pinned for tensors on devices, and pageable for the others."""

    def __init__(self) -> None:
        self._pageable = host_bytes(0, pinned=False)
        self._chunks: list[torch.Tensor] = []

    def reserve(self, wanted: Mapping[int, Wanted], bus: Bus) -> Snapshot:
        """Returns a snapshot with room for the views, not yet filled. It stays valid until the next call."""
        on_devices = {key: item for key, item in wanted.items() if has_streams(item.view.device)}
        on_host = {key: item.view for key, item in wanted.items() if key not in on_devices}
        return Snapshot(wanted, self._in_pinned(on_devices) | self._in_pageable(on_host), bus)

    def _in_pageable(self, views: Mapping[int, torch.Tensor]) -> dict[int, Regions]:
        if len(self._pageable) < (size := sum(_room_for(view.nbytes) for view in views.values())):
            self._pageable = host_bytes(0, pinned=False)  # so that there are never two
            self._pageable = host_bytes(size, pinned=False)
        copies, at = {}, 0
        for key, view in views.items():
            copies[key] = [_region(self._pageable[at:], Box.whole(tuple(view.shape)), view.dtype)]
            at += _room_for(view.nbytes)
        return copies

    def _in_pinned(self, wanted: Mapping[int, Wanted]) -> dict[int, Regions]:
        copies: dict[int, Regions] = {key: [] for key in wanted}
        number, at = 0, 0
        for key, (view, dtype, _) in wanted.items():
            for box in blocks_of(view, _BLOCK):
                if at + (room := _room_for(box.size * dtype.itemsize)) > _CHUNK:
                    number, at = number + 1, 0
                if number == len(self._chunks):
                    with torch.get_device_module(view.device).device(view.device):
                        self._chunks.append(host_bytes(_CHUNK, pinned=True))
                copies[key].append(_region(self._chunks[number][at:], box, dtype))
                at += room
        return copies


def _region(memory: torch.Tensor, box: Box, dtype: torch.dtype) -> tuple[Box, torch.Tensor]:
    return box, memory[: box.size * dtype.itemsize].view(dtype).view(box.shape)


def _room_for(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
