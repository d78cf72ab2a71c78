"""Putting several remote files in place as one step, as nearly as a store without renames allows.

First a plan is written, with the names to come. Where they replace nothing, the files go straight to those names, the
index last, and until it is there unshard does not see them. Otherwise they go to a staging folder, and the old
checkpoint stays whole until the new one is. Then the old files are removed, the index first, and the store copies the
new ones over, the index last. Meanwhile the folder holds no checkpoint, and never a mixture of two. Should that be
interrupted, the staging folder stays, and the next write of the same files has only the copying left to do.
"""

import json
import posixpath
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from unshard.errors import Malformed, StorageError, UnshardError, parsing, reworded
from unshard.forms import decode_json
from unshard.storage.base import Location, Staging, busy, stays_inside
from unshard.storage.local.durable import PARTIAL
from unshard.storage.local.staging import NOTES
from unshard.storage.remote.store import ObjectInfo, Store
from unshard.storage.threads import at_once

_PLAN = "plan"


class _Plan(NamedTuple):
    names: list[str]  # the index last
    direct: bool
    writer: str  # makes it differ from the plan of another process


class RemoteStaging(Staging):
    def __init__(self, folder: Location, store: Store, key: str, names: Sequence[str], old: Sequence[str]) -> None:
        self._folder, self._store, self._key = folder, store, key
        self._stage = posixpath.join(key, PARTIAL)
        self._done = False
        entries = store.entries(key)
        earlier, left = _read_plan(store, key, entries), unfinished_files(store, key, entries)
        in_the_way = {*old, *(entries.keys() & set(names))} - set(left)
        self._plan = _Plan(list(names), not in_the_way and (not earlier or earlier.direct), uuid.uuid4().hex)
        self.path = folder.path if self._plan.direct else store.url(self._stage)
        self.notes = store.url(f"{self._stage}/{NOTES}")
        if earlier:
            store.abort_uploads(key if earlier.direct else self._stage, earlier.names)
            folder.remove(set(left) - set(names if self._plan.direct else ()), sync=True)
        try:
            (folder / PARTIAL / _PLAN).write(json.dumps(self._plan).encode(), sync=True)
            self._written = store.entry(f"{self._stage}/{_PLAN}")
        except BaseException:
            with suppress(UnshardError):  # an earlier attempt's files still need a plan
                folder.remove([] if earlier else [f"{PARTIAL}/{_PLAN}"], sync=True)
            raise

    def _is_own(self) -> bool:
        return self._store.entry(f"{self._stage}/{_PLAN}") == self._written

    def require_own(self) -> None:
        """A second writer shows in the plan."""
        if not self._is_own():
            raise busy(self._folder)

    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        if not self._plan.direct:
            self.keep = True  # from here on, the staged files are all that is left
            try:
                self._replace(new, old)
            except UnshardError as error:
                raise reworded(
                    error,
                    f"{error.message} {self._folder} may hold no checkpoint until the same command has run again.",
                ) from None
        self._done = True

    def _replace(self, new: Sequence[str], old: Sequence[str]) -> None:
        def place(name: str) -> None:
            source = f"{self._stage}/{name}"
            if (entry := self._store.entry(source)) is None:
                raise StorageError(
                    f"{self._store.url(source)} was removed by another process.", path=self._store.url(source)
                )
            self._store.copy(source, posixpath.join(self._key, name), entry.stat.size)

        if list(old) != list(new[-1:]):  # a single file, with no index, is replaced in one step
            self._folder.remove(old[-1:], sync=True)
            self._folder.remove(old[:-1], sync=True)
        at_once(new[:-1], place)
        place(new[-1])

    def close(self) -> None:
        """The plan goes last."""
        if self.keep and not self._done:
            return
        with suppress(UnshardError):
            if not self._is_own():
                return
            if self._plan.direct and not self._done:
                self._folder.remove(self._plan.names[-1:], sync=True)
                self._folder.remove(self._plan.names[:-1], sync=True)
            staged = [f"{PARTIAL}/{name}" for name in self._files_under(self._stage) if name != _PLAN]
            self._folder.remove(staged, sync=True)
            self._folder.remove([f"{PARTIAL}/{_PLAN}"], sync=True)
            self._folder.remove_if_empty()

    def _files_under(self, folder: str) -> list[str]:
        names: list[str] = []
        for name, entry in self._store.entries(folder).items():
            inner = self._files_under(f"{folder}/{name}") if entry.stat.is_folder else [""]
            names += [f"{name}/{rest}".rstrip("/") for rest in inner]
        return names


def unfinished_files(store: Store, folder: str, entries: Mapping[str, ObjectInfo]) -> list[str]:
    """Returns the names that a write into `folder`, running or killed, may have taken before its index."""
    plan = _read_plan(store, folder, entries)
    return plan.names if plan and plan.direct and plan.names[-1] not in entries else []


def _read_plan(store: Store, folder: str, entries: Mapping[str, ObjectInfo]) -> _Plan | None:
    path = posixpath.join(folder, PARTIAL, _PLAN)
    if PARTIAL not in entries or (entry := store.entry(path)) is None:
        return None
    with parsing(store.url(path)):
        if not 0 < entry.stat.size < 1 << 26:
            raise Malformed("it is not of a plan's size")
        text = bytearray(entry.stat.size)
        store.read_into(path, entry, 0, memoryview(text))
        plan = _Plan(*decode_json(text, ([str], bool, str)))
        if not plan.names or not all(map(stays_inside, plan.names)):
            raise Malformed("it names a file outside the folder")
        return plan
