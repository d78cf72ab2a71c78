"""Waiting for all ranks to call a verb, through the process group's store, so that absentees can be named.

Meetings are numbered in the store and not on each rank, so a rank that missed one can still join the next. A
meeting's verdict is set once, by the last rank to arrive or the first to give up, so all ranks that came agree on it.

torchrun's store outlives a restart, and with it the arrivals of processes that are dead. So a meeting with a newcomer,
a rank that has no connections yet, is held again: the second is opened while the newcomer lives, so no dead are in it.
"""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unshard.errors import RankError
from unshard.live.ranks import interface
from unshard.live.ranks.threads import Threads
from unshard.messages import numbered

_STORE_SECONDS = 10  # for which the store may be silent, even if `timeout` is less


class Arrival(NamedTuple):
    """What a rank learns from a meeting that all attended."""

    number: int  # of the meeting
    reconnect: bool  # some rank has no working connections
    store_address: str | None


class _Verdict(NamedTuple):
    absent: list[int] | None = None  # places in the group
    has_newcomer: bool = False
    calls: list[str] | None = None  # where they differ
    store_address: str | None = None


def pauses() -> Iterator[float]:
    """Paces a loop that polls the store, and yields the seconds since it began."""
    started = time.monotonic()
    while True:
        yield (waited := time.monotonic() - started)
        time.sleep(min(0.0002 + waited / 20, 0.2))


class Meeting:
    """One rank's wait for all others to make the same `call`.

    `ranks` are the global ranks of the group, and `rank` is this one's place among them.
    """

    def __init__(self, store: Any, ranks: Sequence[int], rank: int, verb: str, call: str, timeout: float) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._verb, self._call, self._timeout = verb, call, timeout
        self._last_answer = time.monotonic()

    def attend(self, *, connected: bool) -> Arrival:
        """Waits for all ranks, and raises if some stay away or make another call.

        A call to the store never returns once its machine is gone, so another thread makes them.
        """
        threads = Threads()
        arrival = threads.start(lambda: self._attend(connected))
        threads.close()
        try:
            while time.monotonic() - self._last_answer < max(self._timeout, _STORE_SECONDS):
                try:
                    return arrival.result(1)
                except TimeoutError:
                    continue
        except RuntimeError as error:
            raise self._lost_store("has probably ended") from error
        finally:
            self._timeout = 0  # an interrupted rank gives up
        raise self._lost_store("is frozen, or its machine is cut off from this one")

    def _lost_store(self, how: str) -> RankError:
        return RankError(
            f"unshard.{self._verb} lost the job's store, which rank 0 or its launcher hosts, so rank 0 {how}. "
            "See its log.",
            ranks=[0],
        )

    def _attend(self, connected: bool) -> Arrival:
        number, verdict = self._hold(is_newcomer=not connected)
        reconnect = verdict.has_newcomer
        while verdict.has_newcomer and verdict.absent is None:
            number, verdict = self._hold(store_address=interface.address_of(self._store))
        if verdict.absent is not None:
            absent = [self._ranks[place] for place in verdict.absent]
            who = numbered("rank", absent) if absent else "a rank"
            raise RankError(
                f"unshard.{self._verb} waited {self._timeout:g} s, and {who} did not call it. All ranks must; to call "
                "it on one rank only, pass alone=True. If they are only slow, raise timeout=.",
                ranks=absent,
            )
        if calls := verdict.calls:
            dissenters = [place for place, call in enumerate(calls) if call != calls[0]]
            raise RankError(
                f"The ranks disagree: rank {self._ranks[0]} called {calls[0]}, and rank {self._ranks[dissenters[0]]} "
                f"called {calls[dissenters[0]]}. All ranks must make the same calls in the same order.",
                ranks=[self._ranks[place] for place in dissenters],
            )
        return Arrival(number, reconnect, verdict.store_address)

    def _hold(self, *, is_newcomer: bool = False, store_address: str | None = None) -> tuple[int, _Verdict]:
        """Signs in to the current meeting and waits for its end. Returns its number and its verdict."""
        store, size = self._store, len(self._ranks)
        number = int(store.compare_set("meeting", "", "0"))
        if is_newcomer:
            store.set(f"{number}/newcomer", "")
        if store_address:
            store.set(f"{number}/address", store_address)
        store.set(f"{number}/rank/{self._rank}", self._call)
        if store.compare_set(f"{number}/call", "", self._call).decode() != self._call:
            store.set(f"{number}/differ", "")
        if store.add(f"{number}/count", 1) >= size:
            self._decide(number, self._judge(number))
            for key in ("count", "call", "verdict"):
                store.delete_key(f"{number - 1}/{key}")
        for waited in pauses():
            if store.check([f"{number}/verdict"]):
                break
            self._last_answer = time.monotonic()
            if waited > self._timeout:
                absent = [place for place in range(size) if not store.check([f"{number}/rank/{place}"])]
                self._decide(number, _Verdict(absent))
        verdict = _Verdict(*json.loads(store.get(f"{number}/verdict")))
        store.delete_key(f"{number}/rank/{self._rank}")
        return number, verdict

    def _judge(self, number: int) -> _Verdict:
        """Returns the verdict of a meeting at which all ranks have arrived."""
        store = self._store
        if store.check([f"{number}/newcomer"]):
            return _Verdict(has_newcomer=True)
        if store.check([f"{number}/differ"]):
            # Without a wait, since a rank that has given up meanwhile has taken its key away.
            calls = (store.compare_set(f"{number}/rank/{place}", "", "") for place in range(len(self._ranks)))
            return _Verdict(calls=[call.decode() for call in calls])
        has_address = store.check([f"{number}/address"])
        return _Verdict(store_address=store.get(f"{number}/address").decode() if has_address else None)

    def _decide(self, number: int, verdict: _Verdict) -> None:
        """Opens the next meeting, and sets this one's verdict unless another rank has."""
        self._store.compare_set("meeting", str(number), str(number + 1))
        self._store.compare_set(f"{number}/verdict", "", json.dumps(verdict))
