"""The ranks that take part in one verb, and exchanges among them that cannot hang on a failure.

unshard talks over gloo connections of its own, so it never interleaves with the job's collectives, and works beside
NCCL. Every exchange passes through rank 0. A rank that raises says so in place of its message, and one that dies closes
its connection; either way rank 0 knows who it was, and tells the others.
"""

import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypedDict, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from unshard.errors import DamageError, UnshardError
from unshard.live.ranks import c10d
from unshard.live.ranks.meeting import arrive
from unshard.messages import numbered

T = TypeVar("T")
U = TypeVar("U")

DEFAULT_TIMEOUT = 600.0
# Once all have arrived, a rank may work or wait for as long as it takes: a peer's death ends the wait by itself.
_PATIENCE = timedelta(days=1)
_CONNECT_SECONDS = 120


class TeamOptions(TypedDict, total=False):
    group: Any  # the process group whose ranks call the verb; by default all
    timeout: float  # seconds to wait for the other ranks to arrive
    alone: bool  # only this rank calls the verb


class LostRank(UnshardError):
    """A rank died."""


@dataclass
class _Lane:
    """A set of connections. Background work has its own, so that it can go on beside other verbs."""

    gloo: Any
    broken: bool = False


_lanes: WeakKeyDictionary[Any, dict[bool, _Lane]] = WeakKeyDictionary()


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


class Team:
    """`rank` counts within the team. Messages name global ranks."""

    def __init__(self, ranks: Sequence[int], rank: int, lane: _Lane | None, *, alone: bool = False) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.alone = alone  # other ranks exist, and take no part
        self._lane = lane

    @staticmethod
    def assemble(
        verb: str,
        group: Any = None,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        alone: bool = False,
        *,
        about: str = "",
        background: bool = False,
    ) -> "Team":
        """Waits for all ranks. They must agree on `verb` and `about`."""
        timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(timeout, int | float):
            raise UnshardError(f"timeout= takes seconds, and got {timeout!r}.")
        if not is_distributed():
            return Team([0], 0, None)
        if alone:
            return Team([dist.get_rank()], 0, None, alone=dist.get_world_size() > 1)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup) or (rank := dist.get_rank(group)) < 0:
            raise UnshardError(f"group= takes a process group that rank {dist.get_rank()} is in, and got {group!r}.")
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) == 1:
            return Team(ranks, 0, None)
        store, lanes = c10d.store_of(group), _lanes.setdefault(group, {})
        connected = all(kind in lanes and not lanes[kind].broken for kind in (False, background))
        arrival = arrive(store, ranks, rank, verb, timeout, connected=connected)
        try:
            for kind in (False, True) if arrival.reconnect else ():
                # A background save that is still running keeps its old connections.
                prefix = f"{arrival.number}/gloo/{kind}"
                lanes[kind] = _Lane(c10d.private_gloo_group(store, prefix, rank, len(ranks), _CONNECT_SECONDS))
        except RuntimeError as error:
            raise UnshardError(f"The ranks cannot connect over gloo. Check GLOO_SOCKET_IFNAME. {error}") from error
        team = Team(ranks, rank, lanes[False])
        team.exchange(lambda: f"unshard.{verb}({about}{', background=True' * background})", team._require_same_call)
        return Team(ranks, rank, lanes[True]) if background else team

    def _require_same_call(self, calls: list[str]) -> list[None]:
        if others := [rank for rank, call in enumerate(calls) if call != calls[0]]:
            raise UnshardError(
                f"The ranks disagree: rank {self.ranks[0]} called {calls[0]}, and rank {self.ranks[others[0]]} called "
                f"{calls[others[0]]}. All ranks must make the same calls in the same order."
            )
        return [None] * self.size

    def exchange(self, work: Callable[[], T], answer: Callable[[list[T]], Sequence[U]]) -> U:
        """Each rank runs `work`; rank 0 passes all results to `answer`; each rank gets its item of what that returns.

        If any of this raises, or a rank has died, every rank raises.
        """
        if self._lane is None:
            return answer([work()])[0]
        failure: BaseException | None = None
        try:
            result = work()
            message = b"" if self.rank == 0 else pickle.dumps((None, result))
        except BaseException as error:
            failure = error
            message = pickle.dumps((self._report(error), None))
        if self.rank == 0:
            return self._lead(failure, None if failure else result, answer)
        try:
            self._send_bytes(0, message)
            report, reply = pickle.loads(self._receive_bytes(0))
        except LostRank as error:
            report = error
        if failure or report:
            raise failure or report
        return reply

    def _lead(self, failure: BaseException | None, own: Any, answer: Callable[[list[Any]], Sequence[U]]) -> U:
        results, reports, lost = [own], [self._report(failure)] if failure else [], []
        for rank in range(1, self.size):
            try:
                report, result = pickle.loads(self._receive_bytes(rank))
            except LostRank:
                lost.append(rank)
                continue
            results.append(result)
            reports += [report] if report else []
        report = self._lost(lost) if lost else reports[0] if reports else None
        if report is None:
            try:
                replies = answer(results)
                distinct = {id(reply): reply for reply in replies[1:]}
                pickles = {key: pickle.dumps((None, reply)) for key, reply in distinct.items()}
            except BaseException as error:
                failure, report = error, self._report(error, own_fault=False)
        for rank in range(1, self.size):
            with suppress(LostRank):  # the next exchange finds it
                self._send_bytes(rank, pickle.dumps((report, None)) if report else pickles[id(replies[rank])])
        if report:
            raise report if lost or not failure else failure
        return replies[0]

    def _report(self, error: BaseException, *, own_fault: bool = True) -> UnshardError:
        """What the other ranks raise."""
        known = isinstance(error, UnshardError)
        text = error.args[0] if known else f"{type(error).__name__}: {error}"
        if not isinstance(error, LostRank) and (own_fault or not known):
            text = f"On rank {self.ranks[self.rank]}: {text}"
        return DamageError(text) if isinstance(error, DamageError) else UnshardError(text)

    def step(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank, and returns this rank's result once all have succeeded."""
        kept: list[T] = []
        self.exchange(lambda: kept.append(work()), lambda _: [None] * self.size)
        return kept[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result on rank 0, and an empty list on the others."""
        return self.exchange(work, lambda results: [results, *([[]] * (self.size - 1))])

    def scatter(self, work: Callable[[], Sequence[T]]) -> T:
        """Rank 0 runs `work`, which returns an item for each rank."""
        return self.exchange(lambda: None, lambda _: work())

    def broadcast(self, work: Callable[[], T]) -> T:
        """Rank 0 runs `work`, and every rank gets the result."""
        return self.scatter(lambda: [work()] * self.size)

    def reduce(self, work: Callable[[], T], combine: Callable[[list[T]], U]) -> U:
        """Every rank gets what rank 0 makes of all results."""
        return self.exchange(work, lambda results: [combine(results)] * self.size)

    def send(self, rank: int, data: torch.Tensor, tag: int = 0) -> None:
        """`data` is contiguous and on the CPU. Use inside a step, which reports a `LostRank` to everyone."""
        self._wait(rank, lambda gloo: gloo.send([data], rank, tag))

    def receive(self, rank: int, data: torch.Tensor, tag: int = 0) -> None:
        self._wait(rank, lambda gloo: gloo.recv([data], rank, tag))

    def receive_from_any(self, data: torch.Tensor, tag: int) -> None:
        self._wait(None, lambda gloo: gloo.recv_anysource([data], tag))

    def _wait(self, rank: int | None, start: Callable[[Any], Any]) -> None:
        assert self._lane is not None
        try:
            start(self._lane.gloo).wait(_PATIENCE)
        except RuntimeError as error:
            self._lane.broken = True
            raise self._lost([] if rank is None else [rank]) from error

    def _lost(self, ranks: list[int]) -> LostRank:
        who = numbered("rank", (self.ranks[rank] for rank in ranks)) if ranks else "a rank"
        return LostRank(f"The connection to {who} is lost: the process has died or left. See its log.")

    def _send_bytes(self, rank: int, data: bytes) -> None:
        self.send(rank, torch.tensor([len(data)], device="cpu"))
        self.send(rank, torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def _receive_bytes(self, rank: int) -> bytearray:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive(rank, size)
        data = bytearray(int(size))
        self.receive(rank, torch.frombuffer(data, dtype=torch.uint8))
        return data


def last_name(path: Any) -> str:
    """What all ranks must agree on in a path. The folders above it, and a node's number, may differ."""
    if isinstance(path, list | tuple):
        return ", ".join(map(last_name, path))
    name = str(path).partition("?")[0].rstrip("/").rpartition("/")[2]
    return repr(re.sub(r"(?i)(node|host|machine|disk)([-_]?)[0-9]+", r"\1\2N", name))


def team_options(options: dict[str, Any]) -> TeamOptions:
    """Takes them out of a verb's options."""
    taken: Any = {key: options.pop(key) for key in TeamOptions.__annotations__ if key in options}
    return taken
