"""The directory of a zip archive, which may lie anywhere inside a larger file.

`zipfile` would do for one archive, but a distributed checkpoint has one per chunk, and this takes a tenth of its time.
"""

import struct
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Checksums, Span
from unshard.errors import DamageError, Malformed, UnsupportedError
from unshard.schema import decode_with
from unshard.storage import File

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR64 = struct.Struct("<4sIQI")
OVERFLOW = 0xFFFFFFFF
_CENTRAL_FIELDS = struct.Struct("<4s6xH4x3I3H8xI")
_NEARBY = 2048  # one read of this much finds the whole directory of a chunk, another its pickle


class Record(NamedTuple):
    """A member of the archive. `header` is where its local header starts."""

    name: bytes
    header: int
    size: int
    crc: int


class Archive:
    """A zip archive at `start` in a file, with its directory read. A malformed one raises what `parsing` reports."""

    __slots__ = ("_cached", "_cached_at", "_size", "_start", "file", "records")

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self._start, self._size = file, start, size
        self._cached_at = max(size - _NEARBY, 0) if size > 8 * _NEARBY else 0
        self._cached = file.read(start + self._cached_at, size - self._cached_at)
        self.records = self._read_directory()  # by name, without the folder that torch puts them all in

    def bytes_at(self, at: int, size: int, ahead: int = 0) -> bytes:
        """Returns bytes of the archive. A read from the file takes `ahead` more, and keeps them for later calls."""
        cached, first = self._cached, at - self._cached_at
        if first >= 0 and first + size <= len(cached):
            return cached[first : first + size]
        if at < 0 or at + size > self._size:
            raise Malformed("a record lies outside the archive")
        data = self.file.read(self._start + at, min(size + ahead, self._size - at))
        if ahead:
            self._cached, self._cached_at = data, at
        return data[:size]

    def _read_directory(self) -> dict[bytes, Record]:
        at = self._cached.rfind(b"PK\x05\x06", 0, len(self._cached) - END.size + 4)
        if at < 0:
            raise DamageError(
                f"{self.file} is truncated: its zip directory is missing. Copy or download it again.", path=self.file
            )
        *_, count, size, start, _ = decode_with(END.unpack_from, self._cached, at)
        if at >= LOCATOR64.size and self._cached.startswith(b"PK\x06\x07", at - LOCATOR64.size):
            where = LOCATOR64.unpack_from(self._cached, at - LOCATOR64.size)[2]
            *_, count, size, start = END64.unpack(self.bytes_at(where, END64.size))
        directory, at, records = self.bytes_at(start, size), 0, {}
        for _ in range(count):
            if at + CENTRAL.size > len(directory):
                raise Malformed("the zip directory ends early")
            magic, method, crc, _, size, name_size, extra_size, comment_size, header = _CENTRAL_FIELDS.unpack_from(
                directory, at
            )
            if magic != b"PK\x01\x02":
                raise Malformed("the zip directory is malformed")
            at += CENTRAL.size + name_size
            name = directory[at - name_size : at]
            if method and b"/constants.pkl" not in directory:  # TorchScript, which the caller refuses by name
                raise UnsupportedError(
                    f"{self.file} is a compressed zip archive, which torch.save never writes. Unpack it first.",
                    path=self.file,
                )
            if OVERFLOW in (size, header):
                size, header = _large_numbers(directory[at : at + extra_size], size, header)
            records[name.partition(b"/")[2]] = Record(name, header, size, crc)
            at += extra_size + comment_size
        return records

    def around(self, record: Record) -> Span:
        """Returns a span that holds the record, without a read. It falls short only after an unusually long header."""
        size = min(LOCAL.size + len(record.name) + 128 + record.size, self._size - record.header)
        return Span(self.file, self._start + record.header, size)

    def span(self, record: Record, ahead: int = 0) -> Span:
        """Reads a record's local header, and returns the exact span of its data with its checksum."""
        header = self.bytes_at(record.header, LOCAL.size + len(record.name), ahead)
        *_, name_size, extra_size = LOCAL.unpack_from(header)
        start = record.header + len(header) + extra_size
        if not header.startswith(b"PK\x03\x04") or name_size != len(record.name) or not header.endswith(record.name):
            raise Malformed("a record is not where the zip directory says")
        if start + record.size > self._size:
            raise Malformed("a record lies outside the archive")
        # torch writes 0 where it was told not to compute checksums.
        checksums = Checksums(record.size, (record.crc,)) if record.crc and record.size else None
        return Span(self.file, self._start + start, record.size, checksums)

    def read(self, name: bytes) -> bytes:
        """Reads a small record, and checks it."""
        record = self.records[name]
        data = self.bytes_at(self.span(record, _NEARBY).start - self._start, record.size)
        if record.crc and crc32(data) != record.crc:
            raise DamageError(
                f"{self.file} is damaged: CRC mismatch in its {name.decode()}. Try another copy of it.", path=self.file
            )
        return data


def _large_numbers(extra: bytes, size: int, header: int) -> tuple[int, int]:
    """Returns a record's size and offset, with those that overflowed taken from its zip64 field.

    That holds only the numbers that overflowed: both sizes, then the offset.
    """
    at = 0
    while (field := decode_with(struct.unpack_from, "<2H", extra, at))[0] != 1:
        at += 4 + field[1]
    numbers = decode_with(struct.unpack_from, f"<{field[1] // 8}Q", extra, at + 4)
    if not numbers:
        raise Malformed("a zip64 field is empty")
    return numbers[0] if size == OVERFLOW else size, numbers[-1] if header == OVERFLOW else header
