"""Threads for waits that may never end, so that the caller can give up on one and the process can still exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """A pool of daemons that grows so that no work waits. The standard library's is joined at exit, and has a limit."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` on a thread, and returns its future. Whoever gives up on it may set the future's exception."""
        future: Future[T] = Future()
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._work_on, name="unshard-link", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._queue.put((work, future))
        return future

    def close(self) -> None:
        """Tells each thread to end once its work is done, without waiting for that."""
        for _ in self._threads:
            self._queue.put(None)

    def _work_on(self) -> None:
        while self._do(self._queue.get()):
            pass

    def _do(self, task: tuple[Callable[[], T], Future[T]] | None) -> bool:
        """Runs a task and sets its future. Returns False for None, which ends the thread."""
        if task is None:
            return False
        work, future = task
        with suppress(InvalidStateError):
            try:
                try:
                    result = work()
                finally:
                    self._idle.release()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True
