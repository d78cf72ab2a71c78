"""Threads that share one queue of work, and stop together."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from unshard.catalog import Box, Tensor
from unshard.engine.reader import Reader

T = TypeVar("T")
Progress = Callable[[int, int], None]  # bytes done, of how many


class Meter:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self.total, self._progress = total, progress
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, nbytes: int) -> None:
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self.total)


def run(jobs: Iterable[T], work: Callable[[T], None], threads: int, abort: Callable[[], None] | None = None) -> None:
    """Returns or raises only when every thread has stopped, so the caller can clean up safely.

    Jobs are drawn one at a time, in order. `abort` wakes any that wait for each other.
    """
    queue, lock = iter(jobs), threading.Lock()
    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        failures.append(error)
        if abort:
            abort()

    def drain() -> None:
        try:
            while not failures:
                with lock:
                    batch = list(islice(queue, 1))
                if not batch:
                    return
                work(batch[0])
        except BaseException as error:
            fail(error)

    helpers: list[threading.Thread] = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=drain, name="unshard")
            try:
                helper.start()
            except RuntimeError:  # none can be started while the interpreter exits
                break
            helpers.append(helper)
        drain()
    except BaseException as error:
        fail(error)
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as error:  # Ctrl-C
                fail(error)
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])


def for_each_block(
    reader: Reader,
    regions: Iterable[tuple[T, Tensor, Box]],
    work: Callable[[T, Tensor, Box], None],
    progress: Progress | None = None,
) -> None:
    """Calls `work` on the reader's threads, for each block of each region. Small regions share a turn."""
    regions = list(regions)
    meter = Meter(sum(box.size * tensor.dtype.itemsize for _, tensor, box in regions), progress)

    def batches() -> Iterator[tuple[list[tuple[T, Tensor, Box]], int]]:
        batch, size = [], 0
        for tag, tensor, region in regions:
            for box in region.blocks(reader.block_elements(tensor)):
                batch.append((tag, tensor, box))
                size += box.size * tensor.dtype.itemsize
                if 2 * size >= reader.budget.block:
                    yield batch, size
                    batch, size = [], 0
        yield batch, size

    def work_on(job: tuple[list[tuple[T, Tensor, Box]], int]) -> None:
        for block in job[0]:
            work(*block)
        meter.advance(job[1])

    run(batches(), work_on, reader.budget.threads if meter.total > reader.budget.block else 1)
