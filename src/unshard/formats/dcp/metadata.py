"""From DCP's `.metadata` to tensors whose pieces are its chunks, and values that are still unread."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from unshard import limits
from unshard.catalog import Box, DType, Shape, Tensor
from unshard.catalog.tensor import Fetched, FilePieces, checked_box, checked_shape
from unshard.catalog.tiling import Tiling
from unshard.catalog.values import Unread
from unshard.containers.chunk import Chunk, ChunkReader
from unshard.containers.distributed_objects import dtype_in
from unshard.containers.torch_file import read_torch_file
from unshard.containers.unpickle import Instance, fields_of
from unshard.errors import DamageError, Malformed, UnsupportedError, parsing
from unshard.formats.base import Request
from unshard.formats.dcp.bulk import Boxes, unpickle_metadata
from unshard.formats.dcp.places import Places
from unshard.messages import listed, numbered
from unshard.schema import decode_json, expect
from unshard.storage import File, Location, Stat
from unshard.storage.base import truncated

METADATA = ".metadata"
DATA_FILE = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
RANK_METADATA = re.compile(r"__([0-9]{1,9})\.metadata")  # with use_collectives=False, each rank describes its own
_FIELDS = {"storage_data": dict, "state_dict_metadata": {str: Instance}, "planner_data?": dict, "unshard?": str}
_OWN = {"ties": {str: str}, "plain": object, "ordered": object}


class Metadata:
    """A folder's `.metadata`, read and checked. `entries` has each flat key's tensor or unread value."""

    def __init__(self, folder: Location, request: Request, name: str = METADATA) -> None:
        self._folder, self._file = folder, folder / name
        children = folder.children()
        if name not in children and any(map(RANK_METADATA.fullmatch, children)):
            raise UnsupportedError(
                f"{folder} was saved with use_collectives=False, and is read only by itself. Give its path.",
                path=folder,
            )
        if name not in children:
            raise DamageError(
                f"{folder} has .distcp files but no {METADATA}, without which they cannot be read. Either the save "
                "did not finish, or the hidden file was lost in a copy: `cp *` skips it, and `cp -r` does not.",
                path=folder,
            )
        self._chunks = ChunkReader()
        # Layers are cut alike, so each box is checked once, and tensors share their tilings.
        self._boxes: dict[object, Box] = {}
        self._tilings: dict[object, tuple[Tiling, list[int]]] = {}  # each with the numbers of its boxes' corners
        with parsing(self._file):
            file = self._file.open()
            self._boxes_left = file.size  # a pickle can repeat a long list with a few bytes
            metadata, self._places = unpickle_metadata(file)
            self.fields = fields_of(metadata, _FIELDS)
            self._add_places(self.fields.pop("storage_data"))
            self._openers = [cache((folder / name).open) for name in self._places.file_numbers]
            uses = list(self._places.file_uses())
            self._require_files({use.name: use.size for use in uses if use.size > 0}, children, request)
            described = self.fields["state_dict_metadata"]
            if len(described) > limits.TENSORS:
                raise UnsupportedError(
                    f"{folder} has {len(described):,} entries; the limit is {limits.TENSORS:,}.", path=folder
                )
            rows = self._places.rows_by_key()
            self.entries = {key: self._entry(key, entry, rows.get(key, array("I"))) for key, entry in described.items()}
            self.unshard_record = (
                decode_json(record, _OWN) if (record := self.fields.get("unshard")) is not None else None
            )
            # The metadata has no checksum, but it says most things twice.
            if rows.keys() - described.keys():
                raise Malformed("it places a chunk of an entry that it does not describe")
            if not self.unshard_record and any(use.has_shared_places for use in uses):
                raise Malformed("it has two chunks in one place")
        del self._places.keys[:], self._places.corners[:]

    def _add_places(self, stored: dict[Instance, Instance]) -> None:
        """Adds the places in `storage_data` that were unpickled one by one, and not in bulk."""
        for index, place in stored.items():
            try:  # in place of `expect`, since there may be millions
                key, at = index.state, place.state
                name, start, size = at["relative_path"], at["offset"], at["length"]
                entry, offset = key["fqn"], key.get("offset")
                corner = None if offset is None else tuple(map(int, offset))
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
                raise Malformed("a chunk's place is malformed") from None
            if at.get("transform_descriptors"):
                raise UnsupportedError(
                    f"{self._folder} is compressed or encrypted by a DCP extension. Load it with torch and save it "
                    "without one.",
                    path=self._folder,
                )
            if type(start) is not int or type(size) is not int or type(entry) is not str or type(name) is not str:
                raise Malformed("a chunk's place is malformed")
            if max(abs(start), abs(size)) >= 1 << 63:
                raise Malformed("a chunk's place is malformed")
            self._places.add(entry, corner, name, start, size)

    def _require_files(self, sizes: dict[str, int], children: dict[str, Stat], request: Request) -> None:
        """Refuses data files that are absent or shorter than `sizes`, and sets `world_size` from their names."""
        ranks = {name: int(match[1]) for name in (*sizes, *children) if (match := DATA_FILE.fullmatch(name))}
        self.world_size = max(ranks.values()) + 1 if ranks else None
        stats = {name: children.get(name) or (self._folder / name).stat() for name in sizes}
        if missing := [name for name, stat in stats.items() if stat is None]:
            whose = f" of {numbered('rank', (ranks[name] for name in missing))}" if set(missing) <= set(ranks) else ""
            request.refuse(
                DamageError(
                    f"{self._folder} lacks the files{whose}: {listed(missing)}. If each node saved to its own disk, "
                    "give the folders of all nodes.",
                    ranks=[ranks[name] for name in missing if name in ranks],
                    path=self._folder,
                )
            )
        for name, stat in stats.items():
            if stat and stat.size < sizes[name]:
                request.refuse(truncated(self._folder / name, stat.size, sizes[name]))

    def _entry(self, key: str, entry: Instance, rows: "array[int]") -> Tensor | Unread:
        """Returns the tensor or unread value of one key, whose chunks are at `rows` of the places."""
        places = self._places
        if entry.maker.name == "BytesStorageMetadata":
            if (chunk_rows := places.rows_at([places.corner_numbers[None]], rows)) is None:
                raise Malformed(f"{key!r} has no place")
            (row,) = chunk_rows
            open_file = self._openers[places.files[row]]
            return Unread(cache(partial(_read_value, open_file, places.starts[row], places.sizes[row])))
        fields = fields_of(entry, {"properties": Instance, "chunks": list, "size": object})
        dtype = dtype_in(fields["properties"])
        tiling, corners = self._tiling(key, checked_shape(fields["size"]), fields["chunks"])
        if (chunk_rows := places.rows_at(corners, rows)) is None:
            raise Malformed(f"a chunk of {key!r} has no place")
        return Tensor(tiling.shape, dtype, _Chunks(tiling, dtype, chunk_rows, places, self._openers, self._chunks))

    def _tiling(self, key: str, shape: Shape, chunks: list[Any]) -> tuple[Tiling, list[int]]:
        """Returns the tiling that these chunks make, with the number of each box's corner."""
        items = [chunk if type(chunk) is Boxes else self._box_of(key, chunk) for chunk in chunks]
        self._boxes_left -= sum(len(item.extents) if isinstance(item, Boxes) else 1 for item in items)
        if self._boxes_left < 0:
            raise Malformed("it has more chunks than bytes")
        if (known := self._tilings.get(cut := (shape, *items))) is None:
            runs = (map(self._checked, item.extents) if isinstance(item, Boxes) else [item] for item in items)
            tiling = Tiling(shape, (box for run in runs for box in run if 0 not in box.shape))
            known = self._tilings[cut] = tiling, [self._places.corner_numbers[box.offset] for box in tiling.boxes]
        return known

    def _box_of(self, key: str, chunk: Any) -> Box:
        try:
            offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
            box = self._boxes.get((tuple(offsets), tuple(sizes)))
        except (AttributeError, KeyError, TypeError):
            raise Malformed(f"a chunk of {key!r} is malformed") from None
        return box or self._boxes.setdefault(box := checked_box(offsets, sizes), box)

    def _checked(self, extent: tuple[Shape, Shape]) -> Box:
        """Returns the box of these offsets and sizes, and checks it only the first time."""
        return self._boxes.get(extent) or self._boxes.setdefault(box := checked_box(*extent), box)

    def tree(self) -> dict[Any, Any]:
        """Returns the entries, nested as they were before DCP flattened them."""
        root: dict[Any, Any] = {}
        with parsing(self._file):
            paths = expect(self.fields, {"planner_data": object})["planner_data"] or {}
            for key, value in self.entries.items():
                path = expect(paths.get(key), tuple | list) if paths else (key,)
                if not 0 < len(path) <= limits.NESTING or any(type(word) not in (int, str) for word in path):
                    raise Malformed("an entry's path is malformed")
                if ".".join(map(str, path)) != key:
                    raise Malformed(f"the path of {key!r} does not fit its name")
                holder = root
                for word in path[:-1]:
                    holder = expect(holder.setdefault(word, {}), dict)
                holder[path[-1]] = value
            return dict(expect(_with_lists(root), dict))


@dataclass(eq=False, slots=True)
class _Chunks(FilePieces):
    """The chunks of one tensor, by their numbers in its tiling."""

    dtype: DType
    rows: Sequence[int]
    places: Places
    openers: Sequence[Callable[[], File]]
    reader: ChunkReader

    def files(self) -> list[File]:
        return [self.openers[number]() for number in set(map(self.places.files.__getitem__, self.rows))]

    def source(self, number: int) -> Chunk:
        places, row, shape = self.places, self.rows[number], self.tiling.boxes[number].shape
        open_file = self.openers[places.files[row]]
        return Chunk(self.reader, open_file, places.starts[row], places.sizes[row], shape, self.dtype)

    def fetch(self, number: int) -> Fetched | None:
        places, row, shape = self.places, self.rows[number], self.tiling.boxes[number].shape
        file = self.openers[places.files[row]]()
        return self.reader.fetch(file, places.starts[row], places.sizes[row], shape, self.dtype)


def _read_value(open_file: Callable[[], File], start: int, size: int) -> Any:
    file = open_file()
    if file.read(start, min(size, 1)) not in (b"P", b"\x80"):
        return file.read(start, size)  # a BytesIO in the state dict is stored as it is
    return read_torch_file(file, start, size).value


def _with_lists(tree: Any) -> Any:
    """Turns each dict with integer keys back into a list. DCP makes text of the keys of a real dict."""
    if not isinstance(tree, dict):
        return tree
    tree = {key: _with_lists(value) for key, value in tree.items()}
    if tree and all(type(key) is int for key in tree) and 0 <= min(tree) <= max(tree) < 2 * len(tree) + 100:
        return [tree.get(index, {}) for index in range(max(tree) + 1)]
    return tree
