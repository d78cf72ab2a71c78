"""The order of a run's checkpoints. docs/reference.md states the rule.

Each save records a sequence number, one more than any that it found in the run. Checkpoints without one go by their
steps, and before every save that recorded having seen them. Neither clocks nor the times of files decide anything,
except among the sharded folders of releases that recorded only the time.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from unshard.catalog.names import natural_order
from unshard.runs.entries import Entry


def in_order(entries: Iterable[Entry], pointed_at: str | None = None) -> list[Entry]:
    """Sorts a run's entries, oldest first. `pointed_at` names the one that another tool recorded as its last."""
    entries = list(entries)
    saves = sorted((e for e in entries if e.order), key=lambda e: (e.sequence, e.step or 0, natural_order(e.name)))
    others = _by_step([entry for entry in entries if not entry.order])
    foreign = [index for index, entry in enumerate(others) if not entry.save_record]
    for index in foreign:
        if others[index].name == pointed_at:
            others.insert(foreign[-1], others.pop(index))
            break
    # An entry comes before the first save that has a step as high, or has seen one.
    bars = list(accumulate((max(save.step or 0, save.order.after_step or 0) for save in saves if save.order), max))
    steps = [0]
    for entry in others:
        steps.append(steps[-1] if entry.step is None else entry.step)
    indexes = list(accumulate((bisect_left(bars, step) for step in reversed(steps[1:])), min))
    places = [((index, 0), entry) for index, entry in zip(reversed(indexes), others, strict=True)]
    places += [((index, 1), save) for index, save in enumerate(saves)]
    return [entry for _, entry in sorted(places, key=lambda pair: pair[0])]


def _by_step(entries: list[Entry]) -> list[Entry]:
    """Sorts entries that have no sequence number by their steps, and those with a commit time by that."""
    # `epoch2-batch5` comes after `epoch1-batch9`, but only names that count alike can be compared like that.
    alike = len({len(entry.counts) for entry in entries if entry.counts}) == 1

    def key(entry: Entry) -> tuple[object, ...]:
        step = -1 if entry.step is None else entry.step
        is_last = entry.reading.is_called_last and entry.step is None
        return is_last, (alike and entry.counts) or (step,), natural_order(entry.name)

    ordered = sorted(entries, key=key)
    times = {entry.name: entry.save_record.time for entry in entries if entry.save_record and entry.save_record.time}
    timed = iter(sorted((entry for entry in ordered if entry.name in times), key=lambda entry: times[entry.name]))
    return [next(timed) if entry.name in times else entry for entry in ordered]
