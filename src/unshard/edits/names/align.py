"""Giving a source the names of a reference: its prefix, inner `module` words, layer numbers and newer spellings."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from unshard.edits.names.naming import Names, Respelling, Spelling
from unshard.edits.names.renumber import NUMBER, renumber
from unshard.errors import AmbiguityError
from unshard.messages import listed, notice
from unshard.options import flag

_MOST_PREFIX_WORDS = 4
_OLD_WEIGHT_NORM = re.compile(r"(.*\.)?([^.]+)_([gv])")


def align(parts: Sequence[Names], wanted: Collection[str], *, adapts_prefix: bool) -> list[Respelling]:
    """Returns, for each part, the function that gives its names the reference's spelling.

    Without `adapts_prefix`, only `module` words and numbers may change.
    """
    spelling = Spelling(parts)
    names = set(spelling.names)
    if not (names <= set(wanted) or names >= set(wanted)):
        spelling.apply([_weight_norm_change(names, wanted)] * len(parts))
        if adapts_prefix and (change := _prefix_change(spelling.names, wanted)):
            spelling.apply([change] * len(parts))
        spelling.apply([_module_words_change(spelling.names, wanted)] * len(parts))
    renumber(spelling, wanted)
    return spelling.functions()


def _weight_norm_change(names: Collection[str], wanted: Collection[str]) -> Respelling:
    """Returns the change from the old `weight_g` and `weight_v` to the reference's parametrized `weight_norm`.

    torch loads the old names in the same way.
    """
    parametrized = {_pattern(name) for name in wanted if name.endswith((".original0", ".original1"))}
    changes = {}
    for name in names if parametrized else ():
        if (old := _OLD_WEIGHT_NORM.fullmatch(name)) and all(name[:-1] + end in names for end in "gv"):
            new = f"{old[1] or ''}parametrizations.{old[2]}.original{'gv'.index(old[3])}"
            pattern = _pattern(new)  # the prefix may have yet to change
            if name not in wanted and any(pattern.endswith(known) or known.endswith(pattern) for known in parametrized):
                changes[name] = new
    return lambda name: changes.get(name, name)


def _pattern(name: str) -> str:
    """Returns a name without `module` words and with `#` for numbers, which wrapping and renumbering do not change."""
    return NUMBER.sub("#", _without_module(name))


def _without_module(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in ("module", "_module"))


def _prefix_change(names: Collection[str], wanted: Collection[str]) -> Respelling | None:
    """Returns the change that removes or adds the prefix which best matches the reference, or None for none."""
    strip, add = best_prefix(names, wanted)
    if not strip and not add:
        return None
    notice(f"The prefix {strip or add!r} is {'removed' if strip else 'added'}, to match the reference.")

    def naming(name: str) -> str:
        words = name.split(".")
        for count in range(len(words)):
            if _without_module(".".join([*words[:count], ""])) == strip:
                return add + ".".join(words[count:])
        return f"{name} (outside {strip!r})" if name in wanted else name  # it must not pass for the reference's

    return naming


def _module_words_change(names: Collection[str], wanted: Collection[str]) -> Respelling:
    """Returns the change that puts `module` where the reference has it. Numbers stay, as they may yet change."""
    spellings: dict[str, set[str]] = {}
    for name in wanted:
        spellings.setdefault(_pattern(name), set()).add(NUMBER.sub("#", name))
    matched = {_without_module(name) for name in names if name in wanted}

    def naming(name: str) -> str:
        choices = spellings.get(_pattern(name), set())
        if len(choices) != 1 or _without_module(name) in matched:
            return name
        numbers = iter(NUMBER.findall(name))
        return ".".join(next(numbers, word) if word == "#" else word for word in next(iter(choices)).split("."))

    return naming


def best_prefix(names: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """Returns what to take off the names, or to put in front of them, so that most are the reference's."""
    have, want = set(map(_pattern, names)), set(map(_pattern, wanted))
    scores = {(prefix, ""): score for prefix, score in _prefix_scores(have, want).items()}
    scores |= {("", prefix): score for prefix, score in _prefix_scores(want, have).items()}
    best = max(scores.values(), default=0)
    if best <= len(have & want):
        return "", ""

    def explains_all(strip: str, add: str) -> bool:
        """Says whether the prefix matches all names of a side, or all under it.

        Less may be two models that share a few layers.
        """
        under_prefix = sum(name.startswith(strip or add) for name in (have if strip else want))
        return best in (len(want), len(have), under_prefix)

    winners = [choice for choice, score in scores.items() if score == best and explains_all(*choice)]
    if len(winners) > 1:
        raise AmbiguityError(
            f"The names fit equally well with the prefixes {listed(sorted(strip or add for strip, add in winners))}. "
            f"Choose one with {flag('rename')} or {flag('exclude')}."
        )
    return winners[0] if winners else ("", "")


def _prefix_scores(longer: set[str], shorter: set[str]) -> Counter[str]:
    """Counts, for each prefix, how many of `longer` become one of `shorter` without it."""
    scores: Counter[str] = Counter()
    for pattern in longer:
        words = pattern.split(".")
        for count in range(1, min(len(words), _MOST_PREFIX_WORDS + 1)):
            if "#" not in words[:count] and ".".join(words[count:]) in shorter:
                scores[".".join(words[:count]) + "."] += 1
    return scores
