"""Results, as text. Names come from files, so every line is made printable and none is read as markup."""

import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

from unshard.cli.tree import tree_lines
from unshard.messages import counted, listed, printable, sized

if TYPE_CHECKING:
    from unshard.api.convert import Conversion
    from unshard.api.diff import Comparison
    from unshard.api.verify import Verification

_MOST_LINES = 40


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def _say_some(lines: list[str]) -> None:
    _say(*lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        _say(f"... and {len(lines) - _MOST_LINES:,} more")


def as_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def conversion(result: "Conversion", seconds: float | None) -> None:
    what = f"{counted(result.tensors, 'tensor')}, {sized(result.nbytes)}"
    what += f" in {len(result.files)} files" if len(result.files) > 1 else ""
    if seconds is None:
        _say(f"Would write {result.dest} ({result.format}): {what}")
    else:
        _say(f"Wrote {result.dest} ({result.format}): {what}, in {seconds:.1f} s")


def description(found: dict[str, Any]) -> None:
    mesh = " x ".join(f"{name}={size}" for name, size in found["mesh"].items())
    weights = [tensor for tensor in found["model"].values() if not tensor["tied_to"]]
    elements = sum(math.prod(tensor["shape"]) for tensor in weights)
    states = Counter(name.rpartition(".")[2] for name in found["optimizer"])
    facts = {
        "format": found["format"],
        "world size": found["world_size"] and f"{found['world_size']}{f' ({mesh})' * bool(mesh)}",
        "nodes": found["nodes"],
        "step": found["step"],
        "saved with": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "model": weights and f"{_total(weights, len(found['model']))}, {counted(elements, 'element')}",
        "optimizer": states and f"{_total(list(found['optimizer'].values()), states.total())}: {_some(list(states))}",
        "extra": _some(found["extra"] + ["per-rank state"] * ("per_rank" in found["parts"])),
    }
    _say(*(f"{label:<11} {value}" for label, value in facts.items() if value or value == 0))
    if found["model"]:
        _say("", *tree_lines(found["model"]))
    if found["problems"]:
        _say("", *(f"problem: {problem}" for problem in found["problems"]))


def _total(tensors: list[dict[str, Any]], names: int) -> str:
    return f"{counted(names, 'tensor')}, {sized(sum(tensor['nbytes'] for tensor in tensors))}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)


def verification(result: "Verification") -> None:
    read = f"{counted(result.tensors, 'tensor')}, {sized(result.nbytes)}"
    if result.problems:
        _say_some([f"damage: {problem}" for problem in result.problems])
    elif result.unchecked:
        _say(
            f"Complete and finite, but not proven: {read}.",
            f"There is no checksum in {listed(result.unchecked, 3)}, so a changed value would go unnoticed.",
        )
    else:
        _say(f"Sound: {read}. Coverage, checksums and replicas hold, and there is no NaN or Inf.")


def comparison(result: "Comparison", a: str, b: str) -> None:
    lines = [f"only in {a}: {name}" for name in result.only_in_a] + [f"only in {b}: {n}" for n in result.only_in_b]
    for name, difference in result.different.items():
        if difference.elements is None:
            lines.append(f"{name}: {difference.a} against {difference.b}")
        else:
            lines.append(f"{name}: {counted(difference.elements, 'element')} off, by up to {difference.largest:.3g}")
    _say_some(lines)
    same = result.compared - len(result.different)
    _say(f"Equal: {counted(same, 'tensor')}." if result.equal else f"Different: {len(lines):,}. Equal: {same:,}.")
