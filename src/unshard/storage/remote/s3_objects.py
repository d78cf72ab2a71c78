"""The requests that write one S3 object."""

import mmap
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from unshard.errors import StorageError, UnshardError
from unshard.storage.buffers import Body
from unshard.storage.remote.store import Condition, Permit, Store
from unshard.storage.remote.upload import MOST_PARTS, NewObject
from unshard.storage.threads import at_once

_COPIED_PART = 1 << 30
_MARK = "unshard-upload"


class S3Requests(Store):
    """What uploads need of an S3 store."""

    object_metadata: Mapping[str, str]  # what the user wants on every object

    @abstractmethod
    def send(self, method: str, path: str, nbytes: int = 0, /, **fields: Any) -> Any:
        """Makes one attempt at a request about an object, which moves `nbytes`."""

    @abstractmethod
    def send_if(self, condition: Condition | None, method: str, path: str, nbytes: int, /, **fields: Any) -> Any:
        """Works like `send`, and raises `ConditionFailed` if the store finds that the condition does not hold."""

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]:
        """Returns the bucket and the key."""


class S3Object(NewObject):
    store: S3Requests

    def __init__(self, store: S3Requests, path: str) -> None:
        super().__init__(store, path)
        self._mark = uuid.uuid4().hex
        self._tags: dict[int, str] = {}
        self._id: str | None = None

    def put(self, data: mmap.mmap, size: int, condition: Condition | None) -> None:
        def request() -> None:
            self.store.send_if(condition, "put_object", self.path, size, Body=Body(data, size))

        self.store.attempt("write", self.path, request)

    def begin(self) -> None:
        metadata = {**self.store.object_metadata, _MARK: self._mark}
        attempts = 0

        def request() -> None:
            nonlocal attempts
            if (attempts := attempts + 1) > 1:  # the store may have begun one whose reply was lost
                self._abort_unknown()
            self._id = self.store.send("create_multipart_upload", self.path, Metadata=metadata)["UploadId"]

        try:
            self.store.attempt("write", self.path, request)
        except BaseException:
            self._abort_unknown()
            raise

    def _abort_unknown(self) -> None:
        """Aborts all uploads to this key, since the store may have begun one whose id never arrived."""
        folder, _, name = self.path.rpartition("/")
        self.store.abort_uploads(folder, [name])

    def send_part(self, number: int, data: mmap.mmap) -> None:
        def request() -> Any:
            if self.stopped:
                raise StorageError(f"The upload to {self.store.url(self.path)} was stopped.")
            fields = {"UploadId": self._id, "PartNumber": number, "Body": Body(data, len(data))}
            return self.store.send("upload_part", self.path, len(data), **fields)

        self._tags[number] = self.store.attempt("write", self.path, request)["ETag"]

    def _copy_part(self, number: int, source: dict[str, str], start: int, end: int) -> None:
        fields = {"PartNumber": number, "CopySource": source, "CopySourceRange": f"bytes={start}-{end - 1}"}

        def request() -> Any:
            return self.store.send("upload_part_copy", self.path, end - start, UploadId=self._id, **fields)

        self._tags[number] = self.store.attempt("write", self.path, request)["CopyPartResult"]["ETag"]

    def complete(self, size: int, condition: Condition | None) -> None:
        parts = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]}

        def request() -> None:
            try:
                reply = self.store.send_if(
                    condition, "complete_multipart_upload", self.path, size, UploadId=self._id, MultipartUpload=parts
                )
                if not reply.get("ETag"):  # the status is sent before the outcome is known
                    raise ConnectionError("the reply was cut short")
            except Exception:
                if not self._is_in_place():  # as it is where only a reply was lost
                    raise

        self.store.attempt("write", self.path, request)
        self._id = None

    def _is_in_place(self) -> bool:
        """Says whether the object at the path is the one from this upload, by the mark in its metadata."""
        with suppress(FileNotFoundError, PermissionError):
            metadata = self.store.send("head_object", self.path).get("Metadata", {})
            return self._mark in metadata.values()
        return False

    def abort(self) -> None:
        upload, self._id = self._id, None
        if upload is not None:
            with suppress(UnshardError):
                self.store.attempt(
                    "write",
                    self.path,
                    lambda: self.store.send("abort_multipart_upload", self.path, UploadId=upload),
                    4,
                )

    def copy_from(self, source: str, size: int, permit: Permit | None) -> None:
        """Has the store copy `source` to this object, in parts if it is large."""
        origin = dict(zip(("Bucket", "Key"), self.store.split(source), strict=True))

        def copy_whole(condition: Condition | None) -> None:
            request = partial(self.store.send_if, condition, "copy_object", self.path, size, CopySource=origin)
            self.store.attempt("write", self.path, request)

        if size <= _COPIED_PART:
            self.store.put_in_place(self.path, permit, copy_whole)
            return
        part = max(_COPIED_PART, -(-size // MOST_PARTS))
        try:
            self.begin()
            at_once(range(0, size, part), lambda at: self._copy_part(at // part + 1, origin, at, min(at + part, size)))
            self.store.put_in_place(self.path, permit, partial(self.complete, size))
        finally:
            self.abort()
