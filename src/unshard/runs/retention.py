"""Which checkpoints of a series stay: a pure function of what they have recorded. docs/reference.md states the rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from unshard.errors import UsageError
from unshard.runs.entries import Entry

_LONGEST_KEY = 100


@dataclass(frozen=True, kw_only=True)
class Keep:
    """Says which checkpoints of a series `save` leaves in place. One stays if any of the rules wants it.

        unshard.save(path, model, extra={"step": step, "loss": loss}, keep=unshard.Keep(last=3, best=1, by="loss"))

    A series is the checkpoints from `save` in one folder whose names differ only in the step. Conversions and other
    tools' checkpoints are never removed. `keep=3` is short for `keep=Keep(last=3)`.

    Attributes:
        last: How many of the latest stay, 1 or more.
        every: Each stays whose step is a multiple of this. That is the step in `extra`, or else that in its name.
        best: How many stay for having the best value of `by`. Give both or neither.
        by: The key of a number in the `extra` of `save`. A save that has no such number passes None under that key.
        mode: `"min"` if the lowest value is the best, and `"max"` if the highest is.
    """

    last: int = 1
    every: int | None = None
    best: int | None = None
    by: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        for name in ("last", "every", "best"):
            value = getattr(self, name)
            if (value is not None or name == "last") and (type(value) is not int or value < 1):
                raise UsageError(f"Keep takes a whole number for {name}=, 1 or more, and got {value!r}.")
        if (self.best is None) != (self.by is None):
            raise UsageError('Keep takes best= and by= together, as in Keep(best=1, by="loss").')
        if self.by is not None and (type(self.by) is not str or len(self.by) > _LONGEST_KEY):
            raise UsageError(f"Keep takes a key of extra= for by=, of up to {_LONGEST_KEY} characters.")
        if self.mode not in ("min", "max"):
            raise UsageError(f"Keep takes 'min' or 'max' for mode=, and got {self.mode!r}.")


def as_policy(keep: object) -> Keep | None:
    """Checks a `keep=` argument and returns it as a `Keep`, or None if there is none."""
    if keep is None or isinstance(keep, Keep):
        return keep
    if type(keep) is not int or keep < 1:
        raise UsageError(f"keep= is how many checkpoints stay, 1 or more, or an unshard.Keep. It is {keep!r}.")
    return Keep(last=keep)


def retained(
    saves: Sequence[Entry], keep: Keep, scores: Mapping[str, float], opens: Callable[[Entry], bool]
) -> list[bool]:
    """Says of each save of a series, oldest first, whether it stays.

    A save goes only if the last one supersedes it, and so do `keep.last` that stay and open, and one that stays holds
    all that it holds. `scores` has each value of `keep.by`: NaN for a save that has none, and nothing if it is unknown.
    """
    if not saves:
        return []
    candidates = [save for save in saves[:-1] if supersedes(saves[-1], save)]
    wanted = {save.name for save in candidates if _is_milestone(save, keep)}
    if keep.best:
        wanted |= {save.name for save in candidates if save.name not in scores}
        wanted |= _best([*candidates, saves[-1]], keep, scores, opens)
    staying, going = [saves[-1]], set()
    for save in reversed(candidates):
        if save.name not in wanted and _is_replaced(save, staying, keep.last, opens):
            going.add(save.name)
        else:
            staying.append(save)
    return [save.name not in going for save in saves]


def supersedes(later: Entry, earlier: Entry) -> bool:
    """Says whether a later save is of the same model, and is further on or has rolled the earlier one back."""
    signatures = {save.save_record.signature for save in (later, earlier) if save.save_record} - {None}
    if len(signatures) > 1:
        return False
    if later.shares_lineage_with(earlier):
        return True
    if later.recorded_step is not None and earlier.recorded_step not in (None, later.recorded_step):
        return later.recorded_step > (earlier.recorded_step or 0)
    return later.counts > earlier.counts


def _is_replaced(save: Entry, staying: Sequence[Entry], count: int, opens: Callable[[Entry], bool]) -> bool:
    """Says whether `count` saves that stay supersede this one and open, and one that does so holds all it holds."""
    replacements = 0
    is_covered = False
    for later in staying:
        covers = _holds_as_much(later, save)
        if (replacements < count or covers) and supersedes(later, save) and opens(later):
            replacements, is_covered = replacements + 1, is_covered or covers
            if replacements >= count and is_covered:
                return True
    return False


def _holds_as_much(later: Entry, earlier: Entry) -> bool:
    """Says whether `later` holds every kind of state that `earlier` holds beside its weights.

    Where `earlier` has not recorded whether it holds something, it is taken to.
    """
    assert later.save_record and earlier.save_record
    if earlier.save_record.has_state is False or later.save_record.has_optimizer:
        return True
    return bool(later.save_record.has_state) and earlier.save_record.has_optimizer is False


def _is_milestone(save: Entry, keep: Keep) -> bool:
    step = save.step if save.recorded_step is None else save.recorded_step
    return keep.every is not None and step is not None and step % keep.every == 0


def _best(saves: Sequence[Entry], keep: Keep, scores: Mapping[str, float], opens: Callable[[Entry], bool]) -> set[str]:
    """Returns the names of the `keep.best` saves with the best scores, among those that open."""
    scored = [save for save in saves if not math.isnan(scores.get(save.name, math.nan))]
    scored.sort(key=lambda save: scores[save.name], reverse=keep.mode == "max")
    return {save.name for save in islice(filter(opens, scored), keep.best)}
