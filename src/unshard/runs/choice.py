"""Choosing the checkpoint that a run's folder stands for, in every verb. docs/reference.md states the rule.

It is the latest among those that hold the most: training state ranks above weights, and a save above a conversion.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

from unshard.errors import AmbiguityError, DamageError, StorageError, UnshardError, UsageError, reworded
from unshard.info import Info
from unshard.messages import emit_notices, held_notices, notice
from unshard.runs.entries import Entry
from unshard.runs.run import is_named_like_checkpoint
from unshard.runs.words import Meaning, means

T = TypeVar("T")
_ATTEMPTS = 8


class State(Enum):
    COMPLETE = auto()
    INCOMPLETE = auto()
    UNREADABLE = auto()  # it is denied, or in a format that unshard does not know
    OTHER = auto()  # it is no checkpoint


class Verdict(NamedTuple):
    """What an entry's metadata has shown."""

    state: State
    info: Info | None = None
    has_state: bool = False  # it holds more than weights
    is_conversion: bool = False
    lacks_optimizer: bool = False  # as far as is known
    problem: UnshardError | None = None
    is_killed_save: bool = False  # or one that is running
    is_ours: bool = False  # by its files, where it has no save record
    epoch: int | None = None
    inner: str = ""  # of the folder itself: the one file or subfolder that it has been read from
    inner_run: str = ""  # and the subfolder that is a run, if it was chosen from one

    @property
    def fullness(self) -> tuple[bool, bool]:
        """A key to rank by: training state ranks above weights alone, and then a save above a conversion."""
        return self.has_state, not self.is_conversion

    def step_of(self, entry: Entry) -> int | None:
        """Returns the step that the metadata records, or the entry's own where that is absent or 0."""
        recorded = self.info.step if self.info else None
        return recorded if recorded or entry.step is None else entry.step  # Accelerate records a count of its own, 0


class Examiner(Protocol):
    """Looks into a run's entries for `choose_latest`."""

    def examine(self, entry: Entry, before: Entry | None) -> Verdict:
        """Reads an entry's metadata. The entry `before` it may show that it lacks a file."""

    def is_copy(self, entry: Entry, original: Entry) -> bool:
        """Says whether an entry has the weights of another."""


def with_previous(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Entry | None]]:
    """Pairs each entry with the one before it, and the first with None."""
    return zip(entries, [None, *entries], strict=False)


def choose_latest(folder: object, entries: Sequence[Entry], examiner: Examiner) -> tuple[Entry, Verdict] | None:
    """Returns the checkpoint to resume from with its verdict, or None on a first launch.

    `entries` are oldest first. No more of them are examined than the choice needs.
    """
    best: tuple[Entry, Verdict] | None = None
    skipped: list[tuple[Entry, Verdict]] = []
    steps = {entry.recorded_step for entry in entries if entry.counts} - {None}
    for entry, before in reversed(list(with_previous(entries))):
        # A step that was saved again as `best`, say, is no news. It counts only where the step itself is lost.
        is_second_name = (
            best and not (best[0].counts or best[0].reading.is_called_last) and best[0].recorded_step in steps
        )
        if is_second_name and best and entry.counts and (entry.recorded_step or 0) > (best[0].recorded_step or 0):
            best = None
        if best and not _may_displace(entry, *best):
            continue
        verdict = examiner.examine(entry, before)
        if verdict.state is State.COMPLETE:
            best = (entry, verdict) if best is None or _displaces(entry, verdict, *best) else best
        elif verdict.state is State.UNREADABLE and (best is None or isinstance(verdict.problem, StorageError)):
            raise _may_be_latest(entry, verdict.problem)
        elif verdict.state is State.INCOMPLETE:
            skipped.append((entry, verdict))
    if best is None:
        _require_first_launch(folder, skipped)
    else:
        best = best if best[0].save_record else _furthest(folder, entries, best, examiner)
        _require_one_model(folder, entries, *best, examiner)
    _require_readable(entries, best[0] if best else None)
    for entry, verdict in skipped:
        assert verdict.problem
        notice(f"Skipping {entry.name or str(folder)!r}, which is not complete: {verdict.problem.message}")
    if best and (higher := [e.name for e in entries if e.is_save and (e.step or 0) > (best[0].step or 0) > 0]):
        notice(f"{best[0].name!r} is the checkpoint to go on from, although {higher[-1]!r} has a higher step.")
    return best


def retry_until_stable(
    folder: object, survey: Callable[[], list[Entry]], work: Callable[[list[Entry]], tuple[T, bool]]
) -> T:
    """Runs `work` on the entries that `survey` lists, and repeats it while another job changes the run.

    `work` returns a result, and whether that is the last entry. A failure or any other result stands only if the run is
    afterwards as it was before.
    """
    entries = survey()
    for _ in range(_ATTEMPTS):
        failure = None
        with held_notices() as notices:
            try:
                result, is_last = work(entries)
            except (DamageError, StorageError, UsageError) as error:
                failure, is_last = error, False
        before, entries = entries, entries if is_last else survey()
        if [(entry.name, entry.save_record) for entry in entries] == [
            (entry.name, entry.save_record) for entry in before
        ]:
            if failure:
                raise failure
            emit_notices(notices)
            return result
    raise StorageError(f"{folder} keeps changing, so another job is saving there. End it, and try again.", path=folder)


def _may_displace(entry: Entry, best: Entry, verdict: Verdict) -> bool:
    """Says by an earlier entry's save record whether it may hold more than `best`, and so is worth examining."""
    save_record = entry.save_record
    at_most = (save_record.has_state is not False, save_record.saved) if save_record else (True, True)
    may_have_optimizer = not save_record or (
        save_record.has_state is not False and save_record.has_optimizer is not False
    )
    return at_most > verdict.fullness or (verdict.lacks_optimizer and may_have_optimizer and _are_kin(entry, best))


def _displaces(entry: Entry, verdict: Verdict, later: Entry, later_verdict: Verdict) -> bool:
    """Says whether an earlier entry is chosen over a later one, because it holds more."""
    if verdict.fullness == later_verdict.fullness:
        return _are_kin(entry, later) and later_verdict.lacks_optimizer and not verdict.lacks_optimizer
    # A conversion without a step may be of any age, so it never displaces a step that a job saved as a folder.
    is_saved_step = later.is_save and later.stat.is_folder and later.step is not None
    may_be_stale = verdict.is_conversion and verdict.step_of(entry) is None and is_saved_step
    return verdict.fullness > later_verdict.fullness and not may_be_stale


def _are_kin(entry: Entry, other: Entry) -> bool:
    """Says whether they are of one step, as a model and its average are, or of a job that saves only some in full."""
    return (entry.step is not None and entry.step == other.step) or entry.shares_lineage_with(other)


def _furthest(
    folder: object, entries: Sequence[Entry], best: tuple[Entry, Verdict], examiner: Examiner
) -> tuple[Entry, Verdict]:
    """Returns `best`, or another tool's checkpoint that holds as much and records a later step or epoch.

    This places files that have no step in their names, such as `checkpoint.pth`.
    """
    numbered = [entry for entry in entries if entry.counts and not best[0].counts][-1:]
    rivals = [
        entry
        for entry in (*numbered, *(e for e in entries if not e.counts))
        if not entry.save_record and entry is not best[0]
    ]
    for entry in rivals:
        verdict = examiner.examine(entry, None)
        if verdict.state is not State.COMPLETE or verdict.fullness != best[1].fullness:
            continue
        lead = _lead(verdict, best[1])
        behind, ahead = (best, (entry, verdict)) if lead and lead > 0 else ((entry, verdict), best)
        name = behind[0].reading
        # What is called the last and is behind may be stale, and may as well be where a rollback went.
        is_doubtful = name.is_called_last or (
            lead is None and not behind[0].counts and means(name.label.split("_")[0], Meaning.CHECKPOINT)
        )
        if is_doubtful and lead != 0 and "final" not in ahead[0].reading.words and not examiner.is_copy(entry, best[0]):
            raise AmbiguityError(
                f"{folder} holds {ahead[0].name!r} and {behind[0].name!r}, and nothing tells which was saved last. "
                "Give the path of one, or move the other out of the run.",
                path=folder,
            )
        best = ahead
    return best


def _lead(verdict: Verdict, other: Verdict) -> int | None:
    """Returns how many steps, or else epochs, `verdict` is ahead of `other`. None if they record neither."""
    steps = [side.info.step if side.info else None for side in (verdict, other)]
    pairs = [pair for pair in (steps, [verdict.epoch, other.epoch]) if None not in pair]
    return next(((first or 0) - (second or 0) for first, second in pairs if first != second), 0 if pairs else None)


def _may_be_latest(entry: Entry, problem: UnshardError | None) -> UnshardError:
    """Returns an unreadable entry's error, reworded to say that the entry may be the latest checkpoint."""
    assert problem
    return (
        reworded(problem, f"{entry.name!r} may be the latest checkpoint. {problem.message}") if entry.name else problem
    )


def _require_first_launch(folder: object, skipped: Sequence[tuple[Entry, Verdict]]) -> None:
    """Refuses a run without a complete checkpoint, unless its incomplete entries are killed saves.

    One incomplete checkpoint of another tool passes for a killed save, but two do not.
    """
    damaged = [(entry, verdict) for entry, verdict in skipped if not verdict.is_killed_save]
    if len(damaged) > 1 or any(entry.save_record or verdict.is_ours or not entry.name for entry, verdict in damaged):
        problem = damaged[0][1].problem
        assert problem
        raise DamageError(f"No checkpoint in {folder} is complete. {problem.message}", path=folder, ranks=problem.ranks)


def _require_one_model(
    folder: object, entries: Sequence[Entry], chosen: Entry, verdict: Verdict, examiner: Examiner
) -> None:
    """Refuses where two models are saved side by side. They may have the same shapes, so `load` would take either."""
    for rival, twin in _side_by_side(entries, chosen):
        if rival.shares_lineage_with(twin) or (judged := examiner.examine(rival, None)).state is not State.COMPLETE:
            continue
        is_as_full = (judged.fullness, judged.lacks_optimizer) == (verdict.fullness, verdict.lacks_optimizer)
        is_dated = not twin.counts and not twin.save_record and _lead(judged, verdict)
        if is_as_full and not is_dated and not examiner.is_copy(rival, twin):
            what = "two models of one step" if twin.counts else "and nothing tells which was saved last, or is wanted"
            raise AmbiguityError(
                f"{folder} holds {rival.name!r} and {twin.name!r}, {what}. Give the path of one, and save each model "
                "in a run of its own.",
                path=folder,
            )


def _side_by_side(entries: Sequence[Entry], chosen: Entry) -> Iterator[tuple[Entry, Entry]]:
    """Yields each entry that may be of another model, with its twin: `chosen`, or the one before that in its series."""
    if not chosen.counts:
        for entry in entries if not chosen.reading.is_called_last else ():
            are_comparable = bool(entry.lineage and chosen.lineage) or not (entry.save_record or chosen.save_record)
            if entry is not chosen and not entry.counts and not entry.reading.is_called_last and are_comparable:
                yield entry, chosen
        return
    series = [e for e in entries[: entries.index(chosen) + 1] if e.reading.series == chosen.reading.series]
    for twin in series[:-3:-1]:
        # A job that was killed between its saves of two models has left the other at the step before.
        for entry in entries if twin is chosen or not twin.order else entries[entries.index(twin) :]:
            is_same_series = entry.reading.series == twin.reading.series
            if entry is twin or not entry.counts or entry.step != twin.step:
                continue
            if twin.reading.is_called_step and entry.reading.family == twin.reading.family and is_same_series:
                continue  # as `epoch1-step5` and `epoch2-step5` are
            if not twin.reading.steps or entry.reading.family != twin.reading.family or entry.counts == twin.counts:
                yield entry, twin


def _require_readable(entries: Sequence[Entry], chosen: Entry | None) -> None:
    """Refuses a run in which an entry that looks like a checkpoint cannot be read.

    Such an entry has no known place in the order, so it is passed over only if its step is lower than the chosen one's.
    """
    for entry in entries:
        is_suspect = is_named_like_checkpoint(entry.name)
        if entry.problem and entry.name != "lost+found" and (entry.stat.is_folder or is_suspect):
            is_earlier = entry.step is not None and chosen is not None and entry.step < (chosen.step or 0)
            if is_suspect and not is_earlier:
                raise _may_be_latest(entry, entry.problem)
            notice(f"Passing over {entry.name!r}. {entry.problem.message}")
