"""Copies of live tensors in host memory, which is used again and again: new memory costs several times the copy."""

from collections.abc import Mapping

import torch

from unshard.catalog import Box
from unshard.live.model.device import Bus, blocks_of, has_streams, host_bytes, shaped_like
from unshard.live.model.local import Regions

_ALIGNMENT = 64
# torch rounds pinned memory up to a power of two and never frees it, so one buffer could take twice the snapshot.
_CHUNK = 64 << 20
_BLOCK = _CHUNK // 16  # the most that is lost at the end of a chunk


class SnapshotBuffer:
    def __init__(self) -> None:
        self._pageable = host_bytes(0, pinned=False)
        self._chunks: list[torch.Tensor] = []

    def copy(self, views: Mapping[int, torch.Tensor], bus: Bus) -> dict[int, Regions]:
        """Returns copies that stay valid until the next call. That of a tensor on a device may be in several parts."""
        on_devices = {key: view for key, view in views.items() if has_streams(view.device)}
        others = {key: view for key, view in views.items() if key not in on_devices}
        return self._copy_to_pinned(on_devices, bus) | self._copy_to_pageable(others)

    def _copy_to_pageable(self, views: Mapping[int, torch.Tensor]) -> dict[int, Regions]:
        if len(self._pageable) < (size := sum(map(_room_for, views.values()))):
            self._pageable = host_bytes(0, pinned=False)  # so that there are never two
            self._pageable = host_bytes(size, pinned=False)
        copies, at = {}, 0
        for key, view in views.items():
            copies[key] = [(Box.whole(tuple(view.shape)), shaped_like(view, self._pageable[at:]).copy_(view))]
            at += _room_for(view)
        return copies

    def _copy_to_pinned(self, views: Mapping[int, torch.Tensor], bus: Bus) -> dict[int, Regions]:
        copies: dict[int, Regions] = {key: [] for key in views}
        number, at = 0, 0
        for device in {view.device for view in views.values()}:
            with bus.copying(device):
                for key, view in views.items():
                    for box in blocks_of(view, _BLOCK) if view.device == device else ():
                        if at + _room_for(block := view[box.slices]) > _CHUNK:
                            number, at = number + 1, 0
                        if number == len(self._chunks):
                            self._chunks.append(host_bytes(_CHUNK, pinned=True))
                        memory = shaped_like(block, self._chunks[number][at:])
                        copies[key].append((box, memory.copy_(block, non_blocking=True)))
                        at += _room_for(block)
        return copies


def _room_for(view: torch.Tensor) -> int:
    return -(-view.numel() * view.element_size() // _ALIGNMENT) * _ALIGNMENT
