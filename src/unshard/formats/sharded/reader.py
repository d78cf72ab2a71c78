"""The sharded folder that `unshard.save` writes. docs/sharded-format.md is the specification."""

import json
import re
import struct
from array import array
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard import limits
from unshard.catalog import Array, Catalog, Checksums, Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import Fetched, FilePieces, checked_box, checked_shape
from unshard.catalog.tiling import Tiling
from unshard.containers.arrays import unpacked
from unshard.containers.document import compact, from_document, require_known_version
from unshard.containers.entries import as_catalog
from unshard.edits.several import one_model, require_known
from unshard.engine import Budget, Reader
from unshard.errors import DamageError, Malformed, UnsupportedError, parsing
from unshard.formats.base import Request, SaveRecord
from unshard.messages import listed, numbered
from unshard.schema import decode_json, decode_with, expect
from unshard.storage import File, Location, Stat
from unshard.storage.base import truncated

MANIFEST = "unshard.json"
STATE_FOLDER = "state"  # out of sight of PyTorch's reader, which takes every top-level file for weights
SHARD_FILE = re.compile(rf"({STATE_FOLDER}/)?shard-[0-9]+-[0-9]+-v(?P<generation>[0-9]+)\.safetensors")
OWN_FILES = re.compile(f"{SHARD_FILE.pattern}|{re.escape(MANIFEST)}")
NAME = "unshard"
_SEAL = len(b'{"crc32":"00000000",')
_CRC = re.compile("[0-9a-f]{8}")
_TENSOR = {"dtype": DTYPES.keys(), "tiling": int, "files": list, "starts": list, "checksums": list}
_CONTENTS = {
    "files": [{"name": str, "size": range(1 << 63), "rank": int, "header": (int, str)}],
    "tilings": [(list, list)],
    "tensors": list,
    "copies": dict,
    "checksum_block": range(1, 1 << 63),
}


class _Columns(NamedTuple):
    """A tensor's entry in the manifest, in a sixth of the memory that its lists take."""

    dtype: str
    tiling: int
    files: "array[int]"
    starts: "array[int]"
    digits: str  # all checksums
    edges: "array[int]"  # where in those each piece's begin, and the last one's end

    @staticmethod
    def of(entry: Any) -> "_Columns":
        checksums = expect(entry, _TENSOR)["checksums"]
        files, starts = decode_with(array, "I", entry["files"]), decode_with(array, "Q", entry["starts"])
        digits = decode_with("".join, checksums)
        edges = decode_with(array, "I", list(accumulate(map(len, checksums), initial=0)))
        return _Columns(entry["dtype"], entry["tiling"], files, starts, digits, edges)


def recognises(children: dict[str, Stat]) -> bool:
    return MANIFEST in children


def sealed(document: dict[str, Any], more: bytes = b"") -> bytes:
    """Returns a manifest's JSON, with its CRC as the first member.

    `more` are further members, spelled as `compact` would, each after its comma.
    """
    text = b"%b%b}" % (compact(document)[:-1], more)
    return b'{"crc32":"%08x",' % crc32(text) + text[1:]


def read_manifest(folder: Location) -> dict[str, Any]:
    """Returns a folder's manifest, once its CRC and its version have been checked."""
    location = folder / MANIFEST
    with parsing(location):
        text = location.open().read_all()
        is_intact = text.startswith(b'{"crc32":"%08x",' % crc32(memoryview(text)[_SEAL:], crc32(b"{")))
        document = (is_intact and _decode_into_columns(text)) or decode_json(text, {"crc32": str})
        expected = decode_with(int, document.pop("crc32"), 16)
        # An editor may have laid the text out differently, which changes no value.
        if not is_intact and expected != crc32(_as_written(document)):
            raise DamageError(
                f"{location} is damaged or was edited: CRC mismatch. Try another copy of it.", path=location
            )
        require_known_version(document, location)
        return document


def _decode_into_columns(text: bytes) -> dict[str, Any] | None:
    """Decodes a manifest, and packs each tensor's entry at once. Returns None if something else looked like one."""
    packed: list[_Columns] = []

    def pack(entry: dict[str, Any]) -> Any:
        if entry.keys() != _TENSOR.keys():
            return entry
        packed.append(_Columns.of(entry))
        return packed[-1]

    with suppress(Malformed):
        document: dict[str, Any] = decode_json(text, {"crc32": str, "tensors": [_Columns]}, object_hook=pack)
        if len(document["tensors"]) == len(packed):
            return document
    return None


def _as_written(document: dict[str, Any]) -> bytes:
    """Encodes a document as `compact` does, but lets through the NaN and Infinity that damage may have made."""
    return json.dumps(document, separators=(",", ":")).encode()


def read_save_record(folder: Location) -> SaveRecord | None:
    """Returns a folder's save record, or None without a manifest. It reads only the manifest's first bytes."""
    if not (location := folder / MANIFEST).is_file():
        return None
    file = location.open()
    head = file.read(0, min(file.size, 2048)).partition(b'"version":')[0]
    if record := re.search(rb'"run":\s*(\{.*\})', head, re.DOTALL):
        with suppress(DamageError), parsing(location):  # reading the checkpoint reports that
            return SaveRecord.of_record(decode_json(record[1], dict))
    time = re.search(rb'"committed":\s*([0-9]+\.?[0-9]*)', head)
    return SaveRecord(bool(time), None, time=float(time[1]) if time else None)


def read(folder: Location, request: Request) -> list[Catalog]:
    document = read_manifest(folder)
    with parsing(folder / MANIFEST):
        if len(expect(document, _CONTENTS)["tensors"]) > limits.TENSORS:
            raise UnsupportedError(
                f"{folder} has {len(document['tensors']):,} tensors; the limit is {limits.TENSORS:,}.", path=folder
            )
        files = _files(folder, document["files"], request)
        block = document["checksum_block"]
        tilings = [_tiling(*entry) for entry in document["tilings"]]
        tensors = [_tensor(entry, tilings, files, block, folder) for entry in document["tensors"]]
        catalog = from_document(document, tensors, NAME)
        catalog.extra, catalog.per_rank = unpacked([catalog.extra, catalog.per_rank], _read_array)
        if request.key in catalog.models:
            catalog = one_model(catalog, request.key)
        elif request.key not in (None, "model") and not (catalog.models and request.key == "."):
            require_known(catalog, request.key, catalog.extra)
            catalog = as_catalog(catalog.extra, catalog.info, request.key)
        copies = expect(document["copies"], {str: range(len(tensors))})
        catalog.for_others = {f"the copy {name}": tensors[number] for name, number in copies.items()}
        for entry, file in zip(document["files"], files, strict=True):
            catalog.for_others[f"the header of {entry['name']}"] = _header(file, *entry["header"])
        stored = sum(entry["size"] for entry in document["files"])
        if max((tensor.nbytes for tensor in (*tensors, *catalog.for_others.values())), default=0) > stored:
            raise Malformed("a tensor is larger than all of its files")
        return [catalog]


def _read_array(tensor: Tensor) -> Array:
    reader = Reader(Budget.of(remote=tensor.is_remote))
    reader.prove([("an array among the values", tensor)])
    array = reader.read(tensor, tensor.box)
    reader.finish()
    return array.view(tensor.dtype.numpy)


def _files(folder: Location, entries: list[dict[str, Any]], request: Request) -> list[File]:
    """Opens the files that the manifest lists, and refuses those that are absent or cut short."""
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
                "folders of all nodes.",
                ranks=[entry["rank"] for entry in missing],
                path=folder,
            )
        )
    return files


class _Absent(File):
    """Stands in for a missing file, so that `inspect` can describe the rest."""

    def read_into(self, start: int, buffer: memoryview) -> None:
        raise DamageError(f"{self} is missing. Copy the whole checkpoint, with all of its files.", path=self)


def _header(file: File, size: Any, digits: str) -> Tensor:
    """Describes a file's header as a tensor of bytes with its checksum, so that `verify` checks it."""
    shape, crc = checked_shape([size]), decode_with(int, digits, 16)
    return Tensor.of(shape, DTYPES["uint8"], Stored(Span(file, 0, size, Checksums(size, (crc,))), 0, (1,)))


def _tiling(shape: Any, boxes: list[Any]) -> Tiling:
    if any(type(box) is not list or len(box) != 2 for box in boxes):
        raise Malformed("a tiling is malformed")
    return Tiling(checked_shape(shape), [checked_box(*box) for box in boxes])


def _tensor(entry: Any, tilings: list[Tiling], files: list[File], block: int, folder: Location) -> Tensor:
    columns = entry if type(entry) is _Columns else _Columns.of(entry)
    dtype, tiling = DTYPES[columns.dtype], tilings[expect(columns.tiling, range(len(tilings)))]
    lengths = {len(tiling.boxes), len(columns.files), len(columns.starts), len(columns.edges) - 1}
    if len(lengths) > 1 or max(columns.files, default=-1) >= len(files):
        raise Malformed("the places of a tensor's pieces are malformed")
    return Tensor(tiling.shape, dtype, _Pieces(tiling, dtype.itemsize, columns, files, block, folder))


@dataclass(eq=False, slots=True)
class _Pieces(FilePieces):
    """The pieces of one tensor, by their numbers in its tiling."""

    itemsize: int
    columns: _Columns
    all_files: list[File]
    block: int
    folder: Location

    def files(self) -> list[File]:
        return [self.all_files[number] for number in set(self.columns.files)]

    def fetch(self, number: int) -> Fetched | None:
        file, start, size, digits = self._place(number)
        if size > self.block or start + size > file.size or not _CRC.fullmatch(digits):
            return None
        file.read_into(start, data := memoryview(bytearray(size)))
        return data, int(digits, 16)

    def source(self, number: int) -> Stored:
        file, start, size, digits = self._place(number)
        try:
            values = struct.unpack(f">{-(-size // self.block)}I", bytes.fromhex(digits))
        except (ValueError, struct.error):
            manifest = self.folder / MANIFEST
            raise DamageError(f"{manifest} has malformed checksums. Try another copy of it.", path=manifest) from None
        file.require(start, size)
        span = Span(file, start, size, Checksums(self.block, values))
        return Stored(span, 0, dense_strides(self.tiling.boxes[number].shape))

    def _place(self, number: int) -> tuple[File, int, int, str]:
        """Returns a piece's file, first byte, size, and checksums in hexadecimal."""
        _, _, files, starts, digits, edges = self.columns
        size = prod(self.tiling.boxes[number].shape) * self.itemsize
        return self.all_files[files[number]], starts[number], size, digits[edges[number] : edges[number + 1]]
