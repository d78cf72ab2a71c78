"""What the numbers in a file's or folder's name mean: its place among the parts, or its step."""

import re
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from unshard.errors import DamageError
from unshard.messages import numbered

# The words in front of a number that make it a place, by what a file of that name holds.
_RANKS = ("rank", "worker", "gpu", "node", "dp")  # a shard, a stage or a whole replica
_RANK_STATES = ("random_states", "rng_state")
_STAGES = ("stage", "pp")
_SLICES = ("tp", "mp", "pp", "ep", "shard", "consolidated", "file")  # never the whole model
_FROM_ONE = ("file", "shard", "part")  # may count from 1; `file` stands for the first number of `1-of-3`
_PARALLEL = {"tp", "pp", "mp", "dp"}  # beside one of these, `ep` is expert parallelism and not an epoch

_NUMBER = re.compile(
    rf"(?:(?<![a-z])(?P<place>{'|'.join((*_RANKS, *_RANK_STATES, *_STAGES))}|tp|mp|shard|consolidated|part)"
    r"|(?P<total>[-_]of|world_?size)"
    r"|(?<![a-z])(?P<step>(?:global_?)?steps?|epoch|ep|iter|iteration|it|ba|batch|update))?"
    r"[-_.=]?(?P<number>[0-9]{1,15})(?=(?P<of>[-_]of[-_][0-9])?)",
    re.IGNORECASE,
)
# After these words a higher number is not newer: it is another run or variant, or another piece of the model.
_VARIANT = re.compile(r"(?<![a-z])(seed|fold|trial|run|exp|lr|fp|bf|int)[-_=]?#", re.IGNORECASE)
_PIECE = re.compile(r"(?<![a-z])(layer|block|expert|chunk)s?[-_=]?#", re.IGNORECASE)
# Pruning goes by these words alone, since it removes what it takes for an earlier step.
_PRUNED_STEP = re.compile(r"(?i)((?:steps?|epoch|iter|iteration|update|checkpoint|ckpt)[-_=]?)[0-9]+")
_METRIC = re.compile(r"(?i)((?<![a-z])(?:loss|acc|accuracy|score|ppl)[-_=]?)-?[0-9]+\.[0-9]+")
_OTHER_RUN = re.compile(r"(?i)(?<![a-z])(seed|fold|trial)[-_=]?[0-9]+[^0-9]*$")
_MOST_NAMED = 10_000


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
    def stage(self) -> int | None:
        return next((number for word, number in self.places if word in _STAGES), None)

    @property
    def is_slice(self) -> bool:
        return any(word in _SLICES for word, _ in self.places)

    @property
    def is_variant(self) -> bool:
        return not self.places and bool(_VARIANT.search(self.family))

    @property
    def may_count_steps(self) -> bool:
        """Whether `others` may."""
        return not _VARIANT.search(self.family) and not _PIECE.search(self.family)

    @property
    def label(self) -> str:
        """`optim` for `optim_world_size_2_rank_0.pt`"""
        stem = self.family.rpartition("/")[2]
        stem = _NUMBER.sub("", stem.replace("#", "0")).partition(".")[0]
        return stem.strip("-_ ") or self.family.partition("#")[0].strip("-_. ")


def numbering(name: str) -> Numbering:
    matches = list(_NUMBER.finditer(name))
    is_parallel = any(str(match["place"]).lower() in _PARALLEL for match in matches)
    places: list[tuple[str, int]] = []
    numbers: dict[str | None, list[int]] = {"total": [], "step": [], None: []}
    for match in matches:
        number, word = int(match["number"]), (match["place"] or match["step"] or "file").lower()
        if match["place"] or (word == "ep" and is_parallel) or (match["of"] and not match["step"]):
            places.append((word, number))
        else:
            numbers["total" if match["total"] else "step" if match["step"] else None].append(number)
    return Numbering(re.sub(r"[0-9]+", "#", name), tuple(places), *map(tuple, numbers.values()))


def series_of(name: str) -> str:
    """The name without its step: the numbers that are called one, and a metric beside them; or else the last number."""
    without_steps = _PRUNED_STEP.sub(r"\1#", name)
    if without_steps != name:
        return _METRIC.sub(r"\1#", without_steps)
    return name if _OTHER_RUN.search(name) else re.sub(r"[0-9]+(?=[^0-9]*$)", "#", name)


class MissingPart(DamageError):
    """The files at hand are sound, but there were more."""


def missing_places(names: Sequence[Numbering], where: object) -> MissingPart | None:
    """Parts are numbered from 0 without gaps; some kinds from 1."""
    family, totals = names[0].family, names[0].totals
    words = [word for word, _ in names[0].places]
    axes = [{name.place[axis] for name in names} for axis in range(len(words))]
    for word, present in zip(words, axes, strict=True):
        total = totals[-1] if totals and (word == "file" or len(words) == 1) else 0
        if missing := _gaps(word, present, total):
            noun = "rank" if word in ("consolidated", *_RANK_STATES) else word
            return MissingPart(
                f"{where} lacks {numbered(noun, missing)} of the files {family!r}. Add what is missing, or pass "
                "--like with a checkpoint of the plain model to prove that nothing is."
            )
    # A rank beside a stage counts on through the stages, so only other numbers form a grid.
    grid = prod(map(len, axes))
    if len(names) < grid and not {"rank", "file", "worker", "gpu"} & set(words):
        return MissingPart(f"{where} has {len(names)} of the {grid} files {family!r}. Add what is missing.")
    return None


def _gaps(word: str, present: set[int], total: int) -> set[int]:
    from_one = 0 not in present and (word in _FROM_ONE or max(present) == total)
    first = int(from_one)
    end = max(max(present) + 1, first + total)
    return set(range(first, min(end, first + len(present) + _MOST_NAMED))) - present
