"""Checksums by which replicas are compared where they are, without being moved.

On the CPU that is CRC32. A device computes a fingerprint: the sum, modulo 2**64, of its 32-bit words times fixed random
numbers, for each row of words. Rows that differ anywhere have equal sums with a chance of at most 2**-32. Only the sums
go to the host, eight bytes for a row of 256 KiB.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy
import torch
from zlib_ng.zlib_ng import crc32

from unshard.live.model.device import as_bytes, as_read, blocks_of
from unshard.live.transfer.bus import Bus, to_host, to_host_array

TINY = 64  # up to this many bytes, such as a step count's, a fingerprint is the CRC32
_CRC_BLOCK = 4 << 20
_FINGERPRINT_BLOCK = 16 << 20  # its products take twice as much of the device's memory
_ROW = 1 << 16


def checksum(view: torch.Tensor) -> int:
    """Returns the CRC32 of the elements in row-major order, with one block on the host at a time."""
    if view.device.type == "cpu" and view.is_contiguous():
        return crc32(as_bytes(as_read(view)).numpy())
    crc = 0
    for box in blocks_of(view, _CRC_BLOCK):
        crc = crc32(as_bytes(to_host(view[box.slices])).numpy(), crc)
    return crc


def fingerprints(views: Iterable[tuple[int, torch.Tensor]]) -> dict[int, int]:
    """Returns a fingerprint of each view, by its key.

    The results do not depend on the device. Call it on the thread whose streams compute the views. It waits for each
    device once.
    """
    sums: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    by_key = {}
    for key, view in views:
        by_key[key] = 0
        blocks = (view[box.slices] for box in blocks_of(view, _FINGERPRINT_BLOCK))
        of_view = [as_read(view)] if view.nbytes <= TINY else [chunk for block in blocks for chunk in _row_sums(block)]
        sums.setdefault(view.device, []).extend((key, as_bytes(chunk)) for chunk in of_view)
    for chunks in sums.values():
        values, at = to_host_array(torch.cat([chunk for _, chunk in chunks])), 0
        for key, chunk in chunks:
            by_key[key] = crc32(values[at : at + len(chunk)].tobytes(), by_key[key])
            at += len(chunk)
    return by_key


def _row_sums(block: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields, for each row of a block's 32-bit words, their sum weighted by the fixed factors."""
    data = as_bytes(as_read(block))
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(4)])[: len(data) + -len(data) % 4]
    words = data.view(torch.int32)
    factors, rest = _factors(block.device), len(words) % _ROW
    if len(words) > rest:
        yield (words[: len(words) - rest].view(-1, _ROW) * factors).sum(1)
    if rest:
        yield (words[-rest:] * factors[:rest]).sum(0, keepdim=True)


@cache
def _factors(device: torch.device) -> torch.Tensor:
    """Returns the fixed random factors for one row, on the device."""
    values = torch.from_numpy(numpy.random.PCG64(0).random_raw(_ROW).view("int64"))
    with torch.inference_mode(False):
        factors = torch.empty_like(values, device=device)
    Bus([device]).write(factors, values)
    return factors
