"""What the rest of unshard knows about a file system."""

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from unshard import limits
from unshard.errors import Changed, DamageError, StorageError, UnshardError, UnsupportedError, UsageError
from unshard.messages import sized
from unshard.storage.threads import UploadMemory

ANYONE = 0o777  # as a limit on permissions
CLAIMS = ".claims"  # in the name of the folder that holds a file's claims
TOKEN = "held"  # a file in each claim
_LIKE_A_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.pt)(?<!\.json)")


class Stat(NamedTuple):
    is_folder: bool
    size: int
    modified: float


def truncated(file: object, size: int, needed: int) -> DamageError:
    """Returns the error for a file that has `size` bytes, and should have at least `needed`."""
    return DamageError(
        f"{file} is truncated: it has {size:,} bytes and should have at least {needed:,}. Copy or download it again.",
        path=file,
    )


def busy(path: object) -> StorageError:
    """Returns the error for a path that another process is writing."""
    return StorageError(f"Another process is writing {path}. Wait for it, or write elsewhere.", path=path)


def changed(path: object) -> StorageError:
    """Returns the error for a path that changed while it was being read."""
    return Changed(
        f"{path} changed while it was being read: another process is writing or removing it. Try again, or read a "
        "checkpoint that stays.",
        path=path,
    )


def absent(location: "Location", named_by: str = "") -> StorageError:
    """Returns the error for a path that does not exist. `named_by` is the option that gave the path, if any."""
    advice = "Check the path."
    if _LIKE_A_REPOSITORY.fullmatch(location.path) and location.parent.stat() is None:
        advice += f" For a model on the Hugging Face Hub, write hf://{location}."
    which = f", which {named_by} names," if named_by else ""
    return StorageError(f"{location}{which} does not exist. {advice}", path=location)


def stays_inside(name: object) -> bool:
    """Says whether a name that was read from a file is a relative path that cannot lead out of its folder."""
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
        """Returns `size` bytes from `start`. Use it only for metadata, since tensors go through the engine."""
        self.require(start, size)
        if size > limits.METADATA_BYTES:
            raise UnsupportedError(
                f"{self} has {sized(size)} of metadata; the limit is {sized(limits.METADATA_BYTES)}.", path=self
            )
        buffer = bytearray(size)
        self.read_into(start, memoryview(buffer))
        return bytes(buffer)

    def read_all(self) -> bytes:
        return self.read(0, self.size)

    def require(self, start: int, size: int) -> None:
        """Raises `DamageError` unless the file has `size` bytes from `start`."""
        if start < 0 or size < 0 or start + size > self.size:
            raise truncated(self, self.size, start + size)

    def __str__(self) -> str:
        return str(self.location)


class Sink(ABC):
    """A file being written. Nothing is visible under its name before `commit`."""

    ordered = False  # whether writes must come one at a time, in order of their offsets

    def draw_on(self, upload_memory: UploadMemory) -> None:  # noqa: B027
        """Makes a sink that holds bytes back take their memory from `upload_memory`. Call it before any write."""

    def allow_rewrite(self, size: int) -> bool:
        """Asks to write the first `size` bytes again just before the commit, and returns whether that will work.

        Call it before the first write.
        """
        return not self.ordered

    @abstractmethod
    def write(self, start: int, data: bytes | memoryview) -> None:
        """Writes `data` at the offset `start`. The caller may reuse `data` once this returns."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Removes what was written. It never raises, and does nothing after a commit."""

    def commit_with(self, data: bytes) -> None:
        """Writes `data` as the whole file, and commits it."""
        try:
            self.write(0, data)
            self.commit()
        finally:
            self.discard()


class Staging(ABC):
    """A folder being written. Its files go to `path`, and replace the old ones atomically at `commit`."""

    path: str
    notes: str  # a folder for what writers want to tell a later attempt
    keep = False  # leave the files to a later attempt, as a killed process would

    def require_own(self) -> None:  # noqa: B027
        """Raises if a second writer has taken over, in a store without locks. Call it before writing the index."""

    @abstractmethod
    def commit(self, new: Sequence[str], old: Sequence[str]) -> None:
        """Puts the written files `new` in place of `old`. In both lists, the index comes last."""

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
        return posixpath.basename(self.path.rstrip("/"))

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def at(self, path: str) -> "Location":
        """Returns another path on the same file system, about which nothing is remembered."""

    def afresh(self) -> "Location":
        """Returns the same path, where even the files that were open are opened anew."""
        return self

    def close_files(self) -> None:  # noqa: B027
        """Closes all files of this operation, so that removing one frees its space. They open again when read."""

    def readable_by(self) -> int:
        """Returns the widest permissions that a copy may have without being readable by more users than this is."""
        return ANYONE

    def is_link(self) -> bool:
        return False

    @abstractmethod
    def _child(self, relative: str) -> "Location": ...

    def __truediv__(self, relative: str) -> "Location":
        """Returns a path within this folder, and refuses a name that leads out of it.

        Names come from manifests and indexes too. Symlinks are followed.
        """
        if not stays_inside(relative):
            raise DamageError(
                f"The checkpoint in {self} names the file {relative!r}, which is outside its folder.", path=self
            )
        return self._child(relative)

    @abstractmethod
    def stat(self) -> Stat | None:
        """Returns the kind, size and time of what is here, or None if nothing is."""

    def is_file(self) -> bool:
        return (stat := self.stat()) is not None and not stat.is_folder

    def is_folder(self) -> bool:
        return (stat := self.stat()) is not None and stat.is_folder

    @abstractmethod
    def children(self) -> dict[str, Stat]:
        """Returns what a folder holds, by name. Empty where there is no folder."""

    @abstractmethod
    def open(self) -> File:
        """Opens the file for reading. Within one `Storage`, it returns the same `File` each time."""

    @abstractmethod
    def identity(self) -> object:
        """Returns a value that is equal for locations that are the same file or folder, whatever they are called."""

    def version(self) -> str | None:
        """Returns text that names this very file on every machine and changes with its content, or None if unknown."""
        return None

    def create(self, size: int, *, sync: bool, max_mode: int = ANYONE) -> Sink:
        """Starts a file of `size` bytes, which replaces any older one at its commit. Makes the folders above it.

        On a disk it gets the older one's permissions, or the usual ones, but none beyond `max_mode`.
        """
        raise self._read_only()

    def stage(self, names: Sequence[str], old: Sequence[str], *, sync: bool) -> Staging:
        """Starts writing files called `names` to this folder, which has `old` from an earlier output."""
        raise self._read_only()

    def finish_overwrite(self, *, sync: bool) -> None:
        """Finishes an overwrite of this folder that was interrupted after its commit, if there is one."""
        raise self._read_only()

    def remove(self, names: Iterable[str], *, sync: bool) -> None:
        """Removes these files from this folder, where they exist, and the subfolders that this leaves empty."""
        raise self._read_only()

    def claims(self) -> "Claims":
        """Returns the claims on this file."""
        raise self._read_only()

    def _read_only(self) -> UnshardError:
        return UsageError(f"{self} is put together from several folders, and is only for reading.", path=self)

    def remove_if_empty(self) -> None:  # noqa: B027
        """Removes this folder if it is empty. Object stores have no empty folders."""

    def write(self, data: bytes, *, sync: bool, max_mode: int = ANYONE) -> None:
        self.create(len(data), sync=sync, max_mode=max_mode).commit_with(data)

    def __str__(self) -> str:
        return self.path


class Claims(ABC):
    """The claims on `file`. Each is the right to replace or remove it, and any other process can revoke that.

    A claim is not a lock, since nobody waits for one. It is a subfolder of `folder`, and the file is changed only by
    way of it. So once a claim is gone, its holder can change nothing any more, however long it was paused.
    """

    def __init__(self, file: Location, folder: str) -> None:
        self.file, self.folder = file, file.at(folder)

    def names(self) -> list[str]:
        return [name for name, stat in self.folder.at(self.folder.path).children().items() if stat.is_folder]

    def exist(self) -> bool:
        """Says whether the folder of claims is there, even if it is empty."""
        return self.folder.at(self.folder.path).is_folder()

    def revoke_others(self, *, sparing: str | None = None, spare_living: bool) -> bool:
        """Revokes every claim but `sparing`, and returns whether all of those are gone.

        With `spare_living`, claims whose holders are known to be running stay.
        """
        if not (others := [name for name in self.names() if name != sparing]):
            return True
        for name in others:
            if not (spare_living and self.is_alive(name)):
                self.revoke(name)
        return not set(self.names()) & set(others)

    def lost(self) -> StorageError:
        """Returns the error for a holder whose claim has been revoked."""
        return StorageError(
            f"Another process began to save in the same run while {self.file} was being written, and took over. This "
            "save does not count. End one of the two jobs, or give each a folder of its own.",
            path=self.file,
        )

    def is_alive(self, name: str) -> bool:
        """Says whether the holder is known to be running. Safety never depends on the answer."""
        return False

    @abstractmethod
    def stands(self, name: str) -> bool:
        """Says whether the claim has been taken and not revoked."""

    @abstractmethod
    def take(self, name: str, *, sync: bool) -> "Claim": ...

    @abstractmethod
    def revoke(self, name: str) -> None:
        """Removes the claim with what its holder has written. If the holder is at work, the claim may remain."""


class Claim(ABC):
    """One process's right to replace or remove a file, until another revokes it."""

    def __init__(self, claims: Claims, name: str) -> None:
        self.claims, self.name = claims, name

    def require_standing(self) -> None:
        if not self.claims.stands(self.name):
            raise self.claims.lost() from None

    @abstractmethod
    def create(self, size: int) -> Sink:
        """Starts the file's replacement."""

    def write(self, data: bytes) -> None:
        """Replaces the file."""
        self.create(len(data)).commit_with(data)

    @abstractmethod
    def remove(self, *, sync: bool) -> None:
        """Removes the file, unless the claim has been revoked."""

    def abandon(self) -> None:  # noqa: B027
        """Leaves the claim as a kill would, so that the next save finishes the work."""

    @abstractmethod
    def release(self) -> None:
        """Gives the claim up, and removes what was written in it. It never raises."""
