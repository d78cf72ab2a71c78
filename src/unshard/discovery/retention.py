"""What `keep=` removes: the earlier checkpoints of one series, and what killed saves of that series left.

A checkpoint goes only where `keep` later ones have been seen, and all processes agree on what is later, so the last one
is never removed. It goes under a claim, so that one which has been saved anew in the meantime stays.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from unshard.discovery.numbering import is_called_last, numbering, possible_series_of, series_of
from unshard.discovery.order import Entry, in_order
from unshard.discovery.run import Run
from unshard.errors import AccessDenied
from unshard.formats.sharded.reader import MANIFEST
from unshard.formats.sharded.removal import claim_name, sweep
from unshard.messages import listed, notice
from unshard.storage import Location
from unshard.storage.base import CLAIMS
from unshard.storage.local.durable import PARTIAL
from unshard.storage.threads import at_once

_said: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Retention:
    """The policy of the save that is called `name`, and has recorded `step`."""

    run: Run
    name: str
    step: int | None
    keep: int
    sync: bool

    def may_be_in_series(self, name: str) -> bool:
        return series_of(self.name, self.step) in (series_of(name), possible_series_of(name))

    def make_room(self, entries: list[Entry], on_other_disks: Collection[str]) -> None:
        """Comes before the first shard is written. It removes what killed saves left, or did not get to remove."""

        def reclaim(entry: Entry) -> None:
            with suppress(AccessDenied):
                self._reclaim(entry)

        alike = [entry for entry in entries if _claimed(entry.name) not in (self.name, *on_other_disks)]
        at_once([e for e in alike if e.stat.is_folder and self.may_be_in_series(_claimed(e.name))], reclaim)
        saves = self._series(entries)
        if saves and saves[-1].order and saves[-1].order.keep and not on_other_disks:
            self._remove_oldest(saves, max(self.keep, saves[-1].order.keep), entries)

    def prune(self) -> None:
        """Comes after the commit."""
        entries = self.run.entries_for_save(self.name, self.may_be_in_series)
        saves = self._series(entries)
        self._remove_oldest(saves, self.keep, entries)
        family, names = numbering(self.name).family, {save.name for save in saves}
        if alike := [e.name for e in entries if _is_save(e) and e.name not in names and _resembles(e.name, family)]:
            self._say_once(
                f"keep= leaves {listed(alike, 3)}, since it is not sure that such a name differs from {self.name!r} "
                "only in the step. To have them pruned, use names such as 'step-100'.",
                "unsure",
            )
        if denied := [entry.name for entry in entries if entry.problem and self.may_be_in_series(entry.name)]:
            self._say_once(f"keep= leaves {listed(denied, 3)}, which cannot be read.", "denied")

    def _series(self, entries: list[Entry]) -> list[Entry]:
        series = series_of(self.name, self.step)
        return in_order(e for e in entries if _is_save(e) and series_of(e.name, e.recorded_step) == series)

    def _reclaim(self, entry: Entry) -> None:
        location = self.run.folder / _claimed(entry.name)
        is_sharded = location.name == entry.name
        claims = (location / MANIFEST if is_sharded else location).claims()
        if has_claims := claims.exist():
            claims.revoke_others(spare_living=True)
            claims.folder.remove_if_empty()
        if is_sharded and (has_claims or not entry.stamp):
            sweep(location, sync=False)
            if has_claims:
                location.remove_if_empty()

    def _remove_oldest(self, saves: list[Entry], keep: int, entries: list[Entry]) -> None:
        # A link called `last` is about to move on. Any other marks a step that somebody wants.
        aliases = self.run.aliases(entries) if saves[:-keep] else {}
        wanted = {name: link for link, name in aliases.items() if not is_called_last(link)}
        for save in saves[:-keep]:
            if save.name in wanted:
                self._say_once(f"keep= leaves {save.name!r}, since {wanted[save.name]!r} is a link to it.", "wanted")
            elif save.name != self.name:
                try:
                    self._remove(save)
                except AccessDenied as error:
                    self._say_once(f"keep= leaves {save.name!r}. {error.message}", "denied")

    def _remove(self, save: Entry) -> None:
        location: Location = self.run.folder / save.name
        if save.stat.is_folder and location.is_link():
            self._say_once(f"keep= leaves {save.name!r}, which is a link to a folder that others may need.", "link")
            return
        # The manifest goes first, so that what a kill leaves is not taken for a checkpoint.
        claims = (location / MANIFEST if save.stat.is_folder else location).claims()
        claim = claims.take(claim_name(int.from_bytes(os.urandom(8)), 0), sync=False)
        try:
            is_alone = claims.stands(claim.name) and claims.revoke_others(sparing=claim.name, spare_living=True)
            if is_alone and self.run.entry(save.name, save.stat).stamp == save.stamp:
                claim.remove(sync=self.sync)
        finally:
            claim.release()
        if save.stat.is_folder:
            sweep(location, sync=False)
            location.remove_if_empty()

    def _say_once(self, message: str, topic: str) -> None:
        key = f"{self.run.key}/{numbering(self.name).family}", topic
        if key not in _said:
            _said.add(key)
            notice(message)


def _is_save(entry: Entry) -> bool:
    return bool(entry.stamp and entry.stamp.saved)


def _resembles(name: str, family: str) -> bool:
    return numbering(name).family == family


def _claimed(name: str) -> str:
    """Returns the name of the file whose claims a folder holds, and any other name as it is."""
    return name[1 : -len(CLAIMS + PARTIAL)] if name.endswith(CLAIMS + PARTIAL) else name
