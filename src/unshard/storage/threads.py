"""Threads that share one queue of work, and stop together."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from unshard.errors import StorageError

T = TypeVar("T")
U = TypeVar("U")
_REQUESTS = 16


def run(jobs: Iterable[T], work: Callable[[T], object], threads: int, abort: Callable[[], None] | None = None) -> None:
    """Calls `work` for each job on up to `threads` threads, and raises the first failure.

    It returns or raises only when every thread has stopped, so the caller can clean up safely. Jobs are drawn one at a
    time, in order. `abort` is called at a failure, to wake any threads that wait for each other.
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


def at_once(requests: Sequence[T], make: Callable[[T], U]) -> list[U]:
    """Works like `map` on several threads, for work that mostly waits for a store."""
    results: dict[int, U] = {}
    run(enumerate(requests), lambda job: results.setdefault(job[0], make(job[1])), min(len(requests), _REQUESTS))
    return [results[index] for index in range(len(requests))]


class UploadMemory:
    """The memory that uploads share for bytes that are not yet sent."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._closed = False
        self._changed = threading.Condition()

    def take(self, size: int) -> None:
        """Waits until `size` bytes are free, and takes them."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= size)
            if self._closed:
                raise StorageError("The upload was stopped.")
            self._free -= size

    def release(self, size: int) -> None:
        with self._changed:
            self._free += size
            self._changed.notify_all()

    def close(self) -> None:
        """Makes every waiting or later `take` fail."""
        self._closed = True
        self.release(0)
