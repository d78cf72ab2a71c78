"""TorchSnapshot: a JSON manifest with an entry for each value of each rank, and files of raw bytes."""

import re
import struct
from base64 import b64decode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, Deferred, Origin, Piece, Shape, Span, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.values import Unread, Unreadable, leaves
from unshard.containers.chunk import Chunk, ChunkReader
from unshard.containers.entries import as_catalog
from unshard.containers.torch_file import read_torch_file
from unshard.errors import DamageError, Malformed, UnsupportedError, parsing
from unshard.formats.base import FolderFormat, Request
from unshard.info import Info
from unshard.messages import listed
from unshard.schema import decode_json, decode_with, expect
from unshard.storage import File, Location, Stat
from unshard.storage.base import truncated

NAME = "TorchSnapshot"
METADATA = ".snapshot_metadata"
_DATA_FOLDERS = ("batched", "replicated", "sharded", "replicated_sharded")  # and one for each rank
_CONTAINERS = ("dict", "OrderedDict", "list")
_SHARDED = ("ShardedTensor", "DTensor")
_PRIMITIVES: dict[str, Callable[[str], Any]] = {
    "int": lambda text: decode_with(int, text),
    "str": str,
    "bool": lambda text: expect(text, {"True", "False"}) == "True",
    "bytes": lambda text: decode_with(b64decode, text),
    "float": lambda text: decode_with(struct.unpack, "<d", decode_with(b64decode, text))[0],
}
_DOCUMENT = {"version": object, "world_size": range(1, limits.RANKS + 1), "manifest": {str: {"type": str}}}
_TENSOR = {
    "type": {"Tensor"},
    "location": str,
    "serializer": str,
    "dtype": str,
    "shape": list,
    "byte_range?": (int, int),
}
_SHARDS = [{"offsets": list, "sizes": list, "tensor": _TENSOR}]
# The schema of an entry of each type.
_ENTRIES: dict[str, dict[str, Any]] = {
    "Tensor": _TENSOR,
    "ChunkedTensor": {"shape": list, "chunks": _SHARDS},
    "object": {"location": str, "serializer": str, "obj_type": str, "byte_range?": (int, int)},
    **{kind: {"shards": _SHARDS} for kind in _SHARDED},
    **{kind: {"keys": [str | int]} for kind in ("dict", "OrderedDict")},
    **{kind: {"serialized_value": str} for kind in _PRIMITIVES},
}

ManifestEntry = dict[str, Any]


def recognises(children: dict[str, Stat]) -> bool:
    only_data = all(stat.is_folder and (name in _DATA_FOLDERS or name.isdigit()) for name, stat in children.items())
    return METADATA in children or (only_data and "batched" in children)


def read(folder: Location, request: Request) -> list[Catalog]:
    with parsing(folder / METADATA):
        document = _read_document(folder)
        snapshot = _Snapshot(folder, document, request)
        info = Info(NAME, document["world_size"], versions={"torchsnapshot": str(document["version"])})
        parts, seen = [], set[Tensor]()
        for rank in range(document["world_size"]):
            part = as_catalog(snapshot.tree(rank), info, request.key)
            part.origin = Origin(f"rank {rank}")
            if rank_keys := snapshot.keys_saved_by_each_rank & part.extra.keys():
                part.per_rank = [{key: value for key, value in part.extra.items() if key in rank_keys}]
            _drop_repeats(part, seen)
            parts.append(part)
    return parts


def _read_document(folder: Location) -> dict[str, Any]:
    if not (folder / METADATA).is_file():
        raise DamageError(
            f"{folder} has TorchSnapshot's data but no {METADATA}, without which it cannot be read. Either the save "
            "did not finish, or the hidden file was lost in a copy: `cp *` skips it, and `cp -r` does not.",
            path=folder,
        )
    text = (folder / METADATA).open().read_all()
    if text.startswith((b"version:", b"manifest:")):
        raise UnsupportedError(
            f"{folder / METADATA} is YAML, from an early TorchSnapshot. Restore the snapshot with torchsnapshot 0.1.0 "
            "and take it again.",
            path=folder / METADATA,
        )
    document = decode_json(text, _DOCUMENT)
    for entry in document["manifest"].values():
        expect(entry, _ENTRIES.get(entry["type"], dict))
    return dict(document)


def _drop_repeats(part: Catalog, seen: set[Tensor]) -> None:
    """Removes from a part the tensors that an earlier part has, and adds the rest to `seen`.

    What was saved once is in every rank's tree, and need not be compared with itself.
    """
    holders = [part.model, *(state for optimizer in part.optimizers for state in optimizer.state.values())]
    for holder in holders:
        for key in [key for key, value in holder.items() if isinstance(value, Tensor) and value in seen]:
            del holder[key]
    seen.update(tensor for _, tensor in leaves(holders, Tensor))


class _Snapshot:
    """A manifest, sorted into each rank's entries and the values that all ranks share."""

    def __init__(self, folder: Location, document: dict[str, Any], request: Request) -> None:
        self._ranks: list[dict[str, ManifestEntry]] = [{} for _ in range(document["world_size"])]
        shards: dict[str, list[ManifestEntry]] = {}
        replicated: dict[str, ManifestEntry] = {}
        for key, entry in document["manifest"].items():
            rank, _, path = key.partition("/")
            if entry["type"] in _SHARDED:
                shards.setdefault(path, []).extend(entry["shards"])
            elif entry.get("replicated"):
                replicated[path] = entry
            else:
                self._ranks[expect(decode_with(int, rank), range(len(self._ranks)))][path] = entry
        self._files = files = _Files(folder, document["manifest"], request)
        self._shared = {path: files.value(entry) for path, entry in replicated.items()}
        self._shared |= {path: files.assembled(held) for path, held in shards.items()}
        values = [
            path for entries in self._ranks[1:] for path, entry in entries.items() if entry["type"] not in _CONTAINERS
        ]
        self.keys_saved_by_each_rank = {_decoded(path.partition("/")[0]) for path in values}

    def tree(self, rank: int) -> dict[str, Any]:
        """Returns what this rank gave to `Snapshot.take`, with its sharded tensors whole."""
        entries = self._ranks[rank]
        return {_decoded(path): self._value(entries, path) for path in (*entries, *self._shared) if "/" not in path}

    def _value(self, rank_entries: dict[str, ManifestEntry], path: str) -> Any:
        """Rebuilds the value at `path` from one rank's entries, `rank_entries`, and the shared values."""
        if path not in rank_entries:
            if path not in self._shared:
                raise Malformed(f"it lists {path!r}, and has no entry for it")
            return self._shared[path]
        entry = rank_entries[path]
        if entry["type"] not in _CONTAINERS:
            return self._files.value(entry)
        if path.count("/") > limits.NESTING:
            raise Malformed("it is nested too deeply")
        if entry["type"] != "list":
            return {key: self._value(rank_entries, f"{path}/{_encoded(key)}") for key in entry["keys"]}
        items: list[Any] = []
        while (item := f"{path}/{len(items)}") in rank_entries or item in self._shared:
            items.append(self._value(rank_entries, item))
        return items


def _encoded(key: str | int) -> str:
    """Escapes a key as it stands in a manifest's path."""
    return str(key).replace("%", "%25").replace("/", "%2F")


def _decoded(word: str) -> str:
    return word.replace("%2F", "/").replace("%25", "%")


class _Files:
    """Turns entries into values, after checking that the files they name are there in full."""

    def __init__(self, folder: Location, manifest: dict[str, ManifestEntry], request: Request) -> None:
        self._opener = cache(lambda name: cache((folder / name).open))
        self._chunks = ChunkReader()
        needed: dict[str, int] = {}
        for entry in _stored_entries(manifest):
            needed[entry["location"]] = max(needed.get(entry["location"], 0), _end(entry))
        listing = cache(lambda name: (folder / name if name else folder).children())
        stats = {name: listing(name.rpartition("/")[0]).get(name.rpartition("/")[2]) for name in needed}
        if missing := [name for name, stat in stats.items() if stat is None]:
            request.refuse(
                DamageError(f"{folder} lacks the files {listed(missing)}. Copy the whole snapshot again.", path=folder)
            )
        self._sizes = {name: stat.size for name, stat in stats.items() if stat}
        for name, size in self._sizes.items():
            if size < needed[name]:
                request.refuse(truncated(folder / name, size, needed[name]))

    def value(self, entry: ManifestEntry) -> Any:
        match entry["type"]:
            case "Tensor":
                return self._tensor(entry)
            case "ChunkedTensor":
                return self.assembled(entry["chunks"], checked_shape(entry["shape"]))
            case "object":
                return self._object(entry)
            case kind if kind in _PRIMITIVES:
                return _PRIMITIVES[kind](entry["serialized_value"])
            case kind:
                return Unreadable(f"a TorchSnapshot entry of the type {kind!r}")

    def assembled(self, shards: list[ManifestEntry], shape: Shape | None = None) -> Tensor | Unreadable:
        """Joins shards into one tensor. Without a `shape`, it ends where its furthest shard does.

        The manifest has no shape for a sharded tensor, but it has the shards of all ranks.
        """
        tensors = {}
        for shard in shards:
            box, tensor = checked_box(shard["offsets"], shard["sizes"]), self._tensor(shard["tensor"])
            if isinstance(tensor, Unreadable):
                return tensor
            if tensor.shape != box.shape:
                raise Malformed(f"a shard at {box} is {tensor}")
            tensors[box] = tensor
        if not tensors:
            return Unreadable("a sharded tensor of which no rank saved a shard")
        if len({(tensor.dtype, len(tensor.shape)) for tensor in tensors.values()}) > 1:
            raise Malformed("the shards of a tensor differ in their dtype or dimensions")
        dtype = next(iter(tensors.values())).dtype
        if shape is None:
            ends = [box.end for box in tensors if box.size] or [box.end for box in tensors]
            shape = checked_shape([max(along) for along in zip(*ends, strict=True)])
        return Tensor(shape, dtype, [Piece(box, piece.source) for box, t in tensors.items() for piece in t.pieces])

    def _tensor(self, entry: ManifestEntry) -> Tensor | Unreadable:
        dtype = DTYPES.get(entry["dtype"].removeprefix("torch."))
        if dtype is None or entry["serializer"] not in ("buffer_protocol", "torch_save"):
            return Unreadable(f"a {entry['dtype']} tensor that was serialized by {entry['serializer']!r}")
        shape, open_file = checked_shape(entry["shape"]), self._opener(entry["location"])
        start, end = entry.get("byte_range") or (0, self._sizes.get(entry["location"], 0))
        if entry["serializer"] == "torch_save":
            return Tensor.of(shape, dtype, Chunk(self._chunks, open_file, start, end - start, shape, dtype))
        size = prod(shape) * dtype.itemsize
        if start < 0 or _end(entry) != start + size:
            raise Malformed(f"the byte range in {entry['location']!r} does not fit its tensor")
        return Tensor.of(shape, dtype, _Raw(open_file, start, size, shape))

    def _object(self, entry: ManifestEntry) -> Any:
        """Reads a pickled object, or leaves it `Unread` if it cannot belong to the model or its file is absent."""
        open_file = self._opener(entry["location"])
        value = Unread(cache(lambda: read_torch_file(open_file()).value))
        # Hyperparameters can wait. Any other object may belong to the model.
        can_wait = entry["obj_type"] in ("builtins.NoneType", "builtins.tuple") or entry["location"] not in self._sizes
        return value if can_wait else value.read()


def _stored_entries(manifest: dict[str, ManifestEntry]) -> Iterator[ManifestEntry]:
    """Yields each entry that has bytes in a file, those of shards and chunks too."""
    for entry in manifest.values():
        if entry["type"] in ("Tensor", "object"):
            yield entry
        elif entry["type"] in (*_SHARDED, "ChunkedTensor"):
            yield from (shard["tensor"] for shard in entry["shards" if entry["type"] in _SHARDED else "chunks"])


def _end(entry: ManifestEntry) -> int:
    """Returns where the entry's bytes end in its file, or 0 where only the file can tell."""
    if entry.get("byte_range"):
        return int(entry["byte_range"][1])
    is_raw = entry["type"] != "object" and entry["serializer"] == "buffer_protocol"
    dtype = DTYPES.get(entry["dtype"].removeprefix("torch.")) if is_raw else None
    return prod(checked_shape(entry["shape"])) * dtype.itemsize if dtype else 0


@dataclass(slots=True, eq=False)
class _Raw(Deferred):
    """Dense bytes in a file that is opened when they are wanted: a snapshot may have a file for every tensor."""

    open_file: Callable[[], File]
    start: int
    size: int
    shape: Shape

    @property
    def around(self) -> Span:
        return Span(self.open_file(), self.start, self.size)

    def locate(self) -> Stored:
        return Stored(self.around, 0, dense_strides(self.shape))


_READS = re.compile(r"[0-9]+|replicated|sharded|replicated_sharded|batched")
FORMAT = FolderFormat(name="torchsnapshot", recognises=recognises, read=read, reads=_READS)
