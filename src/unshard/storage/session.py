"""The entry to storage."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from unshard.errors import UsageError
from unshard.storage.base import File, Location
from unshard.storage.local.files import LocalLocation, OpenFiles
from unshard.storage.remote.urls import Route, split_url

if TYPE_CHECKING:
    from unshard.storage.remote.files import Connection


_to_close: ContextVar[list["Storage"] | None] = ContextVar("to_close", default=None)


@contextmanager
def files_closed() -> Iterator[list["Storage"]]:
    """Closes every `Storage` that is made inside the block, when that ends.

    It yields the list of them. Take one off the list to keep it open.
    """
    storages: list[Storage] = []
    token = _to_close.set(storages)
    try:
        yield storages
    finally:
        _to_close.reset(token)
        for storage in storages:
            storage.close()


class Storage:
    """The files of one operation."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise UsageError(f"storage_options must be a dict, and is a {type(options).__name__}.")
        self._options = dict(options or {})
        self._open_files = OpenFiles()
        self._files: dict[str, File] = {}
        self._connections: dict[tuple[Route, str], Connection] = {}
        if (to_close := _to_close.get()) is not None:
            to_close.append(self)

    def close(self) -> None:
        """Closes the files. One that is read afterwards opens again."""
        self._open_files.close()

    def files(self) -> list[File]:
        """Returns every file that has been opened, other than through `Location.afresh`."""
        remote = (file for connection in self._connections.values() for file in connection.files.values())
        return [*self._files.values(), *remote]

    def locate(self, path: str | os.PathLike[str]) -> Location:
        """Returns the location of a path or a URL, which need not exist."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            given = repr(path) if isinstance(path, str | None) else f"an object of type {type(path).__name__}"
            raise UsageError(f"Expected a path or a URL, and got {given}. Check the order of the arguments.")
        # A pathlib-like object for a store gives its URL as text.
        text = str(path) if "://" in str(path) else os.fspath(path)
        if "\0" in text:
            raise UsageError("Expected a path or a URL, and got text with a null character in it.")
        if url := split_url(text):
            return self._remote(*url)
        path = text.removeprefix("file://").removeprefix("local://")
        return LocalLocation(os.path.expanduser(path), self._open_files, self._files)

    def _remote(self, route: Route, path: str) -> Location:
        from unshard.storage.remote.drivers import connect
        from unshard.storage.remote.files import Connection, RemoteLocation

        host = path.partition("/")[0]
        if not host and route.scheme in ("s3", "s3a"):
            raise UsageError("The URL names no bucket. Write it as s3://bucket/path.")
        if (route, host) not in self._connections:
            self._connections[route, host] = Connection(connect(route, path, self._options))
        return RemoteLocation(self._connections[route, host], path)
