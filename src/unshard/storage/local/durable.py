"""Writing a local file so that a crash leaves the old one or the new one."""

import ctypes
import errno
import fcntl
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from unshard.errors import AccessDenied, StorageError
from unshard.messages import sized
from unshard.storage.base import ANYONE, Sink, busy
from unshard.storage.local.permissions import initial_mode, take_over_permissions

T = TypeVar("T")

PARTIAL = ".unshard-partial"
_ATTEMPTS = 5
_WRITEBACK_BYTES = 8 << 20
_ADVICE = {
    errno.ENOSPC: "The disk is full: free some space, or write elsewhere.",
    errno.EDQUOT: "The disk quota is used up: free some space, or write elsewhere.",
    errno.EACCES: "Check the permissions.",
    errno.EROFS: "Write elsewhere.",
}
# How a mounted bucket answers a rename, or a write that is out of order.
_UNFIT_MOUNT = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ESPIPE, errno.EINVAL)
_MOUNT_ADVICE = (
    "unshard needs a file system that can rename files and write them out of order, which a mounted bucket such as "
    "Mountpoint for S3 cannot. Give the bucket's URL instead, as in s3://bucket/path."
)


@contextmanager
def reporting(verb: str, what: object) -> Iterator[None]:
    """Turns an `OSError` in the block into a `StorageError` that says `Cannot <verb> <what>`, with advice."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the path and the disk, and try again.")
        if verb == "write" and error.errno in _UNFIT_MOUNT:
            advice = _MOUNT_ADVICE
        kind = AccessDenied if isinstance(error, PermissionError) else StorageError
        raise kind(f"Cannot {verb} {what}: {error.strerror or error}. {advice}", path=what) from error


def partial_path(path: str) -> str:
    """Returns the hidden path beside `path` at which its replacement is written.

    It is always the same for one path, so that the next attempt replaces what a killed one left.
    """
    folder, name = os.path.split(path)
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return os.path.join(folder, f".{name}{PARTIAL}")


def sync_folder(path: str) -> None:
    descriptor = os.open(path or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def make_folders(path: str, *, sync: bool) -> list[str]:
    """Makes a folder and those above it, and returns the ones that it made, innermost first."""
    if not path or os.path.isdir(path):
        return []
    made = make_folders(os.path.dirname(path), sync=sync)
    try:
        try:
            os.mkdir(path)
            made = [path, *made]
        except FileExistsError:
            if not os.path.isdir(path) and os.path.lexists(path):
                raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a folder") from None
        if sync:
            sync_folder(os.path.dirname(path))
    except BaseException:
        remove_folders(made)
        raise
    return made


def remove_folders(paths: list[str]) -> None:
    """Removes empty folders in this order, and stops silently at the first that it cannot remove."""
    with suppress(OSError):
        for path in paths:
            os.rmdir(path)


def retry_if_folders_vanish(begin: Callable[[], T]) -> T:
    """Repeats `begin`, which makes folders and something in them, if another writer removes them in between."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return begin()
    return begin()


def lock(descriptor: int, path: str) -> None:
    """Locks an open file, and refuses if another process has. It does nothing on a file system without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise busy(path) from None
    except OSError:
        pass  # this file system has no locks


def require_space(folder: str, size: int, path: str) -> None:
    disk = os.statvfs(folder or ".")
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    if disk.f_blocks and free < size:
        raise StorageError(
            f"No space left for {path}: it needs {sized(size)} and the disk has {sized(free)}. "
            "Free some space, or write elsewhere.",
            path=path,
        )


def _reserve(descriptor: int, size: int) -> None:
    """Allocates a large file's blocks ahead where it can, which spares each write the search for them.

    `os.posix_fallocate` would write zeros where that is not supported.
    """
    if sys.platform == "linux" and size >= _WRITEBACK_BYTES:
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))  # may well fail


class LocalSink(Sink):
    """Writes beside the path, and renames. With `claimed`, it writes to that file, which must still exist."""

    def __init__(self, path: str, size: int, *, sync: bool, max_mode: int = ANYONE, claimed: str | None = None) -> None:
        self._path, self._most = path, max_mode
        self._partial = claimed or partial_path(self._path)
        self._sync = sync
        self._descriptor: int | None = None
        self._made: list[str] = []
        self._owned = False
        try:
            with reporting("write", path):
                if claimed:
                    self._descriptor = os.open(claimed, os.O_WRONLY | os.O_NOFOLLOW)
                else:
                    self._descriptor = retry_if_folders_vanish(self._open_partial)
                    lock(self._descriptor, path)
                    # Another writer may have committed this very file between the opening and the lock.
                    if not os.path.samestat(os.fstat(self._descriptor), os.stat(self._partial)):
                        raise busy(path)
                self._owned = True
                take_over_permissions(self._descriptor, path, max_mode)
                if os.fstat(self._descriptor).st_size:
                    os.ftruncate(self._descriptor, 0)
                require_space(os.path.dirname(self._path), size, path)
                _reserve(self._descriptor, size)
        except BaseException:
            self.discard()
            raise

    def _open_partial(self) -> int:
        self._made[:0] = make_folders(os.path.dirname(self._path), sync=self._sync)
        return os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, initial_mode(self._path, self._most))

    def write(self, start: int, data: bytes | memoryview) -> None:
        assert self._descriptor is not None
        rest, at = memoryview(data), start
        with reporting("write", self._path):
            while rest:
                count = os.pwrite(self._descriptor, rest, at)
                rest, at = rest[count:], at + count
            if self._sync and start // _WRITEBACK_BYTES != at // _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
                # Starts the disk on what is written so far, so that the fsync finds little left to do.
                end = at - at % _WRITEBACK_BYTES
                first = start - start % _WRITEBACK_BYTES
                os.posix_fadvise(self._descriptor, first, end - first, os.POSIX_FADV_DONTNEED)

    def commit(self) -> None:
        assert self._descriptor is not None
        with reporting("write", self._path):
            if self._sync:
                os.fsync(self._descriptor)
            os.close(os.dup(self._descriptor))  # NFS reports failed writes at a close; the lock outlives this one
            os.replace(self._partial, self._path)
            self._owned, self._made = False, []
            self.discard()
            if self._sync:
                sync_folder(os.path.dirname(self._path))

    def discard(self) -> None:
        if self._owned:
            self._owned = False
            with suppress(OSError):
                os.unlink(self._partial)
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.close(descriptor)
        made, self._made = self._made, []
        remove_folders(made)
