"""Fetching ranges of remote files before they are asked for, so that one round trip serves many reads."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from unshard.storage.buffers import mapped
from unshard.storage.threads import at_once

_WIDEST_GAP = 1 << 20  # about what a connection carries while a request is on its way
_FREE_WASTE = 32 << 10
_KEPT_BYTES = 16 << 20


class Fetchable(Protocol):
    def read_into(self, start: int, buffer: memoryview) -> None: ...


class Range(NamedTuple):
    file: Fetchable
    start: int
    end: int


_Fetched = dict[Fetchable, list[tuple[int, memoryview]]]  # each file's, in order
_held: ContextVar[_Fetched | None] = ContextVar("held", default=None)


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Joins ranges into fewer. It closes the narrowest gaps first, until that has added an eighth to the bytes."""
    runs: list[Range] = []
    for file, start, end in sorted(ranges, key=lambda wanted: (id(wanted.file), wanted.start)):
        if runs and runs[-1].file is file and start <= runs[-1].end:
            runs[-1] = Range(file, runs[-1].start, max(end, runs[-1].end))
        else:
            runs.append(Range(file, start, end))
    spare = max(sum(run.end - run.start for run in runs) // 8, _FREE_WASTE)
    gaps = [(b.start - a.end, index) for index, (a, b) in enumerate(pairwise(runs), 1) if a.file is b.file]
    closed = {index for gap, index in sorted(gaps) if gap <= _WIDEST_GAP and (spare := spare - gap) >= 0}
    result: list[Range] = []
    for index, run in enumerate(runs):
        result.append(run._replace(start=result.pop().start) if index in closed else run)
    return result


@contextmanager
def holding(ranges: Iterable[Range]) -> Iterator[None]:
    """Fetches the ranges side by side. Inside, this thread's reads within them are served from memory."""
    runs = merged(ranges)
    edges = [0, *accumulate(run.end - run.start for run in runs)]
    buffer = memoryview(mapped(edges[-1]))
    fetches = [(run, buffer[start:end]) for run, (start, end) in zip(runs, pairwise(edges), strict=True)]
    at_once(fetches, lambda fetch: fetch[0].file.read_into(fetch[0].start, fetch[1]))
    fetched: _Fetched = {}
    for run, data in fetches:
        fetched.setdefault(run.file, []).append((run.start, data))
    token = _held.set(fetched)
    try:
        yield
    finally:
        _held.reset(token)


def held(file: Fetchable, start: int, size: int) -> memoryview | None:
    """Returns these bytes if an enclosing `holding` has fetched them, and otherwise None."""
    runs = (_held.get() or {}).get(file, [])
    index = bisect_right(runs, start, key=lambda run: run[0])
    return _within(*runs[index - 1], start, size) if index else None


class RecentRanges:
    """The metadata that was fetched last: a few ranges for each file, and a few megabytes in all."""

    def __init__(self) -> None:
        self._files: _Fetched = {}
        self._size = 0
        self._lock = threading.Lock()

    def get(self, file: Fetchable, start: int, size: int) -> memoryview | None:
        hits = (_within(at, data, start, size) for at, data in self._files.get(file, []))
        return next((data for data in hits if data is not None), None)

    def put(self, file: Fetchable, start: int, data: memoryview) -> None:
        with self._lock:
            self._keep(file, [(start, data), *self._files.get(file, [])[:7]])
            while self._size > _KEPT_BYTES:
                self._keep(next(iter(self._files)), [])

    def _keep(self, file: Fetchable, runs: list[tuple[int, memoryview]]) -> None:
        self._size += sum(len(data) for _, data in runs) - sum(len(data) for _, data in self._files.pop(file, []))
        if runs:
            self._files[file] = runs


def _within(at: int, data: memoryview, start: int, size: int) -> memoryview | None:
    """Returns `size` bytes from `start`, if `data`, which begins at `at`, has them all. Otherwise None."""
    return data[start - at : start - at + size] if at <= start and start + size <= at + len(data) else None
