"""The one way in which a rank asks another for something: a block of a tensor, a write to one, or bytes of a file.

A request is a value, and then any payload. The answer is an error or None, and then any reply. The rank that is asked
never raises, so neither side is left waiting: the one that asked raises for it.

A rank listens to its neighbours in the tree. Any other first sends it a request to listen, which they pass on. So there
are links only between ranks that have something to say to each other.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from unshard.errors import LostRank, UnshardError, reworded
from unshard.live.ranks.link import ANSWER, REQUEST, Link
from unshard.live.ranks.team import Team

T = TypeVar("T")
Handler = Callable[[Any, torch.Tensor], torch.Tensor | None]  # from a request and its payload to the reply

_AT_ONCE = 4  # replies that a rank holds in memory
_LEAVING_SECONDS = 10


class RankRequest(Protocol):
    @property
    def purpose(self) -> str:
        """The words that complete "Rank 3 could not ..." in an error."""


class _Listen(NamedTuple):
    """A request that the rank `server` start to listen to the rank `client`."""

    client: int
    server: int

    @property
    def purpose(self) -> str:
        return "listen"


class Requests:
    """Both sides of the protocol, on one rank. Payloads and replies are contiguous bytes on the CPU."""

    def __init__(self, team: Team, handle: Handler) -> None:
        self._team, self._handle = team, handle
        self._locks: dict[int, threading.Lock] = {}
        self._turns = threading.Semaphore(_AT_ONCE)
        self._servers: set[int] = set()  # the ranks that listen to this one
        self._listening: list[Future[None]] = []

    def ask(
        self, rank: int, request: RankRequest, *, payload: torch.Tensor | None = None, reply: torch.Tensor | None = None
    ) -> None:
        """Sends a request to a rank, and fills `reply` with its answer.

        Any thread may call it while all ranks serve.
        """
        team = self._team

        def talk(link: Link) -> UnshardError | None:
            link.send_value((request, 0 if payload is None else len(payload)), REQUEST)
            if payload is not None:
                link.send(payload, REQUEST)
            if (error := link.receive_value(ANSWER)) is None and reply is not None:
                link.receive(reply, ANSWER)
            return error

        with self._locks.setdefault(rank, threading.Lock()):
            if rank not in self._servers:
                self.ask(team.node.towards(rank), _Listen(team.rank, rank))
                self._servers.add(rank)
            link = team.network.link(rank)
            error = link.run(talk, link)
        if isinstance(error, LostRank):
            raise error
        if error:
            raise reworded(error, f"Rank {team.ranks[rank]} could not {request.purpose}: {error.message}")

    def run(self, work: Callable[[], T], clients: Collection[int]) -> T:
        """Runs `work` as `Team.run` does, while the ranks in `clients` may ask any other."""
        if not clients or self._team.size == 1:
            return self._team.run(work)
        with self.serving():
            return self._team.run(work)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answers any rank's requests, on threads, while the block runs.

        All ranks must leave the block together, as they do at the end of `Team.run`.
        """
        network, patience = self._team.network, None
        self._servers, self._listening = set(self._team.node.neighbours), []
        for rank in self._servers:
            self._listen(rank)
        with network.watched():
            try:
                yield
            except BaseException:
                patience = _LEAVING_SECONDS  # perhaps this rank alone is leaving
                raise
            finally:
                links = [network.link(rank) for rank in self._servers]
                leaving = [link.start(link.send_value, (None, 0), REQUEST) for link in links]
                if wait(leaving + self._listening, patience).not_done:
                    network.close()

    def _listen(self, rank: int) -> None:
        link = self._team.network.link(rank)
        self._listening.append(link.start(self._serve, link))

    def _serve(self, link: Link) -> None:
        """Answers the requests on one link, until its peer leaves."""
        while True:
            request, payload_size = link.receive_value(REQUEST)
            if request is None:
                return
            payload = torch.empty(payload_size, dtype=torch.uint8, device="cpu")
            if payload_size:
                link.receive(payload, REQUEST)
            if isinstance(request, _Listen):
                self._answer(link, self._pass_on, request, payload)
                continue
            with self._turns:
                self._answer(link, self._handle, request, payload)

    def _pass_on(self, request: _Listen, _: torch.Tensor) -> None:
        """Starts to listen if the request is for this rank, and otherwise forwards it along the tree."""
        if request.server == self._team.rank:
            self._listen(request.client)
        else:
            self.ask(self._team.node.towards(request.server), request)

    def _answer(self, link: Link, handle: Handler, request: Any, payload: torch.Tensor) -> None:
        """Handles a request, and sends back the reply or the error."""

        def talk(error: UnshardError | None, reply: torch.Tensor | None) -> None:
            link.send_value(error, ANSWER)
            if reply is not None:
                link.send(reply, ANSWER)

        try:
            error, reply = None, handle(request, payload)
        except Exception as failure:
            error, reply = self._team.portable(failure), None
        link.run(talk, error, reply)  # on yet another thread, so that a lost client does not keep its turn
