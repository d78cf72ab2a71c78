"""Giving a source the names of a reference: prefixes, inner `module` wrappers, and stages that count from zero."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from unshard.catalog import Catalog
from unshard.edits.naming import all_names, renamed
from unshard.errors import UnshardError
from unshard.notices import notice
from unshard.wording import listed

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_MOST_PREFIX_WORDS = 4


def aligned(parts: Sequence[Catalog], wanted: Collection[str], *, prefixes: bool) -> list[Catalog]:
    """Without `prefixes`, only `module` words and numbers may change."""
    return _renumbered(_respelled(parts, wanted, prefixes), wanted)


def _pattern(name: str) -> str:
    """What stays the same under wrapping and renumbering."""
    return _NUMBER.sub("#", ".".join(word for word in name.split(".") if word != "module"))


def _respelled(parts: Sequence[Catalog], wanted: Collection[str], prefixes: bool) -> list[Catalog]:
    names = all_names(parts)
    if set(wanted) <= set(names) or set(names) <= set(wanted):
        return list(parts)
    strip, add = best_prefix(names, wanted) if prefixes else ("", "")
    if strip or add:
        notice(f"Names that start with {strip!r} are taken for the reference's that start with {add!r}.")
    spellings: dict[str, list[str]] = {}
    for name in wanted:
        spellings.setdefault(_pattern(name), []).append(name)
    exact = {(_pattern(name), *_NUMBER.findall(name)) for name in names if name in wanted}

    def naming(name: str) -> str:
        if not (strip or add) and name in wanted:
            return name
        words = name.split(".")
        while strip and words[0] == "module":
            del words[0]
        if not ".".join(words).startswith(strip):
            return name if name not in wanted else f"{name} (outside {strip!r})"
        name = add + (".".join(words).removeprefix(strip) if strip else name)
        if name in wanted or (_pattern(name), *_NUMBER.findall(name)) in exact:
            return name
        # Spell it as the reference does, with its own numbers: they may still have to change.
        forms = {_NUMBER.sub("#", spelling) for spelling in spellings.get(_pattern(name), ())}
        if len(forms) != 1:
            return name
        numbers = iter(_NUMBER.findall(name))
        return ".".join(next(numbers) if word == "#" else word for word in forms.pop().split("."))

    return [renamed(part, naming) for part in parts]


def best_prefix(names: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """What to take off the source's names, or to put in front of them, so that most are the reference's."""
    have, want = set(map(_pattern, names)), set(map(_pattern, wanted))
    scores = Counter({("", ""): len(have & want)})
    for patterns, others, stripping in ((have, want, True), (want, have, False)):
        for pattern in patterns:
            words = pattern.split(".")
            for count in range(1, min(len(words), _MOST_PREFIX_WORDS + 1)):
                prefix = ".".join(words[:count]) + "."
                if "#" not in prefix and pattern.removeprefix(prefix) in others:
                    scores[(prefix, "") if stripping else ("", prefix)] += 1
    best = max(scores.values())
    winners = [choice for choice, score in scores.items() if score == best]
    if ("", "") in winners:
        return "", ""
    # A prefix stands before all of one side's names. Anything less may be two models that share a few layers.
    winners = [
        (strip, add)
        for strip, add in winners
        if best in (len(want), len(have), sum(name.startswith(strip or add) for name in (have if strip else want)))
    ]
    if len(winners) > 1:
        raise UnshardError(
            f"The names fit equally well with the prefixes {listed(sorted(strip or add for strip, add in winners))}. "
            "Choose one with --rename or --exclude."
        )
    return winners[0] if winners else ("", "")


def _containers(names: Collection[str]) -> dict[str, list[int]]:
    """For each name's part before a number, such as `layers.`, the numbers that follow it."""
    found: dict[str, set[int]] = {}
    for name in names:
        for match in _NUMBER.finditer(name):
            found.setdefault(name[: match.start()], set()).add(int(match[0]))
    return {container: sorted(numbers) for container, numbers in found.items()}


def _renumbered(parts: list[Catalog], wanted: Collection[str]) -> list[Catalog]:
    """Where the stages together have as many children as the reference, but not its numbers, they follow in order."""
    stages: dict[object, list[int]] = {}
    for index, part in enumerate(parts):
        stages.setdefault(index if part.origin.stage is None else (part.origin.stage,), []).append(index)
    if len(stages) == 1:
        return parts
    expected = _containers(wanted)
    for depth in sorted({container.count(".") for container in expected}):
        held = [_containers(all_names(parts[index] for index in stage)) for stage in stages.values()]
        moves: list[dict[str, str]] = [{} for _ in held]
        for container, numbers in expected.items():
            counts = [containers.get(container, []) for containers in held]
            present = {number for own in counts for number in own}
            if container.count(".") == depth and present != set(numbers) and sum(map(len, counts)) == len(numbers):
                following = iter(numbers)
                for move, own in zip(moves, counts, strict=True):
                    move |= {f"{container}{number}": f"{container}{next(following)}" for number in own}
        for move, stage in zip(moves, stages.values(), strict=True):
            for index in stage if move else ():
                parts[index] = _moved(parts[index], move, depth + 1)
        if any(moves):
            labels = listed([parts[stage[0]].origin.label for stage in stages.values()], 4)
            notice(f"Layers are renumbered to follow each other in the order {labels}.")
    return parts


def _moved(part: Catalog, moves: dict[str, str], words: int) -> Catalog:
    def naming(name: str) -> str:
        head = ".".join(name.split(".")[:words])
        return moves.get(head, head) + name[len(head) :]

    return renamed(part, naming)
