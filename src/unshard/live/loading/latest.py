"""`latest`"""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Unpack

from unshard.api.listing import path_of
from unshard.api.source import Source
from unshard.discovery.found import Found
from unshard.discovery.order import Entry, in_order
from unshard.discovery.run import Run
from unshard.discovery.survey import State, Survey, Verdict, choose_latest, examine, judge
from unshard.errors import DamageError, StorageError
from unshard.messages import emit_notices, held_notices
from unshard.options import Options, PathLike, RunOptions
from unshard.storage import Location, Storage, files_closed

if TYPE_CHECKING:
    from unshard.live.ranks.team import Team

_ATTEMPTS = 8


@files_closed()
def latest(folder: PathLike, **options: Unpack[RunOptions]) -> str | None:
    """Finds the checkpoint to resume from, whichever tool wrote it. With a process group, all ranks must call it.

        if path := unshard.latest("run"):
            unshard.load(path, model, optimizer)

    Args:
        folder: The path or URL of the folder that holds a run's checkpoints.
        **options: `storage_options` for a URL; and `group`, `timeout` and `alone`.

    Returns:
        The path of the complete checkpoint that was saved last, which is the same on all ranks. None means that there
        is nothing to resume from.
    """
    checked = Options(RunOptions, options)

    def locate() -> Location:
        return Storage(checked.storage_options).locate(folder)

    if "torch" in sys.modules:
        from unshard.live.ranks.team import Team
        from unshard.live.saving import background

        background.join()  # which may yet commit a later one, and prune this one
        team = Team.assemble("latest", checked)
        job = _Job(team, folder, checked, team.step(locate))
        chosen, notices = _choose(job.location, job.entries, job.examine)
        notices = notices if team.rank == 0 else []
    else:
        location = locate()
        chosen, notices = _choose(location, lambda: in_order(*Survey.of(location)), partial(examine, location))
    emit_notices(notices)
    return path_of(folder, chosen) if chosen else None


def _choose(
    folder: Location, survey: Callable[[], list[Entry]], examined: Callable[[Entry, Entry | None], Verdict]
) -> tuple[Entry | None, list[str]]:
    """Another job may commit and prune meanwhile, so any doubtful answer stands only if the run has not changed."""
    entries = survey()
    for _ in range(_ATTEMPTS):
        chosen, failure = None, None
        with held_notices() as notices:
            try:
                chosen = choose_latest(folder, entries, examined)
            except (DamageError, StorageError) as error:
                failure = error
        if chosen and chosen == entries[-1]:
            return chosen, notices
        before, entries = entries, survey()
        if [(entry.name, entry.stamp) for entry in entries] == [(entry.name, entry.stamp) for entry in before]:
            if failure:
                raise failure
            return chosen, notices
    raise StorageError(f"{folder} keeps changing, so another job is saving there. End it, and try again.", path=folder)


class _Job:
    """A run as all ranks see it together, since each node may have a disk of its own. All get the same answers."""

    def __init__(self, team: "Team", folder: PathLike, options: Options, location: Location) -> None:
        from unshard.live.ranks.node_files import looks_for_its_machine

        self._team, self._folder, self._options, self.location = team, folder, options, location
        self._looks = looks_for_its_machine(team, location)
        self._has_one_view = team.reduce(lambda: self._looks, lambda looks: sum(looks) == 1)

    def entries(self) -> list[Entry]:
        entries = self._team.reduce(lambda: Survey.of(self.location) if self._looks else None, _pooled)
        Run(self.location).highest_sequence(entries)
        return entries

    def examine(self, entry: Entry, before: Entry | None) -> Verdict:
        verdict = self._team.broadcast(lambda: examine(self.location, entry, before))
        if verdict.state is State.COMPLETE or self._has_one_view or entry.problem:
            return verdict
        # Rank 0 may see only a part of it.
        seen = verdict.state is State.INCOMPLETE
        together = judge(entry, partial(self._find_together, entry))
        if together.state is State.INCOMPLETE:
            together = together._replace(is_unfinished=not entry.stamp and (verdict.is_unfinished or not seen))
        return self._team.broadcast(lambda: together)

    def _find_together(self, entry: Entry) -> Found:
        from unshard.live.ranks.node_files import find_together

        source = self._team.step(lambda: Source.of(path_of(self._folder, entry), self._options))
        with find_together(self._team, source) as found:
            return found


def _pooled(surveys: list[Survey | None]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for entry in (entry for survey in surveys if survey for entry in survey.entries):
        known = entries.setdefault(entry.name, entry)
        if (entry.sequence, bool(entry.stamp)) > (known.sequence, bool(known.stamp)):
            entries[entry.name] = entry
    return in_order(entries.values(), next((survey.pointed_at for survey in surveys if survey), None))
