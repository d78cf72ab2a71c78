"""Large buffers that come and go. They are mapped, since malloc would keep each thread's freed ones for that thread."""

import io
import mmap
from contextlib import suppress


def mapped(size: int) -> mmap.mmap:
    """Returns an anonymous memory map of `size` bytes, or of one byte if that is 0."""
    buffer = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # where it can be had, it spares a fault for every page
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


class Body(io.BufferedIOBase):
    """The first `size` bytes of a buffer as a file, for one attempt at a request. It keeps no closed buffer alive."""

    def __init__(self, buffer: mmap.mmap, size: int) -> None:
        self._buffer, self._size, self._at = buffer, size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._buffer[self._at : self._size if size is None or size < 0 else min(self._at + size, self._size)]
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
