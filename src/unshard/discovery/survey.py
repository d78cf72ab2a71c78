"""Classifies what a folder holds before any of it is read as the model: is it one checkpoint, or a run of several?"""

from collections.abc import Callable
from typing import NamedTuple

from unshard.discovery.folders import (
    format_of,
    holds_unknown_data,
    is_leftover,
    is_named_for_step,
    may_be_checkpoint_file,
    may_hold_checkpoint,
    members_of,
    subfolders,
)
from unshard.discovery.found import FoundCheckpoint
from unshard.discovery.grouping import Sketch, count_steps, group_members
from unshard.errors import UsageError, tolerating_errors
from unshard.formats.base import FolderFormat
from unshard.messages import held_notices
from unshard.runs.entries import Entry
from unshard.runs.names import read_name
from unshard.runs.order import in_order
from unshard.runs.run import Run
from unshard.storage import Location, Stat

Read = Callable[[Location], FoundCheckpoint]
ITSELF = Entry("", Stat(True, 0, 0))


class Survey(NamedTuple):
    """What a folder holds."""

    entries: list[Entry]  # all that may be a checkpoint, in no order
    is_run: bool  # if not, the folder is read as one checkpoint
    pointed_at: str | None = None  # the entry that another tool has noted as its last

    def in_order(self) -> list[Entry]:
        return in_order(self.entries, self.pointed_at)

    def candidates(self) -> list[Entry]:
        """Returns what the folder may stand for, oldest first."""
        return self.in_order() if self.is_run else [ITSELF]


def survey(folder: Location, read: Read, children: dict[str, Stat] | None = None) -> Survey:
    """Lists what may be a checkpoint in a folder, and decides whether the folder is a run.

    `read` reads a subfolder, and `children` is the folder's listing if that is at hand.
    """
    if children is None:
        if folder.is_file():
            raise UsageError(f"{folder} is a file. Give the folder that holds the run's checkpoints.", path=folder)
        children = folder.children()
    run, reader = Run(folder), format_of(children)
    aliases = run.aliases(children)
    children = {name: stat for name, stat in children.items() if name not in aliases and not is_leftover(name)}
    pointed_at = run.pointed_at(children)
    with held_notices():
        entries = (
            _beside_format(run, children, reader, read) if reader and not pointed_at else _entries(run, children, read)
        )
        is_run = any(_makes_a_run(folder, entry, entries) for entry in reversed(entries))
    if reader and pointed_at:  # its reader follows the note, unless unshard has saved there since
        is_run = any(entry.is_save for entry in entries)
    linked = next((name for link, name in aliases.items() if read_name(link).is_called_last), None)
    return Survey(entries, is_run, pointed_at or linked)


def _beside_format(run: Run, children: dict[str, Stat], reader: FolderFormat, read: Read) -> list[Entry]:
    """Lists a folder that is itself a checkpoint, with any steps that were saved into it."""
    others = {name: stat for name, stat in children.items() if read_name(name).is_called_step}
    others = {name: stat for name, stat in others.items() if not reader.reads.fullmatch(name)}
    steps = [entry for entry in _entries(run, others, read) if entry.counts]
    return [run.entry(ITSELF.name, ITSELF.stat), *steps] if steps else [ITSELF]


def _entries(run: Run, children: dict[str, Stat], read: Read) -> list[Entry]:
    """Returns an entry for each subfolder, file or group of files that may be a checkpoint."""
    folder = run.folder
    members = members_of(folder, children)
    groups = group_members(members, lambda name: run.entry(name, children[name]).is_save) if members else []
    taken = {member.name for member in members}
    folders = [name for name in subfolders(children) if name not in taken]
    parts = _part_folders(folders)
    folders = [name for name in folders if name not in parts]
    stems = {read_name(name).series.partition(".")[0] for name in (*taken, *folders)}
    strange = [
        n for n, stat in children.items() if not stat.is_folder and n not in taken and may_be_checkpoint_file(n, stems)
    ]

    steps = {*_step_folders(run, folders, children, read), *strange}
    steps |= {group.members[0].name for group in groups if group.is_step}
    singles = [*folders, *strange, *(group.members[0].name for group in groups if len(group.members) == 1)]
    if len(singles) + len(groups) <= 2 and not steps and not folders:  # nothing is to be put in order
        entries = [Entry(name, children[name]) for name in singles]
    else:
        entries = run.entries({name: children[name] for name in singles})
    for files in (tuple(member.name for member in group.members) for group in groups if len(group.members) > 1):
        entries.append(Entry(files[0], Stat(False, sum(children[name].size for name in files), 0), files=files))
    entries = [entry._replace(may_be_step=entry.name in steps) for entry in entries]
    return [*entries, ITSELF] if parts else entries


def _part_folders(names: list[str]) -> list[str]:
    """Returns the subfolders that only together are a checkpoint."""
    parts = [name for name in names if read_name(name).places and not read_name(name).is_called_step]
    if any(name.startswith("optim") for name in names) and not any(read_name(name).counts for name in names):
        return names
    return parts if len(parts) > 1 else []


def _step_folders(run: Run, names: list[str], children: dict[str, Stat], read: Read) -> list[str]:
    """Returns the subfolders whose numbers count steps."""

    def sketch(name: str) -> Sketch | None:
        if (
            (entry := run.entry(name, children[name])).is_save
            and entry.save_record
            and entry.save_record.signature is not None
        ):
            return Sketch(entry.save_record.signature, entry.recorded_step, is_save=True)
        with tolerating_errors():
            parts = read((run.folder / name).afresh()).parts
            shapes = frozenset((key, tensor.shape) for part in parts for key, tensor in part.model.items())
            return Sketch(shapes, (parts[0].info.step, str(parts[0].extra.get("epoch"))), entry.is_save)
        return None

    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(read_name(name).family, []).append(name)
    return [name for family in families.values() if count_steps(family, sketch, are_folders=True) for name in family]


def _makes_a_run(folder: Location, entry: Entry, entries: list[Entry]) -> bool:
    """Says whether this entry shows its folder to be a run, and not one checkpoint."""
    if entry.is_save and (len(entries) > 1 or entry.stat.is_folder):
        return True
    if not entry.stat.is_folder:
        return bool(entry.counts) or (entry.name.endswith(".nemo") and len(entries) == 1)
    if not entry.counts and not (entry.name and entry.reading.is_called_last):
        return False
    location = folder / entry.name
    return may_hold_checkpoint(location, 1) or (is_named_for_step(entry.name) and holds_unknown_data(location))
