"""Files and folders behind a URL, read with as few round trips in a row as can be.

One listing answers for all the files in a folder. Metadata is read a page at a time. And files that are named alike
are arranged alike, so once two of them were read at one end, that end of the next ones is fetched side by side.
"""

import posixpath
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from unshard.errors import DamageError, UnshardError
from unshard.storage.base import ANYONE, Claims, File, Location, Sink, Staging, Stat
from unshard.storage.local.durable import PARTIAL
from unshard.storage.remote.claims import RemoteClaims
from unshard.storage.remote.ranges import RecentRanges, held
from unshard.storage.remote.staging import RemoteStaging, follow_journal, pending_changes
from unshard.storage.remote.store import FOLDER, ObjectInfo, Store
from unshard.storage.threads import at_once

_PAGE = 8 << 10
_MOST_KEPT = 512 << 10  # of one read
_FILES_AHEAD = 15
_LOOKUPS_BEFORE_LISTING = 3


@dataclass
class Connection:
    """A store, as one `Storage` uses it."""

    store: Store
    files: dict[str, "RemoteFile"] = field(default_factory=dict)
    recent: RecentRanges = field(default_factory=RecentRanges)
    # For a family of names and an end of their files: the file that was read there last, and how far from that end.
    usual_reads: dict[tuple[str, bool], tuple[str, int]] = field(default_factory=dict)


@dataclass
class _Seen:
    """What a location and those derived from it have found. That a file is absent is never remembered."""

    folders: defaultdict[str, dict[str, ObjectInfo]] = field(default_factory=lambda: defaultdict(dict))
    families: dict[str, list[str]] = field(default_factory=dict)
    lookups: Counter[str] = field(default_factory=Counter)  # by folder
    # The files that an interrupted overwrite has left in its staging folder, with their keys there.
    staged: dict[str, tuple[str, ObjectInfo]] = field(default_factory=dict)


def _family(path: str) -> str:
    """Returns the path with the numbers in its last name replaced by `#`."""
    folder, name = posixpath.split(path)
    return f"{folder}/{re.sub('[0-9]+', '#', name)}"


class RemoteLocation(Location):
    """A file or folder in a store. `path` is its URL without credentials, and `key` that without its scheme."""

    is_remote = True

    def __init__(self, connection: Connection, key: str, seen: _Seen | None = None) -> None:
        super().__init__(connection.store.url(key))
        self.connection, self.store, self.key = connection, connection.store, key
        self._seen = seen or _Seen()

    def at(self, path: str) -> "RemoteLocation":
        return RemoteLocation(self.connection, path.split("://", 1)[-1].rstrip("/"))

    def afresh(self) -> "RemoteLocation":
        return RemoteLocation(Connection(self.store), self.key)

    @property
    def parent(self) -> "RemoteLocation":
        return RemoteLocation(self.connection, self.store.parent(self.key), self._seen)

    def _child(self, relative: str) -> "RemoteLocation":
        return RemoteLocation(self.connection, posixpath.join(self.key, posixpath.normpath(relative)), self._seen)

    @property
    def _beside(self) -> dict[str, ObjectInfo]:
        """What is known in the folder that this is in, by key."""
        return self._seen.folders[posixpath.dirname(self.key)]

    @property
    def current_key(self) -> str:
        """The key at which the file is now, in the staging folder after an interrupted commit."""
        return self._seen.staged[self.key][0] if self.key in self._seen.staged else self.key

    def _entry(self) -> ObjectInfo | None:
        """Looks this path up, unless it is known. After a few look-ups in one folder, it lists the folder instead."""
        if self.key in self._seen.staged:
            return self._seen.staged[self.key][1]
        if self.key not in self._beside:
            self._seen.lookups[folder := posixpath.dirname(self.key)] += 1
            if self._seen.lookups[folder] == _LOOKUPS_BEFORE_LISTING:
                with suppress(UnshardError):  # reading may be allowed where listing is not
                    self.parent._list()
        if entry := self._beside.get(self.key) or self.store.entry(self.key):
            self._beside[self.key] = entry
        return entry

    def _list(self) -> dict[str, ObjectInfo]:
        """Lists this folder, and remembers its entries and their families."""
        entries = dict(sorted(self.store.entries(self.key).items()))
        by_key = self._seen.folders[self.key] = {posixpath.join(self.key, n): entry for n, entry in entries.items()}
        families: dict[str, list[str]] = {}
        for key in sorted((key for key, entry in list(by_key.items()) if entry.stat.size), key=_in_order):
            families.setdefault(_family(key), []).append(key)
        self._seen.families |= families
        return entries

    def stat(self) -> Stat | None:
        return entry.stat if (entry := self._entry()) else None

    def children(self) -> dict[str, Stat]:
        entries = self._list()
        for name, entry in pending_changes(self.store, self.key, entries).items():
            if entry is None:
                entries.pop(name, None)
                continue
            self._seen.staged[posixpath.join(self.key, name)] = posixpath.join(self.key, PARTIAL, name), entry
            entries[name.partition("/")[0]] = FOLDER if "/" in name else entry
        return {name: entry.stat for name, entry in sorted(entries.items())}

    def open(self) -> "RemoteFile":
        files = self.connection.files
        if self.key not in files:
            entry = self._entry()
            if entry is None or entry.stat.is_folder:
                raise DamageError(f"{self} is missing. Copy the whole checkpoint, with all of its files.", path=self)
            files.setdefault(self.key, RemoteFile(self, entry))
        return files[self.key]

    def next_alike(self) -> list["RemoteFile"]:
        """Returns the files after this one whose names differ only in their numbers."""
        family = self._seen.families.get(_family(self.key), [])
        first = bisect_right(family, _in_order(self.key), key=_in_order)
        known = [key for key in family[first : first + _FILES_AHEAD] if key in self._beside]
        return [RemoteLocation(self.connection, key, self._seen).open() for key in known]

    def identity(self) -> object:
        return self.store.route.scheme.replace("s3a", "s3"), self.key.strip("/")

    def version(self) -> str | None:
        return _version(self, self._entry())

    def create(self, size: int, *, sync: bool, max_mode: int = ANYONE) -> Sink:
        self._forget()
        return self.store.create(self.key, size)

    def stage(self, names: Sequence[str], old: Sequence[str], *, sync: bool) -> Staging:
        return RemoteStaging(self, self.store, self.key, names, old)

    def finish_overwrite(self, *, sync: bool) -> None:
        follow_journal(self.store, self.key)

    def claims(self) -> Claims:
        return RemoteClaims(self, self.store, self.key)

    def remove(self, names: Iterable[str], *, sync: bool) -> None:
        """Removes these files in no particular order, and the subfolders that this leaves empty."""

        def remove_one(name: str) -> None:
            file = self / name
            assert isinstance(file, RemoteLocation)
            file._forget()
            self.store.delete(file.key)

        names = list(names)
        at_once(names, remove_one)
        for folder in sorted({up for name in names for up in PurePosixPath(name).parents[:-1]}, reverse=True):
            self._child(str(folder)).remove_if_empty()

    def remove_if_empty(self) -> None:
        self._forget()
        self.store.delete_folder(self.key)

    def _forget(self) -> None:
        self._beside.pop(self.key, None)
        self._seen.staged.pop(self.key, None)
        self.connection.files.pop(self.key, None)


def _in_order(key: str) -> tuple[int, str]:
    """Returns a sort key by which the names of one family come in the order of their numbers."""
    return len(key), key


def _version(location: Location, entry: ObjectInfo | None) -> str | None:
    return f"{location} {entry.stat.size} {entry.tag}" if entry and entry.tag else None


class RemoteFile(File):
    is_remote = True
    location: RemoteLocation

    def __init__(self, location: RemoteLocation, entry: ObjectInfo) -> None:
        super().__init__(location, entry.stat.size)
        self.version = _version(location, entry)
        self._key, self._entry, self._recent = location.current_key, entry, location.connection.recent

    def read_into(self, start: int, buffer: memoryview) -> None:
        self.require(start, len(buffer))
        if (data := self._at_hand(start, len(buffer))) is not None:
            buffer[:] = data
        elif len(buffer):
            self.location.store.read_into(self._key, self._entry, start, buffer)

    def read(self, start: int, size: int) -> bytes:
        self.require(start, size)
        if 0 < size <= _MOST_KEPT and self._at_hand(start, size) is None:
            if start < _PAGE:
                self._fetch_end(start + size, is_head=True)
            elif start + size > self.size - _PAGE:
                self._fetch_end(self.size - start, is_head=False)
            else:
                self._fetch(start, min(start + max(size, _PAGE), self.size))
        return super().read(start, size)

    def _at_hand(self, start: int, size: int) -> memoryview | None:
        """Returns these bytes if they have already been fetched, and otherwise None."""
        data = held(self, start, size)
        return self._recent.get(self, start, size) if data is None else data

    def _fetch_end(self, needed: int, *, is_head: bool) -> None:
        """Fetches the head or the tail of this file, and of the next ones alike if another was read there before."""
        key, usual_reads = self.location.key, self.location.connection.usual_reads
        last, usual = usual_reads.get((_family(key), is_head), (key, 0))
        length = max(usual, needed + needed // 8, _PAGE)
        usual_reads[_family(key), is_head] = key, length

        def fetch(file: RemoteFile) -> None:
            size = min(length, file.size)
            start = 0 if is_head else file.size - size
            try:
                if self._recent.get(file, start, size) is None:
                    file._fetch(start, start + size)
            except UnshardError:
                if file is self:  # the others were a guess, and may never be wanted
                    raise

        at_once([self, *(self.location.next_alike() if last != key else [])], fetch)

    def _fetch(self, start: int, end: int) -> None:
        data = memoryview(bytearray(end - start))
        self.read_into(start, data)
        self._recent.put(self, start, data)
