"""A connection to one other rank: a gloo group of two, whose failure touches no third.

A wait in gloo cannot be interrupted, and does not end when the peer goes in the middle of a transfer. So all talk runs
on other threads, and the caller waits for a future, which fails when the link is lost.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch

from unshard.errors import LostRank
from unshard.live.ranks.threads import Threads
from unshard.messages import numbered

T = TypeVar("T")

EXCHANGE, REQUEST, ANSWER, _PING, _PONG, _NEVER_SENT = range(6)  # tags
CLOSED = "the process has died or left. See its log."

_LONGEST_WAIT = timedelta(days=20)  # a slow peer may take as long as it needs
_FRAME = 256  # a value's size and its first bytes, which are all of most
_PONGS = 32


class LostLink(LostRank):
    """The error that the connection to some ranks is gone."""

    reason = CLOSED

    @staticmethod
    def to(ranks: list[int], reason: str) -> "LostLink":
        error = LostLink(f"The connection to {numbered('rank', sorted(set(ranks)))} is lost: {reason}", ranks=ranks)
        error.reason = reason
        return error


class Link:
    """A connection to the global rank `peer`. The first talk calls `connect`, which returns the gloo group."""

    def __init__(self, peer: int, connect: Callable[["Link"], Any], threads: Threads) -> None:
        self.peer, self._connect, self._threads = peer, connect, threads
        self.loss: LostLink | None = None
        self.pulse: Pulse | None = None  # once it is connected
        self._gloo: Any = None
        self._connecting = threading.Lock()
        self._talks: set[Future[Any]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._talks)

    def start(self, talk: Callable[..., T], *arguments: Any) -> Future[T]:
        """Calls `talk` on another thread. Only there may the methods that send and receive be used."""

        def connect_and_talk() -> T:
            with self._connecting:
                if self._gloo is None and not self.loss:
                    self._gloo = self._connect(self)
                    self.pulse = Pulse(self)
            return talk(*arguments)

        if self.loss:
            future: Future[T] = Future()
            future.set_exception(self.lose())
            return future
        future = self._threads.start(connect_and_talk)
        self._talks.add(future)
        future.add_done_callback(self._talks.discard)
        return future

    def run(self, talk: Callable[..., T], *arguments: Any) -> T:
        """Calls `talk` on another thread, and waits for its result or for the loss of the link."""
        return self.start(talk, *arguments).result()

    def send(self, data: torch.Tensor, tag: int) -> None:
        """Sends contiguous bytes from the CPU, and waits until they are gone."""
        self._wait(self.post("send", data, tag))

    def receive(self, data: torch.Tensor, tag: int) -> None:
        self._wait(self.post("recv", data, tag))

    def send_value(self, value: Any, tag: int) -> None:
        pickled = pickle.dumps(value)
        message = bytearray(len(pickled).to_bytes(8))
        message += pickled
        self.send(_tensor(message[:_FRAME].ljust(_FRAME)), tag)
        if len(message) > _FRAME:
            self.send(_tensor(memoryview(message)[_FRAME:]), tag)

    def receive_value(self, tag: int) -> Any:
        self.receive(_tensor(frame := bytearray(_FRAME)), tag)
        message = frame.ljust(8 + int.from_bytes(frame[:8]))
        if len(message) > _FRAME:
            self.receive(_tensor(memoryview(message)[_FRAME:]), tag)
        return pickle.loads(memoryview(message)[8:])

    def post(self, operation: str, data: torch.Tensor, tag: int) -> Any:
        """Starts a "send" or a "recv" without waiting. The result must be kept until the transfer is over."""
        if self.loss:
            raise self.lose()
        try:
            return getattr(self._gloo, operation)([data], 1 - self._gloo.rank(), tag)
        except RuntimeError as error:
            raise self.lose() from error

    def _wait(self, transfer: Any) -> None:
        try:
            transfer.wait(_LONGEST_WAIT)
        except RuntimeError as error:
            raise self.lose() from error

    def lose(self, reason: str = CLOSED) -> LostLink:
        """Marks the link as lost, and returns an error to raise. The first reason stays."""
        self.loss = self.loss or LostLink.to([self.peer], reason)
        return LostLink.to(self.loss.ranks, self.loss.reason)

    def close(self) -> None:
        """Ends all talk, here and at the peer."""
        self.lose()
        if self._gloo is not None:
            with suppress(RuntimeError):  # gloo closes a group in which a wait times out, and in no other way
                never = self._gloo.recv([_tensor(bytearray(1))], 1 - self._gloo.rank(), _NEVER_SENT)
                never.wait(timedelta(milliseconds=1))
        for future in list(self._talks):
            with suppress(InvalidStateError):
                future.set_exception(self.lose())


class Pulse:
    """Signs of life between two ranks, both ways. No method waits.

    Each side posts its pongs in advance, and gloo's own thread hands them out. So a rank answers even while its Python
    is held up, and does not when its process is stopped or its machine is gone. A ping says that a pong was taken.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._one = link, _tensor(bytearray(b"\1"))
        self._offered: deque[tuple[bytearray, Any, Any]] = deque()
        self._asked: deque[tuple[bytearray, Any, Any]] = deque(maxlen=2)  # the last but one may still be on its way
        self.offer()

    def offer(self) -> None:
        """Drops the pongs that have arrived, and posts new ones in their place."""
        while len(self._offered) > 1 and self._offered[1][0][0]:  # the next ping proves that a pong has arrived
            self._offered.popleft()
        while len(self._offered) < _PONGS:
            self._offered.append(self._post(_PING, _PONG))

    def ask(self) -> bool:
        """Returns whether the last question has been answered, and if so asks again."""
        if self._asked and not self._asked[-1][0][0]:
            self._link.post("recv", self._one, _NEVER_SENT)  # only a new operation fails on a connection that is gone
            return False
        self._asked.append(self._post(_PONG, _PING))
        return True

    def _post(self, incoming: int, outgoing: int) -> tuple[bytearray, Any, Any]:
        """Posts a receive and a send. Returns the byte that the receive will set, and both transfers."""
        mark = bytearray(1)
        return mark, self._link.post("recv", _tensor(mark), incoming), self._link.post("send", self._one, outgoing)


def _tensor(memory: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
