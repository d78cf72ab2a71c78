"""What lets a save share its run with other jobs, and with what killed jobs left.

1. Before it writes, a save claims its manifest or its one file, and revokes all other claims on that. Where nodes have
   disks of their own, the lowest rank on each does so.
2. It then reads the run, and takes a sequence number above all that it finds.
3. With `keep`, it revokes the claims in its series, but for those whose process is known to be running.
4. It commits through its claim, which fails if that has been revoked.

Shards are removed only when their generation has neither a claim nor the manifest. So a save that returns is loadable,
and nobody waits for a job that may be dead. docs/sharded-format.md has more.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from unshard.errors import StorageError
from unshard.formats.base import Order, SaveRecord
from unshard.formats.sharded.reader import MANIFEST
from unshard.formats.sharded.removal import claim_name, parse_claim, sweep
from unshard.live.ranks.team import Team
from unshard.output.destination import Destination
from unshard.runs.entries import Entry
from unshard.runs.lineage import Descent, descend
from unshard.runs.pruning import Pruner, is_named_alike
from unshard.runs.retention import Keep
from unshard.runs.run import Run
from unshard.storage import Stat
from unshard.storage.base import Claim, busy

T = TypeVar("T")


class _Seen(NamedTuple):
    """What the run holds on one disk."""

    sequence: int  # the highest
    step: int | None  # the highest among the checkpoints that have no sequence number
    committed: set[str]  # the names of this checkpoint and those in its series, if they have a save record


class Placing(NamedTuple):
    """What the caller says about a save's place in its run."""

    keep: Keep | None
    score: tuple[str, float | None] | None
    descents: dict[str, Descent]  # the model's, which the save brings up to date


def may_replace(destination: Destination, placing: Placing) -> bool:
    """Says whether the save may replace a checkpoint of its own job, which went back and has reached it again.

    That is only so with `keep`.
    """
    location = destination.location.afresh()
    run = Run(location.parent)
    descent = placing.descents.get(run.key)
    if destination.overwrite or not (placing.keep and descent and (stat := location.stat())):
        return False
    entry = run.entry(location.name, stat)
    return entry.lineage == descent.lineage and descent.is_before(entry.name, entry.recorded_step)


class Reservation:
    """A save's claim, and its place in the run. On the ranks that commit nothing, it holds no claim."""

    order: Order

    def __init__(self, destination: Destination, placing: Placing) -> None:
        self.claim: Claim | None = None
        self.has_one_disk = True
        self.may_be_copy = False  # any shards in the folder are not known to be a killed save's
        self.destination, self._placing = destination, placing
        location = destination.location
        self._claims = (location / MANIFEST if destination.is_folder else location).claims()
        self._run = Run(location.parent)
        self._pruner: Pruner | None = None
        self._entries: list[Entry] = []

    def begin_alone(self, step: int | None) -> None:
        """Claims a single file, which one rank writes, and takes its place in the run."""
        self._take(claim_name(int.from_bytes(os.urandom(8)), 0))
        self._take_place_in_run([self._look()], 0, step, self._descend(step))

    def begin_together(self, team: Team, generation: int, step: int | None) -> None:
        """Claims a sharded folder on each disk, and takes its place in the run.

        All ranks call it. `step` is rank 0's. On a shared disk, the other ranks look up one name each.
        """
        own_claim = claim_name(generation, team.rank)

        def lead() -> tuple[str, int | None, str, bool]:
            self._take(own_claim)
            return self._claims.file.path, step, self._descend(step), self.destination.overwrite

        def follow() -> None:
            in_same_store = self._claims.file.is_remote and self._claims.file.path == path
            if team.rank and not in_same_store and not self._claims.stands(claim_name(generation, 0)):
                self._take(own_claim)

        def look() -> _Seen | None:
            if self.claim and team.rank:
                holders = (parse_claim(name) for name in self._claims.names())
                if any(number == str(generation) and int(rank) < team.rank for number, rank in holders):
                    self.release()
            return self._look() if self.claim else None

        def share(seen_by_rank: list[_Seen | None]) -> list[tuple[list[_Seen], int]]:
            disks = [seen for seen in seen_by_rank if seen]
            places = iter(range(len(disks)))
            return [(disks, next(places)) if seen else ([], 0) for seen in seen_by_rank]

        path, step, lineage, overwrite = team.broadcast(lead)
        self.destination = replace(self.destination, overwrite=overwrite)
        team.run(follow)
        disks, index = team.exchange(look, share)
        team.run(lambda: self._take_place_in_run(disks, index, step, lineage) if disks else None)

    def guarded(self, work: Callable[[], T]) -> T:
        """Runs `work`, and names the true cause if it fails because the claim has been revoked."""
        try:
            return work()
        except StorageError:
            if self.claim:
                self.claim.require_standing()
            raise

    def release(self) -> None:
        """Withdraws this rank's claim, if it has one."""
        claim, self.claim = self.claim, None
        if claim:
            claim.release()

    def abandon(self) -> None:
        """Gives up, but leaves the claim, which shows the next save that the shards beside it are a failed save's."""
        claim, self.claim = self.claim, None
        if claim:
            claim.abandon()

    def prune(self) -> None:
        """Removes the checkpoints that `keep` no longer wants."""
        if self._pruner:
            self._pruner.prune()

    def _descend(self, step: int | None) -> str:
        """Records this save as the model's latest in the run, and returns its lineage."""
        descents, key = self._placing.descents, self._run.key
        descents[key] = descend(descents.get(key), self.destination.location.name, step)
        return descents[key].lineage

    def _take(self, name: str) -> None:
        self.claim = self._claims.take(name, sync=self.destination.sync)

    def _finds_earlier_claim(self) -> bool:
        """Says whether another save has left a claim on the destination."""
        assert self.claim is not None
        return any(parse_claim(name)[0] != parse_claim(self.claim.name)[0] for name in self._claims.names())

    def _look(self) -> _Seen:
        """Revokes other claims on the destination, checks that it is still free, and reads the run on this disk."""
        assert self.claim is not None
        destination, name = self.destination, self.destination.location.name
        self.claim.require_standing()
        self.may_be_copy = not destination.overwrite and not self._finds_earlier_claim()
        # The lowest rank on a disk leaves the others of its job to withdraw their claims, or does it for them.
        if not self._claims.revoke_others(sparing=self.claim.name, spare_living=False):
            raise busy(destination.location)
        if destination.is_folder and destination.overwrite:
            destination.location.finish_overwrite(sync=destination.sync)
        replace(destination, location=destination.location.afresh()).require_free()

        def in_series(other: str) -> bool:
            return self._placing.keep is not None and is_named_alike(other, name)

        self._entries = self._run.entries_for_save(name, in_series)
        others = (entry for entry in self._entries if entry.name != name and not entry.name.startswith("."))
        steps = (
            entry.step for entry in others if not entry.save_record or (entry.save_record.saved and not entry.order)
        )
        return _Seen(
            self._run.highest_sequence(self._entries),
            max((step for step in steps if step is not None), default=None),
            {
                entry.name
                for entry in self._entries
                if entry.save_record and (entry.name == name or in_series(entry.name))
            },
        )

    def _take_place_in_run(self, disks: list[_Seen], index: int, step: int | None, lineage: str) -> None:
        """Sets the save's `order` from what all disks hold, and clears away what killed saves left on this one."""
        destination, keep = self.destination, self._placing.keep
        sequence = max(disk.sequence for disk in disks) + 1
        after_step = max((disk.step for disk in disks if disk.step is not None), default=None)
        self.order = Order(sequence, after_step, keep.last if keep else None, lineage, self._placing.score)
        self.has_one_disk = len(disks) == 1
        # A job that was killed between the commits on two disks has left a checkpoint that needs the shards of both.
        elsewhere = {name for disk in (*disks[:index], *disks[index + 1 :]) for name in disk.committed}
        location = destination.location
        if destination.is_folder and location.name not in elsewhere and not self.may_be_copy:
            sweep(location, sync=False)
        if keep:
            entry = Entry(location.name, Stat(destination.is_folder, 0, 0), SaveRecord(True, None, step, self.order))
            self._pruner = Pruner(self._run, entry, keep, destination.sync, self.has_one_disk)
            self._pruner.make_room(self._entries, elsewhere)
