"""Any fsspec file system, through the calls that all of them have."""

import errno
import posixpath
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import count
from typing import Any, TypeVar

import fsspec
from fsspec.caching import ReadAheadCache

from unshard.errors import StorageError, UnshardError
from unshard.storage.base import Sink, Stat
from unshard.storage.local.durable import partial_path
from unshard.storage.remote.store import (
    DENIED,
    FOLDER,
    Condition,
    Diagnosis,
    ObjectInfo,
    Permit,
    Store,
    described,
    wait_asked_by,
)
from unshard.storage.remote.urls import Route

T = TypeVar("T")
_TAGS = ("generation", "ETag", "etag", "blob_id", "sha", "Last-Modified")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "created")
_TRANSIENT = (errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_HTTP_CLIENTS = ("aiohttp", "httpx", "requests")
_OPEN_FILES = 64


@dataclass
class _Look:
    """The last look-up of a file that is being read."""

    began: int = 0
    entry: ObjectInfo | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class PlainStore(Store):
    """A store behind any fsspec driver."""

    def __init__(self, route: Route, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(route, options)
        self.fs = fsspec.core.url_to_fs(route.url(path), **options)[0]
        # Only asynchronous drivers are sure to bear several threads.
        self._lock: AbstractContextManager[Any] = nullcontext() if self.fs.async_impl else threading.RLock()
        self._fetchers: dict[tuple[str, ObjectInfo], Callable[[int, int], bytes]] = {}
        self._looks: dict[str, _Look] = {}
        self._clock = count(1)

    def native(self, path: str) -> str:
        """Returns a path as the driver spells it."""
        query = self.route.after.partition("::")[0]
        return self.fs._strip_protocol(self.route._replace(before="", after=query).url(path))

    def call(self, verb: str, path: str, request: Callable[[], T], attempts: int | None = None) -> T:
        """Works like `attempt`, under the lock of a driver that may not bear several threads."""

        def alone() -> T:
            with self._lock:
                return request()

        return self.attempt(verb, path, alone, attempts)

    def entry(self, path: str) -> ObjectInfo | None:
        return self.call("read", path, lambda: self._look_up(path))

    def _look_up(self, path: str) -> ObjectInfo | None:
        self.fs.invalidate_cache()
        try:
            return _entry(self.fs.info(self.native(path)))
        except (FileNotFoundError, NotADirectoryError) as error:
            # The HTTP driver says this of every failure.
            if isinstance(error.__cause__, Exception) and status_of(error.__cause__) not in (None, 404):
                raise error.__cause__ from None
            return None

    def entries(self, folder: str) -> dict[str, ObjectInfo]:
        def request() -> dict[str, ObjectInfo]:
            self.fs.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                infos = {info["name"].rstrip("/"): info for info in self.fs.ls(self.native(folder), detail=True)}
                infos.pop(self.native(folder).rstrip("/"), None)
                return {posixpath.basename(name): _entry(info) for name, info in infos.items()}
            return {}

        return self.call("list", folder, request)

    def read_into(self, path: str, entry: ObjectInfo, start: int, buffer: memoryview) -> None:
        def request() -> None:
            data = b""
            with self._lock, suppress(FileNotFoundError):
                data = self._fetcher(path, entry)(start, start + len(buffer))
            # No request can name a version here, so the version is looked at afterwards.
            now = self._entry_since(path, next(self._clock))
            if now is None or now.stat.size != entry.stat.size or (now.tag and entry.tag and now.tag != entry.tag):
                raise self.changed(path)
            self.fill(path, buffer, data)

        self.attempt("read", path, request)

    def fill(self, path: str, buffer: memoryview, data: bytes) -> None:
        """Copies a reply into the buffer. One that is too long is refused, and one that is too short is retried."""
        if len(data) > len(buffer):
            raise StorageError(
                f"The server of {self.url(path)} cannot send part of a file. Download it first.", path=self.url(path)
            )
        if len(data) < len(buffer):
            raise ConnectionError(f"{len(data):,} of {len(buffer):,} bytes arrived")
        buffer[:] = data

    def _fetcher(self, path: str, entry: ObjectInfo) -> Callable[[int, int], bytes]:
        """Returns a function that fetches exactly one range of the file.

        Most drivers' `cat_file` opens the file for each range, and reads megabytes beyond it.
        """
        if self.fs.async_impl:
            return partial(self.fs.cat_file, self.native(path))
        if (path, entry) not in self._fetchers:
            if len(self._fetchers) == _OPEN_FILES:
                del self._fetchers[next(iter(self._fetchers))]
            file = self.fs.open(self.native(path), "rb")
            if isinstance(getattr(file, "cache", None), ReadAheadCache):
                self._fetchers[path, entry] = file.cache.fetcher
            else:
                file.close()
                self._fetchers[path, entry] = partial(self.fs.cat_file, self.native(path))
        return self._fetchers[path, entry]

    def _entry_since(self, path: str, moment: int) -> ObjectInfo | None:
        """Returns the file's entry from a look-up that began after `moment`.

        One look-up answers all the threads whose reads had ended when it began.
        """
        look = self._looks.setdefault(path, _Look())
        with look.lock:
            if look.began < moment:
                with self._lock:
                    began = next(self._clock)
                    look.entry, look.began = self._look_up(path), began
            return look.entry

    def create(self, path: str, size: int, temporary: str | None = None, permit: Permit | None = None) -> Sink:
        return _PlainSink(self, path, temporary or partial_path(path), permit)

    def copy(self, source: str, target: str, size: int, permit: Permit | None = None) -> None:
        self.make_parent(target)
        self.put_in_place(target, permit, partial(self.rename, source, target))  # not every driver can copy

    def rename(self, source: str, target: str, condition: Condition | None) -> None:
        """Renames a file. The calls that all drivers have take no condition."""
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # which would take the names for globs
            self.call("write", target, lambda: self.fs.cp_file(self.native(source), self.native(target)))
            self.delete(source)
        else:
            self.call("write", target, lambda: self.fs.mv(self.native(source), self.native(target)))

    def make_parent(self, path: str) -> None:
        self.call("write", path, lambda: self.fs.makedirs(self.native(posixpath.dirname(path)), exist_ok=True))

    def delete(self, path: str) -> None:
        def request() -> None:
            with suppress(FileNotFoundError):  # another process was quicker
                self.fs.rm_file(self.native(path))

        if self.entry(path):
            self.call("remove", path, request)

    def delete_folder(self, path: str) -> None:
        with suppress(UnshardError):
            if "/" in path and not self.entries(path):  # never a bucket
                self.call("remove", path, lambda: self.fs.rmdir(self.native(path)), 1)

    def _diagnose(self, error: Exception) -> Diagnosis:
        status = status_of(error)
        if isinstance(error, PermissionError) or status in (401, 403):
            return Diagnosis(described(error), DENIED)
        if isinstance(error, NotImplementedError):
            return Diagnosis("its driver cannot do that", "Use another file system.")
        transient = (
            isinstance(error, ConnectionError | TimeoutError)
            or getattr(error, "errno", None) in _TRANSIENT
            or (status in (408, 429) or status >= 500 if status else type(error).__module__.startswith(_HTTP_CLIENTS))
        )
        headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
        advice = None if transient else "Check the URL and the storage options."
        return Diagnosis(described(error), advice, wait_asked_by(headers))


class _PlainSink(Sink):
    """Writes beside the path, and renames. A stream cannot be taken up again, so only the driver retries."""

    ordered = True

    def __init__(self, store: PlainStore, path: str, temporary: str, permit: Permit | None) -> None:
        self._store, self._path, self._partial, self._permit = store, path, temporary, permit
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
        self._store.put_in_place(self._path, self._permit, partial(self._store.rename, self._partial, self._path))
        self._file = None

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(UnshardError):
                self._store.call("write", self._path, file.close, 1)
            with suppress(UnshardError):
                self._store.delete(self._partial)


def _entry(info: Mapping[str, Any]) -> ObjectInfo:
    if info["type"] == "directory":
        return FOLDER
    time = next((info[key] for key in _TIMES if info.get(key)), None)
    seconds = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None
    tag = next((info[key] for key in _TAGS if info.get(key)), None)
    # A listing and a single look-up may give one time as different types.
    tag = tag or (time if seconds is None else f"{seconds:.6f}")
    return ObjectInfo(Stat(False, int(info.get("size") or 0), seconds or 0), tag and str(tag))


def status_of(error: Exception) -> int | None:
    """Returns the status of the HTTP reply behind an error, or None."""
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    return next((status for status in statuses if isinstance(status, int) and status), None)
