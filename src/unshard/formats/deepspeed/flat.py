"""Cutting parameters out of flat buffers that ranks have partitioned.

Each buffer is described once, as its partitions end to end. Under ZeRO-3 every parameter has a share in every
partition, so there it is one operation over the buffer: as pieces, the description would grow with ranks times
parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from unshard.catalog import Box, Move, Place, Region, Shape, Tensor
from unshard.catalog.operations.arithmetic import cast
from unshard.catalog.operations.moves import concatenated, unflattened
from unshard.engine import Budget, Reader
from unshard.errors import DamageError

Sizes = Mapping[str, int]  # the parameters of a buffer, in order
_SAMPLE = 1 << 16


class Misfit(DamageError):
    """The partitions are not as long as their parameters need."""


def _misfit(sizes: Sizes, partitions: Sequence[Tensor], needed: int) -> Misfit:
    held = sum(prod(partition.shape) for partition in partitions)
    return Misfit(
        f"The ZeRO partitions that begin with {next(iter(sizes), None)!r} hold {held:,} elements on "
        f"{len(partitions):,} ranks, and should hold {needed:,}. The files come from different checkpoints; "
        "keep only one's in the folder."
    )


def cut_joined(partitions: Sequence[Tensor], sizes: Sizes, gaps: Sequence[int] | None = None) -> dict[str, Tensor]:
    """Cuts the flat parameters out of the partitions of ZeRO-1 or 2.

    There the parameters lie end to end, each followed by its gap, and the ranks divide the whole.
    """
    gaps = gaps or [0] * len(sizes)
    needed = sum(sizes.values()) + sum(gaps)
    # The buffer is padded to a multiple of twice the ranks. Releases differ in how much of that they save.
    padding = sum(prod(partition.shape) for partition in partitions) - needed
    if not 0 <= padding < 2 * len(partitions) or any(len(partition.shape) != 1 for partition in partitions):
        raise _misfit(sizes, partitions, needed)
    whole, start, parameters = concatenated(partitions), 0, {}
    for (name, size), gap in zip(sizes.items(), gaps, strict=True):
        parameters[name] = unflattened(whole, start, (size,))
        start += size + gap
    return parameters


def cut_dealt(partitions: Sequence[Tensor], sizes: Sizes) -> dict[str, Tensor]:
    """Cuts the flat parameters out of the partitions of ZeRO-3.

    There the ranks divide each parameter, and a partition is one rank's shares end to end.
    """
    shares = [-(-size // len(partitions)) for size in sizes.values()]
    length = sum(shares)
    if any(partition.shape != (length,) for partition in partitions):
        raise _misfit(sizes, partitions, length * len(partitions))
    whole, start, parameters = concatenated(partitions), 0, {}
    for (name, size), share in zip(sizes.items(), shares, strict=True):
        parameters[name] = Tensor.of((size,), whole.dtype, _Shares((whole,), start, share, length))
        start += share
    return parameters


@dataclass(eq=False)
class _Shares(Move):
    """Runs of `share` elements, the first at `start` and each `stride` after the one before."""

    start: int
    share: int
    stride: int

    def placed(self, box: Box, target: Place) -> Iterator[tuple[Region, Place]]:
        (at,), (end,) = box.offset, box.end
        while at < end:
            rank, within = divmod(at, self.share)
            length = min(self.share - within, end - at)
            run = Box((rank * self.stride + self.start + within,), (length,))
            yield Region(self.inputs[0], run), target.part(Box((at - box.offset[0],), (length,)))
            at += length


def shaped(name: str, tensor: Tensor, shape: Shape) -> Tensor:
    """Returns a flat tensor in its parameter's shape, and refuses one of another size."""
    if prod(tensor.shape) != prod(shape):
        raise DamageError(f"{name!r} has the shape {list(shape)}, but is stored as {tensor}. Its files do not agree.")
    return tensor if tensor.shape == shape else unflattened(tensor, 0, shape)


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Says whether a flat master is the one that a module's weight was rounded from, judged by their first elements."""
    if master.shape != (weight.box.size,) or not weight.box.size:
        return False
    box = next(weight.box.blocks(_SAMPLE))
    reader = Reader(Budget.of())
    rounded = reader.read(cast("", master, weight.dtype), Box.whole((box.size,)))
    return bool((rounded == reader.read(weight, box).reshape(-1)).all())
