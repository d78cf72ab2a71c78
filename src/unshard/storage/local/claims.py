"""Claims on a disk. The file is renamed out of the claim or into it, which even an NFS server does atomically."""

import fcntl
import os
from contextlib import suppress
from weakref import WeakSet

from unshard.errors import UnshardError
from unshard.storage.base import ANYONE, TOKEN, Claim, Claims, Sink
from unshard.storage.local.durable import (
    LocalSink,
    make_folders,
    remove_folders,
    reporting,
    retry_if_folders_vanish,
    sync_folder,
)
from unshard.storage.local.permissions import initial_mode, take_over_permissions


class LocalClaims(Claims):
    def path_of(self, *names: str) -> str:
        return os.path.join(self.folder.path, *names)

    def stands(self, name: str) -> bool:
        return os.path.isdir(self.path_of(name))

    def is_alive(self, name: str) -> bool:
        """Says whether the holder still has its lock on the token, which the kernel drops when it dies."""
        try:
            with open(self.path_of(name, TOKEN), "rb") as token:
                fcntl.flock(token, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def take(self, name: str, *, sync: bool) -> Claim:
        claim = _LocalClaim(self, name, sync=sync)
        try:
            with reporting("write", self.file):
                return retry_if_folders_vanish(claim.begin)
        except BaseException:
            claim.release()
            raise

    def revoke(self, name: str) -> None:
        claim = self.folder.at(self.path_of(name))
        # NFS keeps a file that is still open under a hidden name, which goes by itself.
        claim.remove([file for file in claim.children() if not file.startswith(".nfs")], sync=False)
        remove_folders([self.path_of(name), self.folder.path])


class _LocalClaim(Claim):
    claims: LocalClaims

    def __init__(self, claims: LocalClaims, name: str, *, sync: bool) -> None:
        super().__init__(claims, name)
        self._token, self._sync = claims.path_of(name, TOKEN), sync
        self._descriptor: int | None = None
        self._made: list[str] = []

    def begin(self) -> Claim:
        """Makes the claim's folder and its locked token. It can be repeated."""
        self.abandon()
        self._made += make_folders(os.path.dirname(self.claims.file.path), sync=self._sync)
        make_folders(os.path.dirname(self._token), sync=False)
        self._descriptor = os.open(
            f"{self._token}.new", os.O_WRONLY | os.O_CREAT, initial_mode(self.claims.file.path, ANYONE)
        )
        _locked.add(self)
        take_over_permissions(self._descriptor, self.claims.file.path, ANYONE)
        with suppress(OSError):  # this file system has no locks
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A mount that cannot rename is refused here, before anything large is written.
        os.rename(f"{self._token}.new", self._token)
        return self

    def create(self, size: int) -> Sink:
        return LocalSink(self.claims.file.path, size, sync=self._sync, claimed=self._token)

    def remove(self, *, sync: bool) -> None:
        with reporting("remove", self.claims.file), suppress(FileNotFoundError):
            os.rename(self.claims.file.path, f"{self._token}.old")
            if sync:
                sync_folder(os.path.dirname(self.claims.file.path))

    def abandon(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def release(self) -> None:
        self.abandon()
        with suppress(UnshardError):
            self.claims.revoke(self.name)
        remove_folders(self._made)


_locked: WeakSet[_LocalClaim] = WeakSet()


def _abandon_all() -> None:
    """Closes a forked child's copies of the locks.

    A loader's worker may outlive the job, which must then not look alive.
    """
    for claim in list(_locked):
        claim.abandon()


os.register_at_fork(after_in_child=_abandon_all)
