"""What unshard asks of a remote file system, and how it bears with one that fails now and then."""

import posixpath
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

from unshard.errors import AccessDenied, StorageError, UnshardError
from unshard.messages import warn
from unshard.storage.base import Sink, Stat, busy, changed
from unshard.storage.remote.urls import Route, without_secrets

T = TypeVar("T")
PAUSES = (0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)  # seconds before each further attempt, at most
_LONGEST_WAIT, _SILENT_WAIT = 600, 5  # seconds, where a store limits the rate of requests
_CONDITIONAL_ATTEMPTS = 4
DENIED = "Check the credentials, and that they may read, list and write there."


class ObjectInfo(NamedTuple):
    stat: Stat
    tag: str | None = None  # changes with a file's content


FOLDER = ObjectInfo(Stat(True, 0, 0))


Permit = Callable[[], None]  # raises unless the writer still has the right to replace a file


class Condition(NamedTuple):
    """What must be at a path for a write to take effect."""

    tag: str | None  # None for nothing


class ConditionFailed(StorageError):
    """The file has changed since it was looked at."""


class Diagnosis(NamedTuple):
    """Why a request failed."""

    reason: str
    advice: str | None = None  # None where another attempt may succeed
    wait: float = 0  # the seconds that the store asked for before that attempt


class Store(ABC):
    """A remote file system, whose every failure is an `UnshardError`.

    Paths are as a URL has them after its scheme, without credentials.
    """

    def __init__(self, route: Route, options: Mapping[str, Any]) -> None:
        self.route, self._options = route, options

    @abstractmethod
    def entry(self, path: str) -> ObjectInfo | None:
        """Returns what is at a path, or None if nothing is."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, ObjectInfo]:
        """Returns what a folder holds, by name."""

    @abstractmethod
    def read_into(self, path: str, entry: ObjectInfo, start: int, buffer: memoryview) -> None:
        """Fills `buffer` with the bytes from `start`, and fails unless the file is still the one `entry` describes."""

    @abstractmethod
    def create(self, path: str, size: int, temporary: str | None = None, permit: Permit | None = None) -> Sink:
        """Starts a file. A store whose files do not appear whole writes to `temporary`, by default beside `path`."""

    @abstractmethod
    def copy(self, source: str, target: str, size: int, permit: Permit | None = None) -> None:
        """Copies or moves a file within the store. With a `permit`, the target is replaced atomically."""

    def put_in_place(self, path: str, permit: Permit | None, write: Callable[[Condition | None], object]) -> None:
        """Makes the request that replaces a file, on the condition that the file is as it was while `permit` held.

        A writer that takes over withdraws the permit before it writes, so a late request cannot undo its work.
        """
        if permit is None:
            write(None)
            return
        for _ in range(_CONDITIONAL_ATTEMPTS):
            present = self.entry(path)
            permit()
            with suppress(ConditionFailed):
                write(None if present and not present.tag else Condition(present.tag if present else None))
                permit()  # not every store heeds conditions
                return
        raise busy(self.url(path))

    @abstractmethod
    def delete(self, path: str) -> None:
        """Removes a file, if there is one."""

    def delete_version(self, path: str, entry: ObjectInfo) -> None:
        """Removes a file, unless it is no longer the one that `entry` describes and the store can check that."""
        self.delete(path)

    def delete_folder(self, path: str) -> None:  # noqa: B027
        """Removes a folder if it is empty. It never raises."""

    def abort_uploads(self, folder: str, names: Sequence[str]) -> None:  # noqa: B027
        """Aborts the unfinished uploads to these names, such as a killed process began. It never raises."""

    @abstractmethod
    def _diagnose(self, error: Exception) -> Diagnosis:
        """Says why a request of the driver failed, and whether another attempt may succeed."""

    def parent(self, path: str) -> str:
        return posixpath.dirname(path)

    def url(self, path: str) -> str:
        return f"{self.route.scheme}://{path}"

    def attempt(self, verb: str, path: str, request: Callable[[], T], attempts: int | None = None) -> T:
        """Returns the result of `request`, which it repeats with growing pauses while the failure may pass.

        `verb` and `path` are for the message of the error.
        """
        pauses = list(PAUSES[: None if attempts is None else attempts - 1])
        advice = f"That was attempt {len(pauses) + 1}. Check the endpoint and the network, and try again."
        while True:
            try:
                return request()
            except (UnshardError, MemoryError):
                raise
            except Exception as error:
                diagnosis = self._diagnose(error)
            # Outside the handler, so that no traceback shows the driver's own words, which may hold credentials.
            if diagnosis.advice or not pauses:
                reason = without_secrets(diagnosis.reason, self.route, self._options)[:300].rstrip(". ")
                raise (AccessDenied if diagnosis.advice == DENIED else StorageError)(
                    f"Cannot {verb} {self.url(path)}: {reason}. {diagnosis.advice or advice}", path=self.url(path)
                )
            if (wait := min(diagnosis.wait, _LONGEST_WAIT)) > _SILENT_WAIT:  # said at once, unlike a notice
                warn(f"The store limits requests for {self.url(path)}. Waiting {wait:.0f} s.")
            time.sleep(wait + pauses.pop(0) * random.SystemRandom().uniform(0.5, 1))  # leaves a job's generator alone

    def changed(self, path: str) -> UnshardError:
        return changed(self.url(path))


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def wait_asked_by(headers: Mapping[str, str]) -> float:
    """Returns the seconds that a reply asks its client to wait."""
    headers = {name.lower(): value for name, value in headers.items()}
    if exhausted := re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", "")):
        headers.setdefault("retry-after", exhausted[1])
    if (asked := headers.get("retry-after", "")).isdecimal():
        return float(asked)
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    return 0
