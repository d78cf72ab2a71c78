"""What `diff` found, over the tree of layers: a line for each kind of tensor, with a bar for each layer."""

import math
from collections.abc import Mapping

from unshard.cli.tree import Branch, branches
from unshard.messages import numbered, printable

_BARS, _EQUAL, _NOT_FINITE = "▁▂▃▄▅▆▇█", "·", "!"
_LEAST_DECADES = 2  # on a narrower scale, ordinary scatter would look like news
_OUTLIER = 10  # times the median of its line


def bar_lines(changes: Mapping[str, float | None]) -> list[str]:
    """Returns the lines of the chart. `changes` has each tensor's relative change, or None where it is equal."""
    changes = {printable(name): change for name, change in changes.items()}
    logs = [math.log10(change) for change in changes.values() if change and math.isfinite(change)] or [0.0]
    span = max(max(logs) - min(logs), _LEAST_DECADES)
    bottom = (max(logs) + min(logs) - span) / 2

    def bar(change: float | None) -> str:
        if change is None or not math.isfinite(change):
            return _EQUAL if change is None else _NOT_FINITE
        level = int((math.log10(change) - bottom) / span * len(_BARS)) if change else 0
        return _BARS[min(max(level, 0), len(_BARS) - 1)]

    rows = []
    for branch in branches({name: {} for name in changes}):
        layers = _by_layer(branch, changes)
        rows.append((branch.label, "".join(map(bar, layers.values())), _summary(layers)))
    widths = [min(max(len(row[column]) for row in rows), 70) for column in range(2)]
    scale = f"from {_BARS[0]} {10**bottom:.2g} to {_BARS[-1]} {10 ** (bottom + span):.2g}"
    return [
        f"|a - b| / |b| for each layer, {scale}; {_EQUAL} is equal, and {_NOT_FINITE} is not finite.",
        "",
        *(f"{label:<{widths[0]}}  {bars:<{widths[1]}}  {summary}".rstrip() for label, bars, summary in rows),
    ]


def _by_layer(branch: Branch, changes: Mapping[str, float | None]) -> dict[int, float | None]:
    """Returns the largest change in each layer of a branch, as among its experts.

    A layer is the outermost number that is folded.
    """
    if not (names := branch.names):
        return {}
    numbers = next((words for words in branch.path if len(words) > 1), ["0"])
    each = len(names) // len(numbers)
    return {
        int(number): max((changes[name] for name in names[place * each : (place + 1) * each]), key=_severity)
        for place, number in enumerate(numbers)
    }


def _severity(change: float | None) -> float:
    """Returns a sort key by which an equal tensor is the least change, and NaN the greatest."""
    if change is None:
        return -1
    return math.inf if math.isnan(change) else change


def _summary(layers: dict[int, float | None]) -> str:
    """Describes one line's changes in words: their range, and which layers stand out, are not finite or are equal."""
    moved = {number: change for number, change in layers.items() if change is not None}
    if not moved:
        return "equal" if layers else ""
    finite, words = {number: change for number, change in moved.items() if math.isfinite(change)}, []
    if sizes := sorted(finite.values()):
        words.append(" to ".join(dict.fromkeys(f"{size:.2g}" for size in (sizes[0], sizes[-1]))))
        median = sizes[(len(sizes) - 1) // 2]
        if outliers := [number for number, change in finite.items() if change > _OUTLIER * median]:
            words.append(f"most in {numbered('layer', outliers)}")
    if broken := moved.keys() - finite.keys():
        words.append(f"not finite in {numbered('layer', broken)}" if len(layers) > 1 else "not finite")
    if equal := layers.keys() - moved.keys():
        words.append(f"equal in {numbered('layer', equal)}")
    return "; ".join(words)
