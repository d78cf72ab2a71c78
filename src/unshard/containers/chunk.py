"""Tensors that were each saved by themselves with `torch.save`, somewhere in a larger file, as DCP's chunks are."""

import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.catalog import Checksums, Deferred, DType, Shape, Span, Stored, Tensor
from unshard.catalog.box import is_dense
from unshard.catalog.tensor import Fetched
from unshard.containers.torch_file import check_fits, open_archive, record_of, stored_view
from unshard.containers.torch_objects import Builder, TorchStorage, View
from unshard.containers.unpickle import unpickle
from unshard.errors import DamageError, UnsupportedError, parsing
from unshard.storage import File

_DESCRIPTOR = struct.Struct("<4s3I")  # follows a record: its CRC32, and its size twice
_DESCRIPTOR_MAGIC = b"PK\x07\x08"
_SMALL = 32 << 10  # up to here, one read of everything is cheaper than two of the ends
_MOST_LOCATED = 1 << 14  # more than all threads work on at a time
_LOCKS = 251  # enough that different chunks seldom share one


class _Pattern(NamedTuple):
    """What a parsed chunk tells about all others of its size, shape and dtype."""

    head: bytes  # all that comes before the tensor's bytes
    view: View
    size: int
    is_plain: bool  # those bytes are the elements in row-major order, and no more


class ChunkReader:
    """Finds and reads the elements of chunks.

    Chunks of one shape differ only in their data and its checksum, so only the first needs to be parsed.
    """

    def __init__(self) -> None:
        self._patterns: dict[tuple[int, Shape, str], _Pattern] = {}
        self._located = lru_cache(_MOST_LOCATED)(self._locate)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def locate(self, file: File, start: int, size: int, shape: Shape, dtype: DType) -> Stored:
        """Returns where the elements are of the chunk that takes `size` bytes from `start`."""
        with self._locks[hash((file, start)) % _LOCKS]:  # or each thread with a block of it would ask a store
            return self._located(file, start, size, shape, dtype)

    def fetch(self, file: File, start: int, size: int, shape: Shape, dtype: DType) -> Fetched | None:
        """Returns a chunk's bytes and CRC from one read, if it is like an earlier one. Otherwise None."""
        pattern = self._patterns.get((size, shape, dtype.name))
        if pattern is None or not pattern.is_plain or not 0 <= start <= file.size - size:
            return None
        head, _, expected, _ = pattern
        end = len(head) + expected
        data = bytearray(end + _DESCRIPTOR.size)
        file.read_into(start, view := memoryview(data))
        magic, crc, _, stated = _DESCRIPTOR.unpack_from(data, end)
        if data.startswith(head) and magic == _DESCRIPTOR_MAGIC and stated == expected and crc:
            return view[len(head) : end], crc
        return None

    def _locate(self, file: File, start: int, size: int, shape: Shape, dtype: DType) -> Stored:
        pattern = self._patterns.get((size, shape, dtype.name))
        return (pattern and _like(pattern, file, start)) or self._parse(file, start, size, shape, dtype)

    def _parse(self, file: File, start: int, size: int, shape: Shape, dtype: DType) -> Stored:
        """Locates a chunk's elements by parsing its archive, and keeps a pattern for others like it."""
        views: list[View] = []

        def keep(view: View) -> Tensor:
            views.append(view)
            return Tensor(view.shape, view.dtype, [])

        with parsing(file):
            archive = open_archive(file, start, size)
            pickle = archive.read(b"data.pkl")
            Builder(keep, len(pickle), keep_objects=False).load(unpickle(pickle, TorchStorage.from_key)[0])
            if len(views) != 1:
                raise UnsupportedError(
                    f"{file} holds a tensor subclass, such as a quantized one. Save plain tensors.", path=file
                )
            (view,) = views
            if (view.shape, view.dtype) != (shape, dtype):
                raise DamageError(
                    f"{file} holds {view.dtype} {list(view.shape)} where the metadata says {dtype} "
                    f"{list(shape)}. The files are damaged, or come from different checkpoints.",
                    path=file,
                )
            record = record_of(archive, view)
            check_fits(view, record.size)
            span = archive.span(record)
            if archive.records[b"data.pkl"].header < record.header < _SMALL:
                is_plain = is_dense(shape, view.strides) and not (view.offset or view.conjugate or view.negate)
                is_plain = is_plain and record.size == prod(shape) * dtype.itemsize
                head = archive.bytes_at(0, span.start - start)
                self._patterns[size, shape, dtype.name] = _Pattern(head, view, record.size, is_plain)
            return stored_view(view, span)


def _like(pattern: _Pattern, file: File, start: int) -> Stored | None:
    """Locates a chunk's elements by a pattern, without parsing. Returns None if the chunk does not match it."""
    first, end = len(pattern.head), len(pattern.head) + pattern.size
    if end <= _SMALL:
        head = file.read(start, end + _DESCRIPTOR.size)
        descriptor = head[end:]
    else:
        head, descriptor = file.read(start, first), file.read(start + end, _DESCRIPTOR.size)
    magic, crc, _, size = _DESCRIPTOR.unpack(descriptor)
    if not (head.startswith(pattern.head) and magic == _DESCRIPTOR_MAGIC and size == pattern.size and crc):
        return None
    return stored_view(pattern.view, Span(file, start + first, size, Checksums(size, (crc,))))


@dataclass(slots=True, eq=False)
class Chunk(Deferred):
    """A piece that is a torch archive of its own, which is parsed when its elements are wanted."""

    reader: ChunkReader
    open_file: Callable[[], File]
    start: int
    size: int
    shape: Shape
    dtype: DType

    @property
    def around(self) -> Span:
        return Span(self.open_file(), self.start, self.size)

    def locate(self) -> Stored:
        return self.reader.locate(self.open_file(), self.start, self.size, self.shape, self.dtype)
