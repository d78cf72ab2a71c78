"""`checkpoints`: what a run's folder holds, from metadata alone."""

from contextlib import suppress
from typing import Unpack

from unshard.discovery.folders import MOST_DEPTH
from unshard.discovery.numbering import numbering, step_in_name
from unshard.discovery.order import Entry, in_order
from unshard.discovery.survey import State, Survey, examine, location_of, with_previous
from unshard.errors import AccessDenied, AmbiguityError, UsageError, reworded
from unshard.messages import counted, listed, notice
from unshard.options import Options, PathLike, StorageOptions, flag
from unshard.results import RunCheckpoint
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
    """Lists the incomplete ones too."""
    location = storage.locate(folder)
    if must_exist and location.stat() is None:
        raise absent(location)
    found = []
    for entry, before in with_previous(in_order(*Survey.of(location))):
        verdict = examine(location, entry, before)
        if verdict.state is State.OTHER:
            continue
        if verdict.problem:
            notice(f"{entry.name or str(location)!r} cannot be loaded: {verdict.problem.message}")
        info, size = verdict.info, _size(location_of(location, entry), entry.stat, MOST_DEPTH)
        found.append(
            RunCheckpoint(
                path_of(folder, entry),
                verdict.step_of(entry),
                info.format if info else None,
                info.world_size if info else None,
                size,
                verdict.state is State.COMPLETE,
            )
        )
    return found


def last_checkpoints(run: Location, count: int) -> list[Location]:
    """Returns the complete ones that were saved last, oldest first. They are of one series, and of different steps."""
    if run.stat() is None:
        raise absent(run)
    chosen: dict[str, int | None] = {}
    passed_over = []
    for entry, before in reversed(list(with_previous(in_order(*Survey.of(run))))):
        if len(chosen) == count:
            break
        verdict = examine(run, entry, before)
        if verdict.problem and verdict.state is State.UNREADABLE:
            raise reworded(verdict.problem, f"{entry.name!r} may be one of the last. {verdict.problem.message}")
        if verdict.problem and verdict.state is State.INCOMPLETE:
            notice(f"Skipping {entry.name!r}, which is not complete: {verdict.problem.message}")
        if verdict.state is not State.COMPLETE:
            continue
        step = verdict.step_of(entry)
        twin = next((name for name, own in chosen.items() if step is not None and own == step), None)
        is_named_for_step = step_in_name(entry.name) is not None
        # A `last` without a step may be a copy, and an export or an earlier mean is no step of the run.
        is_save = not verdict.is_conversion and (step is not None or entry.order is not None)
        if not entry.name or not (is_named_for_step or is_save):
            passed_over.append(entry.name or str(run))
        elif twin is None or (is_named_for_step and step_in_name(twin) is not None):
            chosen[entry.name] = step
        else:
            passed_over.append(entry.name)
    names = list(reversed(chosen))
    if len({numbering(name).family for name in names if step_in_name(name) is not None}) > 1:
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
        notice(f"Not counted, since they are copies or have no step of their own: {listed(passed_over)}.")
    notice(f"Averaging {listed(names, 20)} in {run}.")
    return [run / name for name in names]


def path_of(folder: PathLike, entry: Entry) -> str:
    """Starts as the user gave it, since a URL may need its login."""
    return f"{str(folder).rstrip('/')}/{entry.name}" if entry.name else str(folder)


def _size(location: Location, stat: Stat, depth: int) -> int:
    if not stat.is_folder:
        return stat.size
    with suppress(AccessDenied):
        children = location.children() if depth else {}
        return sum(_size(location / name, child, depth - 1) for name, child in children.items())
    return 0
