"""Filling memory: an array of this process, or tensors on any ranks."""

from collections.abc import Iterable

from unshard.catalog import Array, Box, Held, Piece, Region, Tensor
from unshard.engine.read import Memory, Reader
from unshard.engine.workers import for_each_block


def read_array(reader: Reader, tensor: Tensor, region: Box, out: Array) -> None:
    """Works like `Reader.read`, for a region of any size."""

    def read(_: None, tensor: Tensor, box: Box) -> None:
        reader.read(tensor, box, out[box.within(region).slices])

    for_each_block(reader, [(None, tensor, region)], read)


def copy_into(reader: Reader, memory: Memory, copies: Iterable[tuple[Tensor, Iterable[Piece]]]) -> None:
    """Gives each tensor's values to its targets, which are pieces in `memory`.

    The targets need not cover the tensor. Those with the same box are replicas, and their block is read once.
    """
    regions = []
    for tensor, targets in copies:
        replicas: dict[Box, list[Held]] = {}
        for box, held in targets:
            assert isinstance(held, Held) and not held.corner
            replicas.setdefault(box, []).append(held)
        regions += [((box, holders, memory.lend(holders[0])), tensor, box) for box, holders in replicas.items()]

    def copy(target: tuple[Box, list[Held], "Array | None"], tensor: Tensor, box: Box) -> None:
        place, holders, own = target
        inner = box.within(place)
        if own is not None:
            data, holders = reader.read(tensor, box, own[inner.slices]), holders[1:]
        else:
            borrowed = reader.borrow(tensor, box)
            data = reader.read(tensor, box) if borrowed is None else borrowed
        for held in holders:
            memory.write(held, inner, data)

    for_each_block(reader, regions, copy)


def read_through(reader: Reader, regions: Iterable[Region]) -> None:
    """Reads the regions only for what that checks, such as whether replicas agree."""

    def read(_: None, tensor: Tensor, box: Box) -> None:
        reader.read(tensor, box)

    for_each_block(reader, [(None, *region) for region in regions], read)
