"""Planning an uncompressed zip archive that can be written in one pass: each checksum follows its data."""

import struct
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Tensor
from unshard.catalog.output import FileChecksums, Segment, Trailer, segment_size
from unshard.containers.zip_reader import CENTRAL, END, END64, LOCAL, LOCATOR64, OVERFLOW

_ALIGNMENT = 64  # lets torch map the tensors
_FLAGS = 0x0808  # UTF-8 names, and sizes after the data
_VERSION, _DATE = 45, 0x21  # zip64; 1980-01-01, so that equal input gives equal bytes


class _Member(NamedTuple):
    name: bytes
    header: int
    size: int
    known_crc: int | None
    segment: int

    def crc(self, checksums: FileChecksums | None) -> int:
        if self.known_crc is not None:
            return self.known_crc
        return checksums[self.segment][0] if checksums is not None else 0


def append_archive(segments: list[Segment], records: Mapping[str, bytes | Tensor]) -> int:
    """Adds an archive to a file whose checksum block is `WHOLE`. Returns its size."""
    entries, at = [], 0
    for name, content in records.items():
        size = segment_size(content)
        known_crc = crc32(content) if isinstance(content, bytes) else None if size else 0
        entry = _Member(name.encode(), at, size, known_crc, len(segments) + 1)
        header, descriptor = _local_header(entry), _descriptor(entry, None)
        trailer = Trailer(len(descriptor), partial(_descriptor, entry)) if known_crc is None else descriptor
        segments += [header, content, trailer]
        entries.append(entry)
        at += len(header) + size + len(descriptor)
    size = len(_directory(entries, at, None))
    segments.append(Trailer(size, partial(_directory, entries, at)))
    return at + size


def _local_header(entry: _Member) -> bytes:
    large = entry.size >= OVERFLOW
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if large else b""
    padding = -(entry.header + LOCAL.size + len(entry.name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    size = OVERFLOW if large else 0
    fields = (_VERSION, _FLAGS, 0, 0, _DATE, 0, size, size, len(entry.name), len(extra))
    return LOCAL.pack(b"PK\x03\x04", *fields) + entry.name + extra


def _descriptor(entry: _Member, checksums: FileChecksums | None) -> bytes:
    """Returns the data descriptor that follows a member. Without `checksums`, an unknown CRC is left at 0."""
    packing = "<4sI2Q" if entry.size >= OVERFLOW else "<4s3I"
    return struct.pack(packing, b"PK\x07\x08", entry.crc(checksums), entry.size, entry.size)


def _directory(entries: list[_Member], start: int, checksums: FileChecksums | None) -> bytes:
    """Returns the central directory and the end records, for a directory that begins at `start`."""
    out = bytearray()
    for entry in entries:
        large = [number for number in (entry.size, entry.size, entry.header) if number >= OVERFLOW]
        extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
        size, header = min(entry.size, OVERFLOW), min(entry.header, OVERFLOW)
        fields = (_FLAGS, 0, 0, _DATE, entry.crc(checksums), size, size, len(entry.name), len(extra), 0, 0, 0, 0)
        out += CENTRAL.pack(b"PK\x01\x02", _VERSION, _VERSION, *fields, header) + entry.name + extra
    size, count = len(out), len(entries)
    out += END64.pack(b"PK\x06\x06", END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, start)
    out += LOCATOR64.pack(b"PK\x06\x07", 0, start + size, 1)
    count = min(count, 0xFFFF)
    return bytes(out + END.pack(b"PK\x05\x06", 0, 0, count, count, min(size, OVERFLOW), min(start, OVERFLOW), 0))
