"""Giving a source the names of a reference: its prefix, its inner `module` words and its layer numbers."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from unshard.catalog import Catalog, Info, Origin, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.dtypes import DTYPES
from unshard.edits.naming import all_names, renamed
from unshard.edits.renumber import NUMBER, renumbered
from unshard.errors import UnshardError
from unshard.messages import listed
from unshard.notices import notice

_MOST_PREFIX_WORDS = 4


def aligned(parts: Sequence[Catalog], wanted: Collection[str], *, prefixes: bool) -> list[Catalog]:
    """Without `prefixes`, only `module` words and numbers may change."""
    names = set(all_names(parts))
    if not (names <= set(wanted) or names >= set(wanted)):
        if prefixes:
            parts = _with_prefix_of(parts, wanted)
        parts = _spelled_like(parts, wanted)
    return renumbered(parts, wanted)


def spellings(
    stages: Sequence[tuple[int | None, Iterable[str]]], wanted: Collection[str], *, prefixes: bool
) -> list[dict[str, str]]:
    """What `aligned` makes of each stage's names. A stage is its number, if it has one, and its names."""
    # Each name gets a tensor of its own, by which it is recognised after renaming.
    parts = []
    for place, (number, names) in enumerate(stages):
        model = {name: Tensor((), DTYPES["uint8"], []) for name in names}
        label = f"stage {place if number is None else number}"
        parts.append(Catalog(Info(RUNNING_JOB), model, origin=Origin(label, number)))
    own = {tensor: name for part in parts for name, tensor in part.model.items()}
    return [{own[t]: name for name, t in part.model.items()} for part in aligned(parts, wanted, prefixes=prefixes)]


def _pattern(name: str) -> str:
    """What stays the same under wrapping and renumbering."""
    return NUMBER.sub("#", _without_module(name))


def _without_module(name: str) -> str:
    return ".".join(word for word in name.split(".") if word != "module")


def _with_prefix_of(parts: Sequence[Catalog], wanted: Collection[str]) -> Sequence[Catalog]:
    strip, add = best_prefix(all_names(parts), wanted)
    if not strip and not add:
        return parts
    notice(f"The prefix {strip or add!r} is {'removed' if strip else 'added'}, to match the reference.")

    def naming(name: str) -> str:
        words = name.split(".")
        for count in range(len(words)):
            if _without_module(".".join([*words[:count], ""])) == strip:
                return add + ".".join(words[count:])
        return f"{name} (outside {strip!r})" if name in wanted else name  # it must not pass for the reference's

    return [renamed(part, naming) for part in parts]


def _spelled_like(parts: Sequence[Catalog], wanted: Collection[str]) -> Sequence[Catalog]:
    """Puts `module` where the reference has it. Numbers stay, since they may still have to change."""
    forms: dict[str, set[str]] = {}
    for name in wanted:
        forms.setdefault(_pattern(name), set()).add(NUMBER.sub("#", name))
    settled = {_without_module(name) for name in all_names(parts) if name in wanted}

    def naming(name: str) -> str:
        choices = forms.get(_pattern(name), set())
        if len(choices) != 1 or _without_module(name) in settled:
            return name
        numbers = iter(NUMBER.findall(name))
        return ".".join(next(numbers, word) if word == "#" else word for word in next(iter(choices)).split("."))

    return [renamed(part, naming) for part in parts]


def best_prefix(names: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """What to take off the source's names, or to put in front of them, so that most are the reference's."""
    have, want = set(map(_pattern, names)), set(map(_pattern, wanted))
    scores = {(prefix, ""): score for prefix, score in _prefix_scores(have, want).items()}
    scores |= {("", prefix): score for prefix, score in _prefix_scores(want, have).items()}
    best = max(scores.values(), default=0)
    if best <= len(have & want):
        return "", ""

    def explains_all(strip: str, add: str) -> bool:
        """Anything less may be two models that share a few layers."""
        under_prefix = sum(name.startswith(strip or add) for name in (have if strip else want))
        return best in (len(want), len(have), under_prefix)

    winners = [choice for choice, score in scores.items() if score == best and explains_all(*choice)]
    if len(winners) > 1:
        raise UnshardError(
            f"The names fit equally well with the prefixes {listed(sorted(strip or add for strip, add in winners))}. "
            "Choose one with --rename or --exclude."
        )
    return winners[0] if winners else ("", "")


def _prefix_scores(longer: set[str], shorter: set[str]) -> Counter[str]:
    """For each prefix, how many of `longer` become one of `shorter` without it."""
    scores: Counter[str] = Counter()
    for pattern in longer:
        words = pattern.split(".")
        for count in range(1, min(len(words), _MOST_PREFIX_WORDS + 1)):
            if "#" not in words[:count] and ".".join(words[count:]) in shorter:
                scores[".".join(words[:count]) + "."] += 1
    return scores
