"""How far the engine has come, for whoever watches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Watcher = Callable[[int, int], None]  # takes the bytes done, and of how many
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched(watcher: Watcher | None) -> Iterator[None]:
    """Reports the progress of the engine's work inside the `with` block to `watcher`, or to nobody for None."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class Meter:
    """Counts finished bytes for the current watcher. Make it on the watched thread, and advance it from any."""

    def __init__(self, total: int) -> None:
        self.total, self._watcher = total, _watcher.get()
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, nbytes: int) -> None:
        if self._watcher:
            with self._lock:
                self._done += nbytes
                self._watcher(self._done, self.total)
