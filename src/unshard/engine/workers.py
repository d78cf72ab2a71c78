"""Working through regions of tensors, block by block, on threads."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from unshard.catalog import Box, Tensor
from unshard.engine import plan
from unshard.engine.progress import Meter
from unshard.engine.read import Reader
from unshard.storage.threads import run

T = TypeVar("T")


def for_each_block(
    reader: Reader,
    regions: Iterable[tuple[T, Tensor, Box]],
    work: Callable[[T, Tensor, Box], None],
) -> None:
    """Calls `work` on the reader's threads, for each block of each region. Small regions share a turn."""
    regions = list(regions)
    meter = Meter(sum(box.size * tensor.dtype.itemsize for _, tensor, box in regions))

    def batches() -> Iterator[tuple[list[tuple[T, Tensor, Box]], int]]:
        batch, size = [], 0
        for tag, tensor, region in regions:
            for box in plan.blocks(tensor, region, reader.budget):
                batch.append((tag, tensor, box))
                size += box.size * tensor.dtype.itemsize
                if 2 * size >= reader.budget.block:
                    yield batch, size
                    batch, size = [], 0
        yield batch, size

    def work_on(batch: tuple[list[tuple[T, Tensor, Box]], int]) -> None:
        reader.visit(batch[0], work)
        meter.advance(batch[1])

    run(batches(), work_on, reader.threads_for(meter.total, len(regions)))
