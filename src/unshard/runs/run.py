"""A run's folder: what its entries have recorded, and what other tools have noted beside them."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache

from unshard.errors import AccessDenied, DamageError, StorageError, Unexpected, UnshardError, tolerating_errors
from unshard.formats.base import SaveRecord
from unshard.formats.files import format_of_file, read_pointer
from unshard.formats.registry import folder_formats, weight_suffixes
from unshard.runs.entries import Entry
from unshard.runs.names import read_name
from unshard.runs.words import Meaning, any_of
from unshard.storage import Location, Stat
from unshard.storage.threads import at_once

_POINTERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")  # of DeepSpeed, Megatron and verl
_LONGEST_POINTER = 255


class _Known:
    """What this process has read in a run, so that a save reads only what is new."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.sequence = 0


@lru_cache(maxsize=16)
def _known(key: str) -> _Known:
    return _Known()


class Run:
    """Lists and reads the entries of a run's folder."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @property
    def key(self) -> str:
        """Names the run within this process, whether or not its folder exists yet."""
        return self.folder.path if self.folder.is_remote else os.path.realpath(self.folder.path)

    def entries(self, children: Mapping[str, Stat]) -> list[Entry]:
        """Reads, of each of these files and subfolders, the few bytes that say who wrote it."""
        if self.folder.is_remote:
            return at_once(list(children.items()), lambda child: self.entry(*child))
        return [self.entry(*child) for child in children.items()]

    def entries_for_save(self, save_name: str, is_vital: Callable[[str], bool]) -> list[Entry]:
        """Lists and reads all entries. For names that are not vital, it believes what this process has read before.

        Hidden folders are listed too, unread.
        """
        try:
            children = self.folder.afresh().children()
        except AccessDenied:  # permissions may cover only the checkpoint
            stat = (self.folder / save_name).afresh().stat()
            children = {save_name: stat} if stat else {}
        known, suffixes = _known(self.key), (*weight_suffixes(), os.path.splitext(save_name)[1] or save_name)
        entries, unread = [], []
        for name, stat in children.items():
            before = known.entries.get(name)
            if name == save_name or is_vital(name):
                unread.append((name, stat))
            elif name.startswith("."):
                entries += [Entry(name, stat)] if stat.is_folder else []
            # A store's folders have no time to show a change, and one that is called `last` changes all the time.
            elif before and before.stat == stat and (stat.modified or read_name(name).counts):
                entries.append(before)
            elif stat.is_folder or name.endswith(suffixes):
                unread.append((name, stat))
        entries += self.entries(dict(unread))
        known.entries = {entry.name: entry for entry in entries if entry.name != save_name and not entry.problem}
        return entries

    def entry(self, name: str, stat: Stat) -> Entry:
        """Returns the entry of a file or subfolder, with its save record or the reason why that cannot be read."""
        location = (self.folder / name if name else self.folder).afresh()
        for is_last_attempt in (False, True):
            try:
                return Entry(name, stat, _read_save_record(location, stat))
            except DamageError:  # not ours, or pruned meanwhile
                break
            except StorageError as error:
                if isinstance(error, AccessDenied) or not is_named_like_checkpoint(name):
                    return Entry(name, stat, problem=error)
                if is_last_attempt:  # the first may have met another job's commit
                    raise
                location = location.afresh()
            except Unexpected as error:  # it is raised where the entry matters, so that a neighbour stops no save
                return Entry(name, stat, problem=error)
            except UnshardError:
                break
        return Entry(name, stat)

    def highest_sequence(self, entries: Iterable[Entry]) -> int:
        """Returns the highest sequence number in these entries and those of earlier calls.

        The earlier ones may be on other nodes' disks.
        """
        known = _known(self.key)
        known.sequence = max([known.sequence, *(entry.sequence for entry in entries)])
        return known.sequence

    def aliases(self, names: Collection[str]) -> dict[str, str]:
        """Maps each link such as `best` or `last.ckpt` to the entry beside it that it leads to."""
        folder = self.folder
        if not (links := {name for name in names if (folder / name).is_link()}):
            return {}
        targets = {(folder / name).identity(): name for name in names if name not in links}
        return {link: name for link in sorted(links) if (name := targets.get((folder / link).identity()))}

    def pointed_at(self, children: Mapping[str, Stat]) -> str | None:
        """Returns the name of the subfolder that another tool has noted as its last."""
        for pointer in _POINTERS:
            if (stat := children.get(pointer)) and not stat.is_folder and stat.size <= _LONGEST_POINTER:
                with tolerating_errors():
                    text = read_pointer(self.folder / pointer)
                    for name, child in children.items():
                        if child.is_folder and text in (name, str(read_name(name).step)):
                            return name
        return None


def is_named_like_checkpoint(name: str) -> bool:
    """Says whether a name is that of a checkpoint, and not of a neighbour such as `lost+found` or a log."""
    if name.endswith(weight_suffixes()):
        return True
    is_step = read_name(name).counts or read_name(name).is_called_last or re.search(any_of(Meaning.CHECKPOINT), name)
    return bool(is_step) and not re.search(r"\.[A-Za-z]+$|\.log|tfevents", name)


def _read_save_record(location: Location, stat: Stat) -> SaveRecord | None:
    candidates = folder_formats() if stat.is_folder else [format_of_file(location.open())]
    return next(
        filter(None, (kind.read_save_record(location) for kind in candidates if kind and kind.read_save_record)), None
    )
