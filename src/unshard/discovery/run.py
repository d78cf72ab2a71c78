"""A run: a folder with a checkpoint for each of several steps.

Users rely on two orders, which differ after a rollback. By save, the last checkpoint is the one to resume from, and
`keep` removes the first. By step, the last is what the folder stands for as a source.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from unshard.catalog.names import natural_order
from unshard.discovery.families import Member
from unshard.discovery.folders import is_named_like_checkpoint
from unshard.discovery.found import Found, Reading, require_coverage, require_no_less
from unshard.discovery.loose import NoModel
from unshard.discovery.numbering import numbering, step_in_name
from unshard.discovery.order import Entry, in_order
from unshard.discovery.steps import group_by_step
from unshard.discovery.words import Meaning, any_of, means
from unshard.errors import (
    AccessDenied,
    AmbiguityError,
    DamageError,
    StorageError,
    Unexpected,
    UnshardError,
    tolerating_errors,
)
from unshard.formats.base import Request, Stamp
from unshard.formats.files import format_of_file, read_pointer
from unshard.formats.registry import folder_formats, weight_suffixes
from unshard.messages import emit_notices, held_notices, listed, notice
from unshard.patterns import regex
from unshard.storage import Location, Stat
from unshard.storage.threads import at_once

_STEP_FOLDER = regex(rf"^#$|{any_of(Meaning.CHECKPOINT)}", re.IGNORECASE)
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
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    @property
    def key(self) -> str:
        """Names the run within this process, whether or not its folder exists yet."""
        return self.folder.path if self.folder.is_remote else os.path.realpath(self.folder.path)

    def entries(self) -> list[Entry]:
        """Lists all that may be a checkpoint, in no order. It reads the few bytes that say who wrote each."""
        children = self.folder.afresh().children()
        return self._read_entries((name, stat) for name, stat in children.items() if not name.startswith("."))

    def entries_for_save(self, own: str, is_vital: Callable[[str], bool]) -> list[Entry]:
        """Is like `entries`, but for names that are not vital it believes what this process has read before.

        Hidden folders are listed too, unread.
        """
        try:
            children = self.folder.afresh().children()
        except AccessDenied:  # permissions may cover only the checkpoint
            stat = (self.folder / own).afresh().stat()
            children = {own: stat} if stat else {}
        known, suffixes = _known(self.key), (*weight_suffixes(), os.path.splitext(own)[1] or own)
        entries, unread = [], []
        for name, stat in children.items():
            before = known.entries.get(name)
            if name == own or is_vital(name):
                unread.append((name, stat))
            elif name.startswith("."):
                entries += [Entry(name, stat)] if stat.is_folder else []
            # A store's folders have no time to show a change, and one that is called `last` changes all the time.
            elif before and before.stat == stat and (stat.modified or step_in_name(name) is not None):
                entries.append(before)
            elif stat.is_folder or name.endswith(suffixes):
                unread.append((name, stat))
        entries += self._read_entries(unread)
        known.entries = {entry.name: entry for entry in entries if entry.name != own and not entry.problem}
        return entries

    def entry(self, name: str, stat: Stat) -> Entry:
        location = (self.folder / name if name else self.folder).afresh()
        for is_last_attempt in (False, True):
            try:
                return Entry(name, stat, _read_stamp(location, stat))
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

    def _read_entries(self, children: Iterable[tuple[str, Stat]]) -> list[Entry]:
        if self.folder.is_remote:
            return at_once(list(children), lambda child: self.entry(*child))
        return [self.entry(*child) for child in children]

    def highest_sequence(self, entries: Iterable[Entry]) -> int:
        """It remembers those of earlier calls, which `latest` may have found on the disks of other nodes."""
        known = _known(self.key)
        known.sequence = max([known.sequence, *(entry.sequence for entry in entries)])
        return known.sequence

    def aliases(self, entries: Sequence[Entry]) -> dict[str, str]:
        """Maps each link such as `best` or `last.ckpt` to the entry beside it that it leads to."""
        folder = self.folder
        if not (links := {entry.name for entry in entries if (folder / entry.name).is_link()}):
            return {}
        names = {(folder / entry.name).identity(): entry.name for entry in entries if entry.name not in links}
        return {link: name for link in sorted(links) if (name := names.get((folder / link).identity()))}

    def pointed_at(self, entries: Sequence[Entry]) -> str | None:
        """Returns the name of the checkpoint that another tool has noted as its last."""
        for pointer in entries:
            if pointer.name in _POINTERS and not pointer.stat.is_folder and pointer.stat.size <= _LONGEST_POINTER:
                with tolerating_errors():
                    text = read_pointer(self.folder / pointer.name)
                    for entry in entries:
                        if entry.stat.is_folder and text in (entry.name, str(entry.step)):
                            return entry.name
        return None

    @staticmethod
    def by_step(subfolders: Sequence[str]) -> list[str]:
        """Returns the one family of folders that counts steps, lowest first. It is empty for none, or several."""
        numberings = {name: numbering(name) for name in subfolders}
        steps = [n for n, own in numberings.items() if own.steps or (own.others and _STEP_FOLDER.search(own.family))]
        if len({numberings[name].family for name in steps}) != 1:
            return []
        return sorted(steps, key=lambda name: (numberings[name].steps, natural_order(name)))

    def read_subfolder(self, names: list[str], read: Callable[[Location, Request], Found], request: Request) -> Found:
        """Reads the highest complete step among subfolders that hold checkpoints. One called `last` is the highest."""
        last = [name for name in names if means(name.partition(".")[0], Meaning.LAST)]
        steps = names if len(names) == 1 else self.by_step(names) + last[-1:]
        if not steps:
            raise AmbiguityError(
                f"{self.folder} holds several checkpoints: {listed(names, 8)}. Give the path of one.", path=self.folder
            )
        if others := [name for name in names if name not in steps]:
            notice(f"Not considered, since their names give no step: {listed(others)}.")
        return self._read_highest({name: partial(read, self.folder / name) for name in steps}, request)

    def read_files(
        self, members: list[Member], read: Callable[[list[Member], Request], Found], request: Request
    ) -> Found:
        """Reads the highest complete step among loose files. A file called `last` is in every step, and is chosen."""
        steps = group_by_step(members, request)
        if len(steps) > 1 and not any(means(member.numbering.label, Meaning.LAST) for member in members):
            return self._read_highest({name: partial(read, own) for name, own in steps.items()}, request)
        return read([members, *steps.values()][-1], request)

    def _read_highest(self, steps: Mapping[str, Reading], request: Request) -> Found:
        names = list(steps)
        if len(names) == 1:
            found = steps[names[0]](request)
            notice(f"Reading {names[0]!r} in {self.folder}.")
            return found
        strict = replace(request, problems=None)
        skipped: dict[str, UnshardError] = {}
        for name, previous in reversed(list(zip(names, [None, *names], strict=False))):
            try:
                with held_notices() as notices:
                    found = steps[name](strict)
                require_coverage(found.parts)
                if previous is not None:
                    require_no_less(found.parts, steps[previous], strict)
            except (DamageError, NoModel) as error:
                skipped[name] = error
                continue
            for other, reason in skipped.items():
                notice(f"Skipping {other!r}, which is not complete: {reason.message}")
            notice(f"Reading {name!r}, the newest complete one of the {len(names)} checkpoints in {self.folder}.")
            self._mention_later_save(name, [other for other in names if other not in skipped])
            emit_notices(notices)
            return found
        raise DamageError(f"No checkpoint in {self.folder} is complete. {skipped[names[-1]].message}", path=self.folder)

    def _mention_later_save(self, read: str, names: list[str]) -> None:
        with tolerating_errors():
            children = self.folder.children()
            entries = self._read_entries((name, children[name]) for name in names if name in children)
            saves = in_order(entry for entry in entries if entry.name == read or (entry.stamp and entry.stamp.saved))
            if saves and saves[-1].name != read:
                notice(
                    f"{read!r} is the highest step, but {saves[-1].name!r} was saved later, as after a rollback. To "
                    "read that one, give its path, which unshard.latest returns."
                )


def _read_stamp(location: Location, stat: Stat) -> Stamp | None:
    candidates = folder_formats() if stat.is_folder else [format_of_file(location.open())]
    return next(filter(None, (one.read_stamp(location) for one in candidates if one and one.read_stamp)), None)
