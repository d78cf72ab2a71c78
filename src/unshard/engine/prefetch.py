"""Fetching the remote bytes that some plans will need together, before they are read.

This only saves round trips. Whatever it misses or leaves out is still read when it is needed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from unshard.catalog import Deferred, Held, PieceSource, Stored
from unshard.catalog.box import reach
from unshard.engine.budget import Budget
from unshard.engine.plan import Plan, Transfer
from unshard.engine.strided import start_of
from unshard.errors import DamageError
from unshard.storage.remote.ranges import Range, holding
from unshard.storage.threads import at_once

T = TypeVar("T")
_SLACK = 32 << 10  # fetching this much in vain costs less than another request


def with_prefetch(
    budget: Budget, jobs: Sequence[tuple[Plan, T]], work: Callable[[Sequence[tuple[Plan, T]]], None]
) -> None:
    """Calls `work` on groups of the jobs, each after fetching its remote bytes, which take about two blocks."""
    if not budget.remote:
        return work(jobs)
    most = 2 * budget.block + budget.block // 4
    needs = [list(filter(_is_remote, plan.transfers())) for plan, _ in jobs]
    large = {id(need.source): need.source for job_needs in needs for need in job_needs if _must_locate(need)}
    at_once(list(large.values()), _locate)

    def finish(group: Sequence[tuple[Plan, T]], ranges: list[Range]) -> None:
        with holding(ranges):
            work(group)

    if sum(map(len, needs)) == 1 and (large or isinstance(next(filter(None, needs))[0].source, Stored)):
        return finish(jobs, [])  # a single request can go straight to where its bytes belong
    first = size = 0
    ranges: list[Range] = []
    for index, job_needs in enumerate(needs):
        job_ranges, job_size = _ranges(job_needs, most)
        if size + job_size > most:
            finish(jobs[first:index], ranges)
            first, ranges, size = index, [], 0
        ranges += job_ranges
        size += job_size
    return finish(jobs[first:], ranges)


def _is_remote(read: Transfer) -> bool:
    source = read.source
    return (
        not isinstance(source, Held) and (source.span if isinstance(source, Stored) else source.around).file.is_remote
    )


def _must_locate(need: Transfer) -> bool:
    """Says whether a deferred source must be located before it is fetched.

    One that is little larger than what is needed of it is fetched whole instead, and located in those bytes.
    """
    return isinstance(need.source, Deferred) and need.source.around.size > need.nbytes + need.nbytes // 8 + _SLACK


def _locate(source: PieceSource) -> Stored | None:
    """Returns a source's exact place in its file, or None if it is not in a file or is damaged."""
    with suppress(DamageError):  # the read will report it, with the tensor's name
        source = source.locate() if isinstance(source, Deferred) else source
    return source if isinstance(source, Stored) else None


def _ranges(needs: list[Transfer], most: int) -> tuple[list[Range], int]:
    """Returns the byte ranges worth prefetching for some transfers, and their total size of at most `most`."""
    ranges, total = [], 0
    for need in needs:
        if isinstance(need.source, Deferred) and not _must_locate(need):
            file, start, size, _ = need.source.around
        elif stored := _locate(need.source):
            file, size = stored.span.file, reach(need.box.shape, stored.strides) * need.dtype.itemsize
            start = stored.span.start + start_of(stored, need.dtype.itemsize, need.box)
        else:
            continue
        if size <= 2 * need.nbytes + _SLACK and total + size <= most and 0 <= start < start + size <= file.size:
            ranges.append(Range(file, start, start + size))
            total += size
    return ranges, total
