"""The one reading of a file's or folder's name: which of its numbers is a step, and which a place among parts."""

import re
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from unshard.runs.words import Meaning, any_of, meaning_of, means

_Matches = list[re.Match[str]]
_KNOWN_WORD = any_of(Meaning.STEP | Meaning.PLACE | Meaning.METRIC)
_NUMBER = re.compile(
    rf"(?:(?<![a-z])(?P<place>{any_of(Meaning.PLACE)})|(?P<total>[-_]of|world_?size)"
    rf"|(?<![a-z])(?P<word>{any_of(Meaning.STEP | Meaning.CHECKPOINT | Meaning.SAVED)}))?"
    r"[-_.=]?(?P<number>[0-9]{1,15})(?=(?P<of>[-_]of[-_][0-9])?)",
    re.IGNORECASE,
)
_VARIANT = re.compile(rf"(?i)(?<![a-z])({any_of(Meaning.VARIANT)})[-_=]?#|#[bm](?![a-z])")  # or a size, as in `7b`
_PIECE = re.compile(rf"(?i)(?<![a-z])({any_of(Meaning.PIECE)})s?[-_=]?#")
_UNIT = re.compile(rf"(?i)(\.[0-9]+)?(?!{_KNOWN_WORD})[a-z]")  # as in `checkpoint-1.5b`, `it-4bit` or `ckpt-32k`
_METRIC = re.compile(rf"(?i)((?<![a-z])(?:{any_of(Meaning.METRIC)})[-_=]?)-?[0-9]+\.[0-9]+")
# What shows that a number without a word of ours is no step: a name such as `resnet50`, a setting, a fraction, a date.
_BEFORE_OTHER = re.compile(
    rf"(?i)([a-z]|(?<![a-z])({any_of(Meaning.VARIANT | Meaning.METRIC)}|of)[-_=]|[0-9](\.|e-))$",
)
_FRACTION = re.compile(r"\.[0-9]")
_DATE = re.compile(r"(?<![0-9])([0-9]{2}|[0-9]{4})-[0-9]{2}-[0-9]{2}(?![0-9])|(?<![0-9])20[0-9]{6}(?![0-9])")
_AFTER_VARIANT = re.compile(rf"(?i)(?<![a-z])({any_of(Meaning.VARIANT)})[-_=]?[0-9.]+[-_]$")  # as in `lr0.3-500`
# What some producers mean by numbers that they do not label, or label after the fact.
_RESPELLINGS = (
    (re.compile(r"(?<![a-z])([tpmde]p)[-_]rank"), r"\1"),  # NeMo and Neuron: tp_rank_00_pp_rank_001
    (re.compile(r"^model([0-9]+)-mp([1-9][0-9]*)(?=\.safetensors)"), r"model-mp\1-of-\2"),  # DeepSeek: rank, then size
    (re.compile(r"^hf_model_([0-9]{4})_([0-9]+)(?=\.)"), r"hf_model_shard\1_epoch\2"),  # torchtune
    (re.compile(r"^((?:meta|torchtune)_model)_([0-9]+)(?=\.pt)"), r"\1_epoch\2"),
    (re.compile(r"(?<![a-z])ep(?=[0-9]+[-_]ba[0-9])"), "epoch"),  # Composer; elsewhere `ep` may be expert parallelism
)
_SHORT_STEP = re.compile(r"(?i)(?<![a-z])((?:global)?steps?|iter)([-_=]?)([0-9]{1,9}(?:\.[0-9]+)?)([km])(?![a-z])")
_LARGEST_STEP = 10**7  # of several numbers, a larger one is rather a time or a count of samples


class Name(NamedTuple):
    """What a file's or folder's name says, as `read_name` parses it."""

    family: str  # the name without its numbers
    places: tuple[tuple[str, int], ...]  # such as (("rank", 3),)
    totals: tuple[int, ...]  # how many places there are, as in `of-8` or `world_size_8`
    steps: tuple[int, ...]  # numbers that are called a step, an epoch or the like
    others: tuple[int, ...]  # numbers that do not say what they count
    counts: tuple[int, ...]  # what may measure the progress of training: `steps`, or else some of `others`
    meaning: Meaning  # of the words before those
    series: str  # the name without the numbers that change from one save to the next

    @property
    def step(self) -> int | None:
        """The count that is most likely a step."""
        if not self.counts or self.steps:
            return max(self.steps, default=None)
        if not self.meaning:
            return self.counts[-1]
        return max((count for count in self.counts if count < _LARGEST_STEP), default=self.counts[0])

    @property
    def is_called_step(self) -> bool:
        return bool(self.meaning & (Meaning.STEP | Meaning.CHECKPOINT))

    @property
    def is_called_last(self) -> bool:
        return any(means(word, Meaning.LAST) for word in self.words)

    def proves_series(self, recorded_step: int | None) -> bool:
        """Says whether it is sure that `series` leaves out only a step, in a checkpoint that has recorded this one."""
        if not self.counts or Meaning.PRUNED in self.meaning:
            return bool(self.counts)
        return Meaning.SAVED in self.meaning if recorded_step is None else recorded_step == self.counts[-1]

    @property
    def place(self) -> tuple[int, ...]:
        return tuple(number for _, number in self.places)

    @property
    def stage(self) -> int | None:
        return next((number for word, number in self.places if means(word, Meaning.STAGE)), None)

    @property
    def is_slice(self) -> bool:
        """Whether a place in it, such as `tp1`, shows that the file is not the whole model."""
        return any(means(word, Meaning.SLICE) for word, _ in self.places)

    @property
    def is_variant(self) -> bool:
        """Whether a number in it tells runs or models apart, as in `seed3` or `7b`."""
        return not self.places and bool(_VARIANT.search(self.family))

    @property
    def words(self) -> list[str]:
        return re.findall("[a-z]+", self.family.lower())

    @property
    def label(self) -> str:
        """The name's words without its numbers and ending, such as `optim` for `optim_world_size_2_rank_0.pt`."""
        stem = self.family.rpartition("/")[2].replace("#", "0")
        stem = _NUMBER.sub(lambda match: "" if _calls_step(match) else match["word"] or "", stem).partition(".")[0]
        return stem.strip("-_ ") or self.family.partition("#")[0].strip("-_. ")


@lru_cache(maxsize=1 << 16)  # every save asks it of every name in its run
def read_name(name: str) -> Name:
    """Parses a name, and sorts its numbers into steps, places, totals and others."""
    spelled = in_full = _SHORT_STEP.sub(_write_out, name)
    for pattern, replacement in _RESPELLINGS:
        spelled = pattern.sub(replacement, spelled)
    family, matches = re.sub(r"[0-9]+", "#", in_full), list(_NUMBER.finditer(spelled))
    is_parallel = any(means(str(match["place"]).lower(), Meaning.PARALLEL) for match in matches)
    places: list[tuple[str, int]] = []
    totals, steps, others = _Matches(), _Matches(), _Matches()
    for match in matches:
        word = (match["place"] or (match["word"] if _calls_step(match) else "file")).lower()
        if match["place"] or (word == "ep" and is_parallel) or (match["of"] and not _calls_step(match)):
            places.append((word, int(match["number"])))
        else:
            (totals if match["total"] else steps if _calls_step(match) else others).append(match)
    counts = steps or ([] if _PIECE.search(family) else _likely_counts(others))
    meaning, series = _series(spelled, counts)
    return Name(
        family, tuple(places), _numbers(totals), _numbers(steps), _numbers(others), _numbers(counts), meaning, series
    )


def _likely_counts(others: _Matches) -> _Matches:
    """Returns the numbers that may count steps. Those before a word such as `checkpoint` belong to a name."""
    counts = [match for match in others if _may_count(match)]
    return counts[next((n for n, match in enumerate(counts) if Meaning.CHECKPOINT in _meaning(match)), 0) :]


def _series(name: str, counts: _Matches) -> tuple[Meaning, str]:
    """Returns what the words before the counts mean, and the name without those that are surest to be a step."""
    changing = [match for match in counts if Meaning.PRUNED in _meaning(match)] or counts[-1:]
    meaning = reduce(or_, map(_meaning, counts), Meaning(0))
    if changing and not _meaning(changing[-1]):
        meaning &= ~Meaning.SAVED  # in `model_0001_3`, the word says nothing about the last number
    for match in reversed(changing):
        name = f"{name[: match.start('number')]}#{name[match.end() :]}"
    return meaning, _METRIC.sub(r"\1#", name)


def _numbers(matches: _Matches) -> tuple[int, ...]:
    return tuple(int(match["number"]) for match in matches)


def _write_out(short: re.Match[str]) -> str:
    """Turns `step-1.5k` into `step-1500`."""
    return f"{short[1]}{short[2]}{round(float(short[3]) * (1000 if short[4] in 'kK' else 1_000_000))}"


def _meaning(match: re.Match[str]) -> Meaning:
    """Returns what the word before a number means. A name that is only a number is that of something saved."""
    before, after = match.string[: match.start("number")], match.string[match.end() :]
    if match["word"]:
        return meaning_of(match["word"].lower())
    is_bare = not before and after[:1] in ("", ".")
    return Meaning.SAVED if is_bare or _AFTER_VARIANT.search(before) else Meaning(0)


def _calls_step(match: re.Match[str]) -> bool:
    """Says whether the word before a number calls it a step, an epoch or the like."""
    word = (match["word"] or "").lower()
    return means(word, Meaning.STEP) and not (len(word) == 2 and _UNIT.match(match.string, match.end()))


def _may_count(match: re.Match[str]) -> bool:
    """Says whether a number may count steps: it is no size, fraction, date or setting, nor the end of a word."""
    name, start, end = match.string, match.start("number"), match.end()
    if _UNIT.match(name, end) or _FRACTION.match(name, end):
        return False
    is_date = any(date.start() <= start < date.end() for date in _DATE.finditer(name))
    is_padded = name[start] == "0" and end - start > 3 and name[start - 1 : start].isalpha()  # as in `opt000300`
    return bool(match["word"]) or is_padded or not (_BEFORE_OTHER.search(name[:start]) or is_date)
