"""The steps that recipes are made of. Each runs both ways, and only moves elements.

A step names whole words of a name, so `attention.wq` covers its weight and its bias in every layer. `^` anchors it at
the start, and `*` stands for a number. Steps cut, stack and reorder along the first dimension.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Protocol

from unshard.catalog import Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.moves import concatenated, unstacked, window
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.catalog.operations.zeros import if_zero, zeros
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import counted, listed, notice
from unshard.options import flag


class Weight(NamedTuple):
    tensor: Tensor
    origins: tuple[str, ...]  # the names of what it is made from


Weights = dict[str, Weight]
Wanted = Mapping[str, Shape]  # the framework's names and shapes, where a reference gives them; otherwise empty


class Step(Protocol):
    def apply(self, weights: Weights) -> Weights:
        """Goes from the framework's layout towards `save_pretrained`'s."""

    def undo(self, weights: Weights, wanted: Wanted) -> Weights: ...


@cache
def pattern(words: str) -> re.Pattern[str]:
    body = re.escape(words.removeprefix("^")).replace(r"\*", "(?P<number>[0-9]+)")
    return re.compile(("^" if words.startswith("^") else r"(?<![^.])") + body + r"(?![^.])")


def _spell(found: re.Match[str], words: str) -> str:
    """Returns the name that was searched, with `words` in place of those found."""
    words = words.removeprefix("^").replace("*", found.groupdict().get("number", "*"))
    return found.string[: found.start()] + words + found.string[found.end() :]


def _replace(weights: Weights, words: str, change: Callable[[re.Match[str], Weight], Weights]) -> Weights:
    result: Weights = {}
    search, plain = pattern(words).search, words.removeprefix("^").partition("*")[0]
    for name, weight in weights.items():
        found = search(name) if plain in name else None
        for new, changed in change(found, weight).items() if found else [(name, weight)]:
            if (other := result.setdefault(new, changed)).tensor is not changed.tensor:
                raise MismatchError(
                    f"{listed([*other.origins, *changed.origins])} both stand for {new!r}, so the checkpoint mixes two "
                    "layouts. Give the files of only one."
                )
    return result


def _require_plain(found: re.Match[str], weight: Weight) -> Tensor:
    """A scale or an adapter's factor beside a weight is not laid out as the weight is."""
    if found.string[found.end() :] not in ("", ".weight", ".bias") or not weight.tensor.shape:
        raise UnsupportedError(
            f"{listed(weight.origins, 1)} is no plain weight or bias, and belongs to a layer that the other layout "
            f"cuts differently. Dequantize with {flag('dtype')}, or merge adapters with {flag('merge_lora')}."
        )
    return weight.tensor


def _misfit(weight: Weight, expectation: str) -> MismatchError:
    return MismatchError(
        f"{listed(weight.origins, 1)} is {weight.tensor}, which is not {expectation}. Check that the config is this "
        "model's."
    )


def _join(parts: Mapping[str, Weight | None], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    present = [part for part in parts.values() if part]
    origins = tuple(origin for part in present for origin in part.origins)
    if absent := [name for name, part in parts.items() if not part]:
        raise MismatchError(f"{listed(origins, 2)} cannot be joined without {listed(absent, 3)}.", missing=absent)
    if len({(part.tensor.dtype, part.tensor.shape[1:]) for part in present}) > 1:
        kinds = ", ".join(dict.fromkeys(str(part.tensor) for part in present))
        raise MismatchError(f"{listed(origins, 3)} are one tensor in the other layout, and differ: {kinds}.")
    return Weight(join([part.tensor for part in present]), origins)


def _join_named(weights: Weights, parts: Sequence[str], whole: str, join: Callable[[list[Tensor]], Tensor]) -> Weights:
    """Whichever part comes first stands for them all."""
    done = set[str]()

    def change(found: re.Match[str], weight: Weight) -> Weights:
        _require_plain(found, weight)
        if (name := _spell(found, whole)) in done:
            return {}
        done.add(name)
        return {name: _join({(one := _spell(found, part)): weights.get(one) for part in parts}, join)}

    result = weights
    for part in parts:
        result = _replace(result, part, change)
    return result


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return window(tensor, tensor.box.along(0, start, count))


@dataclass(frozen=True)
class Rename:
    own: str
    hf: str
    also: str = ""  # another of the framework's names for it, which is restored where the reference has it

    def apply(self, weights: Weights) -> Weights:
        for words in filter(None, (self.own, self.also)):
            weights = _replace(weights, words, lambda found, weight: {_spell(found, self.hf): weight})
        return weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        def change(found: re.Match[str], weight: Weight) -> Weights:
            return {_spell(found, self.also if self.also and _spell(found, self.also) in wanted else self.own): weight}

        return _replace(weights, self.hf, change)


def renames(table: Mapping[str, str]) -> list[Step]:
    return [Rename(own, hf) for own, hf in table.items()]


@dataclass(frozen=True)
class Split:
    """A fused tensor has `groups` runs of rows, each with a share of every part. The parts are equal, or as `rows`."""

    fused: str
    parts: tuple[str, ...]
    rows: tuple[int, ...] = ()  # of each part in one group
    groups: int = 1

    def apply(self, weights: Weights) -> Weights:
        def change(found: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(found, weight)
            rows = self.rows or (tensor.shape[0] // len(self.parts) // self.groups,) * len(self.parts)
            if sum(rows) * self.groups != tensor.shape[0]:
                raise _misfit(weight, f"{self.groups} times {' + '.join(map(str, rows))} rows")
            parts = {}
            for part, start, count in zip(self.parts, accumulate(rows, initial=0), rows, strict=False):
                shares = [_rows(tensor, group * sum(rows) + start, count) for group in range(self.groups)]
                parts[_spell(found, part)] = Weight(concatenated(shares), weight.origins)
            return parts

        return _replace(weights, self.fused, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return _join_named(weights, self.parts, self.fused, self._fuse)

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        rows = self.rows or (parts[0].shape[0] // self.groups,) * len(parts)
        if (lengths := [part.shape[0] for part in parts]) != [count * self.groups for count in rows]:
            raise MismatchError(
                f"{listed(self.parts)} have {lengths} rows, not {self.groups} times {list(rows)}. Check that the "
                "config is this model's."
            )
        pairs = list(zip(parts, rows, strict=True))
        return concatenated([_rows(part, group * n, n) for group in range(self.groups) for part, n in pairs])


@dataclass(frozen=True)
class Unstack:
    """The first dimension becomes names: those that are listed, or one with a number for its `*`."""

    whole: str
    parts: str | tuple[str, ...]

    def apply(self, weights: Weights) -> Weights:
        def change(found: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(found, weight)
            parts: Sequence[str] = self.parts
            if isinstance(parts, str):
                parts = [parts.replace("*", str(number)) for number in range(tensor.shape[0])]
            if len(parts) != tensor.shape[0]:
                raise _misfit(weight, f"a stack of {len(parts)}")
            return {_spell(found, part): Weight(unstacked(tensor, n), weight.origins) for n, part in enumerate(parts)}

        return _replace(weights, self.whole, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        if not isinstance(numbered := self.parts, str):
            return _join_named(weights, numbered, self.whole, _stack)
        stacks: dict[str, list[re.Match[str]]] = {}
        for match in filter(None, map(pattern(numbered).search, weights)):
            stacks.setdefault(_spell(match, self.whole), []).append(match)

        def change(found: re.Match[str], weight: Weight) -> Weights:
            _require_plain(found, weight)
            members = stacks.pop(name := _spell(found, self.whole), [])
            names = [_spell(found, numbered.replace("*", str(number))) for number in range(len(members))]
            return {name: _join({one: weights.get(one) for one in names}, _stack)} if members else {}

        return _replace(weights, numbered, change)


def _stack(tensors: list[Tensor]) -> Tensor:
    if len(lengths := {tensor.shape[0] for tensor in tensors}) > 1:
        raise MismatchError(f"Tensors of {sorted(lengths)} rows cannot be stacked. Check that they are one model's.")
    return stacked(tensors)


@dataclass(frozen=True)
class Reorder:
    """For rotary embeddings, Meta's code pairs a head's neighbouring rows, and transformers' pairs its two halves."""

    words: str
    head: int  # its rows

    def apply(self, weights: Weights) -> Weights:
        return self._transpose(weights, (self.head // 2, 2))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return self._transpose(weights, (2, self.head // 2))

    def _transpose(self, weights: Weights, head: Shape) -> Weights:
        def change(found: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(found, weight)
            heads, rest = divmod(tensor.shape[0], self.head)
            if rest or self.head % 2:
                raise _misfit(weight, f"made of heads of {counted(self.head, 'row')} in pairs")
            turned = transposed(reshaped(tensor, (heads, *head, *tensor.shape[1:])), 1, 2)
            return {found.string: Weight(reshaped(turned, tensor.shape), weight.origins)}

        return _replace(weights, self.words, change)


@dataclass(frozen=True)
class Trim:
    """Rows past `rows` are padding. They come back as zeros, as many as the reference has."""

    names: tuple[str, ...]
    rows: int | None

    def apply(self, weights: Weights) -> Weights:
        rows = self.rows
        padded = [name for name in self.names if rows and name in weights and weights[name].tensor.shape > (rows + 1,)]
        if not rows or not padded:
            return weights
        notice(f"Cut to the vocabulary's {counted(rows, 'row')}, since Megatron pads it: {listed(padded)}.")
        return self._resize(weights, padded, cache(lambda tensor: _rows(tensor, 0, rows)))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        rows = max((wanted[name][0] for name in self.names if name in wanted), default=0)
        short = [name for name in self.names if name in weights and weights[name].tensor.shape < (rows,)]
        if short:
            notice(f"Padded with zeros to {counted(rows, 'row')}: {listed(short)}.")

        def pad(tensor: Tensor) -> Tensor:
            return concatenated([tensor, zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])

        return self._resize(weights, short, cache(pad))

    def _resize(self, weights: Weights, names: Iterable[str], resize: Callable[[Tensor], Tensor]) -> Weights:
        return weights | {name: weights[name]._replace(tensor=resize(weights[name].tensor)) for name in names}


@dataclass(frozen=True)
class Drop:
    """For what is not learned, such as a table that the model computes when it is built."""

    words: str

    def apply(self, weights: Weights) -> Weights:
        if names := list(filter(pattern(self.words).search, weights)):
            notice(f"Left out, since they are not learned and the other layout lacks them: {listed(names, 3)}.")
        return _replace(weights, self.words, lambda *_: {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return weights


@dataclass(frozen=True)
class Zero:
    """A bias for the matrix `beside`, which the other layout cannot express. It must be zero, and comes back so."""

    words: str
    beside: str

    def apply(self, weights: Weights) -> Weights:
        result = dict(weights)
        for found in filter(None, map(pattern(self.words).search, weights)):
            bias, matrix = weights[found.string], _spell(found, self.beside)
            refusal = (
                f"{listed(bias.origins)} is not zero, and the Hugging Face model has no such bias. Without it the "
                "model would compute something else."
            )
            if matrix in weights:
                guarded = if_zero(weights[matrix].tensor, result.pop(found.string).tensor, refusal)
                result[matrix] = weights[matrix]._replace(tensor=guarded)
        return result

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        def change(found: re.Match[str], weight: Weight) -> Weights:
            bias = Weight(zeros(weight.tensor.shape[:1], DTYPES["float32"]), ())
            return {found.string: weight, _spell(found, self.words): bias}

        return _replace(weights, self.beside, change)


@dataclass(frozen=True)
class OneWay:
    """For a variant that is read, and never written."""

    step: Step

    def apply(self, weights: Weights) -> Weights:
        return self.step.apply(weights)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return weights


@dataclass(frozen=True)
class OldName:
    """For what published folders call otherwise than `save_pretrained` does today."""

    old: str
    new: str

    def apply(self, weights: Weights) -> Weights:
        return weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Rename(self.old, self.new).apply(weights)
