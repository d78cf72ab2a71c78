"""What DeepSpeed's `save_checkpoint` writes: a folder per tag, and beside them a file `latest` that names one."""

import re

from unshard.catalog import Catalog
from unshard.containers.entries import as_catalog
from unshard.errors import DamageError, parsing
from unshard.formats.base import Request
from unshard.formats.deepspeed.files import Tag, is_tag_file, load
from unshard.messages import listed
from unshard.notices import notice
from unshard.storage import Location, Stat

_POINTERS = ("latest", "latest_universal")
_LONGEST_TAG = 255
# The tags of DeepSpeed itself, Lightning and Accelerate.
_USUAL_TAG = re.compile(r"global_step[0-9]+(_universal)?|checkpoint|pytorch_model")
_WEIGHTS = re.compile(r"\.metadata|.*\.(safetensors|pth?|ckpt)|.*model.*\.bin")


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
    tag = _latest(folder, children)
    if not any(map(is_tag_file, tag.children())):  # training scripts keep such a pointer for other formats too
        return tag
    parts = _read_tag(tag, request)
    if "scheduler.pt" in children:  # the Trainer's own
        parts[0].extra.setdefault("scheduler", load(folder / "scheduler.pt"))
    return parts


def _pointers(children: dict[str, Stat]) -> list[str]:
    return [name for name in _POINTERS if (s := children.get(name)) and not s.is_folder and s.size <= _LONGEST_TAG]


def _latest(folder: Location, children: dict[str, Stat]) -> Location:
    subfolders = sorted(name for name, stat in children.items() if stat.is_folder)
    tags = {name: (folder / name).open().read_all().decode(errors="replace").strip() for name in _pointers(children)}
    for pointer, tag in tags.items():
        if tag.strip(".") and (folder / tag).is_folder():
            if others := [name for name in children if name != tag and _is_alternative(name, children[name])]:
                notice(f"Reading {tag!r}, which {pointer!r} names. Give their path to read {listed(others, 3)}.")
            return folder / tag
    pointer, tag = next(iter(tags.items()))
    way_out = f"Give the path of one that is: {listed(subfolders, 8)}." if subfolders else "Copy the whole folder."
    raise DamageError(f"{folder / pointer} names the checkpoint {tag!r}, which is not there. {way_out}")


def _is_alternative(name: str, stat: Stat) -> bool:
    return stat.is_folder or ("model" in name and bool(_WEIGHTS.fullmatch(name)))


def _read_tag(folder: Location, request: Request) -> list[Catalog]:
    from unshard.formats.deepspeed.job import Job  # here, since every command runs `recognises`

    with parsing(folder):
        parts = Job(Tag.of(folder), request).catalogs()
        if request.key in (None, "module"):
            return parts
        return [as_catalog(part.extra, part.info, request.key) for part in parts]  # a model in the client state
