"""Writing an S3 object: in one request where it is small, and otherwise in parts that travel side by side."""

import mmap
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from unshard.errors import StorageError, UnshardError, UnsupportedError, UsageError
from unshard.messages import sized
from unshard.options import flag
from unshard.storage.base import Sink
from unshard.storage.buffers import Body, mapped
from unshard.storage.remote.store import Store
from unshard.storage.threads import UploadMemory, at_once

MOST_PARTS = 10_000
LEAST_PART, MOST_PART = 5 << 20, 5 << 30
_USUAL_PART = 8 << 20
_COPIED_PART = 1 << 30
_MARK = "unshard-upload"


class S3Requests(Store):
    """What uploads need of an S3 store."""

    object_metadata: Mapping[str, str]  # what the user wants on every object

    @abstractmethod
    def send(self, method: str, path: str, nbytes: int = 0, /, **fields: Any) -> Any:
        """Makes one attempt at a request about an object, which moves `nbytes`."""

    @abstractmethod
    def split(self, path: str) -> tuple[str, str]:
        """Returns the bucket and the key."""


def part_size(size: int, memory: int, name: str) -> int:
    """All parts but the last are alike, as some stores demand. `memory` is the uploads' half of --memory."""
    least = max(LEAST_PART, -(-size // MOST_PARTS))
    if least > MOST_PART:
        raise UnsupportedError(
            f"{name} would have {sized(size)}, more than one object can hold. Write a folder instead."
        )
    if (needed := min(least, size)) > memory:
        raise UsageError(
            f"An upload to {name} must hold {sized(needed)} at a time. "
            f"Raise {flag('memory')} to {-(-2 * needed // 10**6)}MB or more."
        )
    return max(least, min(_USUAL_PART, memory // 4))


class _Multipart:
    """One multipart upload, from the store's point of view."""

    def __init__(self, store: S3Requests, path: str) -> None:
        self._store, self._path = store, path
        self._mark = uuid.uuid4().hex
        self._tags: dict[int, str] = {}
        self._id: str | None = None
        self.stopped = False

    def begin(self) -> None:
        metadata = {**self._store.object_metadata, _MARK: self._mark}
        attempts = 0

        def request() -> None:
            nonlocal attempts
            if (attempts := attempts + 1) > 1:  # the store may have begun one whose reply was lost
                self._abort_unknown()
            self._id = self._store.send("create_multipart_upload", self._path, Metadata=metadata)["UploadId"]

        try:
            self._store.attempt("write", self._path, request)
        except BaseException:
            self._abort_unknown()
            raise

    def _abort_unknown(self) -> None:
        folder, _, name = self._path.rpartition("/")
        self._store.abort_uploads(folder, [name])

    def send_part(self, number: int, data: mmap.mmap) -> None:
        def request() -> Any:
            if self.stopped:
                raise StorageError(f"The upload to {self._store.url(self._path)} was stopped.")
            fields = {"UploadId": self._id, "PartNumber": number, "Body": Body(data, len(data))}
            return self._store.send("upload_part", self._path, len(data), **fields)

        self._tags[number] = self._store.attempt("write", self._path, request)["ETag"]

    def copy_part(self, number: int, source: dict[str, str], start: int, end: int) -> None:
        fields = {"PartNumber": number, "CopySource": source, "CopySourceRange": f"bytes={start}-{end - 1}"}

        def request() -> Any:
            return self._store.send("upload_part_copy", self._path, end - start, UploadId=self._id, **fields)

        self._tags[number] = self._store.attempt("write", self._path, request)["CopyPartResult"]["ETag"]

    def complete(self, size: int) -> None:
        parts = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]}

        def request() -> None:
            try:
                reply = self._store.send(
                    "complete_multipart_upload", self._path, size, UploadId=self._id, MultipartUpload=parts
                )
                if not reply.get("ETag"):  # the status is sent before the outcome is known
                    raise ConnectionError("the reply was cut short")
            except Exception:
                if not self._is_in_place():  # as it is where only a reply was lost
                    raise

        self._store.attempt("write", self._path, request)
        self._id = None

    def _is_in_place(self) -> bool:
        with suppress(FileNotFoundError, PermissionError):
            metadata = self._store.send("head_object", self._path).get("Metadata", {})
            return self._mark in metadata.values()
        return False

    def abort(self) -> None:
        upload, self._id = self._id, None
        if upload is not None:
            with suppress(UnshardError):
                self._store.attempt(
                    "write",
                    self._path,
                    lambda: self._store.send("abort_multipart_upload", self._path, UploadId=upload),
                    4,
                )


class Upload(Sink):
    """Holds the part that is being filled and those on their way, all within the memory for uploads."""

    ordered = True

    def __init__(self, store: S3Requests, path: str, size: int) -> None:
        self._store, self._path, self._size = store, path, size
        self._multipart = _Multipart(store, path)
        self._buffer, self._held = mapped(0), 0
        self._position = 0
        self._senders: list[threading.Thread] = []
        self._failures: list[BaseException] = []
        self.draw_on(UploadMemory(max(4 * _USUAL_PART, 2 * size // MOST_PARTS)))

    def draw_on(self, upload_memory: UploadMemory) -> None:
        self._upload_memory = upload_memory
        self._part = part_size(self._size, upload_memory.total, self._store.url(self._path))

    def write(self, start: int, data: bytes | memoryview) -> None:
        assert start == self._position and start + len(data) <= self._size
        rest = memoryview(data)
        while rest:
            if not self._held:
                self._begin_part()
            count = self._buffer.write(rest[: self._held - self._buffer.tell()])
            rest, self._position = rest[count:], self._position + count
            if self._buffer.tell() == self._held and self._size > self._part:
                self._send_part()

    def _begin_part(self) -> None:
        size = min(self._part, self._size - self._position)
        self._upload_memory.take(size)
        self._held = size
        self._raise_failure()
        self._buffer = mapped(size)

    def _send_part(self) -> None:
        number = -(-self._position // self._part)
        if number == 1:
            self._multipart.begin()
        buffer, size = self._buffer, self._held
        self._buffer, self._held = mapped(0), 0

        def send() -> None:
            try:
                self._multipart.send_part(number, buffer)
            except BaseException as error:
                self._failures.append(error)
            finally:
                buffer.close()
                self._upload_memory.release(size)

        self._in_background(send)

    def _in_background(self, work: Callable[[], None]) -> None:
        sender = threading.Thread(target=work, name="unshard")
        try:
            sender.start()
        except RuntimeError:  # none can be started while the interpreter exits
            work()
        else:
            self._senders = [*filter(threading.Thread.is_alive, self._senders), sender]

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def commit(self) -> None:
        assert self._position == self._size
        try:
            if self._size <= self._part:
                self._store.attempt("write", self._path, self._put)
                return
            for sender in self._senders:
                sender.join()
            self._raise_failure()
            self._multipart.complete(self._size)
        finally:
            self._release()

    def _put(self) -> None:
        self._store.send("put_object", self._path, self._size, Body=Body(self._buffer, self._size))

    def _release(self) -> None:
        held, self._held = self._held, 0
        self._buffer.close()
        self._upload_memory.release(held)

    def discard(self) -> None:
        self._multipart.stopped = True
        self._release()
        for sender in self._senders:  # a part that arrives after the abort would be kept, and billed
            sender.join()
        self._multipart.abort()


def copy_object(store: S3Requests, source: str, target: str, size: int) -> None:
    origin = dict(zip(("Bucket", "Key"), store.split(source), strict=True))
    if size <= _COPIED_PART:
        store.attempt("write", target, lambda: store.send("copy_object", target, size, CopySource=origin))
        return
    multipart, part = _Multipart(store, target), max(_COPIED_PART, -(-size // MOST_PARTS))
    try:
        multipart.begin()
        at_once(range(0, size, part), lambda at: multipart.copy_part(at // part + 1, origin, at, min(at + part, size)))
        multipart.complete(size)
    finally:
        multipart.abort()
