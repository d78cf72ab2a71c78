"""One file: torch.save or safetensors, or the index of several."""

import json
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from unshard.catalog import Catalog, Info, OptimizerState, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations import Replicas
from unshard.catalog.tensor import checked_shape
from unshard.containers.distributed_objects import Job
from unshard.containers.document import from_document, require_known_version
from unshard.containers.entries import as_catalog
from unshard.containers.safetensors import Contents, is_safetensors, read_safetensors
from unshard.containers.torch_file import ZIP_MAGIC, is_legacy, read_torch_file
from unshard.containers.torch_objects import Loaded, Storage, View
from unshard.errors import DamageError, UnshardError, parsing
from unshard.messages import listed
from unshard.storage import File, Location

OWN_METADATA = "unshard"  # the key in a safetensors header
SHARDING_METADATA = "DCP_SHARDING_INFO"
INDEX_SUFFIX = ".index.json"


class Kind(Enum):
    TORCH = auto()
    SAFETENSORS = auto()
    ZIP = auto()
    JSON = auto()
    PICKLE = auto()
    LFS_POINTER = auto()
    UNKNOWN = auto()


@dataclass
class Saved:
    """What one file, index or subfolder holds."""

    location: Location
    format: str
    tree: Any
    job: Job = field(default_factory=Job)
    own: Catalog | None = None  # the exact description, where unshard wrote the file
    metadata: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    unsealed: str | None = None  # as in `Catalog`

    def catalog(self, key: str | None = None, *, with_model: bool = True) -> Catalog:
        if self.own and key is None:
            return replace(self.own)
        with parsing(self.location):
            catalog = as_catalog(self.tree, Info(self.format, self.world_size), key, with_model=with_model)
        catalog.plain, catalog.unsealed = bool(self.own and self.own.plain), self.unsealed
        return catalog


def sniff(file: File) -> Kind:
    head = file.read(0, min(file.size, 384))
    if head.startswith(ZIP_MAGIC):
        return Kind.TORCH if b"/data.pkl" in head or b"/version" in head else Kind.ZIP
    if is_legacy(head):
        return Kind.TORCH
    if is_safetensors(head):
        return Kind.SAFETENSORS
    if head.startswith(b"version https://git-lfs"):
        return Kind.LFS_POINTER
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return Kind.JSON
    return Kind.PICKLE if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05" else Kind.UNKNOWN


def read_json(location: Location) -> Any:
    with parsing(location):
        return json.loads(location.open().read_all())


def read_file(location: Location) -> Saved:
    file = location.open()
    kind = sniff(file)
    if kind in (Kind.TORCH, Kind.ZIP):
        loaded = read_torch_file(file)
        return Saved(location, "torch.save", loaded.value, loaded.job, _own_torch_file(loaded, file))
    if kind is Kind.SAFETENSORS:
        contents = read_safetensors(file)
        own = own_safetensors(contents, location)
        return Saved(location, "safetensors", contents.tensors, own=own, metadata=contents.metadata)
    if kind is Kind.LFS_POINTER:
        raise UnshardError(f"{location} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.")
    if file.size < 32:
        raise DamageError(f"{location} is empty or truncated: it has {file.size} bytes. Copy or download it again.")
    if kind is Kind.PICKLE:
        raise DamageError(f"{location} is a pickle, but not one from torch.save. Save the state with torch.save.")
    raise DamageError(
        f"{location} is not a checkpoint that unshard knows: it is neither a torch.save nor a safetensors file. "
        "If it should be, its first bytes are damaged; try another copy."
    )


def read_index(location: Location) -> Saved:
    """A Hugging Face index: which file holds each name."""
    index = read_json(location)
    with parsing(location):
        names: dict[str, list[str]] = {}
        for name, shard in index["weight_map"].items():
            names.setdefault(shard, []).append(name)
        if missing := [shard for shard in names if not (location.parent / shard).is_file()]:
            raise DamageError(f"{location} lists {listed(missing)}, which are missing. Copy or download all shards.")
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        for shard, wanted in names.items():
            saved = read_file(location.parent / shard)
            if lacking := [name for name in wanted if name not in saved.tree]:
                raise DamageError(f"{location} places {listed(lacking)} in {shard}, which lacks them. Copy both again.")
            if unlisted := [name for name in saved.tree if name not in index["weight_map"]]:
                raise DamageError(f"{shard} holds {listed(unlisted)}, which {location} does not list. Copy both again.")
            tensors |= {name: saved.tree[name] for name in wanted}
            metadata |= saved.metadata
        tensors = {name: tensors[name] for name in index["weight_map"]}
        own = own_safetensors(Contents(tensors, metadata), location)
        return Saved(location, "Hugging Face folder", tensors, own=own)


def _own_torch_file(loaded: Loaded, file: File) -> Catalog | None:
    if loaded.own_record is None or loaded.stored is None:
        return None
    with parsing(file):
        document = json.loads(loaded.own_record)
        require_known_version(document, file)
        tensors = []
        for entry in document["tensors"]:
            shape, dtype = checked_shape(entry["shape"]), DTYPES[entry["dtype"]]
            tensors.append(loaded.stored(View(Storage(entry["key"], dtype, 0), dtype, 0, shape, dense_strides(shape))))
        return from_document(document, tensors, "torch.save")


def own_safetensors(contents: Contents, location: Location) -> Catalog | None:
    """Other tools keep a header's metadata when they change its tensors, so it is checked before it is believed."""
    if OWN_METADATA not in contents.metadata:
        return None
    tensors = dict(contents.tensors)
    with parsing(location):
        own = json.loads(contents.metadata[OWN_METADATA])
        catalog = Catalog(Info("safetensors"), plain=bool(own.get("plain")))
        if entries := own.get("optimizer"):
            state: dict[Any, dict[str, Tensor]] = {}
            for parameter, kind in entries:
                if (name := f"{parameter}.{kind}") in tensors:
                    state.setdefault(parameter, {})[kind] = tensors.pop(name)
            catalog.optimizers = [OptimizerState(state)]
        ties: dict[str, list[str]] = {}
        for alias, first in own.get("ties", {}).items():
            if alias in tensors and first in tensors and str(tensors[alias]) == str(tensors[first]):
                ties.setdefault(first, [first]).append(alias)
    for first, names in ties.items():
        copies = tuple(tensors[name] for name in names)
        tied = Tensor.of(copies[0].shape, copies[0].dtype, _Tied(copies, first, names))
        tensors |= dict.fromkeys(names, tied)
    catalog.model = tensors
    return catalog


class _Tied(Replicas):
    def refusal(self, index: int) -> UnshardError:
        return DamageError(
            f"{self.labels[0]!r} and {self.labels[index]!r} were saved as one tensor, and now differ. If another tool "
            f"changed one on purpose, save the file again without the metadata entry {OWN_METADATA!r}."
        )
