"""Removes what `retention` does not keep of one series, and what killed saves of that series have left.

All processes agree on what is later, and the last save is never removed. A checkpoint goes under a claim, so that one
which has been saved anew in the meantime stays, and so that what a kill leaves can be told from a copy in progress.
"""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from unshard.catalog import Catalog, Tensor
from unshard.engine import Budget, Reader
from unshard.errors import AccessDenied, UnshardError
from unshard.formats.base import Request
from unshard.formats.files import read_file
from unshard.formats.sharded import reader as sharded
from unshard.formats.sharded.removal import claim_name, sweep
from unshard.messages import held_notices, listed, notice
from unshard.runs.entries import Entry
from unshard.runs.names import read_name
from unshard.runs.order import in_order
from unshard.runs.retention import Keep, retained, supersedes
from unshard.runs.run import Run
from unshard.storage import Location
from unshard.storage.base import CLAIMS, Claim, Claims
from unshard.storage.local.durable import PARTIAL
from unshard.storage.threads import at_once

_said: set[tuple[str, str]] = set()


@dataclass(eq=False)
class Pruner:
    """Applies the `keep=` policy of one save to its run."""

    run: Run
    new_save: Entry  # that save, as it will be
    keep: Keep
    sync: bool
    has_one_disk: bool  # all ranks write to the same one
    _opening: dict[Entry, bool] = field(default_factory=dict)  # the cache of `_opens`

    def make_room(self, entries: list[Entry], on_other_disks: Collection[str]) -> None:
        """Removes what killed saves left, or did not get to remove. It comes before the first shard is written."""

        def reclaim(entry: Entry) -> None:
            with suppress(AccessDenied):
                self._reclaim(entry)

        folders = [
            e for e in entries if e.stat.is_folder and _claimed(e.name) not in (self.new_save.name, *on_other_disks)
        ]
        at_once([entry for entry in folders if is_named_alike(_claimed(entry.name), self.new_save.name)], reclaim)
        saves = self._series(entries)
        if saves and saves[-1].order and saves[-1].order.keep and not on_other_disks:
            keep = replace(self.keep, last=max(self.keep.last, saves[-1].order.keep))
            self._remove_all([save for save in self._replaced(saves, keep) if supersedes(self.new_save, save)], entries)

    def prune(self) -> None:
        """Removes what the save has replaced. It comes after the commit."""
        entries = self.run.entries_for_save(self.new_save.name, lambda name: is_named_alike(name, self.new_save.name))
        saves = self._series(entries)
        self._remove_all(self._replaced(saves, self.keep), entries)
        self._mention_what_stays(entries, saves)

    def _series(self, entries: list[Entry]) -> list[Entry]:
        """Returns the saves whose names surely differ from this save's only in the step, oldest first."""

        def is_sure(save: Entry) -> bool:
            return save.is_save and save.reading.proves_series(save.recorded_step)

        return in_order(
            e for e in entries if is_sure(self.new_save) and is_sure(e) and is_named_alike(e.name, self.new_save.name)
        )

    def _replaced(self, saves: list[Entry], keep: Keep) -> list[Entry]:
        """Returns the saves that `keep` does not retain."""
        scores = {save.name: score for save in saves if keep.by and (score := self._score(save, keep.by)) is not None}
        return [
            save for save, stays in zip(saves, retained(saves, keep, scores, self._opens), strict=True) if not stays
        ]

    def _read(self, save: Entry) -> Catalog:
        """Reads a save's metadata as `load` would. Files that may be on the disks of other nodes are not missed."""
        location = (self.run.folder / save.name).afresh()
        with held_notices():
            if save.stat.is_folder:
                return sharded.read(location, Request(problems=None if self.has_one_disk else []))[0]
            return read_file(location).catalog()

    def _opens(self, save: Entry) -> bool:
        """Says whether a save's metadata can be read."""
        if save not in self._opening:
            self._opening[save] = False
            with suppress(UnshardError):
                self._opening[save] = bool(self._read(save))
        return self._opening[save]

    def _score(self, save: Entry, key: str) -> float | None:
        """Returns the value of `key` in a save's `extra`: NaN if it has no such number, and None if that is unknown."""
        if save.order and save.order.score and save.order.score[0] == key:
            return math.nan if save.order.score[1] is None else save.order.score[1]
        try:
            value: Any = self._read(save).extra.get(key)
            if isinstance(value, Tensor) and value.box.size == 1:
                value = Reader(Budget.of()).read_whole(key, value).item()
        except UnshardError:
            return None
        with suppress(TypeError, ValueError):
            return float(value)
        return math.nan

    def _reclaim(self, entry: Entry) -> None:
        """Removes what a killed save has left. Shards without a claim stay, since their manifest may be on its way."""
        location = self.run.folder / _claimed(entry.name)
        is_sharded = location.name == entry.name
        claims = (location / sharded.MANIFEST if is_sharded else location).claims()
        if not claims.exist() or ((names := claims.names()) and all(map(claims.is_alive, names))):
            return
        with _claiming(claims) as claim:
            claims.revoke_others(sparing=claim.name, spare_living=True)
            if is_sharded:
                sweep(location, sync=False)
        if is_sharded:
            location.remove_if_empty()

    def _remove_all(self, saves: list[Entry], entries: list[Entry]) -> None:
        """Removes these saves, except this one itself and those that a link such as `best` points to."""
        # A link called `last` is about to move on. Any other marks a step that somebody wants.
        aliases = self.run.aliases({entry.name for entry in entries}) if saves else {}
        wanted = {name: link for link, name in aliases.items() if not read_name(link).is_called_last}
        for save in saves:
            if save.name in wanted:
                self._say_once(f"keep= leaves {save.name!r}, since {wanted[save.name]!r} is a link to it.", "wanted")
            elif save.name != self.new_save.name:
                try:
                    self._remove(save)
                except AccessDenied as error:
                    self._say_once(f"keep= leaves {save.name!r}. {error.message}", "denied")

    def _remove(self, save: Entry) -> None:
        """Removes one save under a claim, unless it is a link to a folder, is in use or was saved anew."""
        location: Location = self.run.folder / save.name
        if save.stat.is_folder and location.is_link():
            self._say_once(f"keep= leaves {save.name!r}, which is a link to a folder that others may need.", "link")
            return
        # The manifest goes first, so that what a kill leaves is not taken for a checkpoint.
        claims = (location / sharded.MANIFEST if save.stat.is_folder else location).claims()
        with _claiming(claims) as claim:
            is_alone = claims.stands(claim.name) and claims.revoke_others(sparing=claim.name, spare_living=True)
            if is_alone and self.run.entry(save.name, save.stat).save_record == save.save_record:
                location.close_files()
                claim.remove(sync=self.sync)
                if save.stat.is_folder:
                    sweep(location, sync=False)
        if save.stat.is_folder:
            location.remove_if_empty()

    def _mention_what_stays(self, entries: list[Entry], saves: list[Entry]) -> None:
        """Gives a notice for checkpoints that the user may expect `keep=` to remove, and that it leaves."""
        new, in_series = self.new_save, {self.new_save.name, *(save.name for save in saves)}
        alike = [e.name for e in entries if e.is_save and e.reading.family == new.reading.family]
        if unsure := [name for name in alike if name not in in_series]:
            self._say_once(
                f"keep= leaves {listed(unsure, 3)}, since it is not sure that such a name differs from {new.name!r} "
                "only in the step. To have them pruned, use names such as 'step-100'.",
                "unsure",
            )
        if foreign := [save.name for save in saves[:-1] if not supersedes(saves[-1], save)]:
            self._say_once(
                f"keep= leaves {listed(foreign, 3)}: {saves[-1].name!r} is of another model, or of a lower step and "
                "no rollback from them.",
                "foreign",
            )
        if denied := [entry.name for entry in entries if entry.problem and is_named_alike(entry.name, new.name)]:
            self._say_once(f"keep= leaves {listed(denied, 3)}, which cannot be read.", "denied")

    def _say_once(self, message: str, topic: str) -> None:
        """Gives a notice, once in this process for each topic and series."""
        key = f"{self.run.key}/{self.new_save.reading.family}", topic
        if key not in _said:
            _said.add(key)
            notice(message)


def is_named_alike(name: str, other: str) -> bool:
    """Says whether two names differ at most in what may be their step."""
    return read_name(name).series == read_name(other).series


@contextmanager
def _claiming(claims: Claims) -> Iterator[Claim]:
    """Holds a new claim for the block. It is released at the end, and abandoned if the block fails."""
    claim = claims.take(claim_name(int.from_bytes(os.urandom(8)), 0), sync=False)
    try:
        yield claim
    except BaseException:
        claim.abandon()
        raise
    claim.release()


def _claimed(name: str) -> str:
    """Returns the name of the file whose claims a folder holds, and any other name as it is."""
    return name[1 : -len(CLAIMS + PARTIAL)] if name.endswith(CLAIMS + PARTIAL) else name
