"""Which parts of a checkpoint are missing, by the numbers in the names of the others."""

from collections.abc import Sequence
from math import prod

from unshard.errors import DamageError
from unshard.formats.base import Request
from unshard.messages import numbered
from unshard.runs.names import Name
from unshard.runs.words import Meaning, means

_MOST_NAMED = 10_000


class MissingPart(DamageError):
    """The files at hand are sound, but there were more."""


def missing_places(names: Sequence[Name], where: object, request: Request | None = None) -> MissingPart | None:
    """Returns an error if the places in these names have a gap, or else None.

    Parts are numbered from 0, and some kinds from 1. With `request`, the error suggests a reference as the way out.
    """
    advice = request.advise("like", "If nothing is, {} with the plain model proves it.") if request else ""
    family, totals = names[0].family, names[0].totals
    words = [word for word, _ in names[0].places]
    axes = [{name.place[axis] for name in names} for axis in range(len(words))]
    for word, present in zip(words, axes, strict=True):
        total = totals[-1] if totals and (word == "file" or len(words) == 1) else 0
        if missing := _gaps(word, present, total):
            noun = "rank" if means(word, Meaning.CALLED_RANK) else word
            return MissingPart(
                f"{where} lacks {numbered(noun, missing)} of the files {family!r}. Add what is missing.{advice}",
                path=where,
            )
    # A rank beside a stage counts on through the stages, so only other numbers form a grid.
    grid = prod(map(len, axes))
    if len(names) < grid and not any(means(word, Meaning.COUNTS_ON) for word in words):
        return MissingPart(f"{where} has {len(names)} of the {grid} files {family!r}. Add what is missing.", path=where)
    return None


def _gaps(word: str, present: set[int], total: int) -> set[int]:
    """Returns the numbers that are missing among `present`. `total` is how many there should be, or 0 if unknown."""
    from_one = 0 not in present and (means(word, Meaning.FROM_ONE) or max(present) == total)
    first = int(from_one)
    end = max(max(present) + 1, first + total)
    return set(range(first, min(end, first + len(present) + _MOST_NAMED))) - present
