"""Results, as text. Names come from files, so every line is made printable and none is read as markup."""

import json
import math
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from unshard.cli.bars import bar_lines
from unshard.cli.tree import tree_lines
from unshard.messages import counted, listed, printable, sized, without_credentials

if TYPE_CHECKING:
    from unshard.results import Comparison, Conversion, Difference, RunCheckpoint, Verification

_MOST_LINES = 40


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _say_some(lines: list[str]) -> None:
    """Prints the first lines, and how many more there are."""
    _say(*lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        _say(f"... and {len(lines) - _MOST_LINES:,} more")


def as_json(value: Any) -> None:
    print(json.dumps(_showable(value), indent=2))


def _showable(value: Any) -> Any:
    """Returns the value with credentials removed from its strings, and NaN and Inf as strings, which JSON needs."""
    if isinstance(value, dict):
        return {key: _showable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_showable, value))
    if isinstance(value, str):
        return without_credentials(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def conversion(result: "Conversion", seconds: float | None) -> None:
    """Prints what was written. `seconds` is None for a dry run."""
    what = f"{counted(result.tensors, 'tensor')}, {sized(result.nbytes)}"
    what += f" in {len(result.files)} files" if len(result.files) > 1 else ""
    if seconds is None:
        _say(f"Would write {result.dest} ({result.format}): {what}")
    else:
        _say(f"Wrote {result.dest} ({result.format}): {what}, in {seconds:.1f} s")


def description(inspection: dict[str, Any]) -> None:
    """Prints the result of `inspect`: the main facts, the tree of tensors, and any problems."""
    mesh = " x ".join(f"{name}={size}" for name, size in inspection["mesh"].items())
    weights = [tensor for tensor in inspection["model"].values() if not tensor["tied_to"]]
    elements = sum(math.prod(tensor["shape"]) for tensor in weights)
    states = Counter(name.rpartition(".")[2] for name in inspection["optimizer"])
    facts = {
        "format": inspection["format"],
        "world size": inspection["world_size"] and f"{inspection['world_size']}{f' ({mesh})' if mesh else ''}",
        "nodes": inspection["nodes"],
        "step": inspection["step"],
        "saved with": ", ".join(f"{name} {version}" for name, version in inspection["versions"].items()),
        "models": _some(inspection["models"]),
        "model": weights and f"{_total(weights, len(inspection['model']))}, {counted(elements, 'element')}",
        "optimizer": states
        and f"{_total(list(inspection['optimizer'].values()), states.total())}: {_some(list(states))}",
        "extra": _some(inspection["extra"] + (["per-rank state"] if "per_rank" in inspection["parts"] else [])),
    }
    _say(*(f"{label:<11} {value}" for label, value in facts.items() if value or value == 0))
    if inspection["model"]:
        _say("", *tree_lines(inspection["model"]))
    if inspection["problems"]:
        _say("", *(f"problem: {problem}" for problem in inspection["problems"]))


def _total(tensors: list[dict[str, Any]], names: int) -> str:
    return f"{counted(names, 'tensor')}, {sized(sum(tensor['nbytes'] for tensor in tensors))}"


def _some(names: list[str]) -> str:
    """Joins the first ten names."""
    return ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")


def run(checkpoints: list["RunCheckpoint"], folder: str) -> None:
    """Prints a run's checkpoints as a table."""
    if not checkpoints:
        _say(f"{folder} holds no checkpoint.")
        return
    rows = [["path", "step", "format", "world size", "size", ""]]
    for c in checkpoints:
        facts = (c.path, c.step, c.format, c.world_size, sized(c.size), "" if c.complete else "incomplete")
        rows.append(["-" if fact is None else printable(str(fact)) for fact in facts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _say(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def verification(result: "Verification") -> None:
    for each in result.checkpoints:
        _say_some([f"{each.path}: {line}" for line in _verdict(each)])
    if not result.checkpoints:
        _say_some(_verdict(result))
    elif result.non_finite:
        path = next(each.path for each in result.checkpoints if each.non_finite)
        _say(f"The first NaN or Inf is in {path}, in {result.non_finite!r}.")


def _verdict(result: "Verification") -> list[str]:
    """Returns the lines that say whether one checkpoint is damaged, unproven or sound."""
    read = f"{counted(result.tensors, 'tensor')}, {sized(result.nbytes)}"
    if result.problems:
        return [f"damage: {problem}" for problem in result.problems]
    if result.unchecked:
        return [
            f"Complete and finite, but not proven: {read}.",
            f"There is no checksum in {listed(result.unchecked, 3)}, so a changed value would go unnoticed.",
        ]
    return [f"Sound: {read}. Coverage, checksums and replicas hold, and there is no NaN or Inf."]


def comparison(result: "Comparison", a: str, b: str) -> None:
    """Prints the result of `diff`. On a terminal, changed values are shown as bars."""
    same = result.compared - len(result.different)
    if result.equal:
        _say(f"Equal: {counted(same, 'tensor')}.")
        return
    lines = [f"{name} is {name_in_b} in {b}" for name, name_in_b in result.renamed.items()]
    if not result.renamed:
        lines = [f"only in {a}: {n}" for n in result.only_in_a] + [f"only in {b}: {n}" for n in result.only_in_b]
    total = f"Different: {len(lines) + len(result.different):,}. Equal: {same:,}."
    moved = {name: change.relative for name, change in result.different.items() if change.relative is not None}
    if moved and sys.stdout.isatty() and not result.differs_only_in:
        _say(
            *bar_lines(
                {name: moved.get(name) for name in result.in_both if name in moved or name not in result.different}
            ),
            "",
        )
        _say_some(lines + _unlike(result.different))
    else:
        most_first = sorted(result.different.items(), key=lambda item: _severity(item[1]), reverse=True)
        _say_some(lines + [f"{name}: {_described(change)}" for name, change in most_first])
    if result.differs_only_in:
        rounding = ", but for the rounding of a cast" if "dtypes" in result.differs_only_in else ""
        _say(f"Only the {' and '.join(result.differs_only_in)} differ. The values are the same{rounding}.")
    _say(total)


def _unlike(different: dict[str, "Difference"]) -> list[str]:
    """Returns lines for the tensors whose dtype or shape differs.

    Casts are only counted, since a line for each would push the bars off the screen.
    """
    unlike = {name: diff for name, diff in different.items() if diff.a != diff.b}
    casts = Counter((diff.a.split()[0], diff.b.split()[0]) for diff in unlike.values() if diff.relative is not None)
    lines = [f"{counted(count, 'tensor')}: {a} against {b}" for (a, b), count in casts.items()]
    return lines + [f"{name}: {diff.a} against {diff.b}" for name, diff in unlike.items() if diff.relative is None]


def _severity(difference: "Difference") -> float:
    """Returns a sort key: the relative change, or infinity where that is unknown or NaN."""
    return math.inf if difference.relative is None or math.isnan(difference.relative) else difference.relative


def _described(difference: "Difference") -> str:
    words = [f"{difference.a} against {difference.b}"] if difference.a != difference.b else []
    if difference.relative is not None:
        words.append(f"relative change {difference.relative:.3g}")
    if difference.elements is not None:
        words.append(f"{counted(difference.elements, 'element')} off, by up to {difference.largest:.3g}")
    return "; ".join(words)
