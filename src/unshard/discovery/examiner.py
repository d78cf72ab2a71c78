"""Examines the entries of a run by reading their metadata just as `load` would, so that a complete one opens."""

from collections.abc import Callable
from dataclasses import dataclass

from unshard.containers.entries import has_parameters
from unshard.discovery.families import SeveralModels
from unshard.discovery.folders import holds_unknown_data, is_named_for_step, is_named_like_weights, may_hold_checkpoint
from unshard.discovery.found import FoundCheckpoint, require_coverage, require_no_less
from unshard.discovery.loose import NoModel
from unshard.discovery.samples import has_weights_of
from unshard.discovery.steps import find_epoch
from unshard.errors import (
    Changed,
    DamageError,
    Foreign,
    StorageError,
    Unexpected,
    UnshardError,
    UnsupportedError,
    UsageError,
    tolerating_errors,
)
from unshard.formats.sharded.reader import SHARD_FILE, STATE_FOLDER
from unshard.messages import held_notices
from unshard.runs.choice import State, Verdict
from unshard.runs.entries import Entry
from unshard.runs.run import is_named_like_checkpoint
from unshard.storage import Location
from unshard.storage.local.durable import PARTIAL


@dataclass(frozen=True)
class FolderExaminer:
    """The `Examiner` for the entries of a run's folder."""

    folder: Location
    read_entry: Callable[[Location, Entry], FoundCheckpoint]

    def read(self, entry: Entry) -> FoundCheckpoint:
        """Reads an entry's metadata afresh, without giving notices."""
        with held_notices():
            return self.read_entry(self.folder.afresh(), entry)

    def examine(self, entry: Entry, before: Entry | None) -> Verdict:
        """Says whether an entry is a complete checkpoint. The entry `before` it may show that it lacks a file."""
        if isinstance(entry.problem, Unexpected):
            raise entry.problem
        if entry.problem:
            state = State.UNREADABLE if is_named_like_checkpoint(entry.name) else State.OTHER
            return Verdict(state, problem=entry.problem)
        location = (self.folder / entry.name if entry.name else self.folder).afresh()
        is_foreign_folder = entry.stat.is_folder and not entry.save_record
        is_in_family = before is not None and before.reading.family == entry.reading.family

        def read() -> FoundCheckpoint:
            if is_foreign_folder and entry.name and not may_hold_checkpoint(location, 1):
                raise NoModel(f"{location} holds no checkpoint.")
            checkpoint = self.read(entry)
            if before and is_in_family and not entry.save_record:
                require_no_less(checkpoint.parts, lambda: self.read(before))
            return checkpoint

        verdict = judge(self.folder, entry, read)
        if is_foreign_folder and verdict.state is State.INCOMPLETE:
            names = location.children()
            is_ours = STATE_FOLDER in names or any(map(SHARD_FILE.fullmatch, names))
            return verdict._replace(is_ours=is_ours, is_killed_save=is_ours and any(n.endswith(PARTIAL) for n in names))
        is_step = entry.counts and (is_in_family or is_named_for_step(entry.name))
        if is_foreign_folder and verdict.state is State.OTHER and is_step and holds_unknown_data(location):
            return _in_unknown_format(location)
        if is_foreign_folder and verdict.state is State.OTHER and is_step and is_named_for_step(entry.name):
            return Verdict(State.INCOMPLETE, problem=DamageError("It holds no checkpoint."), is_killed_save=True)
        if not entry.stat.is_folder and verdict.state is State.INCOMPLETE and not is_named_like_weights(entry.name):
            return _in_unknown_format(location) if not (entry.save_record or entry.files) else verdict
        return verdict

    def is_copy(self, entry: Entry, original: Entry) -> bool:
        with tolerating_errors():
            return has_weights_of(self.read(entry).parts, self.read(original).parts)
        return False


def _in_unknown_format(location: Location) -> Verdict:
    message = f"{location} is in a format that unshard does not read. Convert it, or move it out of the run."
    return Verdict(State.UNREADABLE, problem=UnsupportedError(message, path=location))


def judge(folder: Location, entry: Entry, read: Callable[[], FoundCheckpoint]) -> Verdict:
    """Says what an entry of `folder` is, by what reading it gives."""
    save_record = entry.save_record
    is_data = not save_record and entry.step is None and entry.name.endswith((".bin", ".tar"))
    try:
        with held_notices():
            checkpoint = read()
            if not save_record:  # unshard has proven that before its commit
                require_coverage(checkpoint.parts)
    except NoModel:
        return Verdict(State.OTHER)
    except StorageError as error:
        return Verdict(State.INCOMPLETE if isinstance(error, Changed) else State.UNREADABLE, problem=error)
    except Foreign as error:
        return Verdict(State.UNREADABLE, problem=error) if entry.counts or not entry.name else Verdict(State.OTHER)
    except (DamageError, UsageError) as error:
        return Verdict(State.OTHER if is_data else State.INCOMPLETE, problem=error)
    except Unexpected:  # any verdict would be a guess
        raise
    except UnshardError as error:
        # Such as an actor beside a critic: the checkpoint is there, and `load` says which option it needs.
        if isinstance(error, SeveralModels) and not entry.name and error.path == str(folder):
            return Verdict(State.UNREADABLE, problem=error)
        return Verdict(State.COMPLETE, has_state=bool(save_record) or entry.step is not None)
    parts, info = checkpoint.parts, checkpoint.parts[0].info
    has_optimizer = any(part.optimizers or part.optimizer_problem for part in parts)
    has_more = any(part.extra or any(part.per_rank) for part in parts)
    if save_record:
        return Verdict(State.COMPLETE, info, has_optimizer or has_more, not save_record.saved, not has_optimizer)
    if entry.counts and not any(part.model or part.model_values for part in parts):
        return Verdict(State.INCOMPLETE, problem=DamageError("It holds no model.", path=checkpoint.location))
    has_step = entry.step is not None or info.step is not None
    if not (has_optimizer or has_step or any(has_parameters(part.model) for part in parts)):
        return Verdict(State.OTHER)  # a data set's statistics, say
    # A trainer puts its arguments beside the final weights too, so other entries count only with a step.
    is_conversion = parts[0].plain and not (has_optimizer and entry.step is not None)
    has_state = has_optimizer or (has_more and has_step)
    verdict = Verdict(
        State.COMPLETE, info, has_state, is_conversion, not has_optimizer, epoch=find_epoch(parts[0].extra)
    )
    inner, inner_run = (
        place.path.removeprefix(folder.path).lstrip("/") for place in (checkpoint.location, checkpoint.run or folder)
    )
    return verdict if entry.name else verdict._replace(inner=inner, inner_run=inner_run)
