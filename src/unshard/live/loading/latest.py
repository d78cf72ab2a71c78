"""`latest`: the checkpoint of a run to resume from, as all ranks see it together."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Unpack

from unshard.api.listing import path_of
from unshard.api.source import Source
from unshard.discovery.discover import examiner_of, survey_of
from unshard.discovery.examiner import judge
from unshard.discovery.found import FoundCheckpoint
from unshard.discovery.survey import Survey
from unshard.errors import UnsupportedError
from unshard.messages import emit_notices, held_notices
from unshard.options import Options, PathLike, RunOptions
from unshard.runs.choice import Examiner, State, Verdict, choose_latest, retry_until_stable
from unshard.runs.entries import Entry
from unshard.runs.run import Run
from unshard.storage import Location, Storage, files_closed

if TYPE_CHECKING:
    from unshard.live.ranks.team import Team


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
        job = _Job(team, folder, checked, team.run(locate))
        with held_notices() as notices:
            name = _choose(job.location, job.survey, job)
        emit_notices(notices if team.rank == 0 else [])
    else:
        location = locate()
        name = _choose(location, lambda: survey_of(location.afresh()), examiner_of(location))
    return None if name is None else path_of(folder, name)


def _choose(folder: Location, survey: Callable[[], Survey], examiner: Examiner) -> str | None:
    """Returns the latest checkpoint's path within the folder."""
    whole: set[str] = set()  # the entries that a path of their own stands for

    def candidates() -> list[Entry]:
        contents = survey()
        whole.update(entry.name for entry in contents.entries if not entry.files)
        return contents.candidates()

    def choose(entries: list[Entry]) -> tuple[str | None, bool]:
        if (chosen := choose_latest(folder, entries, examiner)) is None:
            return None, False
        entry, verdict = chosen
        name = entry.name or verdict.inner
        return name if name.partition("/")[0] in whole else "", entry is entries[-1]

    return retry_until_stable(folder, candidates, choose)


class _Job:
    """A run as all ranks see it together, since each node may have a disk of its own. All get the same answers."""

    def __init__(self, team: "Team", folder: PathLike, options: Options, location: Location) -> None:
        from unshard.live.ranks.node_files import looks_for_its_machine

        self._team, self._folder, self._options, self.location = team, folder, options, location
        self._looks = looks_for_its_machine(team, location)
        self._has_one_view = team.reduce(lambda: self._looks, lambda looks: sum(looks) == 1)

    def survey(self) -> Survey:
        """Lists the run on each machine, and returns the merged listing."""
        contents = self._team.reduce(lambda: survey_of(self.location.afresh()) if self._looks else None, _pooled)
        Run(self.location).highest_sequence(contents.entries)
        return contents

    def is_copy(self, entry: Entry, original: Entry) -> bool:
        return self._team.broadcast(lambda: examiner_of(self.location).is_copy(entry, original))

    def examine(self, entry: Entry, before: Entry | None) -> Verdict:
        """Judges whether a checkpoint is complete: on rank 0, and if that is not enough, with all nodes' files."""
        verdict = self._team.broadcast(lambda: examiner_of(self.location).examine(entry, before))
        if verdict.state is State.COMPLETE or self._has_one_view or entry.problem:
            return verdict
        if not self._team.reduce(lambda: self._looks and self.location.afresh().stat() is not None, any):
            return verdict
        # Rank 0 may see only some of its files.
        seen = verdict.state is State.INCOMPLETE
        together = judge(self.location, entry, partial(self._find_together, entry))
        if together.state is not State.COMPLETE and isinstance(verdict.problem, UnsupportedError):
            together = verdict  # a file in a foreign format reads as damage, and must not be skipped for that
        elif together.state is State.INCOMPLETE:
            is_killed_save = not entry.save_record and (verdict.is_killed_save or not seen)
            together = together._replace(is_killed_save=is_killed_save, is_ours=verdict.is_ours)
        elif together.state is State.OTHER:
            together = verdict
        return self._team.broadcast(lambda: together)

    def _find_together(self, entry: Entry) -> FoundCheckpoint:
        from unshard.live.ranks.node_files import find_together

        source = self._team.run(
            lambda: Source.of(path_of(self._folder, "" if entry.files else entry.name), self._options)
        )
        with find_together(self._team, source) as find:
            return find(replace(source, wants_step=True))


def _pooled(surveys: list[Survey | None]) -> Survey:
    """Merges the machines' surveys. Where they differ on an entry, the later save wins."""
    entries: dict[str, Entry] = {}
    for entry in (entry for survey in surveys if survey for entry in survey.entries):
        known = entries.setdefault(entry.name, entry)
        if (entry.sequence, bool(entry.save_record)) > (known.sequence, bool(known.save_record)):
            entries[entry.name] = entry
    seen = [survey for survey in surveys if survey]
    return Survey(list(entries.values()), any(survey.is_run for survey in seen), seen[0].pointed_at)
