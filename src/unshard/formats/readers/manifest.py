"""The sharded folder that `unshard.save` writes. docs/sharded-format.md is the specification."""

import json
import re
import struct
from math import prod
from typing import Any

from zlib_ng.zlib_ng import crc32

from unshard import limits
from unshard.catalog import Catalog, Checksums, Piece, Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.errors import DamageError, UnshardError, parsing
from unshard.formats.document import compact, from_document, require_known_version
from unshard.formats.entries import as_catalog
from unshard.formats.readers.dcp import truncated
from unshard.formats.request import Request
from unshard.storage import File, Location, Stat
from unshard.wording import listed, numbered

MANIFEST = "unshard.json"
NAME = "unshard"
_SEAL = len(b'{"crc32":"00000000",')


def recognises(children: dict[str, Stat]) -> bool:
    return MANIFEST in children


def sealed(document: dict[str, Any]) -> bytes:
    text = compact(document)
    return b'{"crc32":"%08x",' % crc32(text) + text[1:]


def read_manifest(folder: Location) -> dict[str, Any]:
    location = folder / MANIFEST
    with parsing(location):
        text = location.open().read_all()
        document: dict[str, Any] = json.loads(text)
        expected = int(document.pop("crc32"), 16)
        # An editor may have laid the text out differently, which changes no value.
        if expected != crc32(text[_SEAL:], crc32(b"{")) and expected != crc32(compact(document)):
            raise DamageError(f"{location} is damaged or was edited: CRC mismatch. Try another copy of it.")
        require_known_version(document, location)
        return document


def commit_time(folder: Location) -> float | None:
    """When `save` committed the checkpoint; None for one from `convert`. It stands first, so this reads little."""
    file = (folder / MANIFEST).open()
    match = re.search(rb'"committed":\s*([0-9]+\.?[0-9]*)', file.read(0, min(file.size, 200)))
    return float(match[1]) if match else None


def read(folder: Location, request: Request) -> list[Catalog]:
    document = read_manifest(folder)
    with parsing(folder / MANIFEST):
        if len(document["tensors"]) > limits.TENSORS:
            raise UnshardError(f"{folder} has {len(document['tensors']):,} tensors; the limit is {limits.TENSORS:,}.")
        files = _files(folder, document["files"], request)
        block = document["checksum_block"]
        tensors = [_tensor(entry, files, block) for entry in document["tensors"]]
        catalog = from_document(document, tensors, NAME)
        if request.key not in (None, "model"):
            catalog = as_catalog(catalog.extra, catalog.info, request.key)
        return [catalog]


def _files(folder: Location, entries: list[dict[str, Any]], request: Request) -> list[File]:
    files: list[File] = []
    missing = []
    for entry in entries:
        location = folder / entry["name"]
        if location.is_file():
            files.append(location.open())
            if files[-1].size < entry["size"]:
                request.refuse(truncated(location, files[-1].size, entry["size"]))
        else:
            files.append(Absent(location, entry["size"]))
            missing.append(entry)
    if missing:
        request.refuse(
            DamageError(
                f"{folder} lacks the files of {numbered('rank', (entry['rank'] for entry in missing))}: "
                f"{listed((entry['name'] for entry in missing), 3)}. If each node saved to its own disk, give the "
                "folders of all nodes."
            )
        )
    return files


class Absent(File):
    def read_into(self, start: int, buffer: memoryview) -> None:
        raise DamageError(f"{self} is missing. Copy the whole checkpoint, with all of its files.")


def _tensor(entry: dict[str, Any], files: list[File], block: int) -> Tensor:
    dtype = DTYPES[entry["dtype"]]
    pieces = []
    for number, start, offset, shape, digits in entry["pieces"]:
        box = checked_box(offset, shape)
        size = prod(box.shape) * dtype.itemsize
        if type(start) is not int or type(block) is not int or start < 0 or block <= 0:
            raise ValueError("a piece's place is malformed")
        checksums = Checksums(block, struct.unpack(f">{-(-size // block)}I", bytes.fromhex(digits)))
        pieces.append(Piece(box, Stored(Span(files[number], start, size, checksums), 0, dense_strides(box.shape))))
    return Tensor(checked_shape(entry["shape"]), dtype, pieces)
