"""Steps that move elements. They cut, join and reorder along the first dimension, unless they say otherwise."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from unshard.catalog import Shape, Tensor
from unshard.catalog.operations.moves import concatenated, unstacked, window
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.edits.recipes.steps.weights import Wanted, Weight, Weights, add, pattern, replaced, respelled
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import counted, listed
from unshard.options import flag


def _require_plain(match: re.Match[str], weight: Weight) -> Tensor:
    """Refuses a scale or an adapter's factor beside a weight, which is not laid out as the weight is."""
    if match.string[match.end() :] not in ("", ".weight", ".bias") or not weight.tensor.shape:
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
    origins = tuple(dict.fromkeys(origin for part in present for origin in part.origins))
    if absent := [name for name, part in parts.items() if not part]:
        raise MismatchError(f"{listed(origins, 2)} cannot be joined without {listed(absent, 3)}.", missing=absent)
    if len({(part.tensor.dtype, part.tensor.shape[1:]) for part in present}) > 1:
        kinds = ", ".join(dict.fromkeys(str(part.tensor) for part in present))
        raise MismatchError(f"{listed(origins, 3)} are one tensor in the other layout, and differ: {kinds}.")
    return Weight(join([part.tensor for part in present]), origins, present[0].state)


def _join_named(weights: Weights, parts: Sequence[str], whole: str, join: Callable[[list[Tensor]], Tensor]) -> Weights:
    """Puts the joined tensor where the first of its parts stood. It may have the name of one of them."""
    joined: Weights = {}
    members: dict[str, str] = {}
    for part in parts:
        for match in filter(None, map(pattern(part).search, weights)):
            _require_plain(match, weights[match.string])
            if (name := members.setdefault(match.string, respelled(match, whole))) not in joined:
                joined[name] = _join({(one := respelled(match, other)): weights.get(one) for other in parts}, join)
    result: Weights = {}
    for name, weight in weights.items():
        add(result, *((members[name], joined[members[name]]) if name in members else (name, weight)))
    return result


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return window(tensor, tensor.box.along(0, start, count))


def _rearranged(weights: Weights, words: str, change: Callable[[Weight], Tensor]) -> Weights:
    def checked(match: re.Match[str], weight: Weight) -> Weights:
        _require_plain(match, weight)
        return {match.string: weight.but(change(weight))}

    return replaced(weights, words, checked)


@dataclass(frozen=True)
class Split:
    """Cuts a fused tensor into parts, which are equal or have these `rows`.

    With `groups`, it has that many runs of rows, each with a share of every part. `rows` then counts one run's.
    """

    fused: str
    parts: Sequence[str]
    rows: Sequence[int] = ()
    groups: int = 1

    def apply(self, weights: Weights) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(match, weight)
            rows = self.rows or (tensor.shape[0] // len(self.parts) // self.groups,) * len(self.parts)
            if sum(rows) * self.groups != tensor.shape[0] or len(rows) != len(self.parts):
                raise _misfit(weight, f"{self.groups} times {' + '.join(map(str, rows))} rows")
            parts = {}
            for part, start, count in zip(self.parts, accumulate(rows, initial=0), rows, strict=False):
                shares = [_rows(tensor, group * sum(rows) + start, count) for group in range(self.groups)]
                parts[respelled(match, part)] = weight.but(concatenated(shares))
            return parts

        return replaced(weights, self.fused, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return _join_named(weights, self.parts, self.fused, self._fuse)

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        rows = self.rows or (parts[0].shape[0] // self.groups,) * len(parts)
        if (lengths := [part.shape[0] for part in parts]) != [count * self.groups for count in rows]:
            advice = "Check that the config is this model's." if self.rows else "A recipe must give unequal `rows`."
            raise MismatchError(
                f"{listed(self.parts)} have {lengths} rows, not {self.groups} times {list(rows)}. {advice}"
            )
        pairs = list(zip(parts, rows, strict=True))
        return concatenated([_rows(part, group * n, n) for group in range(self.groups) for part, n in pairs])


@dataclass(frozen=True)
class Join:
    """Joins parts into a fused tensor. It is `Split` the other way round, and takes the same `rows` and `groups`."""

    parts: Sequence[str]
    fused: str
    rows: Sequence[int] = ()
    groups: int = 1

    def apply(self, weights: Weights) -> Weights:
        return Split(self.fused, self.parts, self.rows, self.groups).undo(weights, {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Split(self.fused, self.parts, self.rows, self.groups).apply(weights)


@dataclass(frozen=True)
class Unstack:
    """Turns the first dimension into names: those that are listed, or one with a number for its `*`."""

    whole: str
    parts: str | Sequence[str]

    def apply(self, weights: Weights) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(match, weight)
            parts: Sequence[str] = self.parts
            if isinstance(parts, str):
                parts = [parts.replace("*", str(number)) for number in range(tensor.shape[0])]
            if len(parts) != tensor.shape[0]:
                raise _misfit(weight, f"a stack of {len(parts)}")
            return {respelled(match, part): weight.but(unstacked(tensor, n)) for n, part in enumerate(parts)}

        return replaced(weights, self.whole, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        if not isinstance(numbered := self.parts, str):
            return _join_named(weights, numbered, self.whole, _stack)
        stacks: dict[str, list[re.Match[str]]] = {}
        for member in filter(None, map(pattern(numbered).search, weights)):
            stacks.setdefault(respelled(member, self.whole), []).append(member)

        def change(match: re.Match[str], weight: Weight) -> Weights:
            _require_plain(match, weight)
            members = stacks.pop(name := respelled(match, self.whole), [])
            names = [respelled(match, numbered.replace("*", str(number))) for number in range(len(members))]
            return {name: _join({one: weights.get(one) for one in names}, _stack)} if members else {}

        return replaced(weights, numbered, change)


@dataclass(frozen=True)
class Stack:
    """Stacks tensors along a new first dimension. It is `Unstack` the other way round."""

    parts: str | Sequence[str]
    whole: str

    def apply(self, weights: Weights) -> Weights:
        return Unstack(self.whole, self.parts).undo(weights, {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Unstack(self.whole, self.parts).apply(weights)


def _stack(tensors: list[Tensor]) -> Tensor:
    if len(lengths := {tensor.shape[0] for tensor in tensors}) > 1:
        raise MismatchError(f"Tensors of {sorted(lengths)} rows cannot be stacked. Check that they are one model's.")
    return stacked(tensors)


@dataclass(frozen=True)
class Transpose:
    """Swaps two axes, by default the last two. It leaves vectors alone."""

    words: str
    axes: tuple[int, int] = (-2, -1)

    def apply(self, weights: Weights) -> Weights:
        def change(weight: Weight) -> Tensor:
            if (dims := len(weight.tensor.shape)) == 1:
                return weight.tensor
            if not all(-dims <= axis < dims for axis in self.axes):
                raise _misfit(weight, f"a tensor with the axes {self.axes}")
            return transposed(weight.tensor, *self.axes)

        return _rearranged(weights, self.words, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return self.apply(weights)


@dataclass(frozen=True)
class Reshape:
    """Gives a tensor of the shape `own` the shape `hf`. Each may have one -1, for whatever length is left."""

    words: str
    own: Sequence[int]
    hf: Sequence[int]

    def apply(self, weights: Weights) -> Weights:
        def change(weight: Weight) -> Tensor:
            size = weight.tensor.box.size
            before, after = ([n if n >= 0 else size // -prod(shape) for n in shape] for shape in (self.own, self.hf))
            if before != list(weight.tensor.shape) or prod(after) != size:
                raise _misfit(weight, f"{list(self.own)}, to become {list(self.hf)}")
            return reshaped(weight.tensor, tuple(after))

        return _rearranged(weights, self.words, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Reshape(self.words, self.hf, self.own).apply(weights)


@dataclass(frozen=True)
class Reorder:
    """Puts each head's even rows before its odd ones. `head` counts its rows.

    For rotary embeddings, Meta's code pairs neighbouring rows, and transformers' pairs the two halves of a head.
    """

    words: str
    head: int

    def apply(self, weights: Weights) -> Weights:
        return _rearranged(weights, self.words, lambda weight: _riffled(weight, self.head, alternate=False))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return _rearranged(weights, self.words, lambda weight: _riffled(weight, self.head, alternate=True))


@dataclass(frozen=True)
class Interleave:
    """Makes the rows of a tensor's two halves alternate, as gpt-oss has its gate and up projections."""

    words: str

    def apply(self, weights: Weights) -> Weights:
        return _rearranged(weights, self.words, lambda one: _riffled(one, one.tensor.shape[0], alternate=True))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return _rearranged(weights, self.words, lambda one: _riffled(one, one.tensor.shape[0], alternate=False))


def _riffled(weight: Weight, run: int, *, alternate: bool) -> Tensor:
    """Within each run of rows, makes the two halves alternate, or takes alternating rows apart."""
    shape = weight.tensor.shape
    if not run or run % 2 or shape[0] % run:
        raise _misfit(weight, f"made of heads of {counted(run, 'row')} in pairs")
    pairs: Shape = (2, run // 2) if alternate else (run // 2, 2)
    return reshaped(transposed(reshaped(weight.tensor, (shape[0] // run, *pairs, *shape[1:])), 1, 2), shape)
