"""Google Cloud Storage and Azure Blob Storage, where the calls that all drivers have are not safe enough."""

import mmap
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import sleep
from typing import Any

from fsspec.asyn import sync

from unshard.errors import StorageError, UnshardError
from unshard.storage.base import Sink
from unshard.storage.remote.fsspec_store import PlainStore, status_of
from unshard.storage.remote.store import DENIED, Condition, ConditionFailed, Diagnosis, ObjectInfo, Permit, described
from unshard.storage.remote.upload import NewObject, Upload


class GoogleStore(PlainStore):
    """Google Cloud Storage, with renames and removals that take a condition."""

    def rename(self, source: str, target: str, condition: Condition | None) -> None:
        """Copies and removes a file. The driver's `mv` would take the names for globs, and takes no condition."""
        names = [name for path in (source, target) for name in self.fs.split_path(self.native(path))[:2]]
        fields = {"ifGenerationMatch": condition.tag or "0"} if condition else {}

        def request() -> None:
            progress: dict[str, Any] = {"done": False}
            while not progress["done"]:
                try:
                    progress = self.fs.call(
                        "POST",
                        "b/{}/o/{}/rewriteTo/b/{}/o/{}",
                        *names,
                        headers={"Content-Type": "application/json"},
                        json_out=True,
                        rewriteToken=progress.get("rewriteToken"),
                        **fields,
                    )
                except FileExistsError:  # the driver's word for a failed condition
                    raise ConditionFailed(f"{self.url(target)} has changed.") from None

        self.call("write", target, request)
        self.delete(source)

    def delete_version(self, path: str, entry: ObjectInfo) -> None:
        bucket, name, _ = self.fs.split_path(self.native(path))

        def request() -> None:
            with suppress(FileNotFoundError, FileExistsError):
                self.fs.call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=entry.tag)

        self.call("remove", path, request)

    def _diagnose(self, error: Exception) -> Diagnosis:
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # the driver drops the status
            return Diagnosis(described(error), DENIED)
        return super()._diagnose(error)


class AzureStore(PlainStore):
    """Azure Blob Storage, where files are replaced only by a commit of blocks.

    A copy would empty its target when it starts, and may fail later.
    """

    def create(self, path: str, size: int, temporary: str | None = None, permit: Permit | None = None) -> Sink:
        return Upload(_BlockBlob(self, path), size, permit)

    def copy(self, source: str, target: str, size: int, permit: Permit | None = None) -> None:
        if permit is None:
            super().copy(source, target, size)
        else:  # a manifest
            data = self.call("read", source, lambda: self.fs.cat_file(self.native(source)))
            self.create(target, size, permit=permit).commit_with(data)

    def rename(self, source: str, target: str, condition: Condition | None) -> None:
        """Copies and removes a file. The driver only starts the copy, which needs its source until it ends."""
        self.call("write", target, lambda: self.fs.cp_file(self.native(source), self.native(target)))
        pause = 0.02
        while (
            blob := self.ask_blob("write", target, lambda blob: blob.get_blob_properties())
        ).copy.status == "pending":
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

        self.ask_blob("remove", path, delete)

    def ask_blob(self, verb: str, path: str, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """Runs `request` with the client of one blob, on the driver's own loop."""
        container, name, _ = self.fs.split_path(self.native(path))

        async def ask() -> Any:
            return await request(self.fs.service_client.get_blob_client(container, name))

        return self.call(verb, path, lambda: sync(self.fs.loop, ask))


class _BlockBlob(NewObject):
    """An upload to Azure, whose parts are the blocks of a blob."""

    store: AzureStore

    def __init__(self, store: AzureStore, path: str) -> None:
        super().__init__(store, path)
        self._prefix = uuid.uuid4().hex[:26]  # keeps its blocks apart from another writer's
        self._blocks: dict[int, str] = {}

    def put(self, data: mmap.mmap, size: int, condition: Condition | None) -> None:
        self.begin()
        self._commit(condition, lambda blob, **headers: blob.upload_blob(data[:size], overwrite=True, **headers))

    def begin(self) -> None:
        self.store.make_parent(self.path)

    def send_part(self, number: int, data: mmap.mmap) -> None:
        name = self._blocks[number] = f"{self._prefix}{number:06}"
        self.store.ask_blob("write", self.path, lambda blob: blob.stage_block(name, data[:]))

    def complete(self, size: int, condition: Condition | None) -> None:
        names = [name for _, name in sorted(self._blocks.items())]
        self._commit(condition, lambda blob, **headers: blob.commit_block_list(names, **headers))

    def abort(self) -> None:
        """Does nothing: the store drops blocks that are never committed."""

    def _commit(self, condition: Condition | None, request: Callable[..., Awaitable[Any]]) -> None:
        headers = ({"if_match": condition.tag} if condition.tag else {"if_none_match": "*"}) if condition else {}

        async def commit(blob: Any) -> None:
            try:
                await request(blob, **headers)
            except Exception as error:
                if condition and status_of(error) in (409, 412):
                    raise ConditionFailed(f"{self.store.url(self.path)} has changed.") from None
                raise

        self.store.ask_blob("write", self.path, commit)
