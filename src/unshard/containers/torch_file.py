"""Reading the files of `torch.save`, zip and legacy, into trees whose tensors say where their bytes are."""

import struct
from dataclasses import dataclass
from math import prod
from typing import Any

from unshard import limits
from unshard.catalog import Deferred, Span, Stored, Tensor
from unshard.catalog.box import reach
from unshard.containers.torch_objects import Builder, Loaded, TorchStorage, View
from unshard.containers.unpickle import Incomplete, unpickle
from unshard.containers.zip_reader import Archive, Record
from unshard.errors import DamageError, Foreign, Malformed, UnshardError, UnsupportedError, parsing
from unshard.messages import sized
from unshard.schema import expect
from unshard.storage import File

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_MAGIC = b"\x8a\x0a" + _LEGACY_NUMBER.to_bytes(10, "little")
OWN_RECORD = "unshard.json"


def is_legacy(head: bytes) -> bool:
    """Says whether these first bytes are those of torch's legacy format, which is no zip archive."""
    in_protocol_1 = head.startswith(b"L%d" % _LEGACY_NUMBER)
    return in_protocol_1 or (head.startswith(b"\x80") and LEGACY_MAGIC in head[:32])


def read_torch_file(file: File, start: int = 0, size: int | None = None, *, keep_objects: bool = False) -> Loaded:
    """Reads a torch file into a tree, without reading its tensors.

    `start` and `size` pick one archive out of a larger file. With `keep_objects`, an object of an unknown class comes
    as an `Instance` with its fields, not as a placeholder.
    """
    size = file.size - start if size is None else size
    with parsing(file):
        if is_legacy(file.read(start, min(size, 32))):
            return _read_legacy(file, start, size, keep_objects)
        archive = open_archive(file, start, size)
        if (pickle := archive.read(b"data.pkl")).startswith((b"(d", b"(l", b"ccollections\nOrderedDict\np")):
            raise UnsupportedError(
                f"{file} was saved with pickle_protocol=0, in which torch cannot load tensors either. Save it again "
                "with the default.",
                path=file,
            )
        raw, _ = unpickle(pickle, TorchStorage.from_key)
        loaded = Builder(lambda view: _in_archive(archive, view), len(pickle), keep_objects).load(raw)
        if OWN_RECORD.encode() in archive.records:
            loaded.own_record = archive.read(OWN_RECORD.encode())
            loaded.stored = lambda view: _in_archive(archive, view)
        return loaded


def open_archive(file: File, start: int, size: int) -> Archive:
    """Reads a torch archive's directory, and refuses other zip files, TorchScript and big-endian data."""
    archive = Archive(file, start, size)
    if b"data.pkl" not in archive.records:
        raise Foreign(
            f"{file} is a zip archive, but not one from torch.save. If it holds a checkpoint, unpack it.", path=file
        )
    if b"constants.pkl" in archive.records:
        raise UnsupportedError(
            f"{file} is a TorchScript program. Save torch.jit.load(...).state_dict(), and use that.", path=file
        )
    order = archive.records.get(b"byteorder")
    if order and order.size != len(b"little"):
        raise _big_endian(file)
    return archive


def _big_endian(file: File) -> UnshardError:
    return UnsupportedError(f"{file} is big-endian. Load it with torch and save it again on this machine.", path=file)


def stored_view(view: View, span: Span) -> Stored:
    """Returns the source of a view's elements, given the bytes of its storage."""
    return Stored(span, view.offset * view.dtype.itemsize, view.strides, view.conjugate, view.negate)


def check_fits(view: View, available: int) -> None:
    """Raises `Malformed` if a view reaches past its storage of `available` bytes, or repeats it absurdly often."""
    nbytes = prod(view.shape) * view.dtype.itemsize
    if nbytes and (view.offset + reach(view.shape, view.strides)) * view.dtype.itemsize > available:
        raise Malformed("a tensor reaches past its storage")
    if nbytes > max(available, limits.REPEATED_BYTES):
        raise Malformed(f"a tensor repeats its storage to more than {sized(limits.REPEATED_BYTES)}")


@dataclass(slots=True, eq=False)
class _InRecord(Deferred):
    """A view into a zip record, whose header is read when its elements are wanted."""

    archive: Archive
    record: Record
    view: View
    resolved: Stored | None = None

    @property
    def around(self) -> Span:
        return self.archive.around(self.record)

    def locate(self) -> Stored:
        if self.resolved is None:
            with parsing(self.archive.file):
                self.resolved = stored_view(self.view, self.archive.span(self.record))
        return self.resolved


def record_of(archive: Archive, view: View) -> Record:
    """Returns the zip record that holds a view's storage."""
    record = archive.records.get(f"data/{view.storage.key}".encode(errors="surrogatepass"))
    if record is None:
        raise Malformed(f"it lacks the storage {view.storage.key!r}")
    return record


def _in_archive(archive: Archive, view: View) -> Tensor:
    record = record_of(archive, view)
    check_fits(view, record.size)
    return Tensor.of(view.shape, view.dtype, _InRecord(archive, record, view))


def _read_legacy(file: File, start: int, size: int, keep_objects: bool) -> Loaded:
    """Reads torch's legacy format.

    It has five pickles, the fourth the value and the fifth the storages' keys, and then each storage after its length.
    """
    storages: dict[str, TorchStorage] = {}

    def remember(key: Any) -> Any:
        storage = TorchStorage.from_key(key)
        if isinstance(storage, TorchStorage):
            storages[storage.key] = storage
        return storage

    length = 1 << 16
    while True:
        data, at, values = file.read(start, min(length, size)), 0, []
        try:
            for _ in range(5):
                value, at = unpickle(data, remember, at)
                values.append(value)
            break
        except Incomplete:
            if length >= size:
                raise DamageError(f"{file} is truncated. Copy or download it again.", path=file) from None
            length *= 4
    *_, system, raw, keys = values
    if not expect(system, {"little_endian": object})["little_endian"]:
        raise _big_endian(file)
    spans, position = {}, start + at
    for key in expect(keys, [storages.keys()]):
        storage = storages[key]
        spans[key] = Span(file, position + 8, storage.length * storage.dtype.itemsize)
        file.require(position, 8 + spans[key].size)
        if not file.is_remote and struct.unpack("<q", file.read(position, 8))[0] != storage.length:
            raise Malformed("a storage has the wrong length")
        position += 8 + spans[key].size

    def tensor(view: View) -> Tensor:
        span = spans[expect(view.storage.key, spans.keys())]
        check_fits(view, span.size)
        return Tensor.of(view.shape, view.dtype, stored_view(view, span))

    return Builder(tensor, at, keep_objects).load(raw)
