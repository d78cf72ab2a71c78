"""Weights that lie beside a run's steps without a step of their own, as a trainer's final ones or a base model's do."""

from unshard.discovery.examiner import FolderExaminer
from unshard.discovery.families import is_called_model
from unshard.errors import AmbiguityError
from unshard.formats.base import Request
from unshard.runs.choice import State
from unshard.runs.entries import Entry
from unshard.storage import Location


def own_model(entries: list[Entry]) -> Entry | None:
    """Returns the entry that `from_pretrained` would read in the run's folder itself, or None."""
    return next((e for e in entries if not e.counts and not e.stat.is_folder and is_called_model(e.name)), None)


def require_accounted_for(entries: list[Entry], chosen: Entry, examiner: FolderExaminer, request: Request) -> None:
    """Refuses a run whose final weights are those of none of its steps, and so may be newer than all."""
    steps = [entry for entry in reversed(entries) if entry.counts]
    base = own_model(entries)
    for entry in entries if chosen.counts else ():
        if entry.counts or not (entry.files or not entry.name or entry.reading.is_called_last or entry is base):
            continue
        verdict = examiner.examine(entry, None)
        is_export = verdict.is_conversion and (entry.name or chosen.is_save)
        is_older = entry.is_save and entry.sequence <= chosen.sequence
        has_known_age = is_older or is_export or verdict.step_of(entry) is not None or verdict.epoch is not None
        if (
            verdict.state is State.COMPLETE
            and not has_known_age
            and not any(examiner.is_copy(entry, step) for step in steps)
        ):
            request.refuse(_which(examiner.folder, entry, chosen))


def _which(folder: Location, final: Entry, chosen: Entry) -> AmbiguityError:
    """Returns the error that asks the user to choose between the final weights and the latest step."""
    what, way = "its own files", "move the steps out of the folder to read those"
    if final.name:
        what, way = repr(final.name), f"{folder / final.name} for those"
    if len(final.files) > 1 and final.reading.places:
        way = "name all of those files as sources"
    return AmbiguityError(
        f"{folder} is a run whose latest checkpoint is {chosen.name!r}. The weights in {what} are those of none of its "
        f"steps, and may be newer. Give {folder / chosen.name} for that step, or {way}.",
        path=folder,
    )
