"""What in a folder may belong to a checkpoint. Logs, leftovers and other strays do not."""

import re
from collections.abc import Collection
from contextlib import suppress

from unshard.discovery.families import Member
from unshard.errors import AccessDenied, Changed, DamageError
from unshard.formats.base import FolderFormat
from unshard.formats.dcp import reader as dcp
from unshard.formats.files import Kind, has_foreign_magic, read_json, sniff
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.formats.registry import folder_formats, weight_suffixes
from unshard.messages import listed, notice
from unshard.runs.names import read_name
from unshard.runs.run import is_named_like_checkpoint
from unshard.runs.words import Meaning, meaning_of
from unshard.storage import Location, Stat

MOST_DEPTH = 4  # how far below the given folder a checkpoint is looked for
_LEFTOVER = re.compile(r"^\.|^__MACOSX$|(~|\.(tmp|temp|bak|old|orig|part|partial|incomplete|lock))$")
_STATE_NAME = re.compile(r"model|optim")
_ACCELERATE_FOLDER = re.compile(r"(pytorch_)?model|optim")
# Text, media, and exports for inference.
_NO_CHECKPOINT = re.compile(
    r"(?i)\.(jsonl?|txt|md|ya?ml|toml|log|out|err|[ct]sv|py|sh|html|pdf|png|jpe?g|gif|svg|webp|wav|flac|mp[34]|parquet"
    r"|onnx|gguf|engine|tflite|done)$|tfevents"
)
_MOST_SNIFFED = 8
_ZIP_END = b"PK\x05\x06"


def format_of(children: dict[str, Stat]) -> FolderFormat | None:
    """Returns the first folder format that recognises these names, or None."""
    return next((reader for reader in folder_formats() if reader.recognises(children)), None)


def subfolders(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if stat.is_folder and not _LEFTOVER.search(name)]


def _files(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if not stat.is_folder and not _LEFTOVER.search(name)]


def is_leftover(name: str) -> bool:
    """Says whether a name is that of a hidden file, a backup, a lock or an unfinished copy."""
    return bool(_LEFTOVER.search(name))


def is_named_like_weights(name: str) -> bool:
    return name.removesuffix(INDEX_SUFFIX).endswith(weight_suffixes())


def is_named_for_step(name: str) -> bool:
    """Says whether a name has a step, and no word that says what else it may be of, as `samples-500` has."""
    reading = read_name(name.partition(".")[0])
    known = Meaning.STEP | Meaning.CHECKPOINT | Meaning.SAVED
    return bool(reading.counts) and all(meaning_of(word) & known or word == "global" for word in reading.words)


def may_be_checkpoint_file(name: str, stems: Collection[str]) -> bool:
    """Says whether a file of no known format may be a step. `stems` are its neighbours' series, without endings."""
    reading = read_name(name)
    if name.endswith(".nemo"):
        return True
    if not reading.counts or reading.places or _NO_CHECKPOINT.search(name):
        return False
    is_packed = any(f"{suffix}." in name for suffix in weight_suffixes())
    return (
        is_packed or is_named_for_step(name) or (reading.is_called_step and reading.series.partition(".")[0] in stems)
    )


def holds_unknown_data(folder: Location, depth: int = 1) -> bool:
    """Says whether a folder has a file that may be weights, in a format that unshard does not read."""
    children = folder.children()
    files = [name for name in _files(children) if children[name].size and not _NO_CHECKPOINT.search(name)]
    if any(_kind(folder, name, children) is not Kind.TENSORS for name in files[:_MOST_SNIFFED]):
        return True
    return depth < MOST_DEPTH and any(holds_unknown_data(folder / name, depth + 1) for name in subfolders(children))


def _kind(folder: Location, name: str, children: dict[str, Stat]) -> Kind:
    try:
        return sniff((folder / name).open()) if children[name].size else Kind.UNKNOWN
    except (AccessDenied, Changed, DamageError):  # it is denied or gone. By its name, it may still be refused.
        return Kind.UNKNOWN


def members_of(folder: Location, children: dict[str, Stat]) -> list[Member]:
    """Returns a folder's weight files, indexes and Accelerate's DCP subfolders. An index stands for its shards."""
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
    if Kind.TENSORS in kinds.values():
        readable = {read_name(name).family for name, kind in kinds.items() if kind is Kind.TENSORS}
        weights = [name for name in weights if read_name(name).family in readable or not _is_foreign(folder / name)]
    if strays := [name for name in files if name.endswith(weight_suffixes()) and name not in weights]:
        notice(f"Not read, since they are neither from torch.save nor safetensors: {listed(strays)}.")
    states = [name for name in subfolders(children) if _ACCELERATE_FOLDER.match(name) and not read_name(name).steps]
    states = [name for name in states if _counts_from_zero(name, states)]
    states = [name for name in states if dcp.recognises((folder / name).children())]
    return [Member(name, folder / name) for name in (*indexes, *weights, *states)]


def _counts_from_zero(name: str, names: list[str]) -> bool:
    """Says whether a name's family is numbered like Accelerate's `model_0`, and not by steps like `model_500`."""
    siblings = [neighbour for neighbour in names if read_name(neighbour).family == read_name(name).family]
    return all(number < len(siblings) for sibling in siblings for number in read_name(sibling).others)


def _is_foreign(location: Location) -> bool:
    """Says whether a file is in another format, and not a damaged checkpoint.

    A damaged one is short, blank or still ends as an archive.
    """
    with suppress(AccessDenied, Changed, DamageError):
        file = location.open()
        if sniff(file) is Kind.UNKNOWN and file.size >= 256:
            head, tail = file.read(0, 256), file.read(file.size - 256, 256)
            return has_foreign_magic(head) or (location.name.endswith(".bin") and any(head) and _ZIP_END not in tail)
    return False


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
    """Says whether a file that the index does not list is named like its shards, as an earlier save leaves them."""
    return re.match(re.escape(index.partition(".")[0]) + r"-[0-9]+(-of-[0-9]+)?\.", name) is not None


def _weight_files(kinds: dict[str, Kind]) -> list[str]:
    """Returns the files to read as weights. Those that should be readable and are not are among them, to be refused."""
    readable = {read_name(name).family for name, kind in kinds.items() if kind is Kind.TENSORS}

    def should_be_readable(name: str) -> bool:
        if not name.endswith(weight_suffixes()) or kinds[name] is Kind.PICKLE:
            return False
        return not readable or not name.endswith(".bin") or bool(_STATE_NAME.search(name))  # as against `train.bin`

    return [name for name in kinds if read_name(name).family in readable or should_be_readable(name)]


def may_hold_checkpoint(folder: Location, depth: int) -> bool:
    """Says by names and first bytes whether a checkpoint may be in or below a folder that lies at `depth`."""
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
        or any(map(is_named_like_weights, files))
        or any(_kind(folder, name, children) is Kind.TENSORS for name in files[:_MOST_SNIFFED])
        or any(may_hold_checkpoint(folder / name, depth + 1) for name in subfolders(children))
    )
