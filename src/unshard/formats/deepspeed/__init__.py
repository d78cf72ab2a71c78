"""What DeepSpeed's `save_checkpoint` writes: a folder per tag, and beside them a file `latest` that names one."""

import re

from unshard.catalog import Catalog
from unshard.containers.entries import as_catalog
from unshard.errors import DamageError, parsing
from unshard.formats.base import FolderFormat, Request
from unshard.formats.deepspeed.files import Tag, is_tag_file, load
from unshard.formats.deepspeed.job import TagReader
from unshard.formats.files import read_pointer
from unshard.messages import listed, notice
from unshard.storage import Location, Stat

_POINTERS = ("latest", "latest_universal")
_LONGEST_TAG = 255
# The tags of DeepSpeed itself, Lightning and Accelerate.
_USUAL_TAG = re.compile(r"global_step[0-9]+(_universal)?|checkpoint|pytorch_model")
_WEIGHTS = re.compile(r"\.metadata|.*\.(safetensors|pth?|ckpt)|.*model.*\.bin")
_READS = re.compile(rf"{_USUAL_TAG.pattern}|.*_?(model|optim)_states\.pt|zero|offloaded_tensors|scheduler\.pt")


def recognises(children: dict[str, Stat]) -> bool:
    if any(map(is_tag_file, children)):
        return True
    if not _pointers(children):
        return False
    subfolders = [name for name, stat in children.items() if stat.is_folder]
    # A Trainer's folder keeps `latest` when its tag has been deleted. Its plain weights are then the checkpoint.
    if any(map(_WEIGHTS.fullmatch, children)):
        return any(map(_USUAL_TAG.fullmatch, subfolders))
    return bool(subfolders) or len(children) == 1


def read(folder: Location, request: Request) -> list[Catalog] | Location:
    children = folder.children()
    if any(map(is_tag_file, children)):
        return _read_tag(folder, request)
    tag = find_tag(folder)
    if others := [name for name in children if name != tag.name and _is_alternative(name, children[name])]:
        tags = [name for name in others if _USUAL_TAG.fullmatch(name)]
        way = f" Give their path to read {listed(tags, 3)}." if tags else ""
        notice(f"Reading {tag.name!r}, which is noted as the latest.{way}")
    if not any(map(is_tag_file, tag.children())):  # training scripts keep such a pointer for other formats too
        return tag
    parts = _read_tag(tag, request)
    if "scheduler.pt" in children:  # the Trainer's own
        parts[0].extra.setdefault("scheduler", load(folder / "scheduler.pt"))
    return parts


def _pointers(children: dict[str, Stat]) -> list[str]:
    """Returns the names of the files, such as `latest`, that may name a tag."""
    return [name for name in _POINTERS if (s := children.get(name)) and not s.is_folder and s.size <= _LONGEST_TAG]


def find_tag(folder: Location) -> Location:
    """Returns the folder itself if it is a tag, and otherwise the tag that its `latest` names."""
    if any(map(is_tag_file, children := folder.children())):
        return folder
    subfolders = sorted(name for name, stat in children.items() if stat.is_folder)
    tags = {name: read_pointer(folder / name) for name in _pointers(children)}
    for tag in tags.values():
        if tag.strip(".") and (folder / tag).is_folder():
            return folder / tag
    pointer, tag = next(iter(tags.items()))
    way_out = f"Give the path of one that is: {listed(subfolders, 8)}." if subfolders else "Copy the whole folder."
    raise DamageError(
        f"{folder / pointer} names the checkpoint {tag!r}, which is not there. {way_out}", path=folder / pointer
    )


def _is_alternative(name: str, stat: Stat) -> bool:
    """Says whether a folder's entry may be another checkpoint than the tag that is read."""
    return stat.is_folder or (bool(_WEIGHTS.fullmatch(name)) and not name.startswith(("rng_state", "scheduler.")))


def _read_tag(folder: Location, request: Request) -> list[Catalog]:
    with parsing(folder):
        parts = TagReader(Tag.of(folder), request).catalogs()
        if request.key in (None, "module"):
            return parts
        return [as_catalog(part.extra, part.info, request.key) for part in parts]  # a model in the client state


FORMAT = FolderFormat(name="deepspeed", recognises=recognises, read=read, reads=_READS, follow_pointer=find_tag)
