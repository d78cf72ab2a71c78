"""What the numbers in a file's or folder's name mean: its place among the parts, or its step."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from unshard.errors import DamageError
from unshard.wording import numbered

_PART_WORDS = "rank|stage|shard|part|pp|tp|mp|dp|worker|node|gpu|consolidated|random_states|rng_state"
_NUMBER = re.compile(
    rf"(?:(?<![a-z])(?P<part>{_PART_WORDS})|(?P<total>-of|world_?size)"
    r"|(?<![a-z])(?P<step>(?:global_?)?steps?|epoch|ep|iter|iteration|it|ba|batch|update))?[-_.=]?(?P<number>[0-9]{1,15})",
    re.IGNORECASE,
)


class Numbering(NamedTuple):
    family: str  # the name without its numbers
    places: tuple[tuple[str, int], ...]  # such as (("rank", 3),)
    totals: tuple[int, ...]
    steps: tuple[int, ...]
    others: tuple[int, ...]  # numbers that do not say what they count

    @property
    def place(self) -> tuple[int, ...]:
        return tuple(number for _, number in self.places)

    @property
    def label(self) -> str:
        """`optim` for `optim_world_size_2_rank_0.pt`"""
        stem = self.family.rpartition("/")[2]
        stem = _NUMBER.sub("", stem.replace("#", "0")).partition(".")[0]
        return stem.strip("-_ ") or self.family.partition("#")[0].strip("-_. ")


def numbering(name: str) -> Numbering:
    places, totals = [], []
    steps: list[int] = []
    others: list[int] = []
    for match in _NUMBER.finditer(name):
        number = int(match["number"])
        if match["part"] or name.startswith("-of-", match.end()):
            places.append(((match["part"] or "file").lower(), number))
        elif match["total"]:
            totals.append(number)
        else:
            (steps if match["step"] else others).append(number)
    family = re.sub(r"[0-9]+", "#", name)
    return Numbering(family, tuple(places), tuple(totals), tuple(steps), tuple(others))


def missing_places(names: Sequence[Numbering], where: object) -> DamageError | None:
    """Parts are numbered from 0 without gaps, or from 1 where they are called `shard` or `-of-`."""
    words = [word for word, _ in names[0].places]
    axes = [{name.place[axis] for name in names} for axis in range(len(words))]
    grid = 1
    for word, present in zip(words, axes, strict=True):
        first = int(word in ("file", "shard", "part") and 0 not in present)
        last = max(present)
        if names[0].totals and (word == "file" or len(words) == 1):
            last = max(last, first + names[0].totals[-1] - 1)
        if missing := set(range(first, min(last + 1, first + len(present) + 10_000))) - present:
            noun = "rank" if word in ("consolidated", "random_states", "rng_state") else word
            return DamageError(
                f"{where} lacks {numbered(noun, missing)} of the files {names[0].family!r}. Add what is missing, or "
                "pass --like with a checkpoint of the plain model to prove that nothing is."
            )
        grid *= len(present)
    # A rank beside a stage counts on through the stages, so only other numbers form a grid.
    if len(names) < grid and not {"rank", "file", "worker", "gpu"} & set(words[:1] + words[-1:]):
        return DamageError(f"{where} has {len(names)} of the {grid} files {names[0].family!r}. Add what is missing.")
    return None
