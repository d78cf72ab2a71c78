"""safetensors files: the header's length, a JSON header, and the tensors back to back.

Those that unshard writes have checksums in their metadata. Other tools keep that when they change the tensors, so it
counts only in a header that starts with a spelling of ours, which none that writes the header anew would keep.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard import limits
from unshard.catalog import Checksums, Shape, Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import FileChecksums, OutputFile, Segment
from unshard.catalog.tensor import checked_shape
from unshard.errors import DamageError, Malformed, UnsupportedError, parsing
from unshard.messages import sized
from unshard.schema import decode_json, decode_text, decode_with, expect
from unshard.storage import File

_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_PAIRS = _BY_CODE["F4"] = DTYPES["float4_e2m1fn_x2"]  # safetensors counts the numbers, and torch their pairs
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_ENTRY = {"dtype": str, "shape": list, "data_offsets": (int, int)}
CHECKSUM_BLOCK = 4 << 20
_CHECKSUMS = "unshard.crc32"  # eight hex digits for the rest of the header, and eight for each block of each tensor
_OUR_START = b'{"__metadata__" :{"%b":"' % _CHECKSUMS.encode()
_SEALED_FROM = len(_OUR_START) + 8


class SafetensorsFile(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    is_rewritten: bool = False  # unshard wrote it, and another tool has saved it again


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[9:10] in b'"} \t\r\n' and head[5:8] == bytes(3)


def read_safetensors(file: File) -> SafetensorsFile:
    with parsing(file):
        (size,) = struct.unpack("<Q", file.read(0, 8))
        if size > limits.SAFETENSORS_HEADER_BYTES:
            limit = sized(limits.SAFETENSORS_HEADER_BYTES)
            raise DamageError(
                f"{file} declares a header of {sized(size)}; the limit is {limit}. Try another copy.", path=file
            )
        text = file.read(8, size)
        header = decode_json(decode_text(text, "strict"), dict, object_pairs_hook=_without_repeats)
        metadata = expect(header.pop("__metadata__", None) or {}, {str: str})
        expect(header, {str: _ENTRY})
        crcs = _read_checksums(text, metadata, file)
        tensors, position = {}, 8 + size
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _BY_CODE:
                raise UnsupportedError(
                    f"{name!r} in {file} has the dtype {entry['dtype']!r}, which is not supported.", path=file
                )
            shape, dtype = checked_shape(entry["shape"]), _BY_CODE[entry["dtype"]]
            if dtype is _PAIRS:
                shape = _in_pairs(name, shape, file)
            nbytes = prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [position - 8 - size, position - 8 - size + nbytes]:
                raise Malformed(f"the bytes of {name!r} overlap others, leave a gap or do not fit its shape")
            span = Span(file, position, nbytes, None if crcs is None else _take_checksums(crcs, nbytes))
            tensors[name] = Tensor.of(shape, dtype, Stored(span, 0, dense_strides(shape)))
            position += nbytes
        file.require(0, position)
        if position != file.size:
            raise Malformed("it has bytes after its last tensor")
        return SafetensorsFile({name: tensors[name] for name in header}, metadata, _CHECKSUMS in metadata and not crcs)


def _read_checksums(text: bytes, metadata: Mapping[str, str], file: File) -> Iterator[int] | None:
    """Checks the header, and returns the CRCs of the tensors' blocks. None stands for a file without checksums."""
    if not text.startswith(_OUR_START[: len(b'{"__metadata__" :')]):
        return None
    is_sealed = text[len(_OUR_START) : _SEALED_FROM] == b"%08x" % crc32(text[_SEALED_FROM:])
    if text.startswith(_OUR_START) != is_sealed:
        raise DamageError(f"{file} is damaged: CRC mismatch in its header. Try another copy of it.", path=file)
    if not is_sealed:
        return None
    digits = decode_with(bytes.fromhex, expect(metadata, {_CHECKSUMS: str})[_CHECKSUMS][8:])
    return (crc for (crc,) in decode_with(struct.iter_unpack, ">I", digits))


def _take_checksums(crcs: Iterator[int], nbytes: int) -> Checksums:
    """Takes the CRCs of a tensor of `nbytes` from the front of `crcs`."""
    if len(values := tuple(islice(crcs, min(_blocks(nbytes), limits.SAFETENSORS_HEADER_BYTES)))) < _blocks(nbytes):
        raise Malformed("it has too few checksums")
    return Checksums(CHECKSUM_BLOCK, values)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // CHECKSUM_BLOCK)


def _in_pairs(name: str, shape: Shape, file: File) -> Shape:
    """Returns the shape of a tensor of 4-bit floats as torch counts it, in pairs."""
    if not shape or shape[-1] % 2:
        raise UnsupportedError(
            f"{name!r} in {file} has 4-bit floats in rows of odd length, which torch cannot hold.", path=file
        )
    return (*shape[:-1], shape[-1] // 2)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a dict of a JSON object's members, and refuses a name that comes twice."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise Malformed("its header has a name twice")
    return members


def checked_file(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> OutputFile:
    """Plans a safetensors file whose header gets the checksums once the tensors are written."""
    blank = "0" * 8 * (1 + sum(_blocks(tensor.nbytes) for tensor in tensors.values()))
    segments, _ = safetensors_segments(tensors, {_CHECKSUMS: blank, **metadata})
    return OutputFile(name, segments, CHECKSUM_BLOCK, partial(_with_checksums, segments[0]))


def _with_checksums(draft: Any, checksums: FileChecksums) -> bytes:
    """Returns the header `draft`, with the tensors' checksums and its own in place of the zeros."""
    digits = b"".join(b"%08x" % crc for segment in sorted(checksums) for crc in checksums[segment])
    sealed = digits + draft[8 + _SEALED_FROM + len(digits) :]
    return b"%b%08x%b" % (draft[: 8 + len(_OUR_START)], crc32(sealed), sealed)


def safetensors_segments(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[list[Segment], list[str]]:
    """Returns the header and then the tensors, with their names in that order.

    Wide types go first, which aligns them all.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries, position = {}, 0
    for name in names:
        tensor = tensors[name]
        code, shape = _CODES.get(tensor.dtype), tensor.shape
        if not code or (code == "F4" and not shape) or name == "__metadata__" or not _is_unicode(name):
            raise UnsupportedError(f"safetensors cannot hold {name!r} ({tensor}). Write a torch file.")
        if code == "F4":
            shape = (*shape[:-1], 2 * shape[-1])
        offsets = [position, position := position + tensor.nbytes]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    header = {"__metadata__": {**metadata, "format": "pt"}, **{name: entries[name] for name in tensors}}
    text = json.dumps(header, separators=(",", ":")).encode()
    if _CHECKSUMS in metadata:
        text = text.replace(_OUR_START.replace(b" ", b""), _OUR_START, 1)
    text += b" " * (-len(text) % 8)
    if len(text) > limits.SAFETENSORS_HEADER_BYTES:
        raise UnsupportedError(f"{len(names):,} tensors are too many for one safetensors file. Write a folder instead.")
    return [struct.pack("<Q", len(text)) + text, *(tensors[name] for name in names)], names


def _is_unicode(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
