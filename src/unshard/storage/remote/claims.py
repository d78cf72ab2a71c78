"""Claims in a store, which cannot rename.

The holder puts the new file in its claim, sees that the token is still there, and has the store copy the file to its
place. Revoking removes the token first and the rest after it, so the holder either misses the token or has nothing left
to copy. A request that was already under way fails by its condition, or is caught by a last look at the token.
"""

from contextlib import suppress

from unshard.errors import UnshardError
from unshard.storage.base import CLAIMS, TOKEN, Claim, Claims, Location, Sink
from unshard.storage.local.durable import partial_path
from unshard.storage.remote.store import Store


class RemoteClaims(Claims):
    def __init__(self, file: Location, store: Store, key: str) -> None:
        self.store, self.key, self.folder_key = store, key, partial_path(key + CLAIMS)
        super().__init__(file, store.url(self.folder_key))

    def exist(self) -> bool:
        return bool(self.store.entries(self.folder_key))

    def stands(self, name: str) -> bool:
        return self.store.entry(f"{self.folder_key}/{name}/{TOKEN}") is not None

    def take(self, name: str, *, sync: bool) -> Claim:
        claim = _RemoteClaim(self, name)
        try:
            self.store.create(f"{claim.key}/{TOKEN}", 1).commit_with(b"\n")
        except BaseException:
            claim.release()
            raise
        return claim

    def revoke(self, name: str) -> None:
        claim = f"{self.folder_key}/{name}"
        self.store.delete(f"{claim}/{TOKEN}")
        for file in self.store.entries(claim):
            self.store.delete(f"{claim}/{file}")
        self.store.delete_folder(claim)
        self.store.delete_folder(self.folder_key)


class _RemoteClaim(Claim):
    claims: RemoteClaims

    def __init__(self, claims: RemoteClaims, name: str) -> None:
        super().__init__(claims, name)
        self.key = f"{claims.folder_key}/{name}"
        self._store, self._staged = claims.store, f"{self.key}/new"

    def create(self, size: int) -> Sink:
        """Starts the file's replacement, which goes straight to its place where the store allows.

        A file that needs no others is whole even if it comes too late, so it is spared the copy.
        """
        return self._store.create(self.claims.key, size, self._staged, self.require_standing)

    def write(self, data: bytes) -> None:
        self._store.create(self._staged, len(data)).commit_with(data)
        self._store.copy(self._staged, self.claims.key, len(data), self.require_standing)

    def remove(self, *, sync: bool) -> None:
        entry = self._store.entry(self.claims.key)
        if entry and self.claims.stands(self.name):
            self._store.delete_version(self.claims.key, entry)

    def release(self) -> None:
        with suppress(UnshardError):
            self.claims.revoke(self.name)
