"""Filling memory: an array of this process, or tensors on any ranks."""

from collections.abc import Iterable

from unshard.catalog import Array, Box, Held, Piece, Region, Tensor
from unshard.engine.execute import Memory, Reader
from unshard.engine.plan import Plan
from unshard.engine.schedule import for_each_block


def read_array(reader: Reader, tensor: Tensor, region: Box, out: Array) -> None:
    """Reads a region of any size into `out`, block by block on the reader's threads."""

    def read(plan: Plan, _: None) -> None:
        reader.run(plan, out[plan.box.within(region).slices])

    for_each_block(reader, [(None, tensor, region)], read)


def copy_into(reader: Reader, memory: Memory, copies: Iterable[tuple[Tensor, Iterable[Piece]]]) -> None:
    """Copies each tensor's values into its targets, which are pieces in `memory`.

    The targets need not cover the tensor. Those with the same box are replicas, and their block is read once.
    """
    regions = []
    for tensor, targets in copies:
        replicas: dict[Box, list[Held]] = {}
        for box, held in targets:
            assert isinstance(held, Held) and not held.corner
            replicas.setdefault(box, []).append(held)
        regions += [((box, holders, memory.lend(holders[0])), tensor, box) for box, holders in replicas.items()]

    def copy(plan: Plan, target: tuple[Box, list[Held], "Array | None"]) -> None:
        place, holders, lent = target
        inner = plan.box.within(place)
        if lent is not None:
            data, holders = reader.run(plan, lent[inner.slices]), holders[1:]
        else:
            existing = reader.in_place(plan)
            data = reader.run(plan) if existing is None else existing
        for held in holders:
            memory.write(held, inner, data)

    for_each_block(reader, regions, copy)


def read_through(reader: Reader, regions: Iterable[Region]) -> None:
    """Reads the regions only for what that checks, such as whether replicas agree."""

    def read(plan: Plan, _: None) -> None:
        reader.run(plan)

    for_each_block(reader, [(None, *region) for region in regions], read)
