"""A generator whose items a thread makes one batch ahead, and which can be dropped at any point.

The thread does all the talking to other ranks. So they hear how it ended, whatever the consumer does or fails to do.
"""

import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from unshard.errors import UnshardError
from unshard.messages import emit_notices, held_notices

T = TypeVar("T")


class Ahead(Generic[T]):
    """Hands batches of items from the thread that makes them to a generator."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._offered: list[T] = []
        self._notices: list[str] = []
        self._error: BaseException | None = None
        self._is_stopped = self._is_done = self._is_awaited = False

    def start(self, make: Callable[[], list[T]]) -> Generator[T, None, None]:
        """Runs `make` on a new thread, and returns the generator of its items.

        `make` passes them to `offer`. Those that it returns come last, once all is well.
        """
        self._thread = threading.Thread(target=self._produce, args=(make,), name="unshard-stream", daemon=True)
        self._thread.start()
        items = self._consume()
        next(items)  # a generator that was never started would not run its `finally`
        return items

    def offer(self, items: list[T], seconds: float | None = None) -> bool:
        """Hands items to the consumer, waits until they are taken, and returns whether more are wanted.

        After `seconds` it raises `TimeoutError`.
        """
        with self._changed:
            self._offered = [] if self._is_stopped else items
            self._changed.notify_all()
            is_answered = self._changed.wait_for(lambda: self._is_stopped or not self._offered, seconds)
            self._offered = []
            if not is_answered:
                raise TimeoutError
            return not self._is_stopped

    def wait_for_demand(self, seconds: float | None = None) -> bool:
        """Waits until the consumer asks for an item, and returns False if it has stopped instead.

        The consumer then goes on waiting until the next offer.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_stopped or self._is_awaited, seconds):
                raise TimeoutError
            return not self._is_stopped

    def stop(self, reason: UnshardError | None = None) -> None:
        """Stops the thread and waits for its end. `reason` is raised if the consumer asks for what was not made."""
        with self._changed:
            if not self._is_done:
                self._is_stopped, self._offered, self._error = True, [], reason
                self._changed.notify_all()
        # The garbage collector may close the generator on a thread that is waited for, or when all are gone.
        if not threading.current_thread().name.startswith("unshard") and not sys.is_finalizing():
            self._thread.join()

    def _produce(self, make: Callable[[], list[T]]) -> None:
        last, error = [], None
        with held_notices() as notices:
            try:
                last = make()
            except BaseException as failure:
                error = failure
        with self._changed:
            self._offered = [] if self._is_stopped else last
            self._notices, self._error, self._is_done = notices, error or self._error, True
            self._changed.notify_all()

    def _consume(self) -> Generator[Any, None, None]:
        try:
            yield None
            while items := self._take():
                while items:
                    yield items.pop(0)
        finally:
            self.stop()
            self._offered, self._error = [], None  # the team keeps this object until its next call

    def _take(self) -> list[T]:
        """Waits for the next items. At the end it returns none, or raises the thread's error."""
        with self._changed:
            self._is_awaited = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_done or self._offered)
            self._is_awaited = False
            items, notices, self._offered, self._notices = self._offered, self._notices, [], []
            self._changed.notify_all()
        emit_notices(notices)
        if not items and self._error:
            raise self._error
        return items
