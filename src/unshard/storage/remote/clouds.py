"""Google Cloud Storage and Azure Blob Storage, where the calls that all drivers have are not safe enough."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import sleep
from typing import Any

from fsspec.asyn import sync

from unshard.errors import StorageError, UnshardError
from unshard.storage.remote.fsspec_store import PlainStore, status_of
from unshard.storage.remote.store import DENIED, Diagnosis, ObjectInfo, described


class GoogleStore(PlainStore):
    def rename(self, source: str, target: str) -> None:
        self.rename_by_copying(source, target)  # the driver's `mv` would take the names for globs

    def delete_version(self, path: str, entry: ObjectInfo) -> None:
        bucket, name, _ = self.fs.split_path(self.native(path))

        def request() -> None:
            with suppress(FileNotFoundError, FileExistsError):  # the second is the driver's word for a failed condition
                self.fs.call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=entry.tag)

        self.call("remove", path, request)

    def _diagnose(self, error: Exception) -> Diagnosis:
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # the driver drops the status
            return Diagnosis(described(error), DENIED)
        return super()._diagnose(error)


class AzureStore(PlainStore):
    def rename(self, source: str, target: str) -> None:
        """The driver only starts a copy, which fails if its source is removed before it ends."""
        self.call("write", target, lambda: self.fs.cp_file(self.native(source), self.native(target)))
        pause = 0.02
        while (blob := self._ask("write", target, lambda blob: blob.get_blob_properties())).copy.status == "pending":
            sleep(pause)
            pause = min(2 * pause, 5)
        if blob.copy.status not in (None, "success"):
            with suppress(UnshardError):  # such a copy leaves an empty file
                self._delete_if_unchanged(target, blob.etag)
            raise StorageError(
                f"Cannot write {self.url(target)}: the store reports its copy as {blob.copy.status}. Try again.",
                path=self.url(target),
            )
        self.delete(source)

    def delete_version(self, path: str, entry: ObjectInfo) -> None:
        self._delete_if_unchanged(path, entry.tag)

    def _delete_if_unchanged(self, path: str, tag: str | None) -> None:
        async def delete(blob: Any) -> None:
            try:
                await blob.delete_blob(if_match=tag)
            except Exception as error:
                if status_of(error) not in (404, 412):
                    raise

        self._ask("remove", path, delete)

    def _ask(self, verb: str, path: str, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """Runs `request` with the client of one blob, on the driver's own loop."""
        container, name, _ = self.fs.split_path(self.native(path))

        async def ask() -> Any:
            return await request(self.fs.service_client.get_blob_client(container, name))

        return self.call(verb, path, lambda: sync(self.fs.loop, ask))
