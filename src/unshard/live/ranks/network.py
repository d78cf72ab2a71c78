"""One rank's links to the others: made when they are first used, and watched for signs of life."""

import os
import resource
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from unshard.live.ranks import c10d, interface
from unshard.live.ranks.link import Link, LostLink
from unshard.live.ranks.meeting import Arrival, pauses
from unshard.live.ranks.threads import Threads

_LEAST_CONNECT_SECONDS = 30
_GLOO_SECONDS = 20  # once both sides have each other's address
_SPARE_FILES = 24


class Network:
    """One rank's links. `ranks` are the group's global ranks, and `rank` is this one's place among them."""

    def __init__(self, store: Any, ranks: Sequence[int], rank: int, arrival: Arrival, timeout: float) -> None:
        self.timeout = timeout
        self.end_open_call: Callable[[], None] = lambda: None
        self._store, self._ranks, self._rank, self._arrival = store, ranks, rank, arrival
        self._links: dict[int, Link] = {}
        self._device: Any = None
        self._threads, self._lock, self._closed = Threads(), threading.Lock(), threading.Event()
        self._watchers, self._process = 0, os.getpid()
        self._watchdog = threading.Thread(target=self._watch, name="unshard-watchdog", daemon=True)
        self._watchdog.start()

    @property
    def is_broken(self) -> bool:
        return self._closed.is_set() or any(link.loss for link in list(self._links.values()))

    def link(self, rank: int) -> Link:
        """Returns the link to a rank, which connects once that rank uses its end too."""
        if rank not in self._links:
            self._links.setdefault(rank, Link(self._ranks[rank], self._connect, self._threads))
        if self._closed.is_set():
            self._links[rank].lose()
        return self._links[rank]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Closes, while the block runs, any link whose peer has been silent for `timeout`."""
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    def close(self, *, idle_links: bool = True) -> None:
        """Closes the links and ends the threads.

        Closing a link takes some milliseconds, which an exiting process saves with `idle_links=False`.
        """
        if self._process != os.getpid():  # a forked child shares the sockets
            return
        self._closed.set()
        if threading.current_thread() is not self._watchdog:
            self._watchdog.join()
        for link in list(self._links.values()):
            if idle_links or link.is_busy:
                link.close()
        self._threads.close()

    def _watch(self) -> None:
        """Closes the links whose peers stay silent, until the network is closed.

        Silence is counted in ticks and not by the clock, so a job that is suspended as a whole goes on.
        """
        silences: Counter[Link] = Counter()
        while not self._closed.wait(tick := min(max(self.timeout / 4, 0.25), 1)):
            for link in list(self._links.values()):
                with suppress(LostLink):
                    silences[link] = silences[link] + 1 if self._is_silent(link) else 0
                patience = self.timeout if link.pulse else max(self.timeout, _LEAST_CONNECT_SECONDS)
                if silences[link] * tick >= max(patience, 1):
                    link.lose(
                        f"there was no sign of life for {patience:g} s, so the process is frozen or its machine is cut "
                        "off. To wait longer, raise timeout=."
                    )
                    link.close()

    def _is_silent(self, link: Link) -> bool:
        """Says whether a peer gave no sign of life in this tick. It also renews the pongs, and closes a lost link."""
        if link.loss:  # since the last tick, so what had arrived before has been taken
            if link.is_busy:
                link.close()
            return False
        if not link.pulse:
            return link.is_busy
        link.pulse.offer()
        return self._watchers > 0 and not link.pulse.ask()

    def _connect(self, link: Link) -> Any:
        """Returns a gloo group of this rank and the link's peer. A failure is told to the peer too."""
        own_rank = self._ranks[self._rank]
        pair = dist.PrefixStore(
            f"{self._arrival.number}/{min(own_rank, link.peer)}-{max(own_rank, link.peer)}", self._store
        )
        rendezvous = _Rendezvous(pair, link)
        try:
            with self._lock:
                _require_spare_files(own_rank)
                if self._device is None or not c10d.can_share_gloo_device():
                    self._device = interface.listen(self._arrival.store_address)
                device = self._device
            return c10d.gloo_pair(rendezvous, int(own_rank > link.peer), device, _GLOO_SECONDS)
        except _OutOfFiles as error:
            raise rendezvous.refuse(own_rank, str(error)) from None
        except (RuntimeError, ValueError, LostLink) as error:
            if link.loss:
                raise link.lose() from None
            reason = (
                f"rank {own_rank} could not connect to rank {link.peer}. If both run, check GLOO_SOCKET_IFNAME. {error}"
            )
            raise rendezvous.refuse(link.peer, reason) from error


class _Rendezvous(dist.Store):
    """Where gloo trades two ranks' addresses. It polls, since a wait would hold up all other users of the store."""

    def __init__(self, store: Any, link: Link) -> None:
        super().__init__()
        self._store, self._link = store, link

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for _ in pauses():
            if self._store.check(keys):
                return
            if self._store.check(["refused"]):
                culprit, _, reason = self._store.get("refused").decode().partition(" ")
                self._link.loss = LostLink.to([int(culprit)], reason)
            if self._link.loss:
                raise self._link.lose()

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def refuse(self, culprit: int, reason: str) -> LostLink:
        """Tells the peer why there will be no link, and returns the error."""
        self._link.loss = LostLink.to([culprit], reason)
        with suppress(RuntimeError):
            self._store.set("refused", f"{culprit} {reason}")
        return self._link.lose()


class _OutOfFiles(Exception):
    pass


def _require_spare_files(rank: int) -> None:
    """Makes sure that more files can be opened, and lifts the soft limit if need be.

    gloo aborts the process when it cannot accept a connection.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        needed = len(list(os.scandir("/dev/fd"))) + _SPARE_FILES
    except OSError:  # not even that can be opened
        needed = soft + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or 2 * needed <= soft:
        return
    allowed = 4 * needed if hard == resource.RLIM_INFINITY else min(4 * needed, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    if needed > soft:
        raise _OutOfFiles(f"rank {rank} is at its limit of {soft} open files. Raise it with `ulimit -n`.")
