"""A tensor that was saved by itself with `torch.save`, somewhere in a larger file, as each of DCP's chunks is."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from unshard.catalog import Checksums, Deferred, DType, Shape, Span, Stored, Tensor
from unshard.containers.torch_file import check_fits, open_archive, stored_view
from unshard.containers.torch_objects import Builder, Storage, View
from unshard.containers.unpickle import unpickle
from unshard.errors import DamageError, UnshardError, parsing
from unshard.storage import File

_DESCRIPTOR = struct.Struct("<4s3I")  # follows a record: its CRC32, and its size twice
_SMALL = 32 << 10  # up to here, one read of everything is cheaper than two of the ends


class _Pattern(NamedTuple):
    head: bytes  # all that comes before the tensor's bytes
    view: View
    size: int


class ChunkKind(NamedTuple):
    dtype: DType
    # Chunks of one shape differ only in their data and its checksum, so only the first needs to be parsed.
    patterns: dict[tuple[int, Shape, DType], _Pattern]


@dataclass(slots=True, eq=False)
class Chunk(Deferred):
    open_file: Callable[[], File]
    start: int
    size: int
    shape: Shape
    kind: ChunkKind
    found: Stored | None = None

    @property
    def around(self) -> Span:
        return Span(self.open_file(), self.start, self.size)

    def locate(self) -> Stored:
        if self.found is None:
            file, pattern = self.open_file(), self.kind.patterns.get((self.size, self.shape, self.kind.dtype))
            self.found = (pattern and self._like(pattern, file)) or self._parse(file)
        return self.found

    def _like(self, pattern: _Pattern, file: File) -> Stored | None:
        first, end = len(pattern.head), len(pattern.head) + pattern.size
        if end <= _SMALL:
            head = file.read(self.start, end + _DESCRIPTOR.size)
            descriptor = head[end:]
        else:
            head, descriptor = file.read(self.start, first), file.read(self.start + end, _DESCRIPTOR.size)
        magic, crc, _, size = _DESCRIPTOR.unpack(descriptor)
        if not (head.startswith(pattern.head) and magic == b"PK\x07\x08" and size == pattern.size and crc):
            return None
        return stored_view(pattern.view, Span(file, self.start + first, size, Checksums(size, (crc,))))

    def _parse(self, file: File) -> Stored:
        views: list[View] = []

        def keep(view: View) -> Tensor:
            views.append(view)
            return Tensor(view.shape, view.dtype, [])

        with parsing(file):
            archive = open_archive(file, self.start, self.size)
            pickle = archive.read(b"data.pkl")
            Builder(keep, len(pickle), keep_objects=False).load(unpickle(pickle, Storage.from_key)[0])
            if len(views) != 1:
                raise UnshardError(f"{file} holds a tensor subclass, such as a quantized one. Save plain tensors.")
            (view,) = views
            if (view.shape, view.dtype) != (self.shape, self.kind.dtype):
                raise DamageError(
                    f"{file} holds {view.dtype} {list(view.shape)} where the metadata says {self.kind.dtype} "
                    f"{list(self.shape)}. The files are damaged, or come from different checkpoints."
                )
            record = archive.records[b"data/" + view.storage.key.encode()]
            check_fits(view, record.size)
            span = archive.span(record)
            if archive.records[b"data.pkl"].header < record.header < _SMALL:
                head = archive.bytes_at(0, span.start - self.start)
                self.kind.patterns[self.size, self.shape, self.kind.dtype] = _Pattern(head, view, record.size)
            return stored_view(view, span)
