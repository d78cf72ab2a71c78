"""What the numbers in a file's or folder's name mean: its place among the parts, or its step."""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from unshard.discovery.words import Meaning, any_of, means
from unshard.errors import DamageError
from unshard.formats.base import Request
from unshard.messages import numbered
from unshard.patterns import regex

_NUMBER = regex(
    rf"(?:(?<![a-z])(?P<place>{any_of(Meaning.PLACE)})|(?P<total>[-_]of|world_?size)"
    rf"|(?<![a-z])(?P<step>{any_of(Meaning.STEP)}))?"
    r"[-_.=]?(?P<number>[0-9]{1,15})(?=(?P<of>[-_]of[-_][0-9])?)",
    re.IGNORECASE,
)
_VARIANT = regex(rf"(?i)(?<![a-z])({any_of(Meaning.VARIANT)})[-_=]?#")
_PIECE = regex(rf"(?i)(?<![a-z])({any_of(Meaning.PIECE)})s?[-_=]?#")
# A number with a unit is no step, as in `checkpoint-1.5b`, `it-4bit` or `ckpt-32k`, but `step-10k` is one.
_NO_UNIT = rf"(?![0-9]|(?:\.[0-9]+)?(?!{any_of(Meaning.PRUNED)}|{any_of(Meaning.METRIC)})[a-z])"
_THOUSANDS = rf"(?:{any_of(Meaning.STEP)})[-_=]?[0-9]+k(?![a-z])"
# `ep` alone may be expert parallelism, but not before a count of batches.
_PRUNED_WORD = rf"(?:{any_of(Meaning.PRUNED)}|ep(?=[0-9]+[-_]ba[0-9]))[-_=]?"
_PRUNED_STEP = regex(rf"(?<![a-z])(?i:(?={_THOUSANDS}|{_PRUNED_WORD}[0-9]+{_NO_UNIT})({_PRUNED_WORD}))[0-9]+")
_METRIC = regex(rf"(?i)((?<![a-z])(?:{any_of(Meaning.METRIC)})[-_=]?)-?[0-9]+\.[0-9]+")
# What some producers mean by numbers that they do not label, or label after the fact.
_RESPELLINGS = (
    (regex(r"(?<![a-z])([tpmde]p)[-_]rank"), r"\1"),  # NeMo and Neuron: tp_rank_00_pp_rank_001
    (regex(r"^model([0-9]+)-mp([1-9][0-9]*)(?=\.safetensors)"), r"model-mp\1-of-\2"),  # DeepSeek: rank, then size
    (regex(r"^hf_model_([0-9]{4})_([0-9]+)(?=\.)"), r"hf_model_shard\1_epoch\2"),  # torchtune
    (regex(r"^((?:meta|torchtune)_model)_([0-9]+)(?=\.pt)"), r"\1_epoch\2"),
)
_SHORT_STEP = regex(r"(?i)(?<![a-z])((?:global)?steps?|iter)([-_=]?)([0-9]{1,9}(?:\.[0-9]+)?)([km])(?![a-z])")
_LAST_NUMBER = regex(r"(?P<before>(?:.*[^0-9])?)(?P<number>[0-9]{1,15})(?P<after>(?:\.[A-Za-z]+)*)", re.DOTALL)
# What stands before a last number that is a step: nothing, a word for what is saved, or a variant with its own number.
_BEFORE_STEP = regex(
    rf"(?i)^$|(?<![a-z])({any_of(Meaning.SAVED)})[-_=]?$|(?<![a-z])({any_of(Meaning.VARIANT)})[-_=]?[0-9.]+[-_]$"
)
_BEFORE_OTHER = regex(
    rf"(?i)(?<![a-z])({any_of(Meaning.VARIANT)}|{any_of(Meaning.PLACE)}|{any_of(Meaning.PIECE)}|v|version|of)[-_=]?$"
    r"|[0-9](\.|e-)$"
)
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
        return next((number for word, number in self.places if means(word, Meaning.STAGE)), None)

    @property
    def is_slice(self) -> bool:
        return any(means(word, Meaning.SLICE) for word, _ in self.places)

    @property
    def is_variant(self) -> bool:
        return not self.places and bool(_VARIANT.search(self.family))

    @property
    def may_count_steps(self) -> bool:
        """Says whether the numbers in `others` may be steps."""
        return not _VARIANT.search(self.family) and not _PIECE.search(self.family)

    @property
    def label(self) -> str:
        """The name's words without its numbers and ending, such as `optim` for `optim_world_size_2_rank_0.pt`."""
        stem = self.family.rpartition("/")[2]
        stem = _NUMBER.sub("", stem.replace("#", "0")).partition(".")[0]
        return stem.strip("-_ ") or self.family.partition("#")[0].strip("-_. ")


@lru_cache(maxsize=1 << 16)  # discovery asks it of each name many times
def numbering(name: str) -> Numbering:
    spelled = in_full = _SHORT_STEP.sub(_write_out, name)
    for pattern, replacement in _RESPELLINGS:
        spelled = pattern.sub(replacement, spelled)
    matches = list(_NUMBER.finditer(spelled))
    is_parallel = any(means(str(match["place"]).lower(), Meaning.PARALLEL) for match in matches)
    places: list[tuple[str, int]] = []
    numbers: dict[str | None, list[int]] = {"total": [], "step": [], None: []}
    for match in matches:
        number, word = int(match["number"]), (match["place"] or match["step"] or "file").lower()
        if match["place"] or (word == "ep" and is_parallel) or (match["of"] and not match["step"]):
            places.append((word, number))
        else:
            numbers["total" if match["total"] else "step" if match["step"] else None].append(number)
    return Numbering(re.sub(r"[0-9]+", "#", in_full), tuple(places), *map(tuple, numbers.values()))


def _write_out(short: re.Match[str]) -> str:
    """Turns `step-1.5k` into `step-1500`."""
    return f"{short[1]}{short[2]}{round(float(short[3]) * (1000 if short[4] in 'kK' else 1_000_000))}"


def series_of(name: str, step: int | None = None) -> str:
    """Blanks the numbers of a name that are surely its step, and a metric beside them.

    A last number that nothing calls a step is one only where the checkpoint has recorded it as its `step`.
    """
    without_steps = _PRUNED_STEP.sub(r"\1#", name)
    if without_steps != name:
        return _METRIC.sub(r"\1#", without_steps)
    last = _LAST_NUMBER.fullmatch(name)
    if not last or _BEFORE_OTHER.search(last["before"]):
        return name
    is_step = int(last["number"]) == step or _BEFORE_STEP.search(last["before"])
    return f"{last['before']}#{last['after']}" if is_step else name


def possible_series_of(name: str) -> str:
    """Returns the series of a checkpoint that has recorded its last number as its step."""
    last = _LAST_NUMBER.fullmatch(name)
    return series_of(name, int(last["number"]) if last else None)


@lru_cache(maxsize=1 << 16)  # every save asks it of every name in its run
def step_in_name(name: str) -> int | None:
    """Returns the number that is most likely a step. That is enough for an order, and not for removing anything."""
    if steps := numbering(name).steps:
        return max(steps)
    if called := _PRUNED_STEP.search(name):
        return int(called[0].removeprefix(called[1])[:15])
    last = _LAST_NUMBER.fullmatch(name)
    if not last or _BEFORE_OTHER.search(last["before"]):
        return None
    is_glued = last["before"][-1:].isalpha() and not _BEFORE_STEP.search(last["before"])  # as in `resnet50`
    return None if is_glued else int(last["number"])


def is_called_last(name: str) -> bool:
    return any(means(word, Meaning.LAST) for word in re.findall("[a-z]+", name.lower()))


class MissingPart(DamageError):
    """The files at hand are sound, but there were more."""


def missing_places(names: Sequence[Numbering], where: object, request: Request | None = None) -> MissingPart | None:
    """Parts are numbered from 0 without gaps; some kinds from 1. Give `request` where a reference would do."""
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
    from_one = 0 not in present and (means(word, Meaning.FROM_ONE) or max(present) == total)
    first = int(from_one)
    end = max(max(present) + 1, first + total)
    return set(range(first, min(end, first + len(present) + _MOST_NAMED))) - present
