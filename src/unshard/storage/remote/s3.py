"""S3 and the stores that speak its protocol.

s3fs finds the credentials and makes the connections. The requests are our own, since its files neither upload parts
side by side nor read into a buffer that they are given, and so is the one place where they are retried.
"""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import fsspec

from unshard.errors import StorageError, UsageError
from unshard.storage.base import Sink, Stat
from unshard.storage.remote.event_loop import event_loop
from unshard.storage.remote.s3_objects import S3Object, S3Requests
from unshard.storage.remote.store import (
    DENIED,
    FOLDER,
    Condition,
    ConditionFailed,
    Diagnosis,
    ObjectInfo,
    Permit,
    described,
    wait_asked_by,
)
from unshard.storage.remote.upload import Upload
from unshard.storage.remote.urls import Route
from unshard.storage.threads import at_once

T = TypeVar("T")
_DEFAULTS = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}, "read_timeout": 30}
_SLOWEST = 50_000  # bytes a second. Below this a request counts as stalled: no time-out of the driver covers sending.
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "BadDigest", "OperationAborted")


class S3Store(S3Requests):
    def __init__(self, route: Route, options: Mapping[str, Any]) -> None:
        super().__init__(route, options)
        options = {**fsspec.config.conf.get("s3", {}), **options}
        config = {**_DEFAULTS, **(options.get("config_kwargs") or {})}
        self.fs = fsspec.filesystem("s3", **{**options, "config_kwargs": config, "loop": event_loop()})
        self.fs.retries = 1
        self.object_metadata = self.fs.s3_additional_kwargs.get("Metadata", {})
        self._patience = 4 * (config["read_timeout"] or 3600)

    def send(self, method: str, path: str, nbytes: int = 0, /, **fields: Any) -> Any:
        bucket, key = self.split(path)
        return self._wait(self._request(method, Bucket=bucket, Key=key, **fields), nbytes)

    def send_if(self, condition: Condition | None, method: str, path: str, nbytes: int, /, **fields: Any) -> Any:
        if condition:
            header = {"IfMatch": f'"{condition.tag}"'} if condition.tag else {"IfNoneMatch": "*"}
            try:
                return self.send(method, path, nbytes, **fields, **header)
            except Exception as error:
                status, details = reply_of(error)
                if status in (409, 412) or details.get("Code") == "NoSuchKey":
                    raise ConditionFailed(f"{self.url(path)} has changed.") from None
                if self._diagnose(error).advice in (None, DENIED):
                    raise
            # This store, or this release of the driver, knows no such condition.
            if body := fields.get("Body"):
                body.seek(0)
        return self.send(method, path, nbytes, **fields)

    def _request(self, method: str, **fields: Any) -> Any:
        return self.fs._call_s3(method, self.fs.req_kw, **fields)  # some releases forget that the requester pays

    def split(self, path: str) -> tuple[str, str]:
        bucket, key, _ = self.fs.split_path(path)
        if "?versionId=" in path:
            raise UsageError(
                f"{self.url(path)} names an object's version. Copy that to a key of its own.", path=self.url(path)
            )
        return bucket, key

    def parent(self, path: str) -> str:
        return super().parent(path) or path  # nothing is above a bucket

    def _wait(self, request: Coroutine[Any, Any, T], nbytes: int = 0) -> T:
        """Runs a request on the driver's loop and returns its result, within a time limit that grows with `nbytes`."""
        limited = asyncio.wait_for(request, self._patience + nbytes / _SLOWEST)
        future = asyncio.run_coroutine_threadsafe(limited, self.fs.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def entry(self, path: str) -> ObjectInfo | None:
        key = self.split(path)[1]
        head = self.attempt("read", path, lambda: self._head(path)) if key else {}
        if head and head["ContentLength"]:
            return _entry(head, head["ContentLength"])
        # A reply to HEAD has no words. This one says whether the bucket is missing, or why access is denied.
        page = self._list(path, Prefix=key and f"{key}/", MaxKeys=1)
        if page.get("Contents") or page.get("CommonPrefixes") or not key:
            return FOLDER
        if head is None:  # who may list only some prefixes is denied the news that an object is absent
            first = self._list(path, Prefix=key, MaxKeys=1).get("Contents", [])
            return next((_entry(item, item["Size"]) for item in first if item["Key"] == key), None)
        return _entry(head, 0) if head and "directory" not in head.get("ContentType", "") else None

    def _head(self, path: str) -> dict[str, Any] | None:
        """Returns the reply to a HEAD request.

        It is empty where there is no object, and None if the store will not say.
        """
        try:
            return self.send("head_object", path)
        except OSError as error:
            status, _ = reply_of(error)
            if status not in (400, 403, 404):
                raise
            return {} if status == 404 else None

    def _list(self, path: str, method: str = "list_objects_v2", attempts: int | None = None, **fields: Any) -> Any:
        bucket = self.split(path)[0]
        return self.attempt("list", path, lambda: self._wait(self._request(method, Bucket=bucket, **fields)), attempts)

    def _pages(self, folder: str, prefix: str) -> Iterator[Any]:
        yield (page := self._list(folder, Prefix=prefix, Delimiter="/"))
        while page.get("IsTruncated"):
            if not (token := page.get("NextContinuationToken")):
                raise StorageError(
                    f"The store lists only part of {self.url(folder)}. It must support ListObjectsV2.",
                    path=self.url(folder),
                )
            yield (page := self._list(folder, Prefix=prefix, Delimiter="/", ContinuationToken=token))

    def entries(self, folder: str) -> dict[str, ObjectInfo]:
        key = self.split(folder)[1]
        prefix = key and f"{key}/"
        files: dict[str, ObjectInfo] = {}
        folders: dict[str, ObjectInfo] = {}
        for page in self._pages(folder, prefix):
            files |= {item["Key"][len(prefix) :]: _entry(item, item["Size"]) for item in page.get("Contents", [])}
            folders |= {item["Prefix"][len(prefix) : -1]: FOLDER for item in page.get("CommonPrefixes", [])}
        # Some tools mark a folder with an empty object.
        by_name = files | folders | {name: entry for name, entry in files.items() if entry.stat.size}
        return {name: entry for name, entry in by_name.items() if name not in ("", ".", "..")}

    def read_into(self, path: str, entry: ObjectInfo, start: int, buffer: memoryview) -> None:
        bucket, key = self.split(path)
        span = f"{start}-{start + len(buffer) - 1}"
        fields = {"Bucket": bucket, "Key": key, "Range": f"bytes={span}"}
        fields |= {"IfMatch": f'"{entry.tag}"'} if entry.tag else {}

        async def download() -> None:
            try:
                reply = await self._request("get_object", **fields)
            except OSError as error:
                if reply_of(error)[0] in (404, 412, 416):
                    raise self.changed(path) from None
                raise
            body, done = reply["Body"], 0
            try:
                if _tag(reply) not in (None, entry.tag):  # not every store heeds If-Match
                    raise self.changed(path)
                if len(buffer) < entry.stat.size and not reply.get("ContentRange", "").startswith(f"bytes {span}/"):
                    raise ConnectionError("other bytes were sent than those asked for")
                while data := await body.read(1 << 20):
                    buffer[done : done + len(data)] = data
                    done += len(data)
            finally:
                body.close()
            if done < len(buffer):
                raise ConnectionError(f"{done:,} of {len(buffer):,} bytes arrived")

        self.attempt("read", path, lambda: self._wait(download(), len(buffer)))

    def create(self, path: str, size: int, temporary: str | None = None, permit: Permit | None = None) -> Sink:
        return Upload(S3Object(self, path), size, permit)

    def copy(self, source: str, target: str, size: int, permit: Permit | None = None) -> None:
        S3Object(self, target).copy_from(source, size, permit)

    def delete(self, path: str) -> None:
        def request() -> None:
            with suppress(FileNotFoundError):
                self.send("delete_object", path)

        self.attempt("remove", path, request)

    def delete_version(self, path: str, entry: ObjectInfo) -> None:
        condition = Condition(entry.tag) if entry.tag else None
        with suppress(ConditionFailed):
            self.attempt("remove", path, lambda: self.send_if(condition, "delete_object", path, 0))

    def abort_uploads(self, folder: str, names: Sequence[str]) -> None:
        def abort(path: str) -> None:
            key = self.split(path)[1]
            # MinIO lists the uploads only of an exact key.
            for upload in self._list(path, "list_multipart_uploads", 2, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    with suppress(FileNotFoundError):
                        self.send("abort_multipart_upload", path, UploadId=upload["UploadId"])

        with suppress(Exception):  # it takes a permission of its own
            at_once([f"{folder}/{name}" for name in names], abort)

    def _diagnose(self, error: Exception) -> Diagnosis:
        status, details = reply_of(error)
        if status is None:
            if "Credential" in type(error).__name__ or "Profile" in type(error).__name__:
                advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
                return Diagnosis(described(error), advice)
            return Diagnosis(
                described(error), None if _is_transient(error) else "Check the URL and the storage options."
            )
        code = details.get("Code") or "no reason"
        # A store's own words on a refusal can quote the request, with its key and signature.
        if status in (401, 403) or "Token" in code or "Authorization" in code:
            return Diagnosis(f"access is denied ({code})", DENIED)
        if code == "NoSuchBucket":
            return Diagnosis("the bucket does not exist", "Check its name and the endpoint, or create it.")
        reason = f"the store replied {status} {code} ({details.get('Message') or 'no more'})"
        transient = (
            (status >= 500 and status not in (501, 507)) or status in (200, 408, 429) or code in _TRANSIENT_CODES
        )
        if not transient:
            return Diagnosis(reason, "Check the URL, the endpoint and the storage options.")
        return Diagnosis(reason, wait=wait_asked_by(_reply(error)["ResponseMetadata"].get("HTTPHeaders", {})))


def _reply(error: BaseException) -> dict[str, Any]:
    reply = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return reply if isinstance(reply, dict) else {}


def reply_of(error: BaseException) -> tuple[int | None, dict[str, str]]:
    """Returns the status and the details of the reply behind an error, if there was one."""
    reply = _reply(error)
    return reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply.get("Error", {})


def _is_transient(error: Exception) -> bool:
    import aiohttp
    from botocore import exceptions, parsers

    broken = (exceptions.HTTPClientError, exceptions.ConnectionError, exceptions.IncompleteReadError)
    garbled = (exceptions.FlexibleChecksumError, parsers.ResponseParserError)
    transient = (ConnectionError, TimeoutError, aiohttp.ClientError, *broken, *garbled)
    return isinstance(error, transient) and not isinstance(error, exceptions.SSLError)


def _tag(reply: Mapping[str, Any]) -> str | None:
    return reply.get("ETag", "").strip('"') or None


def _entry(reply: Mapping[str, Any], size: int) -> ObjectInfo:
    modified = reply.get("LastModified")
    return ObjectInfo(Stat(False, size, modified.timestamp() if modified else 0), _tag(reply))
