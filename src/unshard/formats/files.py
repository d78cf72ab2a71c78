"""Reading one file of any format."""

import json
import os
from enum import Enum, auto
from typing import Any

import yaml

from unshard.containers.nemo_archive import is_tar, read_nemo_archive
from unshard.containers.torch_file import ZIP_MAGIC
from unshard.errors import DamageError, Foreign, StorageError, UnsupportedError, parsing
from unshard.formats import torch_save
from unshard.formats.base import FileFormat, Saved
from unshard.formats.registry import file_formats
from unshard.schema import decode_json, expect
from unshard.storage import File, Location

_UNPACK = "If it holds a checkpoint, unpack it, and give what comes out."
_CONVERT = "which unshard does not read. Give the PyTorch checkpoint that it was made from."
_FOREIGN = {
    b"\x1f\x8b\x08": f"a gzip archive. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"a zstd archive. {_UNPACK}",
    b"\xfd7zXZ\x00": f"an xz archive. {_UNPACK}",
    b"BZh91AY": f"a bzip2 archive. {_UNPACK}",
    b"GGUF": f"a GGUF file, {_CONVERT}",
    b"\x89HDF": f"an HDF5 file, {_CONVERT}",
    b"\x93NUMPY": f"a numpy array, {_CONVERT}",
}
_FOREIGN_SUFFIXES = {
    ".onnx": "ONNX",
    ".msgpack": "Flax",
    ".pb": "TensorFlow",
    ".tflite": "LiteRT",
    ".engine": "TensorRT",
}


class Kind(Enum):
    """What a file is, judged by its first bytes."""

    TENSORS = auto()  # some format recognises it
    ZIP = auto()
    JSON = auto()
    PICKLE = auto()
    LFS_POINTER = auto()
    UNKNOWN = auto()


def _head(file: File) -> bytes:
    return file.read(0, min(file.size, 384))


def format_of_file(file: File) -> FileFormat | None:
    head = _head(file)
    return next((kind for kind in file_formats() if kind.recognises(head)), None)


def sniff(file: File) -> Kind:
    """Tells by its first bytes what kind of file this is."""
    if format_of_file(file):
        return Kind.TENSORS
    head = _head(file)
    if head.startswith(ZIP_MAGIC):
        return Kind.ZIP
    if head.startswith(b"version https://git-lfs"):
        return Kind.LFS_POINTER
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return Kind.JSON
    return Kind.PICKLE if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05" else Kind.UNKNOWN


def has_foreign_magic(head: bytes) -> bool:
    """Says whether these first bytes are those of a known kind of file that is no PyTorch checkpoint."""
    return head.startswith(tuple(_FOREIGN))


def read_json(location: Location, schema: Any = object) -> Any:
    with parsing(location):
        return decode_json(location.open().read_all(), schema)


def read_yaml(location: Location, schema: Any = object) -> Any:
    try:
        document = yaml.safe_load(bytes(location.open().read_all()))
    except yaml.YAMLError as error:
        raise UnsupportedError(f"{location} is not plain YAML ({str(error)[:200]})", path=location) from None
    with parsing(location):
        return expect(document, schema)


def read_pointer(location: Location) -> str:
    """Reads a file that names a checkpoint. Editors and shells on Windows give it a byte order mark."""
    try:
        return location.open().read_all().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UnsupportedError(
            f"{location} is not text in UTF-8. Save it as that, or give the folder that it names.", path=location
        ) from None


def read_file(location: Location) -> Saved:
    """Reads the metadata of a file in any known format, or raises an error that says what the file is instead."""
    file = location.open()
    if known := format_of_file(file):
        return known.read(location)
    kind = sniff(file)
    if kind is Kind.ZIP:  # it may be torch's with its records in another order; if not, that reader says what it is
        return torch_save.read(location)
    if is_tar(head := _head(file)):
        with parsing(file):
            return Saved(location, "NeMo archive", read_nemo_archive(file).value)
    if what := next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), None):
        raise Foreign(f"{location} is {what}", path=location)
    if kind is Kind.LFS_POINTER:
        raise StorageError(
            f"{location} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.", path=location
        )
    if producer := _FOREIGN_SUFFIXES.get(os.path.splitext(location.name)[1]):  # these have no magic number
        raise Foreign(f"By its name, {location} is a file of {producer}, {_CONVERT}", path=location)
    if file.size < 32:
        raise DamageError(
            f"{location} is empty or truncated: it has {file.size} bytes. Copy or download it again.", path=location
        )
    if kind is Kind.PICKLE:
        raise Foreign(
            f"{location} is a pickle, but not one from torch.save. Save the state with torch.save.", path=location
        )
    raise DamageError(
        f"{location} is not a checkpoint that unshard knows: it is neither a torch.save nor a safetensors file. "
        "If it should be, its first bytes are damaged; try another copy.",
        path=location,
    )
