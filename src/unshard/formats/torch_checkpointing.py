"""Meta's `torch-checkpointing` package: a file for each item and rank, and how they are sharded in `metadata.pkl`.

The package writes that file only where an item has a resharder. Without it, the folder is read as loose files,
unless an item has a name like `step`, which would make its ranks look like the steps of a run.
"""

import re
from functools import reduce
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, Origin, Tensor, dense_strides
from unshard.catalog.operations.moves import placed
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.catalog.values import Unread, Unreadable
from unshard.containers.distributed_objects import checked_cut, placed_shard
from unshard.containers.entries import as_catalog
from unshard.containers.unpickle import unpickle
from unshard.errors import DamageError, Malformed, UnsupportedError, parsing
from unshard.formats.base import FolderFormat, Request
from unshard.formats.files import read_file, read_json
from unshard.info import Info
from unshard.messages import listed, notice
from unshard.runs.names import read_name
from unshard.schema import decode_json, expect
from unshard.storage import Location, Stat

NAME = "torch-checkpointing"
METADATA = "metadata.pkl"
_FIRST_RANK = re.compile(r".*(?<![0-9])0+\.(pt|safetensors)")
_DEFAULT_FILE = re.compile(r"(?P<item>.+)_[0-9]+\.pt")

Item = dict[str, Any]
_UNLISTED: Item = {"rank_to_layout_info": {}, "nested_path_to_metadata": {}}
_LAYOUT = {"file_path": str, "serialization_format": {"type": str}}
_GROUP = {"ranks": list | tuple | set | frozenset, "sharding_metadata": {"type": str, "data": object}}
_ITEM = {"rank_to_layout_info": {int: dict | None}, "nested_path_to_metadata": {str: [_GROUP]}}
_DOCUMENT = {"world_size": range(1, limits.RANKS + 1), "metadata": {str: _ITEM}}
_DTENSOR = {"mesh_spec": {"mesh_shape": object, "mesh_data": list | tuple}, "placements": [{"type": str}]}


def recognises(children: dict[str, Stat]) -> bool:
    if METADATA in children:
        return any(_FIRST_RANK.fullmatch(name) and not read_name(name).steps for name in children)
    return "model_0.pt" in children and any(read_name(name).steps for name in children) and bool(_ranks(children))


def _ranks(children: dict[str, Stat]) -> int:
    """Returns the number of ranks, if the folder has exactly one file for each item and rank. Otherwise 0."""
    items = _default_items(children)
    count = len(children) // max(len(items), 1)
    return count if children.keys() == {f"{item}_{rank}.pt" for item in items for rank in range(count)} else 0


def _default_items(children: dict[str, Stat]) -> dict[str, Item]:
    """Returns the items that have files named `<item>_<rank>.pt`, each without any sharding."""
    return {match["item"]: _UNLISTED for match in map(_DEFAULT_FILE.fullmatch, sorted(children)) if match}


def read(folder: Location, request: Request) -> list[Catalog] | None:
    children = folder.children()
    if METADATA not in children:
        parts = _read_ranks(folder, {}, _ranks(children), request)
        if len({frozenset(part.model) for part in parts}) > 1 and not request.has_reference:
            advice = request.advise("like", "{} checks that.")
            notice(f"Nothing in the files proves that rank {len(parts) - 1} is the last.{advice}")
        return parts
    if (document := _document(folder)) is None:
        return None
    if (version := document.get("version", "1.0")) != "2.0":
        raise UnsupportedError(
            f"{folder / METADATA} has the version {version!r}, and unshard reads '2.0'. Load the checkpoint with "
            "torch-checkpointing 0.1.1 and save it again.",
            path=folder / METADATA,
        )
    with parsing(folder / METADATA):
        _check_form(document)
        return _read_ranks(folder, document["metadata"], document["world_size"], request)


def enclosing(source: Location) -> Location | None:
    """Returns the checkpoint's folder if `source` is one rank's file in it, and otherwise None."""
    folder = source.parent
    if not read_name(source.name).others or not (folder / METADATA).is_file() or not recognises(folder.children()):
        return None
    if (document := _document(folder)) is None:
        return None
    with parsing(folder / METADATA):
        expect(document, {"world_size": int, "metadata": {str: {"rank_to_layout_info": dict}}})
        items = document["metadata"] if document["world_size"] > 1 else {}
        files = [file for item in items.values() for file in item["rank_to_layout_info"].values() if file]
        named = {file["file_path"] for file in expect(files, [{"file_path": str}])}
        return folder if source.name in named or source.name.rpartition("_")[0] in items else None


def _document(folder: Location) -> dict[str, Any] | None:
    """Reads `metadata.pkl`. Returns None where the file of that name is the user's own."""
    with parsing(folder / METADATA):
        document, _ = unpickle((folder / METADATA).open().read_all())
    return document if isinstance(document, dict) and {"metadata", "world_size"} <= document.keys() else None


def _check_form(document: dict[str, Any]) -> None:
    for item in expect(document, _DOCUMENT)["metadata"].values():
        expect([file for file in item["rank_to_layout_info"].values() if file], [_LAYOUT])


def _read_ranks(folder: Location, known: dict[str, Item], world_size: int, request: Request) -> list[Catalog]:
    """Returns a part for each rank. `known` are the items that the metadata lists."""
    unlisted = _default_items(folder.children())
    files_by_rank = [_files_of_rank(folder, known, unlisted, rank) for rank in range(world_size)]
    _check_files(folder, files_by_rank, request)
    info = Info(NAME, world_size)
    return [_part(folder, unlisted | known, files, rank, info, request) for rank, files in enumerate(files_by_rank)]


def _files_of_rank(folder: Location, known: dict[str, Item], unlisted: dict[str, Item], rank: int) -> dict[str, Item]:
    """Returns the file and serialization of each item that this rank saved."""
    files: dict[str, Item] = {}
    for key, item in (unlisted | known).items():
        default = {"file_path": f"{key}_{rank}.pt", "serialization_format": {"type": "TorchSerialization"}}
        files[key] = item["rank_to_layout_info"].get(rank) or default
        if not _sharding(item, rank) and not (folder / files[key]["file_path"]).is_file():
            del files[key]
    listed_files = {file["file_path"] for key, file in files.items() if key in known}
    return {key: file for key, file in files.items() if key in known or file["file_path"] not in listed_files}


def _sharding(item: Item, rank: int) -> dict[str, Item]:
    """Returns how each tensor of this rank is sharded, by its path as JSON."""
    paths = item["nested_path_to_metadata"].items()
    return {path: group["sharding_metadata"] for path, groups in paths for group in groups if rank in group["ranks"]}


def _check_files(folder: Location, files_of_items: list[dict[str, Item]], request: Request) -> None:
    """Refuses a folder that lacks a rank's file, and gives a notice about files that nothing accounts for."""
    names = dict.fromkeys(file["file_path"] for files in files_of_items for file in files.values())
    if missing := [name for name in names if not (folder / name).is_file()]:
        request.refuse(
            DamageError(f"{folder} lacks the files {listed(missing)}. Copy those of all ranks into it.", path=folder)
        )
    used = {METADATA, *(name.partition("/")[0] for name in names)}
    if others := [name for name in folder.children() if name not in used]:
        notice(f"Not read, since {METADATA} does not say what they hold: {listed(others)}.")


def _part(
    folder: Location, items: dict[str, Item], files_of_items: dict[str, Item], rank: int, info: Info, request: Request
) -> Catalog:
    """Reads the items of one rank into its part."""
    tree = {
        key: _read_item(file, entry["serialization_format"]["type"], _sharding(items[key], rank), rank)
        for key, entry in files_of_items.items()
        if (file := folder / entry["file_path"]).is_file()
    }
    with parsing(folder):
        part = as_catalog(tree, info, request.key)
    part.origin = Origin(f"rank {rank}")
    part.unsealed = METADATA if any(item is not _UNLISTED for item in items.values()) else None
    return part


def _read_item(file: Location, serialization: str, sharding: dict[str, Item], rank: int) -> Any:
    """Reads one item's file, and puts each sharded tensor in its place within the whole tensor."""
    if serialization == "JsonSerialization":
        return read_json(file)
    if serialization == "RawSerialization":
        return Unread(lambda: file.open().read_all())
    paths = {tuple(decode_json(path, [str | int | float | None])): how for path, how in sharding.items()}
    tree = read_file(file).tree
    with parsing(file):
        root = [_nested(tree, list(paths)) if serialization == "SafetensorsSerialization" else tree]
        whole: dict[tuple[Tensor, str], Tensor | Unreadable] = {}  # so that ties stay
        for path, how in paths.items():
            *above, last = (0, *path)
            holder = reduce(_child, above, root)
            local = _child(holder, last)
            if isinstance(local, Tensor) and (value := _placed(local, how, rank)) is not local:
                holder[last] = whole.setdefault((local, repr(how)), value)
    return root[0]


def _child(holder: Any, word: str | int) -> Any:
    """Returns `holder[word]`, or raises `Malformed` if there is no such entry."""
    keys = holder.keys() if isinstance(holder, dict) else range(len(expect(holder, list | tuple)))
    if word not in keys:
        raise Malformed(f"it lacks the entry {word!r}, which {METADATA} lists")
    return holder[word]


def _nested(flat: dict[str, Tensor], paths: list[tuple[Any, ...]]) -> Any:
    """Rebuilds the tree of an item from a safetensors file, whose names are the paths joined with dots."""
    known = {".".join(map(str, path)): path for path in paths}
    root: dict[Any, Any] = {}
    for name, tensor in flat.items():
        *above, last = (0, *known.get(name, (name,)))
        reduce(lambda holder, word: expect(holder.setdefault(word, {}), dict), above, root)[last] = tensor
    return root.get(0, {})


def _placed(local: Tensor, how: Item, rank: int) -> Tensor | Unreadable:
    """Returns the whole tensor of which `local` is this rank's shard, by the sharding metadata `how`."""
    data = how["data"]
    if how["type"] == "default_tensor_v1":
        sizes = expect(data, {"global_shape": object, "local_sizes": [object]})["local_sizes"]
        expect(data, dict.fromkeys(("local_offsets", "global_offsets"), (object,) * len(sizes)))
        shards = zip(data["local_offsets"], data["global_offsets"], sizes, strict=True)
        places = [(checked_box(here, size), checked_box(there, size)) for here, there, size in shards]
        return placed(checked_shape(data["global_shape"]), local, [place for place in places if place[0].size])
    if how["type"] != "DTensorShardingMetadata":
        return Unreadable(f"sharded by a resharder of the type {how['type']!r}")
    shape = checked_shape(expect(data, dict).get("global_shape"))
    if local.shape == shape:  # a replica, or a pickled DTensor, which knows its place
        return local
    mesh = checked_shape(expect(data, _DTENSOR)["mesh_spec"]["mesh_shape"])
    if 0 in mesh or len(data["placements"]) != len(mesh) or rank not in data["mesh_spec"]["mesh_data"]:
        raise Malformed(f"its mesh in {METADATA} does not fit its placements or its rank")
    index = data["mesh_spec"]["mesh_data"].index(rank)
    cuts = [
        checked_cut(placement, ranks, index // stride % ranks)
        for placement, ranks, stride in zip(data["placements"], mesh, dense_strides(mesh), strict=True)
        if placement["type"] != "Replicate"
    ]
    return placed_shard(shape, local, cuts)


_READS = re.compile(r".*[0-9](\.[a-z]+)?")  # each file of an item has its rank in its name
FORMAT = FolderFormat(name="torch-checkpointing", recognises=recognises, read=read, reads=_READS, enclosing=enclosing)
