"""The entry to storage."""

import os
from collections.abc import Mapping
from typing import Any

from unshard.errors import UnshardError
from unshard.storage.base import File, Location
from unshard.storage.local import LocalLocation, OpenFiles


class Storage:
    """The files that one operation has open. They close when nothing refers to them any more."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(options or {})
        self._open_files = OpenFiles()
        self._files: dict[str, File] = {}

    def opened(self) -> list[Location]:
        return [file.location for file in self._files.values()]

    def locate(self, path: str | os.PathLike[str]) -> Location:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise UnshardError(f"Expected a path or a URL, and got {path!r:.80}.")
        return LocalLocation(os.path.expanduser(os.fspath(path).removeprefix("file://")), self._open_files, self._files)
