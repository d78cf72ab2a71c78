"""safetensors files: the header's length, a JSON header, and the tensors back to back."""

import json
import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from unshard import limits
from unshard.catalog import Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import Segment
from unshard.catalog.tensor import checked_shape
from unshard.errors import DamageError, UnshardError, parsing
from unshard.messages import sized
from unshard.storage import File

_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[9:10] in b'"} \t\r\n' and head[5:8] == bytes(3)


def read_safetensors(file: File) -> Contents:
    with parsing(file):
        (size,) = struct.unpack("<Q", file.read(0, 8))
        if size > limits.SAFETENSORS_HEADER_BYTES:
            limit = sized(limits.SAFETENSORS_HEADER_BYTES)
            raise DamageError(f"{file} declares a header of {sized(size)}; the limit is {limit}. Try another copy.")
        header = json.loads(file.read(8, size).decode(), object_pairs_hook=_without_repeats)
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not text")
        tensors, position = {}, 8 + size
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _BY_CODE:
                raise UnshardError(f"{name!r} in {file} has the dtype {entry['dtype']!r}, which is not supported.")
            shape, dtype = checked_shape(entry["shape"]), _BY_CODE[entry["dtype"]]
            nbytes = prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [position - 8 - size, position - 8 - size + nbytes]:
                raise ValueError(f"the bytes of {name!r} overlap others, leave a gap or do not fit its shape")
            tensors[name] = Tensor.of(shape, dtype, Stored(Span(file, position, nbytes), 0, dense_strides(shape)))
            position += nbytes
        file.require(0, position)
        if position != file.size:
            raise ValueError("it has bytes after its last tensor")
        return Contents({name: tensors[name] for name in header}, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("its header has a name twice")
    return found


def safetensors_segments(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[list[Segment], list[str]]:
    """The header and then the tensors, with their names in that order. Wide types go first, which aligns them all."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries, position = {}, 0
    for name in names:
        tensor = tensors[name]
        if not tensor.dtype.safetensors or name == "__metadata__" or not _is_unicode(name):
            raise UnshardError(
                f"safetensors cannot hold {name!r} ({tensor}). Write a torch file, or leave it out with --exclude."
            )
        offsets = [position, position := position + tensor.nbytes]
        entries[name] = {"dtype": tensor.dtype.safetensors, "shape": tensor.shape, "data_offsets": offsets}
    header = {"__metadata__": {"format": "pt", **metadata}, **{name: entries[name] for name in tensors}}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > limits.SAFETENSORS_HEADER_BYTES:
        raise UnshardError(f"{len(names):,} tensors are too many for one safetensors file. Write a folder instead.")
    return [struct.pack("<Q", len(text)) + text, *(tensors[name] for name in names)], names


def _is_unicode(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= character <= "\udfff" for character in name)
