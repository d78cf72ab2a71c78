"""Any fsspec file system, through the calls that all of them have."""

import errno
import posixpath
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from typing import Any, TypeVar

import fsspec

from unshard.errors import UnshardError
from unshard.storage.base import Sink, Stat
from unshard.storage.local.durable import partial_path
from unshard.storage.remote.store import DENIED, FOLDER, Entry, Store, Trouble, described
from unshard.storage.remote.urls import Route

T = TypeVar("T")
_TAGS = ("generation", "ETag", "etag", "blob_id", "sha", "Last-Modified")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
_PASSING = (errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH)


class PlainStore(Store):
    def __init__(self, route: Route, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(route, options)
        self.fs = fsspec.core.url_to_fs(route.url(path), **options)[0]
        # Only asynchronous drivers are sure to bear several threads.
        self._lock: AbstractContextManager[Any] = nullcontext() if self.fs.async_impl else threading.RLock()

    def native(self, path: str) -> str:
        query = self.route.after.partition("::")[0]
        return self.fs._strip_protocol(self.route._replace(before="", after=query).url(path))

    def call(self, verb: str, path: str, request: Callable[[], T], attempts: int | None = None) -> T:
        def alone() -> T:
            with self._lock:
                return request()

        return self.attempt(verb, path, alone, attempts)

    def entry(self, path: str) -> Entry | None:
        def request() -> Entry | None:
            self.fs.invalidate_cache()
            try:
                return _entry(self.fs.info(self.native(path)))
            except (FileNotFoundError, NotADirectoryError) as error:
                # The HTTP driver says this of every failure.
                if isinstance(error.__cause__, Exception) and _status(error.__cause__) not in (None, 404):
                    raise error.__cause__ from None
                return None

        return self.call("read", path, request)

    def entries(self, folder: str) -> dict[str, Entry]:
        def request() -> dict[str, Entry]:
            self.fs.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                found = {info["name"].rstrip("/"): info for info in self.fs.ls(self.native(folder), detail=True)}
                found.pop(self.native(folder).rstrip("/"), None)
                return {posixpath.basename(name): _entry(info) for name, info in found.items()}
            return {}

        return self.call("list", folder, request)

    def read_into(self, path: str, entry: Entry, start: int, buffer: memoryview) -> None:
        def request() -> None:
            data = b""
            with suppress(FileNotFoundError):
                data = self.fs.cat_file(self.native(path), start=start, end=start + len(buffer))
            # No request can name a version here, so the version is looked at afterwards.
            now = self.entry(path)
            if now is None or now.stat.size != entry.stat.size or (now.tag and entry.tag and now.tag != entry.tag):
                raise self.changed(path)
            if len(data) > len(buffer):
                raise UnshardError(f"The server of {self.url(path)} cannot send part of a file. Download it first.")
            if len(data) < len(buffer):
                raise ConnectionError(f"{len(data):,} of {len(buffer):,} bytes arrived")
            buffer[:] = data

        self.call("read", path, request)

    def create(self, path: str, size: int) -> Sink:
        return _PlainSink(self, path)

    def copy(self, source: str, target: str, size: int) -> None:
        self.make_parent(target)
        self.rename(source, target)  # not every driver can copy

    def rename(self, source: str, target: str) -> None:
        names = self.native(source), self.native(target)
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # which would take the names for globs
            self.call("write", target, lambda: self.fs.cp_file(*names))
            self.delete(source)
        else:
            self.call("write", target, lambda: self.fs.mv(*names))

    def make_parent(self, path: str) -> None:
        self.call("write", path, lambda: self.fs.makedirs(self.native(posixpath.dirname(path)), exist_ok=True))

    def delete(self, path: str) -> None:
        if self.entry(path):
            self.call("remove", path, lambda: self.fs.rm_file(self.native(path)))

    def delete_folder(self, path: str) -> None:
        with suppress(UnshardError):
            if "/" in path and not self.entries(path):  # never a bucket
                self.call("remove", path, lambda: self.fs.rmdir(self.native(path)), 1)

    def _diagnose(self, error: Exception) -> Trouble:
        status = _status(error)
        if isinstance(error, PermissionError) or status in (401, 403):
            return Trouble(described(error), DENIED)
        if isinstance(error, NotImplementedError):
            return Trouble("its driver cannot do that", "Use another file system.")
        passing = (
            isinstance(error, ConnectionError | TimeoutError)
            or getattr(error, "errno", None) in _PASSING
            or (status in (408, 429) or status >= 500 if status else type(error).__module__.startswith("aiohttp"))
        )
        return Trouble(described(error), None if passing else "Check the URL and the storage options.")


class _PlainSink(Sink):
    """Writes beside the path, and renames. A stream cannot be taken up again, so only the driver retries."""

    ordered = True

    def __init__(self, store: PlainStore, path: str) -> None:
        self._store, self._path, self._partial = store, path, partial_path(path)
        self._file: Any = None

    def write(self, start: int, data: bytes | memoryview) -> None:
        store = self._store
        if self._file is None:  # not before, since the driver's buffer comes with it
            store.make_parent(self._path)
            self._file = store.call("write", self._path, lambda: store.fs.open(store.native(self._partial), "wb"))
        store.call("write", self._path, lambda: self._file.write(bytes(data)), 1)

    def commit(self) -> None:
        if self._file is None:
            self.write(0, b"")
        self._store.call("write", self._path, self._file.close, 1)
        self._store.rename(self._partial, self._path)
        self._file = None

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(UnshardError):
                self._store.call("write", self._path, file.close, 1)
            with suppress(UnshardError):
                self._store.delete(self._partial)


def _entry(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    time = next((info[key] for key in _TIMES if info.get(key)), None)
    seconds = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None
    tag = next((info[key] for key in _TAGS if info.get(key)), None)
    # A listing and a single look-up may give one time as different types.
    tag = tag or (time if seconds is None else f"{seconds:.6f}")
    return Entry(Stat(False, int(info.get("size") or 0), seconds or 0), tag and str(tag))


def _status(error: Exception) -> int | None:
    """Of an HTTP reply."""
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int) and status), None)
