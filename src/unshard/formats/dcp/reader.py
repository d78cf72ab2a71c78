"""torch.distributed.checkpoint: a pickled `.metadata`, and data files in which each chunk is a torch.save archive."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, Info, Piece, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.values import Unread
from unshard.containers.chunk import Chunk, ChunkKind
from unshard.containers.entries import as_catalog
from unshard.containers.torch_file import read_torch_file
from unshard.containers.unpickle import Instance, unpickle
from unshard.errors import DamageError, UnshardError, parsing
from unshard.formats.base import Request
from unshard.formats.files import Saved, read_file
from unshard.messages import listed, numbered
from unshard.storage import File, Location, Stat
from unshard.storage.base import truncated

METADATA = ".metadata"
NAME = "torch.distributed.checkpoint"
DATA_FILE = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")


def recognises(children: dict[str, Stat]) -> bool:
    return METADATA in children or any(map(DATA_FILE.fullmatch, children))


def read(folder: Location, request: Request) -> list[Catalog]:
    metadata = Metadata(folder, request)
    tree = metadata.tree()
    if (folder / "meta.pt").is_file():  # Lightning keeps what is not sharded there
        with parsing(folder / "meta.pt"):
            tree = {**read_file(folder / "meta.pt").tree, **tree}
    with parsing(folder / METADATA):
        catalog = as_catalog(tree, Info(NAME, metadata.world_size), request.key)
        if own := metadata.own:
            ties = {alias: catalog.model[first] for alias, first in own["ties"].items() if first in catalog.model}
            catalog = replace(catalog, model=catalog.model | ties, plain=bool(own["plain"]))
            for optimizer in catalog.optimizers:
                optimizer.ordered = optimizer.ordered and bool(own["ordered"])
    return [replace(catalog, unsealed=METADATA)]


def read_saved(folder: Location, request: Request) -> Saved:
    metadata = Metadata(folder, request)
    return Saved(folder, NAME, metadata.tree(), world_size=metadata.world_size, unsealed=METADATA)


class Metadata:
    """`entries` has each flat key's tensor or unread value."""

    def __init__(self, folder: Location, request: Request) -> None:
        self._folder = folder
        children = folder.children()
        if METADATA not in children:
            raise DamageError(
                f"{folder} has .distcp files but no {METADATA}, without which they cannot be read. Either the save "
                "did not finish, or the hidden file was lost in a copy: `cp *` skips it, and `cp -r` does not."
            )
        self._opener = cache(lambda name: cache((folder / name).open))
        self._patterns: dict[Any, Any] = {}
        with parsing(folder / METADATA):
            self.fields = unpickle((folder / METADATA).open().read_all())[0].fields
            places = self._places(self.fields["storage_data"], children, request)
            described = self.fields["state_dict_metadata"]
            if len(described) > limits.TENSORS:
                raise UnshardError(f"{folder} has {len(described):,} entries; the limit is {limits.TENSORS:,}.")
            self.entries = {key: self._entry(key, entry, places) for key, entry in described.items()}
            self.own = json.loads(self.fields["unshard"]) if "unshard" in self.fields else None
            # The metadata has no checksum, but it says most things twice.
            if {key for key, _ in places} - described.keys():
                raise ValueError("it places a chunk of an entry that it does not describe")
            if not self.own and len({place[:2] for place in places.values()}) < len(places):
                raise ValueError("it has two chunks in one place")

    def _places(self, stored: dict[Instance, Instance], children: dict[str, Stat], request: Request) -> dict[Any, Any]:
        places, sizes = {}, dict[str, int]()
        for index, place in stored.items():
            key, at = index.state, place.state
            name, start, size = at["relative_path"], at["offset"], at["length"]
            if at.get("transform_descriptors"):
                raise UnshardError(
                    f"{self._folder} is compressed or encrypted by a DCP extension. Load it with torch and save it "
                    "without one."
                )
            if type(start) is not int or type(size) is not int or type(key["fqn"]) is not str:
                raise ValueError("a chunk's place is malformed")
            offset = key.get("offset")
            places[key["fqn"], None if offset is None else tuple(map(int, offset))] = (self._opener(name), start, size)
            if start + size > sizes.get(name, 0):
                sizes[name] = start + size
        ranks = {name: int(match[1]) for name in (*sizes, *children) if (match := DATA_FILE.fullmatch(name))}
        self.world_size = max(ranks.values()) + 1 if ranks else None
        found = {name: children.get(name) or (self._folder / name).stat() for name in sizes}
        if missing := [name for name, stat in found.items() if stat is None]:
            whose = f" of {numbered('rank', (ranks[name] for name in missing))}" if set(missing) <= set(ranks) else ""
            request.refuse(
                DamageError(
                    f"{self._folder} lacks the files{whose}: {listed(missing)}. If each node saved to its own disk, "
                    "give the folders of all nodes."
                )
            )
        for name, stat in found.items():
            if stat and stat.size < sizes[name]:
                request.refuse(truncated(self._folder / name, stat.size, sizes[name]))
        return places

    def _entry(self, key: str, entry: Instance, places: dict[Any, Any]) -> Tensor | Unread:
        if entry.maker.name == "BytesStorageMetadata":
            return Unread(cache(partial(_read_value, *places[key, None])))
        properties = entry.fields["properties"]
        name = (properties.fields["dtype"] if properties.fields else properties.state[0]).name
        kind = ChunkKind(DTYPES[name], self._patterns)
        pieces = []
        for chunk in entry.fields["chunks"]:
            box = checked_box(chunk.state["offsets"], chunk.state["sizes"])
            if 0 not in box.shape:
                open_file, start, size = places[key, box.offset]
                pieces.append(Piece(box, Chunk(open_file, start, size, box.shape, kind)))
        return Tensor(checked_shape(entry.fields["size"]), kind.dtype, pieces)

    def tree(self) -> dict[Any, Any]:
        """The entries, nested as they were before DCP flattened them."""
        root: dict[Any, Any] = {}
        with parsing(self._folder / METADATA):
            paths = self.fields["planner_data"] or {}
            for key, value in self.entries.items():
                *above, last = path = paths[key] if paths else (key,)
                if len(path) > limits.NESTING or any(type(word) not in (int, str) for word in path):
                    raise ValueError("an entry's path is malformed")
                if ".".join(map(str, path)) != key:
                    raise ValueError(f"the path of {key!r} does not fit its name")
                holder = root
                for word in above:
                    holder = holder.setdefault(word, {})
                holder[last] = value
            return dict(_with_lists(root))


def _read_value(open_file: Callable[[], File], start: int, size: int) -> Any:
    file = open_file()
    if file.read(start, min(size, 1)) not in (b"P", b"\x80"):
        return file.read(start, size)  # a BytesIO in the state dict is stored as it is
    return read_torch_file(file, start, size).value


def _with_lists(tree: Any) -> Any:
    """Integers in a path are places in a list: DCP turns the keys of a dict into text."""
    if not isinstance(tree, dict):
        return tree
    tree = {key: _with_lists(value) for key, value in tree.items()}
    if tree and all(type(key) is int for key in tree) and 0 <= min(tree) <= max(tree) < 2 * len(tree) + 100:
        return [tree.get(index, {}) for index in range(max(tree) + 1)]
    return tree
