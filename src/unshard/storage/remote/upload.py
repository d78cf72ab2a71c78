"""Writing an object: in one request where it is small, and otherwise in parts that travel side by side."""

import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from unshard.errors import UnsupportedError, UsageError
from unshard.messages import sized
from unshard.options import flag
from unshard.storage.base import Sink
from unshard.storage.buffers import mapped
from unshard.storage.remote.store import Condition, Permit, Store
from unshard.storage.threads import UploadMemory

# S3's limits, which lie within Azure's.
MOST_PARTS = 10_000
LEAST_PART, MOST_PART = 5 << 20, 5 << 30
_USUAL_PART = 8 << 20


class NewObject(ABC):
    """The requests of one upload. The object appears whole, at `put` or at `complete`."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.stopped = False

    @abstractmethod
    def put(self, data: mmap.mmap, size: int, condition: Condition | None) -> None:
        """Writes the whole object in one request."""

    @abstractmethod
    def begin(self) -> None:
        """Starts an upload in parts."""

    @abstractmethod
    def send_part(self, number: int, data: mmap.mmap) -> None:
        """Sends a part. They count from 1, and may come in any order."""

    @abstractmethod
    def complete(self, size: int, condition: Condition | None) -> None:
        """Joins the parts that were sent into the object."""

    @abstractmethod
    def abort(self) -> None:
        """Drops the parts. It never raises."""


def part_size(size: int, memory: int, name: str) -> int:
    """Returns the size of each part of an upload but the last. Some stores demand that they are all alike.

    `memory` is the uploads' half of --memory.
    """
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


class Upload(Sink):
    """A sink that uploads an object. Its buffers, filling or on their way, stay within the memory for uploads."""

    ordered = True

    def __init__(self, target: NewObject, size: int, permit: Permit | None) -> None:
        self._target, self._size, self._permit = target, size, permit
        self._buffer, self._held = mapped(0), 0
        self._position = 0
        self._holds_first = False
        self._first: mmap.mmap | None = None  # the first part, while it waits for the commit
        self._senders: list[threading.Thread] = []
        self._failures: list[BaseException] = []
        self.draw_on(UploadMemory(max(4 * _USUAL_PART, 2 * size // MOST_PARTS)))

    def draw_on(self, upload_memory: UploadMemory) -> None:
        self._upload_memory = upload_memory
        self._part = part_size(self._size, upload_memory.total, self._target.store.url(self._target.path))

    def allow_rewrite(self, size: int) -> bool:
        """Holds the first part back, if the bytes lie in that and there is memory for another."""
        self._holds_first = size <= self._part and min(self._size, 2 * self._part) <= self._upload_memory.total
        return self._holds_first

    def write(self, start: int, data: bytes | memoryview) -> None:
        if self._holds_first and start == 0 < self._position:
            (self._first or self._buffer)[: len(data)] = data
            return
        assert start == self._position and start + len(data) <= self._size
        rest = memoryview(data)
        while rest:
            if not self._held:
                self._begin_part()
            count = self._buffer.write(rest[: self._held - self._buffer.tell()])
            rest, self._position = rest[count:], self._position + count
            if self._buffer.tell() == self._held and self._size > self._part:
                self._end_part()

    def _begin_part(self) -> None:
        size = min(self._part, self._size - self._position)
        self._upload_memory.take(size)
        self._held = size
        self._raise_failure()
        self._buffer = mapped(size)

    def _end_part(self) -> None:
        number = -(-self._position // self._part)
        if number == 1:
            self._target.begin()
        buffer, self._buffer, self._held = self._buffer, mapped(0), 0
        if number == 1 and self._holds_first:
            self._first = buffer
        else:
            self._send_part(number, buffer)

    def _send_part(self, number: int, buffer: mmap.mmap) -> None:
        size = len(buffer)

        def send() -> None:
            try:
                self._target.send_part(number, buffer)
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
        target = self._target
        try:
            if self._size <= self._part:
                target.store.put_in_place(target.path, self._permit, partial(target.put, self._buffer, self._size))
                return
            first, self._first = self._first, None
            if first:
                self._send_part(1, first)
            for sender in self._senders:
                sender.join()
            self._raise_failure()
            target.store.put_in_place(target.path, self._permit, partial(target.complete, self._size))
        finally:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, 0
        self._buffer.close()
        if self._first:
            held += len(self._first)
            self._first.close()
            self._first = None
        self._upload_memory.release(held)

    def discard(self) -> None:
        self._target.stopped = True
        self._release()
        for sender in self._senders:  # a part that arrives after the abort would be kept, and billed
            sender.join()
        self._target.abort()
