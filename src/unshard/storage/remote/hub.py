"""Repositories on the Hugging Face Hub, which allows only some hundreds of API calls in five minutes.

A revision is resolved once, to a commit. Nothing in a commit changes, so each folder is listed once, no read needs a
second look at its file, and what the local cache has of that commit need not be fetched.
"""

import posixpath
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from unshard.errors import StorageError, UsageError
from unshard.storage.base import Sink, Stat
from unshard.storage.remote.fsspec_store import PlainStore
from unshard.storage.remote.store import DENIED, FOLDER, Diagnosis, ObjectInfo, Permit
from unshard.storage.remote.urls import Route

_PATH = re.compile(
    r"(?P<root>(?:(?P<kind>model|dataset|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?)(?:/(?P<inner>.*))?"
)
_SECONDS = 60


@dataclass
class _Snapshot:
    """One commit of a repository."""

    kind: str
    name: str
    commit: str = ""
    folders: dict[str, dict[str, ObjectInfo]] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)  # where the Hub sends those who ask for a file
    is_outdated: bool = False  # by this process's own writes

    @property
    def cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"{self.kind}s--{self.name.replace('/', '--')}")

    def cached(self, inner: str) -> Path:
        return self.cache / "snapshots" / self.commit / inner


class HubStore(PlainStore):
    """Reads each repository at one commit. Writing is left to the fsspec driver."""

    def __init__(self, route: Route, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(route, path, options)
        self._api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        self._snapshots: dict[str, _Snapshot] = {}
        self._asking = threading.RLock()

    def parent(self, path: str) -> str:
        match = self._parse(path)
        return super().parent(path) if match["inner"] else path  # what is beside a repository is another's

    def entry(self, path: str) -> ObjectInfo | None:
        snapshot, inner = self._locate(path)
        if snapshot.is_outdated:
            return super().entry(path)
        return self.entries(posixpath.dirname(path)).get(posixpath.basename(path)) if inner else FOLDER

    def entries(self, folder: str) -> dict[str, ObjectInfo]:
        snapshot, inner = self._locate(folder)
        if snapshot.is_outdated:
            return super().entries(folder)
        if self.entry(folder) != FOLDER:
            return {}
        with self._asking:
            if inner not in snapshot.folders:
                snapshot.folders[inner] = self.attempt("list", folder, lambda: self._list(snapshot, inner))
        return snapshot.folders[inner]

    def read_into(self, path: str, entry: ObjectInfo, start: int, buffer: memoryview) -> None:
        snapshot, inner = self._locate(path)
        folder, name = posixpath.split(inner)
        if snapshot.folders.get(folder, {}).get(name) is not entry:
            super().read_into(path, entry, start, buffer)
        elif not _read_cached(snapshot, inner, entry, start, buffer):
            self.attempt(
                "read", path, lambda: self.fill(path, buffer, self._fetch(snapshot, inner, start, len(buffer)))
            )

    def create(self, path: str, size: int, temporary: str | None = None, permit: Permit | None = None) -> Sink:
        self._locate(path)[0].is_outdated = True
        return super().create(path, size, temporary, permit)

    def delete(self, path: str) -> None:
        self._locate(path)[0].is_outdated = True
        super().delete(path)

    def _parse(self, path: str) -> re.Match[str]:
        if match := _PATH.fullmatch(path):
            return match
        raise UsageError(f"{self.url(path)} names no repository. Write it as hf://org/model.", path=self.url(path))

    def _locate(self, path: str) -> tuple[_Snapshot, str]:
        """Returns the commit that a path is in, and the path within that."""
        match = self._parse(path)
        with self._asking:
            if (root := match["root"]) not in self._snapshots:
                snapshot = _Snapshot(match["kind"] or "model", match["name"])
                revision = unquote(match["revision"] or "main")
                snapshot.commit = self.attempt("read", root, lambda: self._resolve(snapshot, revision))
                self._snapshots[root] = snapshot
        return self._snapshots[root], match["inner"] or ""

    def _resolve(self, snapshot: _Snapshot, revision: str) -> str:
        """Returns the commit that a revision stands for, by the local cache if the Hub is set offline."""
        if not constants.HF_HUB_OFFLINE:
            return str(
                self._api.repo_info(snapshot.name, repo_type=snapshot.kind, revision=revision, timeout=_SECONDS).sha
            )
        reference = snapshot.cache / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        if not (snapshot.cache / "snapshots" / commit).is_dir():
            raise StorageError(
                f"HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} has no copy of {snapshot.name} at {revision!r}. "
                "Unset it, or download the model first."
            )
        return commit

    def _list(self, snapshot: _Snapshot, inner: str) -> dict[str, ObjectInfo]:
        if constants.HF_HUB_OFFLINE:
            return {
                path.name: FOLDER if path.is_dir() else _file(path.stat().st_size, snapshot.commit)
                for path in snapshot.cached(inner).iterdir()
                if path.exists()
            }
        items: Any = self._api.list_repo_tree(snapshot.name, inner, repo_type=snapshot.kind, revision=snapshot.commit)
        return {
            posixpath.basename(item.path): (
                _file(item.size, item.lfs.sha256 if item.lfs else item.blob_id) if hasattr(item, "size") else FOLDER
            )
            for item in items
        }

    def _fetch(self, snapshot: _Snapshot, inner: str, start: int, size: int) -> bytes:
        """Fetches a range. The Hub counts its redirections too, so the address that one leads to is kept."""
        endpoint, token = self.fs.endpoint, self.fs.token
        url = hf_hub_url(snapshot.name, inner, repo_type=snapshot.kind, revision=snapshot.commit, endpoint=endpoint)
        address = snapshot.addresses.get(inner, url)
        headers = build_hf_headers(token=token) if urlsplit(address).netloc == urlsplit(url).netloc else {}
        headers |= {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        reply = get_session().get(address, headers=headers, timeout=_SECONDS)
        if address != url and reply.status_code in (401, 403, 404, 410):
            snapshot.addresses.pop(inner, None)
            raise ConnectionError("the signed address of the file has expired")
        hf_raise_for_status(reply)
        snapshot.addresses[inner] = str(reply.url)
        return reply.content

    def _diagnose(self, error: Exception) -> Diagnosis:
        if isinstance(error, errors.GatedRepoError):
            return Diagnosis("the repository is gated. Ask for access on its page, and set HF_TOKEN", DENIED)
        if isinstance(error, errors.RepositoryNotFoundError):
            return Diagnosis("the Hub shows no such repository", "Check its name. If it is private, set HF_TOKEN.")
        if isinstance(error, errors.RevisionNotFoundError):
            return Diagnosis("the repository has no such revision", "After the @, give a branch, a tag or a commit.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return Diagnosis("HF_HUB_OFFLINE is set", "Unset it.")
        return super()._diagnose(error)


def _file(size: int, tag: str) -> ObjectInfo:
    return ObjectInfo(Stat(False, size, 0), tag)


def _read_cached(snapshot: _Snapshot, inner: str, entry: ObjectInfo, start: int, buffer: memoryview) -> bool:
    """Fills the buffer from the Hub's local cache, and returns whether it could.

    The cache also keeps files by their hash, which finds those that an earlier commit had too.
    """
    for path in (snapshot.cached(inner), snapshot.cache / "blobs" / str(entry.tag)):
        with suppress(OSError), path.open("rb") as file:
            if path.stat().st_size == entry.stat.size:
                file.seek(start)
                return file.readinto(buffer) == len(buffer)
    return False
