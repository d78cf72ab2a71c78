"""Reading a checkpoint of which each node has only some files.

The ranks pool their listings into one view of the folder. A file that a rank cannot see is read through a rank that
can, a range at a time, so every reader works unchanged and checksums are checked where the bytes arrive.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from unshard.api.source import Source
from unshard.discovery.steps import Found
from unshard.errors import DamageError, UnshardError
from unshard.formats.sharded.reader import MANIFEST, commit_time
from unshard.live.ranks.team import LostRank, Team
from unshard.messages import numbered
from unshard.storage import File, Location, Stat

_REQUEST_TAG, _REPLY_TAG = 2, 3
_STOP = -1
_MOST_DEPTH = 3
_MOST_BYTES = 4 << 20  # of one reply


class _Entry(NamedTuple):
    stat: Stat
    version: float = 0  # of a manifest, which an interrupted overwrite leaves older on some nodes


class _Shared(NamedTuple):
    number: int
    entry: _Entry
    holders: list[int]  # one rank for each distinct listing that has it


@contextmanager
def found_together(team: Team, source: Source) -> Iterator[Found]:
    """Collective, on leaving too."""
    root = source.locations[0]
    local = team.size > 1 and len(source.locations) == 1 and not root.is_remote
    # The ranks of one machine see the same, so a file server need answer only one of them.
    looks = team.exchange(lambda: (socket.gethostname(), root.identity()), _firsts) and local
    own = team.step(lambda: _listing(root, _MOST_DEPTH) if looks else {})
    if team.reduce(lambda: _digest(own) if looks else None, lambda digests: len(set(digests) - {None}) <= 1):
        team.reduce(lambda: _sample(root, own) if looks else None, partial(_require_same, team, root))
        yield team.step(source.find)
        return
    own = team.step(lambda: own if looks else _listing(root, _MOST_DEPTH))
    peers = _Peers(team, root, own, team.reduce(lambda: own, _pooled))
    server = threading.Thread(target=peers.serve, name="unshard-peer", daemon=True)
    server.start()
    try:
        source.locations = [_PooledLocation(peers, "")]
        yield team.step(source.find)
    finally:
        # Whatever ends the block ends it on all ranks, after their last read.
        with suppress(LostRank):
            peers.request((team.rank + 1) % team.size, _STOP, 0, 0)
        server.join(10)


def _firsts(keys: list[Any]) -> list[bool]:
    first = {key: rank for rank, key in reversed(list(enumerate(keys)))}
    return [first[key] == rank for rank, key in enumerate(keys)]


def _sample(root: Location, listing: dict[str, _Entry]) -> int:
    """Of the largest file. Copies on several nodes may have the same names and sizes, and be of different steps."""
    files = {name: entry.stat.size for name, entry in listing.items() if not entry.stat.is_folder and "/" not in name}
    if not files:
        return 0
    name = max(files, key=files.__getitem__)
    file, size = (root / name if name else root).open(), min(files[name], 16 << 10)
    return crc32(file.read((files[name] - size) // 2, size) + file.read(files[name] - size, size))


def _require_same(team: Team, root: Location, samples: list[int | None]) -> None:
    if others := [team.ranks[rank] for rank, sample in enumerate(samples) if sample not in (None, samples[0])]:
        raise UnshardError(
            f"{root.name!r} is not the same on {numbered('rank', others)} as on rank {team.ranks[0]}. Give all "
            "ranks the same checkpoint; a node's copy may be stale."
        )


def _digest(listing: dict[str, _Entry]) -> int:
    return crc32(repr([(name, e.stat.is_folder or e.stat.size, e.version) for name, e in listing.items()]).encode())


def _listing(location: Location, depth: int, name: str = "", stat: Stat | None = None) -> dict[str, _Entry]:
    if (stat := stat or location.stat()) is None:
        return {}
    version = commit_time(location.parent) or 0 if location.name == MANIFEST and not stat.is_folder else 0
    found = {name: _Entry(stat, version)}
    children = location.children() if stat.is_folder and depth else {}
    for child, child_stat in children.items():
        found |= _listing(location / child, depth - 1, f"{name}/{child}".lstrip("/"), child_stat)
    return found


def _pooled(listings: list[dict[str, _Entry]]) -> dict[str, _Shared]:
    pool: dict[str, _Shared] = {}
    for rank, listing in {_digest(listing): (rank, listing) for rank, listing in enumerate(listings)}.values():
        for name, entry in listing.items():
            known = pool.setdefault(name, _Shared(len(pool), entry, []))
            if _recency(entry) > _recency(known.entry):
                known = pool[name] = _Shared(known.number, entry, [])
            known.holders.extend([rank] * (_recency(entry) == _recency(known.entry)))
    return pool


def _recency(entry: _Entry) -> tuple[float, int]:
    return entry.version, 0 if entry.stat.is_folder else entry.stat.size


class _Peers:
    def __init__(self, team: Team, root: Location, own: dict[str, _Entry], pool: dict[str, _Shared]) -> None:
        self.team, self.root, self.pool = team, root, pool
        self.visible = {name for name, entry in own.items() if _recency(entry) == _recency(pool[name].entry)}
        self.files: dict[str, File] = {}
        self._names = list(pool)
        self._locks = [threading.Lock() for _ in range(team.size)]

    def on_disk(self, name: str) -> Location:
        return self.root / name if name else self.root

    def request(self, rank: int, number: int, start: int, size: int) -> None:
        self.team.send(rank, torch.tensor([self.team.rank, number, start, size], device="cpu"), _REQUEST_TAG)

    def read(self, name: str, start: int, buffer: memoryview) -> None:
        number, _, holders = self.pool[name]
        rank = holders[self.team.rank % len(holders)]
        for at in range(0, len(buffer), _MOST_BYTES):
            part = buffer[at : at + _MOST_BYTES]
            reply = torch.empty(len(part) + 1, dtype=torch.uint8, device="cpu")
            with self._locks[rank]:
                self.request(rank, number, start + at, len(part))
                self.team.receive(rank, reply, _REPLY_TAG)
            if reply[-1]:
                raise DamageError(
                    f"Rank {self.team.ranks[rank]} cannot read its {self.on_disk(name)}. Check that disk."
                )
            part[:] = reply[:-1].numpy().data

    def serve(self) -> None:
        request = torch.zeros(4, dtype=torch.int64, device="cpu")
        with suppress(LostRank):
            while True:
                self.team.receive_from_any(request, _REQUEST_TAG)
                rank, number, start, size = request.tolist()
                if number == _STOP:
                    return
                reply = torch.zeros(size + 1, dtype=torch.uint8, device="cpu")  # the last byte tells of a failure
                try:
                    self.on_disk(self._names[number]).open().read_into(start, reply[:-1].numpy().data)
                except UnshardError:
                    reply[-1] = 1
                with suppress(LostRank):
                    self.team.send(rank, reply, _REPLY_TAG)


class _PeerFile(File):
    def __init__(self, location: "_PooledLocation", size: int) -> None:
        super().__init__(location, size)
        self._peers, self._name = location.peers, location.relative

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._peers.read(self._name, start, buffer)


class _PooledLocation(Location):
    """Read-only."""

    def __init__(self, peers: _Peers, relative: str) -> None:
        super().__init__(peers.on_disk(relative).path)
        self.peers, self.relative = peers, relative

    @property
    def parent(self) -> Location:
        return (
            _PooledLocation(self.peers, self.relative.rpartition("/")[0]) if self.relative else self.peers.root.parent
        )

    def at(self, path: str) -> Location:
        return self.peers.root.at(path)

    def _child(self, relative: str) -> Location:
        return _PooledLocation(self.peers, f"{self.relative}/{relative}".lstrip("/"))

    def stat(self) -> Stat | None:
        shared = self.peers.pool.get(self.relative)
        return shared.entry.stat if shared else None

    def children(self) -> dict[str, Stat]:
        paths = ((name.rpartition("/"), shared) for name, shared in sorted(self.peers.pool.items()) if name)
        return {name: shared.entry.stat for (above, _, name), shared in paths if above == self.relative}

    def open(self) -> File:
        stat = self.stat()
        if stat is None or self.relative in self.peers.visible:
            return self.peers.on_disk(self.relative).open()
        return self.peers.files.setdefault(self.relative, _PeerFile(self, stat.size))

    def identity(self) -> object:
        return self.path
