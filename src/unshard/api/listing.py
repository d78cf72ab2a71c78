"""`checkpoints`: what a run's folder holds, from metadata alone."""

from contextlib import suppress
from typing import Unpack

from unshard.discovery.discover import examiner_of, survey_of
from unshard.discovery.folders import MOST_DEPTH
from unshard.discovery.survey import ITSELF
from unshard.errors import AccessDenied, AmbiguityError, UsageError, reworded
from unshard.messages import counted, listed, notice
from unshard.options import Options, PathLike, StorageOptions, flag
from unshard.results import RunCheckpoint
from unshard.runs.choice import State, Verdict, retry_until_stable, with_previous
from unshard.runs.entries import Entry
from unshard.storage import Location, Stat, Storage, files_closed
from unshard.storage.base import absent


@files_closed()
def checkpoints(folder: PathLike, **options: Unpack[StorageOptions]) -> list[RunCheckpoint]:
    """Lists the complete checkpoints of a run, whichever tool wrote them. It reads only metadata.

        for checkpoint in unshard.checkpoints("run"):
            print(checkpoint.step, checkpoint.path)

    Args:
        folder: The path or URL of the folder that holds a run's checkpoints.
        **options: `storage_options` for a URL.

    Returns:
        The checkpoints, oldest first. The list is empty where the folder does not exist.
    """
    storage = Storage(Options(StorageOptions, options).storage_options)
    return [checkpoint for checkpoint in list_checkpoints(folder, storage) if checkpoint.complete]


def list_checkpoints(folder: PathLike, storage: Storage, *, must_exist: bool = False) -> list[RunCheckpoint]:
    """Lists a run's checkpoints, the incomplete ones too."""
    run = storage.locate(folder)
    if must_exist and run.stat() is None:
        raise absent(run)
    examined, listing = examine_all(run), []
    if not any(entry.counts for entry, _ in examined) and (inner := run_within(run)):
        run, folder, examined = run / inner, path_of(folder, inner), examine_all(run / inner)
    last = next((entry for entry, verdict in reversed(examined) if verdict.state is State.COMPLETE), None)
    for entry, verdict in examined:
        if verdict.problem:
            notice(f"{entry.name or str(run)!r} cannot be loaded: {verdict.problem.message}")
        # No path stands for several loose files, but for the folder's while they are the latest.
        path, info = path_of(folder, "" if entry.files and entry is last else entry.name), verdict.info
        listing.append(
            RunCheckpoint(
                path,
                verdict.step_of(entry),
                info.format if info else None,
                info.world_size if info else None,
                _size((run / entry.name if entry.name else run).afresh(), entry.stat, MOST_DEPTH),
                verdict.state is State.COMPLETE,
            )
        )
    return listing


def examine_all(run: Location) -> list[tuple[Entry, Verdict]]:
    """Returns a run's checkpoints, oldest first, each with what its metadata shows."""
    examiner = examiner_of(run)

    def examine(entries: list[Entry]) -> tuple[list[tuple[Entry, Verdict]], bool]:
        verdicts = [(entry, examiner.examine(entry, before)) for entry, before in with_previous(entries)]
        is_sure = not any(verdict.problem or (entry.save_record and not verdict.info) for entry, verdict in verdicts)
        return [(entry, verdict) for entry, verdict in verdicts if verdict.state is not State.OTHER], is_sure

    return retry_until_stable(run, lambda: survey_of(run.afresh()).in_order(), examine)


def last_checkpoints(run: Location, count: int) -> tuple[Location, list[Entry]]:
    """Returns the run, and its last complete checkpoints, oldest first: of one series and of different steps."""
    if run.stat() is None:
        raise absent(run)
    run = run / inner if (inner := run_within(run)) else run
    examiner, passed_over = examiner_of(run), []
    chosen: dict[Entry, int | None] = {}
    for entry, before in reversed(list(with_previous(survey_of(run.afresh()).in_order()))):
        if len(chosen) == count:
            break
        verdict = examiner.examine(entry, before)
        if verdict.problem and verdict.state is State.UNREADABLE:
            raise reworded(verdict.problem, f"{entry.name!r} may be one of the last. {verdict.problem.message}")
        if verdict.problem and verdict.state is State.INCOMPLETE:
            notice(f"Skipping {entry.name!r}, which is not complete: {verdict.problem.message}")
        if verdict.state is not State.COMPLETE:
            continue
        step = verdict.step_of(entry)
        twin = next(
            (later_entry for later_entry, other_step in chosen.items() if step is not None and other_step == step), None
        )
        # A `last` without a step may be a copy, and an export or an earlier mean is no step of the run.
        is_save = not verdict.is_conversion and (step is not None or entry.order is not None)
        is_abandoned = entry.is_save and any(() < later.counts < entry.counts for later in chosen)
        if (
            not is_abandoned
            and entry.name
            and (entry.counts or is_save)
            and (twin is None or (entry.counts and twin.counts))
        ):
            chosen[entry] = step
        else:
            passed_over.append(entry.name or str(run))
    names = [entry.name for entry in reversed(chosen)]
    if len({entry.reading.family for entry in chosen if entry.counts}) > 1:
        raise AmbiguityError(
            f"{run} holds several series: {listed(names, 8)}. Name the checkpoints to average.", path=run
        )
    if len(names) < count:
        raise UsageError(
            f"{flag('last')} asks for {counted(count, 'checkpoint')}, and {run} holds {len(names)} complete steps"
            f"{': ' if names else ''}{listed(names, 8)}.",
            path=run,
        )
    if passed_over:
        notice(f"Not counted, since they are copies, were rolled back, or have no step: {listed(passed_over)}.")
    notice(f"Averaging {listed(names, 20)} in {run}.")
    return run, list(reversed(chosen))


def run_within(folder: Location) -> str:
    """Returns the path from a folder to the one run in it, such as `checkpoints`, or "" for a run's own folder."""
    if not folder.is_folder() or survey_of(folder.afresh()).is_run:
        return ""
    return examiner_of(folder).examine(ITSELF, None).inner_run


def path_of(folder: PathLike, name: str) -> str:
    """Returns the path of an entry. It starts as the user gave it, since a URL may need its login."""
    return f"{str(folder).rstrip('/')}/{name}" if name else str(folder)


def _size(location: Location, stat: Stat, depth: int) -> int:
    """Returns the bytes of a file, or of the files in a folder down to `depth`. An unreadable folder counts as 0."""
    if not stat.is_folder:
        return stat.size
    with suppress(AccessDenied):
        children = location.children() if depth else {}
        return sum(_size(location / name, child, depth - 1) for name, child in children.items())
    return 0
