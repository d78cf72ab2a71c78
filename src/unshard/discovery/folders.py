"""What in a folder may be part of a checkpoint. Logs, leftovers and other strays are not."""

import re

from unshard.discovery.families import Member
from unshard.discovery.numbering import numbering
from unshard.formats.dcp import reader as dcp
from unshard.formats.files import INDEX_SUFFIX, Kind, read_json, sniff
from unshard.formats.registry import FOLDER_FORMATS, FolderFormat
from unshard.storage import Location, Stat

MOST_DEPTH = 4  # how far below the given folder a checkpoint is looked for
TENSOR_FILES = (Kind.TORCH, Kind.SAFETENSORS)
_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_LEFTOVER = re.compile(r"^\.|^__MACOSX$|(~|\.(tmp|temp|bak|old|orig|part|partial|incomplete|lock))$")
_STATE_NAME = re.compile(r"model|optim")
_ACCELERATE_FOLDER = re.compile(r"(pytorch_)?model|optim")
_MOST_SNIFFED = 8


def format_of(children: dict[str, Stat]) -> FolderFormat | None:
    return next((reader for reader in FOLDER_FORMATS if reader.recognises(children)), None)


def subfolders(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if stat.is_folder and not _LEFTOVER.search(name)]


def _files(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if not stat.is_folder and not _LEFTOVER.search(name)]


def _kind(folder: Location, name: str, children: dict[str, Stat]) -> Kind:
    return sniff((folder / name).open()) if children[name].size else Kind.UNKNOWN


def members_of(folder: Location, children: dict[str, Stat]) -> list[Member]:
    files = _files(children)
    if any(name.startswith("model.safetensors") for name in files):
        # A clone of a Hugging Face repository often has only that format fetched.
        pointers = [
            n for n in files if n.startswith("pytorch_model") and _kind(folder, n, children) is Kind.LFS_POINTER
        ]
        files = [name for name in files if not (pointers and name.startswith("pytorch_model"))]
    indexes = _indexes(folder, files)
    for index, shards in indexes.items():
        files = [name for name in files if name not in shards and not _is_stale_shard(name, index)]
    weights = _weight_files({name: _kind(folder, name, children) for name in files})
    states = [name for name in subfolders(children) if _ACCELERATE_FOLDER.match(name) and not numbering(name).steps]
    states = [name for name in states if dcp.recognises((folder / name).children())]
    return [Member(name, folder / name) for name in (*indexes, *weights, *states)]


def _indexes(folder: Location, files: list[str]) -> dict[str, set[str]]:
    """Each index of weights, with the shards that it stands for. Data sets have indexes too."""
    indexes = {}
    for name in (name for name in files if name.endswith(INDEX_SUFFIX)):
        if name.removesuffix(INDEX_SUFFIX).endswith(_WEIGHT_SUFFIXES):
            document = read_json(folder / name)
            shards = document.get("weight_map") if isinstance(document, dict) else None
            indexes[name] = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    return indexes


def _is_stale_shard(name: str, index: str) -> bool:
    """From an earlier save into another number of shards."""
    return re.match(re.escape(index.partition(".")[0]) + r"-[0-9]+(-of-[0-9]+)?\.", name) is not None


def _weight_files(kinds: dict[str, Kind]) -> list[str]:
    """Also those that should be readable and are not: they must be refused, not skipped."""
    readable = {numbering(name).family for name, kind in kinds.items() if kind in TENSOR_FILES}

    def should_be_readable(name: str) -> bool:
        if not name.endswith(_WEIGHT_SUFFIXES) or kinds[name] is Kind.PICKLE:
            return False
        return not readable or not name.endswith(".bin") or bool(_STATE_NAME.search(name))  # as against `train.bin`

    return [name for name in kinds if numbering(name).family in readable or should_be_readable(name)]


def may_hold_checkpoint(folder: Location, depth: int) -> bool:
    if depth > MOST_DEPTH:
        return False
    children = folder.children()
    files = _files(children)
    return (
        format_of(children) is not None
        or any(name.removesuffix(INDEX_SUFFIX).endswith(_WEIGHT_SUFFIXES) for name in files)
        or any(_kind(folder, name, children) in TENSOR_FILES for name in files[:_MOST_SNIFFED])
        or any(may_hold_checkpoint(folder / name, depth + 1) for name in subfolders(children))
    )
