"""The event loop on which the S3 driver runs.

It is not fsspec's, because a background save goes on while the interpreter exits. Thread pools take no work by then,
and the driver uses its loop's pool to look up names and to read what it uploads.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class _LastingPool(ThreadPoolExecutor):
    """A thread pool that does the work on the caller's thread once the interpreter is exiting."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError:
            future: Future[T] = Future()
            future.set_result(work(*args, **kwargs))
            return future


def event_loop() -> asyncio.AbstractEventLoop:
    """Returns this process's event loop, which is started on a daemon thread at the first call."""
    return _started(os.getpid())  # a forked child has none of its parent's threads


@cache
def _started(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_LastingPool())
    threading.Thread(target=loop.run_forever, name="unshard-s3", daemon=True).start()
    return loop
