"""What in a folder may be part of a checkpoint. Logs, leftovers and other strays are not."""

import re

from unshard.discovery.families import Member
from unshard.discovery.numbering import is_called_last, numbering, step_in_name
from unshard.discovery.words import Meaning, any_of
from unshard.errors import AccessDenied
from unshard.formats.base import FolderFormat
from unshard.formats.dcp import reader as dcp
from unshard.formats.files import Kind, read_json, sniff
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.formats.registry import folder_formats, weight_suffixes
from unshard.messages import listed, notice
from unshard.patterns import regex
from unshard.storage import Location, Stat

MOST_DEPTH = 4  # how far below the given folder a checkpoint is looked for
_LEFTOVER = regex(r"^\.|^__MACOSX$|(~|\.(tmp|temp|bak|old|orig|part|partial|incomplete|lock))$")
_STATE_NAME = regex(r"model|optim")
_ACCELERATE_FOLDER = regex(r"(pytorch_)?model|optim")
_MOST_SNIFFED = 8


def format_of(children: dict[str, Stat]) -> FolderFormat | None:
    return next((reader for reader in folder_formats() if reader.recognises(children)), None)


def subfolders(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if stat.is_folder and not _LEFTOVER.search(name)]


def _files(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if not stat.is_folder and not _LEFTOVER.search(name)]


def is_leftover(name: str) -> bool:
    return bool(_LEFTOVER.search(name))


def is_named_like_checkpoint(name: str) -> bool:
    """Tells a checkpoint that may not be read from a neighbour such as `lost+found`, or another user's log."""
    if name.endswith(weight_suffixes()):
        return True
    is_step = step_in_name(name) is not None or is_called_last(name) or re.search(any_of(Meaning.CHECKPOINT), name)
    return bool(is_step) and not re.search(r"\.[A-Za-z]+$|\.log|tfevents", name)


def _kind(folder: Location, name: str, children: dict[str, Stat]) -> Kind:
    try:
        return sniff((folder / name).open()) if children[name].size else Kind.UNKNOWN
    except AccessDenied:  # by its name or its family, it may still be refused
        return Kind.UNKNOWN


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
        files = [name for name in files if name not in shards]
        if stale := [name for name in files if _is_stale_shard(name, index)]:
            notice(f"Not read, since {index} does not list them: {listed(stale)}.")
            files = [name for name in files if name not in stale]
    kinds = {name: _kind(folder, name, children) for name in files}
    weights = _weight_files(kinds)
    if strays := [name for name in files if name.endswith(weight_suffixes()) and name not in weights]:
        notice(f"Not read, since they are neither from torch.save nor safetensors: {listed(strays)}.")
    states = [name for name in subfolders(children) if _ACCELERATE_FOLDER.match(name) and not numbering(name).steps]
    states = [name for name in states if dcp.recognises((folder / name).children())]
    return [Member(name, folder / name) for name in (*indexes, *weights, *states)]


def _indexes(folder: Location, files: list[str]) -> dict[str, set[str]]:
    """Returns each index of weights, with the shards that it stands for. Data sets have indexes too."""
    indexes = {}
    for name in (name for name in files if name.endswith(INDEX_SUFFIX)):
        if name.removesuffix(INDEX_SUFFIX).endswith(weight_suffixes()):
            document = read_json(folder / name)
            shards = document.get("weight_map") if isinstance(document, dict) else None
            indexes[name] = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    return indexes


def _is_stale_shard(name: str, index: str) -> bool:
    """Says whether it is from an earlier save into another number of shards."""
    return re.match(re.escape(index.partition(".")[0]) + r"-[0-9]+(-of-[0-9]+)?\.", name) is not None


def _weight_files(kinds: dict[str, Kind]) -> list[str]:
    """This includes those that should be readable and are not: they must be refused, not skipped."""
    readable = {numbering(name).family for name, kind in kinds.items() if kind is Kind.TENSORS}

    def should_be_readable(name: str) -> bool:
        if not name.endswith(weight_suffixes()) or kinds[name] is Kind.PICKLE:
            return False
        return not readable or not name.endswith(".bin") or bool(_STATE_NAME.search(name))  # as against `train.bin`

    return [name for name in kinds if numbering(name).family in readable or should_be_readable(name)]


def may_hold_checkpoint(folder: Location, depth: int) -> bool:
    if depth > MOST_DEPTH:
        return False
    try:
        children = folder.children()
    except AccessDenied:
        if is_named_like_checkpoint(folder.name):
            return True
        if folder.name != "lost+found":
            notice(f"{folder} is passed over, since it may not be read.")
        return False
    files = _files(children)
    return (
        format_of(children) is not None
        or any(name.removesuffix(INDEX_SUFFIX).endswith(weight_suffixes()) for name in files)
        or any(_kind(folder, name, children) is Kind.TENSORS for name in files[:_MOST_SNIFFED])
        or any(may_hold_checkpoint(folder / name, depth + 1) for name in subfolders(children))
    )
