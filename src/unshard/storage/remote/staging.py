"""Putting several remote files in place atomically, as nearly as a store without renames allows.

First a plan is written, with the names to come. Where they replace nothing, the files go straight to those names, the
index last, and until it is there unshard does not see them. Otherwise they go to a staging folder, and a journal is
written, which is the commit. Then the old files are removed, the index first, and the store copies the new ones over,
the index last. Meanwhile unshard reads the folder as the journal says it will be, and other readers find no index.
Should that be interrupted, the next write finishes it.
"""

import json
import posixpath
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from unshard.errors import Malformed, UnshardError, parsing, reworded
from unshard.schema import decode_json
from unshard.storage.base import Location, Staging, busy, stays_inside
from unshard.storage.local.durable import PARTIAL
from unshard.storage.local.staging import JOURNAL, NOTES, decode_journal, encode_journal
from unshard.storage.remote.store import ObjectInfo, Store
from unshard.storage.threads import at_once

_PLAN = "plan"


class _Plan(NamedTuple):
    """What a writer notes before it writes any file."""

    names: list[str]  # the index last
    direct: bool  # the files go straight to their names, and not to the staging folder
    writer: str  # makes it differ from the plan of another process


class RemoteStaging(Staging):
    def __init__(self, folder: Location, store: Store, key: str, names: Sequence[str], old: Sequence[str]) -> None:
        self._folder, self._store, self._key = folder, store, key
        self._stage = posixpath.join(key, PARTIAL)
        self._done = False
        if PARTIAL in (entries := store.entries(key)):
            follow_journal(store, key)
        earlier = _read_plan(store, key) if PARTIAL in entries else None
        left = _unfinished_files(earlier, entries)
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
        """Says whether the plan in the store is still the one that this writer put there."""
        return self._store.entry(f"{self._stage}/{_PLAN}") == self._written

    def require_own(self) -> None:
        """Raises if a second writer has replaced the plan."""
        if not self._is_own():
            raise busy(self._folder)

    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        if not self._plan.direct:
            self.keep = True  # a write that seems to fail may have taken effect
            (self._folder / PARTIAL / JOURNAL).write(encode_journal(new, old), sync=True)
            try:
                follow_journal(self._store, self._key)
            except UnshardError as error:
                raise reworded(
                    error,
                    f"{error.message} unshard reads the new checkpoint in {self._folder}. Other readers can when the "
                    "same command has run again.",
                ) from None
        self._done = True

    def close(self) -> None:
        """Removes what was not committed, and the plan last, unless a later attempt or another writer needs it."""
        if self.keep and not self._done:
            return
        with suppress(UnshardError):
            if not self._is_own():
                return
            if self._plan.direct and not self._done:
                self._folder.remove(self._plan.names[-1:], sync=True)
                self._folder.remove(self._plan.names[:-1], sync=True)
            staged = [f"{PARTIAL}/{name}" for name in _files_under(self._store, self._stage) if name != _PLAN]
            self._folder.remove(staged, sync=True)
            self._folder.remove([f"{PARTIAL}/{_PLAN}"], sync=True)
            self._folder.remove_if_empty()


def follow_journal(store: Store, folder: str) -> None:
    """Moves the files of a committed overwrite to their places, if there is one. It can be repeated from any point."""
    stage = posixpath.join(folder, PARTIAL)
    new, old = _read_journal(store, folder)
    if not new:
        return
    staged = _files_under(store, stage)
    waiting = [name for name in new if name in staged]

    def remove(name: str) -> None:
        store.delete(posixpath.join(folder, name))

    def place(name: str) -> None:
        store.copy(f"{stage}/{name}", posixpath.join(folder, name), staged[name].stat.size)

    if old and (old[-1] not in new or len(waiting) > 1):  # a single file, with no index, is replaced atomically
        remove(old[-1])
    at_once([name for name in old if name not in new], remove)
    at_once(waiting[:-1], place)
    at_once(waiting[-1:], place)
    for subfolder in {posixpath.dirname(name) for name in old} - {""}:
        store.delete_folder(posixpath.join(folder, subfolder))
    store.delete(f"{stage}/{JOURNAL}")


def pending_changes(store: Store, folder: str, entries: Mapping[str, ObjectInfo]) -> dict[str, ObjectInfo | None]:
    """Returns the files that a write has committed but left in the staging folder, and None for those to be ignored."""
    if PARTIAL not in entries:
        return {}
    new, old = _read_journal(store, folder)
    if not new:
        return dict.fromkeys(_unfinished_files(_read_plan(store, folder), entries))
    staged = _files_under(store, posixpath.join(folder, PARTIAL))
    return {**dict.fromkeys(set(old) - set(new)), **{name: staged[name] for name in new if name in staged}}


def _unfinished_files(plan: _Plan | None, entries: Mapping[str, ObjectInfo]) -> list[str]:
    """Returns the names that a write, running or killed, may have taken before its index."""
    return plan.names if plan and plan.direct and plan.names[-1] not in entries else []


def _files_under(store: Store, folder: str) -> dict[str, ObjectInfo]:
    files: dict[str, ObjectInfo] = {}
    for name, entry in store.entries(folder).items():
        inner = _files_under(store, f"{folder}/{name}") if entry.stat.is_folder else {"": entry}
        files |= {f"{name}/{rest}".rstrip("/"): file for rest, file in inner.items()}
    return files


def _read_journal(store: Store, folder: str) -> tuple[list[str], list[str]]:
    path = posixpath.join(folder, PARTIAL, JOURNAL)
    with parsing(store.url(path)):
        return ([], []) if (text := _read_note(store, path)) is None else decode_journal(text)


def _read_plan(store: Store, folder: str) -> _Plan | None:
    path = posixpath.join(folder, PARTIAL, _PLAN)
    with parsing(store.url(path)):
        if (text := _read_note(store, path)) is None:
            return None
        plan = _Plan(*decode_json(text, ([str], bool, str)))
        if not plan.names or not all(map(stays_inside, plan.names)):
            raise Malformed("it names a file outside the folder")
        return plan


def _read_note(store: Store, path: str) -> bytearray | None:
    """Returns the bytes of a plan or a journal, or None if there is none."""
    if (entry := store.entry(path)) is None:
        return None
    if not 0 < entry.stat.size < 1 << 26:
        raise Malformed("it is empty, or far too large")
    store.read_into(path, entry, 0, memoryview(text := bytearray(entry.stat.size)))
    return text
