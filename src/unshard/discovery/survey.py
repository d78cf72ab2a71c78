"""Which entries of a run are checkpoints, whoever wrote them, and which is the one to resume from.

An entry is examined by reading its metadata just as `load` would, so a complete one is one that opens.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from unshard.containers.entries import has_parameters
from unshard.discovery.discover import discover
from unshard.discovery.folders import format_of, is_leftover, is_named_like_checkpoint, may_hold_checkpoint
from unshard.discovery.found import Found, require_coverage, require_no_less
from unshard.discovery.loose import NoModel
from unshard.discovery.numbering import is_called_last, numbering, step_in_name
from unshard.discovery.order import Entry
from unshard.discovery.run import Run
from unshard.errors import (
    AmbiguityError,
    DamageError,
    Foreign,
    StorageError,
    Unexpected,
    UnshardError,
    UsageError,
    reworded,
)
from unshard.formats.base import Request
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.formats.registry import weight_suffixes
from unshard.formats.sharded.reader import SHARD_FILE, STATE_FOLDER
from unshard.info import Info
from unshard.messages import held_notices, listed, notice
from unshard.storage import Location, Stat


class State(Enum):
    COMPLETE = auto()
    INCOMPLETE = auto()
    UNREADABLE = auto()
    OTHER = auto()  # it is no checkpoint


class Verdict(NamedTuple):
    state: State
    info: Info | None = None
    has_state: bool = False  # it holds more than weights
    is_conversion: bool = False
    lacks_optimizer: bool = False  # as far as is known
    problem: UnshardError | None = None
    is_unfinished: bool = False  # a save of unshard's that has not committed

    @property
    def fullness(self) -> tuple[bool, bool]:
        return self.has_state, not self.is_conversion

    def step_of(self, entry: Entry) -> int | None:
        return entry.step if self.info is None or self.info.step is None else self.info.step


class Survey(NamedTuple):
    entries: list[Entry]
    pointed_at: str | None = None

    @staticmethod
    def of(folder: Location) -> "Survey":
        if folder.is_file():
            raise UsageError(f"{folder} is a file. Give the folder that holds the run's checkpoints.", path=folder)
        run = Run(folder)
        found = run.entries()
        aliases = run.aliases(found)
        found = [entry for entry in found if entry.name not in aliases]
        entries = [entry for entry in found if entry.stamp or (entry.stat.is_folder and not is_leftover(entry.name))]
        files = [entry for entry in found if not entry.stamp and not entry.stat.is_folder and _may_be_weights(entry)]
        files += [entry for entry in found if entry.problem and entry not in (*entries, *files) and _is_suspect(entry)]
        parts = [entry for entry in entries if not entry.stamp and _is_part(entry.name)]
        pointed_at = run.pointed_at(found)
        is_one = pointed_at is None and format_of(folder.children()) is not None
        pointed_at = pointed_at or next((name for link, name in aliases.items() if is_called_last(link)), None)
        has_parts = len(parts) > 1 or any(part.name.startswith("optim") for part in parts)
        if is_one or has_parts or _belong_together(files):
            steps = [entry for entry in entries if entry.stamp or (entry.step is not None and entry not in parts)]
            return Survey([run.entry("", Stat(True, 0, 0)), *steps])
        return Survey([*entries, *files], pointed_at)


def _may_be_weights(entry: Entry) -> bool:
    name = entry.name.removesuffix(INDEX_SUFFIX)
    suffixes = (*weight_suffixes(), ".distcp", ".tar", ".nemo")
    return name.endswith(suffixes) or ("." not in name and entry.step is not None)


def _is_suspect(entry: Entry) -> bool:
    return is_named_like_checkpoint(entry.name)


def _is_part(name: str) -> bool:
    own = numbering(name)
    return bool(own.places or name.startswith("optim")) and not own.steps


def _belong_together(files: Sequence[Entry]) -> bool:
    """Says whether a checkpoint here is several loose files, which only their folder can stand for."""
    steps = [file.step for file in files if len(numbering(file.name).others) > 1 and not numbering(file.name).steps]
    if len(set(steps)) < len(steps):  # as in `model_0001_3.pt` and `model_0002_3.pt`
        return True
    return len(files) > 1 and any(
        numbering(file.name).places or file.name.endswith(INDEX_SUFFIX) or "optim" in file.name for file in files
    )


def location_of(folder: Location, entry: Entry) -> Location:
    return (folder / entry.name if entry.name else folder).afresh()


def examine(folder: Location, entry: Entry, before: Entry | None = None) -> Verdict:
    """`before` is the entry before it, which may show that it lacks a file."""
    location = location_of(folder, entry)
    if isinstance(entry.problem, Unexpected):
        raise entry.problem
    if entry.problem:
        return Verdict(State.UNREADABLE if _is_suspect(entry) else State.OTHER, problem=entry.problem)

    def read() -> Found:
        is_unknown = entry.name and entry.stat.is_folder and not entry.stamp
        if is_unknown and not may_hold_checkpoint(location, 1):
            raise NoModel(f"{location} holds no checkpoint.")
        found = discover([location], Request())
        if before and not entry.stamp and numbering(before.name).family == numbering(entry.name).family:
            require_no_less(found.parts, lambda request: discover([location_of(folder, before)], request), Request())
        return found

    verdict = judge(entry, read)
    if verdict.state is State.INCOMPLETE and entry.stat.is_folder and not entry.stamp:
        names = location.children()
        return verdict._replace(is_unfinished=STATE_FOLDER in names or any(map(SHARD_FILE.fullmatch, names)))
    return verdict


def judge(entry: Entry, read: Callable[[], Found]) -> Verdict:
    stamp = entry.stamp
    is_data = not stamp and entry.step is None and entry.name.endswith((".bin", ".tar"))
    try:
        with held_notices():
            parts = read().parts
            if not stamp:  # unshard has proven that before its commit
                require_coverage(parts)
    except NoModel:
        return Verdict(State.OTHER)
    except StorageError as error:
        return Verdict(State.UNREADABLE, problem=error)
    except Foreign:
        return Verdict(State.OTHER) if is_data else Verdict(State.COMPLETE, has_state=entry.step is not None)
    except (DamageError, UsageError) as error:
        return Verdict(State.OTHER if is_data else State.INCOMPLETE, problem=error)
    except Unexpected:  # any verdict would be a guess
        raise
    except UnshardError:  # such as an actor beside a critic: it is there, and `load` says which option it needs
        return Verdict(State.COMPLETE, has_state=bool(stamp) or entry.step is not None)
    info = parts[0].info
    has_optimizer = any(part.optimizers or part.optimizer_problem for part in parts)
    has_more = any(part.extra or any(part.per_rank) for part in parts)
    if stamp:
        return Verdict(State.COMPLETE, info, has_optimizer or has_more, not stamp.saved, not has_optimizer)
    has_step = entry.step is not None or info.step is not None
    if not (has_optimizer or has_step or any(has_parameters(part.model) for part in parts)):
        return Verdict(State.OTHER)  # a data set's statistics, say
    # A trainer puts its arguments beside the final weights too, so other entries count only with a step.
    is_conversion = parts[0].plain and not (has_optimizer and entry.step is not None)
    return Verdict(State.COMPLETE, info, has_optimizer or (has_more and has_step), is_conversion, not has_optimizer)


def with_previous(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Entry | None]]:
    return zip(entries, [None, *entries], strict=False)


def choose_latest(
    folder: object, entries: Sequence[Entry], examined: Callable[[Entry, Entry | None], Verdict]
) -> Entry | None:
    """Returns the last of the fullest among `entries`, which are in order. It examines no more than it must."""
    best: tuple[Entry, Verdict] | None = None
    skipped: list[tuple[Entry, UnshardError]] = []
    damaged: list[tuple[Entry, UnshardError]] = []
    unknown: list[str] = []
    for entry, before in reversed(list(with_previous(entries))):
        if best and not _may_rival(entry, *best):
            continue
        verdict = examined(entry, before)
        if verdict.state is State.COMPLETE:
            if best is None or (verdict.fullness > best[1].fullness and not _may_be_stale(entry, verdict, best[0])):
                best = entry, verdict
            elif verdict.fullness == best[1].fullness and _are_siblings(entry, best[0]):
                best = min(best, (entry, verdict), key=lambda pair: pair[1].lacks_optimizer)
            elif verdict.fullness == best[1].fullness and _cannot_be_ordered(entry, best[0]):
                raise AmbiguityError(
                    f"{folder} holds {listed([entry.name, best[0].name])}, and nothing tells which was saved last. "
                    "Give the path of one to load, or the folder of one run to latest.",
                    path=folder,
                )
        elif verdict.problem and verdict.state is State.UNREADABLE:
            raise reworded(verdict.problem, f"{entry.name!r} may be the latest checkpoint. {verdict.problem.message}")
        elif verdict.problem and verdict.state is State.INCOMPLETE:
            skipped.append((entry, verdict.problem))
            damaged += [] if verdict.is_unfinished else skipped[-1:]
        elif entry.step is not None:
            unknown.append(entry.name)
    # One incomplete checkpoint of another tool may be a first save that was killed. More than that is a run.
    if best is None and (len(damaged) > 1 or any(entry.stamp or not entry.name for entry, _ in damaged)):
        problem = damaged[0][1]
        raise DamageError(f"No checkpoint in {folder} is complete. {problem.message}", path=folder, ranks=problem.ranks)
    for entry, problem in skipped:
        notice(f"Skipping {entry.name or str(folder)!r}, which is not complete: {problem.message}")
    if unknown and best is None:
        notice(f"Not resuming from {listed(unknown, 3)}, where unshard finds no checkpoint that it can read.")
    if best:
        _mention_other_series(entries, best[0])
    _mention_unreadable(entries, best[0] if best else None)
    return best[0] if best else None


def _may_rival(entry: Entry, best: Entry, verdict: Verdict) -> bool:
    stamp = entry.stamp
    at_most = (stamp.has_state is not False, stamp.saved) if stamp else (True, True)
    may_have_more = at_most > verdict.fullness or (verdict.lacks_optimizer and _are_siblings(entry, best))
    return may_have_more or _cannot_be_ordered(entry, best)


def _are_siblings(entry: Entry, other: Entry) -> bool:
    """They are of one step, as a model and its average are, or an actor and its critic."""
    return entry.step is not None and entry.step == other.step


def _may_be_stale(entry: Entry, verdict: Verdict, later: Entry) -> bool:
    """A conversion without a step may be of any age, so it never displaces a step that a job saved as a folder."""
    is_saved_step = bool(later.stamp and later.stamp.saved) and later.stat.is_folder and later.step is not None
    return verdict.is_conversion and verdict.step_of(entry) is None and is_saved_step


def _cannot_be_ordered(entry: Entry, later: Entry) -> bool:
    if entry.stamp or later.stamp or not entry.name or is_called_last(later.name):
        return False
    return entry.step is None and later.step is None


def _mention_other_series(entries: Sequence[Entry], chosen: Entry) -> None:
    """Two models that are trained together may have the same shapes, so that `load` would take either."""
    if step_in_name(chosen.name) is None:  # `best` and `last` are further names for a step
        return
    rivals = [
        entry.name
        for entry in entries[: entries.index(chosen)]
        if entry.stamp and entry.stamp.saved and entry.stamp.has_state and step_in_name(entry.name) == chosen.step
    ]
    if rivals:
        notice(
            f"{chosen.name!r} is the latest, but {listed(rivals, 3)} has the same step. If those are different models, "
            "give the path of each to load, or save each in a run of its own."
        )


def _mention_unreadable(entries: Sequence[Entry], chosen: Entry | None) -> None:
    """An entry that cannot be read has no known place in the order, so only a lower step excuses it."""
    for entry in entries:
        if entry.problem and entry.name != "lost+found" and (entry.stat.is_folder or _is_suspect(entry)):
            step = step_in_name(entry.name)
            is_earlier = step is not None and chosen is not None and step < (chosen.step or 0)
            if _is_suspect(entry) and not is_earlier:
                raise reworded(entry.problem, f"{entry.name!r} may be the latest checkpoint. {entry.problem.message}")
            notice(f"Passing over {entry.name!r}. {entry.problem.message}")
