"""Putting several local files in place atomically.

The files are written in a staging folder. Where the destination is new, that folder is renamed to it. Otherwise a
journal is written, which is the commit, and the files are moved over one by one. Should that be interrupted, unshard
reads the folder as the journal says it will be, and the next write finishes the move. Other readers find no index in
the meantime, since the old one goes first and the new one comes last.
"""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from unshard.errors import Malformed, parsing
from unshard.schema import decode_json
from unshard.storage.base import Staging, stays_inside
from unshard.storage.local.durable import (
    PARTIAL,
    LocalSink,
    lock,
    make_folders,
    partial_path,
    remove_folders,
    reporting,
    retry_if_folders_vanish,
    sync_folder,
)

JOURNAL = ".journal"
NOTES = ".notes"


class LocalStaging(Staging):
    """Holds the staging folder for `folder` until `close`."""

    def __init__(self, folder: str, *, sync: bool) -> None:
        self._folder = folder
        self._sync = sync
        with reporting("write", folder):
            self._in_place = os.path.isdir(folder)
            self.path = os.path.join(folder, PARTIAL) if self._in_place else partial_path(folder)
            self.notes = os.path.join(self.path, NOTES)
            made = retry_if_folders_vanish(lambda: make_folders(self.path, sync=sync))
            self._made = made[1:]
            try:
                self._lock = os.open(self.path, os.O_RDONLY)
            except OSError:
                remove_folders(made)
                raise
        try:
            lock(self._lock, folder)
            with reporting("write", folder):
                if self._in_place:
                    self._follow_journal()
        except BaseException:
            os.close(self._lock)
            raise

    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        with reporting("write", self._folder):
            self._keep_only(new)
            if not self._in_place:
                os.rename(self.path, self._folder)
                self._made = []
                if self._sync:
                    sync_folder(os.path.dirname(self._folder))
                return
            journal = encode_journal(new, old)
            LocalSink(os.path.join(self.path, JOURNAL), len(journal), sync=self._sync).commit_with(journal)
            self._follow_journal()

    def close(self) -> None:
        if not self.keep and not os.path.exists(os.path.join(self.path, JOURNAL)):
            shutil.rmtree(self.path, ignore_errors=True)
            remove_folders(self._made)
        with suppress(OSError):
            os.close(self._lock)

    def _keep_only(self, names: Sequence[str]) -> None:
        """Removes all other files from the staging folder, such as those that a killed attempt left."""
        wanted = {os.path.join(self.path, name) for name in names}
        for folder, _, files in os.walk(self.path, topdown=False):
            for path in {os.path.join(folder, name) for name in files} - wanted:
                os.unlink(path)
            if folder != self.path and not os.listdir(folder):
                os.rmdir(folder)

    def _follow_journal(self) -> None:
        """Moves the files of a committed overwrite to their places. It can be repeated from any point."""
        new, old = _read_journal(self._folder)
        if not new:
            return
        waiting = [name for name in new if os.path.exists(os.path.join(self.path, name))]
        for name in reversed(old):
            # A single file, with no index, is replaced atomically.
            if name not in new or (name == new[-1] and len(waiting) > 1):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._folder, name))
        for name in waiting:
            target = os.path.join(self._folder, name)
            make_folders(os.path.dirname(target), sync=self._sync)
            os.replace(os.path.join(self.path, name), target)
        for subfolder in sorted({os.path.dirname(name) for name in (*new, *old)}, reverse=True):
            path = os.path.join(self._folder, subfolder)
            if subfolder and os.path.isdir(path) and not os.listdir(path):
                os.rmdir(path)
            elif self._sync and os.path.isdir(path):
                sync_folder(path)
        os.unlink(os.path.join(self.path, JOURNAL))
        if self._sync:
            sync_folder(self.path)


def pending_changes(folder: str) -> dict[str, str | None]:
    """Maps each new file that an interrupted commit left staged to its path, and each outdated file to None."""
    new, old = _read_journal(folder)
    changes: dict[str, str | None] = dict.fromkeys(set(old) - set(new))
    staged = {name: os.path.join(folder, PARTIAL, name) for name in new}
    return changes | {name: path for name, path in staged.items() if os.path.exists(path)}


def _read_journal(folder: str) -> tuple[list[str], list[str]]:
    """Returns the new and the old names in a folder's journal. Both are empty if it has none."""
    path = os.path.join(folder, PARTIAL, JOURNAL)
    if not os.path.exists(path):
        return [], []
    with reporting("read", path), parsing(path), open(path, "rb") as file:
        return decode_journal(file.read())


def encode_journal(new: Sequence[str], old: Sequence[str]) -> bytes:
    return json.dumps({"new": new, "old": old}).encode()


def decode_journal(text: bytes | bytearray) -> tuple[list[str], list[str]]:
    journal = decode_json(text, {"new": [str], "old": [str]})
    if not all(map(stays_inside, journal["new"] + journal["old"])):
        raise Malformed("it names a file outside the folder")
    return journal["new"], journal["old"]
