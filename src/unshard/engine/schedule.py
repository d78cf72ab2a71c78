"""Running the plans of many regions on threads, a batch of blocks at a time.

A thread takes the next batch only when it is done with its last, so the budget's threads bound the memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from unshard.catalog import Box, Tensor
from unshard.engine.execute import Reader
from unshard.engine.plan import Plan, batched, blocks
from unshard.engine.prefetch import with_prefetch
from unshard.engine.progress import Meter
from unshard.storage.threads import run

T = TypeVar("T")


def for_each_batch(
    reader: Reader, regions: Iterable[tuple[T, Tensor, Box]], work: Callable[[Sequence[tuple[Plan, T]]], None]
) -> None:
    """Cuts tagged regions into blocks, and calls `work` on the reader's threads with each batch of their plans.

    Each plan comes with the tag of its region, and it is for `work` to run it.
    """
    regions, budget = list(regions), reader.budget
    meter = Meter(sum(box.size * tensor.dtype.itemsize for _, tensor, box in regions))
    plans = ((plan, tag) for tag, tensor, box in regions for plan in blocks(tensor, box, budget))

    def work_on(batch: list[tuple[Plan, T]]) -> None:
        with_prefetch(budget, batch, work)
        meter.advance(sum(plan.nbytes for plan, _ in batch))

    run(batched(plans, lambda job: job[0].nbytes, budget.block), work_on, reader.threads_for(meter.total, len(regions)))


def for_each_block(reader: Reader, regions: Iterable[tuple[T, Tensor, Box]], work: Callable[[Plan, T], None]) -> None:
    """Works like `for_each_batch`, but calls `work` with one plan and its tag at a time."""

    def work_on(batch: Sequence[tuple[Plan, T]]) -> None:
        for job in batch:
            work(*job)

    for_each_batch(reader, regions, work_on)
