"""What the rest of unshard knows about a file system."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from unshard import limits
from unshard.errors import DamageError, UnshardError
from unshard.messages import sized
from unshard.storage.threads import Allowance


class Stat(NamedTuple):
    is_folder: bool
    size: int
    modified: float


def truncated(file: object, size: int, needed: int) -> DamageError:
    return DamageError(
        f"{file} is truncated: it has {size:,} bytes and should have at least {needed:,}. Copy or download it again."
    )


def stays_inside(name: object) -> bool:
    """Whether a name from a file is that of something within a folder."""
    return isinstance(name, str) and "\0" not in name and not {"", ".."} & set(name.split("/"))


class File(ABC):
    """One version of a file, open for reading from any thread. Reading fails if the file is replaced meanwhile."""

    is_remote = False
    version: str | None = None  # as `Location.version` was when the file was opened

    def __init__(self, location: "Location", size: int) -> None:
        self.location = location
        self.size = size

    @abstractmethod
    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, or raises."""

    def read(self, start: int, size: int) -> bytes:
        """For metadata: tensors go through the engine."""
        self.require(start, size)
        if size > limits.METADATA_BYTES:
            raise UnshardError(f"{self} has {sized(size)} of metadata; the limit is {sized(limits.METADATA_BYTES)}.")
        buffer = bytearray(size)
        self.read_into(start, memoryview(buffer))
        return bytes(buffer)

    def read_all(self) -> bytes:
        return self.read(0, self.size)

    def require(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise truncated(self, self.size, start + size)

    def __str__(self) -> str:
        return str(self.location)


class Sink(ABC):
    """A file being written. Nothing is visible under its name before `commit`."""

    ordered = False  # whether writes must come one at a time, in order of their offsets

    def draw_on(self, allowance: Allowance) -> None:  # noqa: B027
        """Comes before the first write. A sink that holds bytes back takes the memory for them from `allowance`."""

    @abstractmethod
    def write(self, start: int, data: bytes | memoryview) -> None:
        """The caller may reuse `data` once this returns."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Leaves no trace. Never raises, and does nothing after a commit."""


class Staging(ABC):
    """A folder being written. Its files go to `path`, and replace the old ones in one step at `commit`."""

    path: str
    notes: str  # a folder for what writers want to tell a later attempt
    keep = False  # leave the files to a later attempt, as a killed process would

    def require_own(self) -> None:  # noqa: B027
        """Comes before the index is written, for stores that have no lock to keep a second writer out."""

    @abstractmethod
    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        """`new` have been written, and replace `old`. In both, the index comes last."""

    @abstractmethod
    def close(self) -> None:
        """Removes what was not committed, unless a later attempt needs it."""


class Location(ABC):
    """A path or a URL."""

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def at(self, path: str) -> "Location":
        """Another path on the same file system, about which nothing is remembered."""

    @abstractmethod
    def _child(self, relative: str) -> "Location": ...

    def __truediv__(self, relative: str) -> "Location":
        """Names come from manifests and indexes too, so none may lead out of the folder. Symlinks are followed."""
        if not stays_inside(relative):
            raise DamageError(f"The checkpoint in {self} names the file {relative!r}, which is outside its folder.")
        return self._child(relative)

    @abstractmethod
    def stat(self) -> Stat | None:
        """None where nothing is."""

    def is_file(self) -> bool:
        return (stat := self.stat()) is not None and not stat.is_folder

    def is_folder(self) -> bool:
        return (stat := self.stat()) is not None and stat.is_folder

    @abstractmethod
    def children(self) -> dict[str, Stat]:
        """What a folder holds, by name. Empty where there is no folder."""

    @abstractmethod
    def open(self) -> File:
        """The same `File` each time, within one `Storage`."""

    @abstractmethod
    def identity(self) -> object:
        """Equal for two locations that are the same file or folder, whatever they are called."""

    def version(self) -> str | None:
        """Names this very file and changes with its content, on every machine. None where that cannot be told."""
        return None

    def create(self, size: int, *, sync: bool) -> Sink:
        """Starts a file of `size` bytes, which replaces any older one at its commit. Makes the folders above it."""
        raise self._read_only()

    def stage(self, names: Sequence[str], old: Sequence[str], *, sync: bool) -> Staging:
        """Starts writing files called `names` to this folder, which has `old` from an earlier output."""
        raise self._read_only()

    def remove(self, names: Iterable[str], *, sync: bool) -> None:
        """Removes these files from this folder, where they exist, and the subfolders that this leaves empty."""
        raise self._read_only()

    def _read_only(self) -> UnshardError:
        return UnshardError(f"{self} is put together from several folders, and is only for reading.")

    def remove_if_empty(self) -> None:  # noqa: B027
        """Object stores have no empty folders."""

    def write(self, data: bytes, *, sync: bool) -> None:
        sink = self.create(len(data), sync=sync)
        try:
            sink.write(0, data)
            sink.commit()
        finally:
            sink.discard()

    def __str__(self) -> str:
        return self.path
