"""The sharded folder that `unshard.save` writes. docs/sharded-format.md is the specification."""

import json
import re
import struct
from array import array
from math import prod
from typing import Any

from zlib_ng.zlib_ng import crc32

from unshard import limits
from unshard.catalog import Catalog, Checksums, LazyPieces, Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.tiling import Tiling
from unshard.containers.document import compact, from_document, require_known_version
from unshard.containers.entries import as_catalog
from unshard.errors import DamageError, UnshardError, parsing
from unshard.formats.base import Request
from unshard.messages import listed, numbered
from unshard.storage import File, Location, Stat
from unshard.storage.base import truncated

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
        if type(block) is not int or block <= 0:
            raise ValueError("its checksum block is malformed")
        tilings = [_tiling(*entry) for entry in document["tilings"]]
        tensors = [_tensor(entry, tilings, files, block, folder) for entry in document["tensors"]]
        catalog = from_document(document, tensors, NAME)
        if request.key not in (None, "model"):
            catalog = as_catalog(catalog.extra, catalog.info, request.key)
        catalog.for_others = {f"the copy {name}": tensors[number] for name, number in document["copies"].items()}
        for entry, file in zip(document["files"], files, strict=True):
            catalog.for_others[f"the header of {entry['name']}"] = _header(file, *entry["header"])
        stored = sum(entry["size"] for entry in document["files"])
        if max((tensor.nbytes for tensor in (*tensors, *catalog.for_others.values())), default=0) > stored:
            raise ValueError("a tensor is larger than all of its files")
        return [catalog]


def _files(folder: Location, entries: list[dict[str, Any]], request: Request) -> list[File]:
    files: list[File] = []
    missing = []
    for entry in entries:
        location = folder / entry["name"]
        try:
            files.append(location.open())
        except DamageError:
            files.append(_Absent(location, int(entry["size"])))
            missing.append(entry)
        if files[-1].size < entry["size"]:
            request.refuse(truncated(location, files[-1].size, entry["size"]))
    if missing:
        request.refuse(
            DamageError(
                f"{folder} lacks the files of {numbered('rank', (entry['rank'] for entry in missing))}: "
                f"{listed((entry['name'] for entry in missing), 3)}. If each node saved to its own disk, give the "
                "folders of all nodes."
            )
        )
    return files


class _Absent(File):
    def read_into(self, start: int, buffer: memoryview) -> None:
        raise DamageError(f"{self} is missing. Copy the whole checkpoint, with all of its files.")


def _header(file: File, size: Any, digits: str) -> Tensor:
    shape = checked_shape([size])
    return Tensor.of(shape, DTYPES["uint8"], Stored(Span(file, 0, size, Checksums(size, (int(digits, 16),))), 0, (1,)))


def _tiling(shape: Any, boxes: list[Any]) -> Tiling:
    return Tiling(checked_shape(shape), [checked_box(*box) for box in boxes])


def _tensor(entry: dict[str, Any], tilings: list[Tiling], files: list[File], block: int, folder: Location) -> Tensor:
    dtype, tiling, digits = DTYPES[entry["dtype"]], tilings[entry["tiling"]], entry["checksums"]
    numbers, starts = array("I", entry["files"]), array("Q", entry["starts"])
    if not len(tiling.boxes) == len(numbers) == len(starts) == len(digits) or max(numbers, default=-1) >= len(files):
        raise ValueError("the places of a tensor's pieces are malformed")

    def stored(piece: int) -> Stored:
        shape = tiling.boxes[piece].shape
        size = prod(shape) * dtype.itemsize
        try:
            checksums = Checksums(block, struct.unpack(f">{-(-size // block)}I", bytes.fromhex(digits[piece])))
        except (LookupError, TypeError, ValueError, struct.error):
            raise DamageError(f"{folder / MANIFEST} has malformed checksums. Try another copy of it.") from None
        files[numbers[piece]].require(starts[piece], size)
        return Stored(Span(files[numbers[piece]], starts[piece], size, checksums), 0, dense_strides(shape))

    return Tensor(tiling.shape, dtype, LazyPieces(tiling, stored))
