"""Reading a checkpoint of which each node has only some files.

The ranks pool their listings into one view of the folder. A file that a rank cannot see is read through a rank that
can, a range at a time, so every reader works unchanged and checksums are checked where the bytes arrive.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from unshard.api.source import Source
from unshard.discovery.found import FoundCheckpoint
from unshard.errors import AccessDenied, RankError
from unshard.formats.sharded.reader import MANIFEST, read_save_record
from unshard.live.ranks.requests import Requests
from unshard.live.ranks.team import Team
from unshard.messages import numbered
from unshard.storage import File, Location, Stat
from unshard.storage.base import changed

_MOST_DEPTH = 3
_MOST_BYTES = 4 << 20  # of one reply


class _Listed(NamedTuple):
    """A file or folder in one rank's listing."""

    stat: Stat
    version: tuple[int, float] = (0, 0)  # of a manifest, which an interrupted overwrite leaves older on some nodes


class _FileRange(NamedTuple):
    """A request for bytes of the file that has this number in the pooled listing."""

    number: int
    start: int
    size: int

    @property
    def purpose(self) -> str:
        return "read its part of the checkpoint"


class _Shared(NamedTuple):
    """A file or folder in the pooled listing."""

    number: int
    entry: _Listed
    holders: list[int]  # one rank for each distinct listing that has it


@contextmanager
def find_together(team: Team, source: Source) -> Iterator[Callable[[Source], FoundCheckpoint]]:
    """Yields a function that finds a checkpoint at the source's path, with any options.

    Use its files inside the block. Entering, leaving and the function are collective.
    """
    root = source.locations[0]
    local = team.size > 1 and len(source.locations) == 1 and not root.is_remote
    looks = looks_for_its_machine(team, root) and local
    own_listing, is_shared = team.run_and_reduce(
        lambda: _listing(root, _MOST_DEPTH) if looks else {},
        lambda listing: (_digest(listing), _sample(root, listing)) if looks else None,
        partial(_are_alike, team, root),
    )
    if is_shared:
        yield partial(_find, team)
        return
    own_listing, pool = team.run_and_reduce(
        lambda: own_listing if looks else _listing(root, _MOST_DEPTH), dict, _pooled
    )
    peers = _Peers(team, root, own_listing, pool)
    with peers.requests.serving():
        yield lambda wanted: _find(team, replace(wanted, locations=[_PooledLocation(peers, "")]))


def _find(team: Team, source: Source) -> FoundCheckpoint:
    """Finds the checkpoint on every rank, and requires it to be the same one.

    In a run that another job saves to, the ranks may come upon different steps.
    """
    root = source.locations[0]

    def require_same(paths: list[str]) -> None:
        if len(source.locations) == 1 and len(set(paths)) > 1:
            raise changed(root)

    return team.run_and_reduce(
        source.find, lambda checkpoint: checkpoint.location.path.removeprefix(root.path), require_same
    )[0]


def is_pooled(location: Location) -> bool:
    """Says whether some of a checkpoint's files may be read through other ranks."""
    return isinstance(location, _PooledLocation)


def looks_for_its_machine(team: Team, folder: Location) -> bool:
    """Says whether this rank is the one that lists the folder for its machine.

    All ranks call it. The ranks of one machine see the same, so a file server need answer only one of them.
    """
    return team.exchange(lambda: ("" if folder.is_remote else socket.gethostname(), folder.identity()), _firsts)


def _firsts(keys: list[Any]) -> list[bool]:
    """Says for each rank whether it is the first with its key."""
    first = {key: rank for rank, key in reversed(list(enumerate(keys)))}
    return [first[key] == rank for rank, key in enumerate(keys)]


def _sample(root: Location, listing: dict[str, _Listed]) -> int:
    """Checksums some of the largest file: copies on several nodes may be alike in size, and of different steps."""
    files = {name: entry.stat.size for name, entry in listing.items() if not entry.stat.is_folder and "/" not in name}
    if not files:
        return 0
    name = max(files, key=files.__getitem__)
    with suppress(AccessDenied):
        file, size = (root / name if name else root).open(), min(files[name], 16 << 10)
        return crc32(file.read((files[name] - size) // 2, size) + file.read(files[name] - size, size))
    return 0


def _are_alike(team: Team, root: Location, seen: list[tuple[int, int] | None]) -> bool:
    """Says whether all ranks list the same files, given a digest and a sample from each that looked.

    It raises if the listings are equal and the samples are not.
    """
    if len({view[0] for view in seen if view}) > 1:
        return False
    if differing := [team.ranks[rank] for rank, view in enumerate(seen) if view not in (None, seen[0])]:
        raise RankError(
            f"{root.name!r} is not the same on {numbered('rank', differing)} as on rank {team.ranks[0]}. Give all "
            "ranks the same checkpoint; a node's copy may be stale.",
            path=root,
            ranks=differing,
        )
    return True


def _digest(listing: dict[str, _Listed]) -> int:
    return crc32(repr([(name, e.stat.is_folder or e.stat.size, e.version) for name, e in listing.items()]).encode())


def _listing(location: Location, depth: int, name: str = "", stat: Stat | None = None) -> dict[str, _Listed]:
    """Lists a location and what is up to `depth` levels below it, by relative path."""
    if (stat := stat or location.stat()) is None:
        return {}
    listing, children = {name: _Listed(stat)}, {}
    with suppress(AccessDenied):  # a neighbour, such as lost+found; discovery reports it if it may be a checkpoint
        if location.name == MANIFEST and (save_record := read_save_record(location.parent)):
            listing[name] = _Listed(
                stat, (save_record.order.sequence if save_record.order else 0, save_record.time or 0)
            )
        children = location.children() if stat.is_folder and depth else {}
    for child, child_stat in children.items():
        listing |= _listing(location / child, depth - 1, f"{name}/{child}".lstrip("/"), child_stat)
    return listing


def _pooled(listings: list[dict[str, _Listed]]) -> dict[str, _Shared]:
    """Merges the ranks' listings. Where they differ on a file, the most recent version wins."""
    pool: dict[str, _Shared] = {}
    for rank, listing in {_digest(listing): (rank, listing) for rank, listing in enumerate(listings)}.values():
        for name, entry in listing.items():
            known = pool.setdefault(name, _Shared(len(pool), entry, []))
            if _recency(entry) > _recency(known.entry):
                known = pool[name] = _Shared(known.number, entry, [])
            if _recency(entry) == _recency(known.entry):
                known.holders.append(rank)
    return pool


def _recency(entry: _Listed) -> tuple[tuple[int, float], int]:
    """Returns the key by which versions of a file are ordered: a later manifest, or else a larger file, wins."""
    return entry.version, 0 if entry.stat.is_folder else entry.stat.size


class _Peers:
    """The pooled folder on one rank, which reads files through other ranks and serves its own to them."""

    def __init__(self, team: Team, root: Location, local_listing: dict[str, _Listed], pool: dict[str, _Shared]) -> None:
        self.team, self.root, self.pool = team, root, pool
        self.visible = {
            name for name, listed in local_listing.items() if _recency(listed) == _recency(pool[name].entry)
        }
        self.files: dict[str, File] = {}
        self._names = list(pool)
        self.requests = Requests(team, self._handle)

    def on_disk(self, name: str) -> Location:
        return self.root / name if name else self.root

    def read(self, name: str, start: int, buffer: memoryview) -> None:
        number, _, holders = self.pool[name]
        rank = holders[self.team.rank % len(holders)]
        for at in range(0, len(buffer), _MOST_BYTES):
            chunk = torch.frombuffer(buffer[at : at + _MOST_BYTES], dtype=torch.uint8)
            self.requests.ask(rank, _FileRange(number, start + at, len(chunk)), reply=chunk)

    def _handle(self, request: _FileRange, _: torch.Tensor) -> torch.Tensor:
        reply = torch.empty(request.size, dtype=torch.uint8, device="cpu")
        self.on_disk(self._names[request.number]).open().read_into(request.start, reply.numpy().data)
        return reply


class _PeerFile(File):
    def __init__(self, location: "_PooledLocation", size: int) -> None:
        super().__init__(location, size)
        self._peers, self._name = location.peers, location.relative

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._peers.read(self._name, start, buffer)


class _PooledLocation(Location):
    """A path in the pooled view, which is only for reading."""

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
        stats = {name: shared.entry.stat for (above, _, name), shared in paths if above == self.relative}
        if not stats:
            self.peers.on_disk(self.relative).children()  # a folder that is denied must not pass for an empty one
        return stats

    def open(self) -> File:
        stat = self.stat()
        if stat is None or self.relative in self.peers.visible:
            return self.peers.on_disk(self.relative).open()
        return self.peers.files.setdefault(self.relative, _PeerFile(self, stat.size))

    def identity(self) -> object:
        return self.path
