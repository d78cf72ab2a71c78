"""Reading local files, any number of them, within the limit on open files."""

import os
import resource
import stat as modes
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from unshard.errors import AccessDenied, DamageError
from unshard.storage.base import ANYONE, CLAIMS, Claims, File, Location, Sink, Staging, Stat, changed
from unshard.storage.local.claims import LocalClaims
from unshard.storage.local.durable import LocalSink, partial_path, reporting, sync_folder
from unshard.storage.local.permissions import readable_by
from unshard.storage.local.staging import LocalStaging, pending_changes

_Version = tuple[int, int, int]


class _Descriptor:
    """A file descriptor that closes with its last reference, so that dropping it from the cache disturbs no read."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        os.close(self.number)


class OpenFiles:
    """The descriptors of one operation. A file whose descriptor was dropped is opened again when it is next read."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[str, _Version], _Descriptor] = {}
        self._lock = threading.Lock()
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = 4096 if allowed < 0 else min(max(allowed // 8, 4), 4096)  # most are left to the program

    def descriptor(self, path: str, version: _Version) -> _Descriptor:
        """Returns an open descriptor of the file, and raises `Changed` if it is no longer this version."""
        if descriptor := self._descriptors.get((path, version)):
            return descriptor
        try:
            descriptor = _Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        except FileNotFoundError:
            raise changed(path) from None
        if _version(os.fstat(descriptor.number)) != version:
            raise changed(path)
        with self._lock:
            self._descriptors[path, version] = descriptor
            if len(self._descriptors) > self._most:
                del self._descriptors[next(iter(self._descriptors))]
        return descriptor

    def close(self) -> None:
        with self._lock:
            self._descriptors.clear()


def _version(status: os.stat_result) -> _Version:
    return status.st_size, status.st_ino, status.st_mtime_ns


class LocalFile(File):
    def __init__(self, location: "LocalLocation", status: os.stat_result, open_files: OpenFiles) -> None:
        super().__init__(location, status.st_size)
        self._path, self._version = location.current_path(), _version(status)
        self._open_files = open_files
        self.version = location.version()

    def read_into(self, start: int, buffer: memoryview) -> None:
        try:
            descriptor = self._open_files.descriptor(self._path, self._version)
            while count := os.preadv(descriptor.number, (buffer,), start):
                if count == len(buffer):
                    return
                start, buffer = start + count, buffer[count:]
        except OSError:
            with reporting("read", self):
                raise
        if len(buffer):
            raise DamageError(
                f"{self} is truncated: it ends before byte {start + 1:,}. Copy or download it again.", path=self
            )


class LocalLocation(Location):
    def __init__(self, path: str, open_files: OpenFiles, files: dict[str, File]) -> None:
        super().__init__(path.rstrip("/") or "/")
        self._open_files = open_files
        self._files = files
        self._actual: str | None = self.path  # elsewhere, or nowhere, in a folder whose overwrite was interrupted
        self._pending: dict[str, str | None] | None = None

    def at(self, path: str) -> "LocalLocation":
        return LocalLocation(path, self._open_files, self._files)

    def afresh(self) -> "LocalLocation":
        return LocalLocation(self.path, self._open_files, {})

    def close_files(self) -> None:
        self._open_files.close()

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def parent(self) -> "LocalLocation":
        plain = os.path.basename(self.path) not in (".", "..")
        return self.at((os.path.dirname(self.path) or ".") if plain else os.path.join(self.path, ".."))

    def _child(self, relative: str) -> "LocalLocation":
        child = self.at(os.path.join(self.path, relative))
        child._actual = self._changes().get(relative, child.path)
        return child

    def _changes(self) -> dict[str, str | None]:
        """Returns the `pending_changes` of this folder, which are read once."""
        if self._pending is None:
            self._pending = pending_changes(self.path)
        return self._pending

    def current_path(self) -> str:
        """Returns the absolute path at which the file is now, in the staging folder after an interrupted commit."""
        return os.path.abspath(self._actual or self.path)

    def _status(self) -> os.stat_result | None:
        if self._actual is None:
            return None
        with reporting("read", self), suppress(FileNotFoundError, NotADirectoryError):
            return os.stat(self._actual)
        return None

    def stat(self) -> Stat | None:
        status = self._status()
        return status and Stat(modes.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)

    def readable_by(self) -> int:
        return readable_by(status.st_mode) if (status := self._status()) else ANYONE

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def children(self) -> dict[str, Stat]:
        names = {name.partition("/")[0] for name in self._changes()}
        with reporting("list", self), suppress(FileNotFoundError, NotADirectoryError):
            names.update(os.listdir(self.path))
        # A symlink that dangles or is denied counts as an empty file, so that a checkpoint that needs it is refused.
        stats = {name: self._stat_of(name) for name in sorted(names)}
        dangling = {name for name in names if not stats[name] and os.path.islink(os.path.join(self.path, name))}
        return {name: stat or Stat(False, 0, 0) for name, stat in stats.items() if stat or name in dangling}

    def _stat_of(self, name: str) -> Stat | None:
        try:
            return self._child(name).stat()
        except AccessDenied:
            if os.path.islink(os.path.join(self.path, name)):
                return None
            raise

    def open(self) -> File:
        if self.path not in self._files:
            status = self._status()
            if status is None or modes.S_ISDIR(status.st_mode):
                raise DamageError(f"{self} is missing. Copy the whole checkpoint, with all of its files.", path=self)
            # Threads must agree on one object, or each would read the whole of a checksum that they share.
            self._files.setdefault(self.path, LocalFile(self, status, self._open_files))
        return self._files[self.path]

    def identity(self) -> object:
        try:
            status = os.stat(self.current_path())
        except OSError:
            return os.path.realpath(self.path)
        return status.st_dev, status.st_ino

    def version(self) -> str | None:
        try:
            status = os.stat(path := self.current_path())
        except OSError:
            return None
        # A copy can keep the time of modification, but not that of the last change.
        return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def create(self, size: int, *, sync: bool, max_mode: int = ANYONE) -> Sink:
        return LocalSink(self.path, size, sync=sync, max_mode=max_mode)

    def stage(self, names: Sequence[str], old: Sequence[str], *, sync: bool) -> Staging:
        return LocalStaging(self.path, sync=sync)

    def finish_overwrite(self, *, sync: bool) -> None:
        if pending_changes(self.path):
            LocalStaging(self.path, sync=sync).close()

    def claims(self) -> Claims:
        return LocalClaims(self, partial_path(self.path + CLAIMS))

    def remove(self, names: Iterable[str], *, sync: bool) -> None:
        names = list(names)
        with reporting("remove files from", self):
            for name in names:
                with suppress(FileNotFoundError):
                    os.unlink((self / name).path)
            for folder in sorted({up for name in names for up in PurePosixPath(name).parents[:-1]}, reverse=True):
                self._child(str(folder)).remove_if_empty()
            if sync and names:
                with suppress(FileNotFoundError):
                    sync_folder(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)
