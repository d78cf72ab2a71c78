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
    """Returns the tensor if it is a plain weight or bias.

    It refuses a scale or an adapter's factor beside a weight, whose rows are not arranged as the weight's are.
    """
    if match.string[match.end() :] not in ("", ".weight", ".bias") or not weight.tensor.shape:
        raise UnsupportedError(
            f"{listed(weight.origins, 1)} is no plain weight or bias, and belongs to a layer that the other layout "
            f"cuts differently. Dequantize with {flag('dtype')}, or merge adapters with {flag('merge_lora')}."
        )
    return weight.tensor


def _misfit(weight: Weight, expectation: str) -> MismatchError:
    """Returns the error for a weight whose shape is not what a step expects."""
    return MismatchError(
        f"{listed(weight.origins, 1)} is {weight.tensor}, which is not {expectation}. Check that the config is this "
        "model's, and that the recipe's earlier steps give it that shape."
    )


def _join(parts: Mapping[str, Weight | None], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """Joins named weights into one with `join`. It refuses if one is absent, or differs in dtype or in row shape."""
    present = [member for member in parts.values() if member]
    origins = tuple(dict.fromkeys(origin for member in present for origin in member.origins))
    if absent := [name for name, member in parts.items() if not member]:
        raise MismatchError(f"{listed(origins, 2)} cannot be joined without {listed(absent, 3)}.", missing=absent)
    if len({(member.tensor.dtype, member.tensor.shape[1:]) for member in present}) > 1:
        kinds = ", ".join(dict.fromkeys(str(member.tensor) for member in present))
        raise MismatchError(f"{listed(origins, 3)} are one tensor in the other layout, and differ: {kinds}.")
    return Weight(join([member.tensor for member in present]), origins, present[0].state)


def _join_named(weights: Weights, parts: Sequence[str], whole: str, join: Callable[[list[Tensor]], Tensor]) -> Weights:
    """Joins each set of weights that `parts` name into one named `whole`, in the place of the first of them.

    The joined weight may have the name of one of them.
    """
    joined: Weights = {}
    members: dict[str, str] = {}
    for words in parts:
        for match in filter(None, map(pattern(words).search, weights)):
            _require_plain(match, weights[match.string])
            if (name := members.setdefault(match.string, respelled(match, whole))) not in joined:
                joined[name] = _join({(key := respelled(match, peer)): weights.get(key) for peer in parts}, join)
    result: Weights = {}
    for name, weight in weights.items():
        add(result, *((members[name], joined[members[name]]) if name in members else (name, weight)))
    return result


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return window(tensor, tensor.box.along(0, start, count))


def _rearranged(weights: Weights, words: str, change: Callable[[Weight], Tensor]) -> Weights:
    """Applies `change` to each plain weight or bias whose name has these words, and keeps its name."""

    def checked(match: re.Match[str], weight: Weight) -> Weights:
        _require_plain(match, weight)
        return {match.string: weight.but(change(weight))}

    return replaced(weights, words, checked)


@dataclass(frozen=True)
class Split:
    """Cuts a fused tensor into several along its first dimension. The way back joins them.

        Split("qkv", ("q_proj", "k_proj", "v_proj"), rows=(4096, 1024, 1024))

    Attributes:
        fused: The words in the fused tensor's name.
        parts: The words that each result has in their place, in the order of their rows.
        rows: How many rows each result takes, or with `groups` how many it takes from each group. By default all take
            equally many.
        groups: How many runs of rows the fused tensor consists of, each with a share of every result. For a QKV that
            is grouped by key head, pass `rows=heads.group, groups=heads.keys` with the model's `Heads`.
    """

    fused: str
    parts: Sequence[str]
    rows: Sequence[int] = ()
    groups: int = 1

    def apply(self, weights: Weights) -> Weights:
        """Cuts each fused tensor."""

        def change(match: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(match, weight)
            rows = self.rows or (tensor.shape[0] // len(self.parts) // self.groups,) * len(self.parts)
            if sum(rows) * self.groups != tensor.shape[0] or len(rows) != len(self.parts):
                raise _misfit(weight, f"{self.groups} times {' + '.join(map(str, rows))} rows")
            sections = {}
            for words, start, count in zip(self.parts, accumulate(rows, initial=0), rows, strict=False):
                shares = [_rows(tensor, group * sum(rows) + start, count) for group in range(self.groups)]
                sections[respelled(match, words)] = weight.but(concatenated(shares))
            return sections

        return replaced(weights, self.fused, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Joins the tensors into the fused one again."""
        return _join_named(weights, self.parts, self.fused, self._fuse)

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        rows = self.rows or (parts[0].shape[0] // self.groups,) * len(parts)
        if (lengths := [section.shape[0] for section in parts]) != [count * self.groups for count in rows]:
            advice = "Check that the config is this model's." if self.rows else "A recipe must give unequal `rows`."
            raise MismatchError(
                f"{listed(self.parts)} have {lengths} rows, not {self.groups} times {list(rows)}. {advice}"
            )
        pairs = list(zip(parts, rows, strict=True))
        return concatenated([_rows(section, group * n, n) for group in range(self.groups) for section, n in pairs])


@dataclass(frozen=True)
class Join:
    """Joins several tensors into a fused one along their first dimension. It is `Split` the other way round.

        Join(("gate_proj", "up_proj"), "gate_up_proj")

    Attributes:
        parts: The words in the name of each tensor to join, in the order of their rows. All must be there.
        fused: The words that the fused tensor has in their place.
        rows: How many rows each tensor has, or with `groups` how many it gives to each group. It is needed unless all
            have equally many.
        groups: How many runs of rows the fused tensor consists of, each with a share of every tensor.
    """

    parts: Sequence[str]
    fused: str
    rows: Sequence[int] = ()
    groups: int = 1

    def apply(self, weights: Weights) -> Weights:
        """Joins the tensors into the fused one."""
        return Split(self.fused, self.parts, self.rows, self.groups).undo(weights, {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Cuts each fused tensor again."""
        return Split(self.fused, self.parts, self.rows, self.groups).apply(weights)


@dataclass(frozen=True)
class Unstack:
    """Cuts a stacked tensor into one tensor for each index of its first dimension. The way back stacks them.

        Unstack("experts.down_proj", "experts.*.down_proj.weight")

    Attributes:
        whole: The words in the stacked tensor's name.
        parts: The words that the results have in their place: one string whose `*` becomes the index, or a sequence
            with the words for each index.
    """

    whole: str
    parts: str | Sequence[str]

    def apply(self, weights: Weights) -> Weights:
        """Cuts each stacked tensor."""

        def change(match: re.Match[str], weight: Weight) -> Weights:
            tensor = _require_plain(match, weight)
            targets: Sequence[str] = self.parts
            if isinstance(targets, str):
                targets = [targets.replace("*", str(number)) for number in range(tensor.shape[0])]
            if len(targets) != tensor.shape[0]:
                raise _misfit(weight, f"a stack of {len(targets)}")
            return {respelled(match, words): weight.but(unstacked(tensor, n)) for n, words in enumerate(targets)}

        return replaced(weights, self.whole, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Stacks the tensors again."""
        if not isinstance(numbered := self.parts, str):
            return _join_named(weights, numbered, self.whole, _stack)
        stacks: dict[str, list[re.Match[str]]] = {}
        for member in filter(None, map(pattern(numbered).search, weights)):
            stacks.setdefault(respelled(member, self.whole), []).append(member)

        def change(match: re.Match[str], weight: Weight) -> Weights:
            _require_plain(match, weight)
            members = stacks.pop(name := respelled(match, self.whole), [])
            names = [respelled(match, numbered.replace("*", str(number))) for number in range(len(members))]
            return {name: _join({key: weights.get(key) for key in names}, _stack)} if members else {}

        return replaced(weights, numbered, change)


@dataclass(frozen=True)
class Stack:
    """Stacks tensors of one shape along a new first dimension. It is `Unstack` the other way round.

        Stack("experts.*.down_proj.weight", "experts.down_proj")

    Attributes:
        parts: The words in the names of the tensors to stack: one string whose `*` is the index, counted from 0
            without gaps, or a sequence with the words for each index.
        whole: The words that the stacked tensor has in their place.
    """

    parts: str | Sequence[str]
    whole: str

    def apply(self, weights: Weights) -> Weights:
        """Stacks the tensors."""
        return Unstack(self.whole, self.parts).undo(weights, {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Cuts each stacked tensor again."""
        return Unstack(self.whole, self.parts).apply(weights)


def _stack(tensors: list[Tensor]) -> Tensor:
    if len(lengths := {tensor.shape[0] for tensor in tensors}) > 1:
        raise MismatchError(f"Tensors of {sorted(lengths)} rows cannot be stacked. Check that they are one model's.")
    return stacked(tensors)


@dataclass(frozen=True)
class Transpose:
    """Swaps two axes of a tensor, in both directions. It leaves vectors, such as a bias, alone.

        Transpose("c_attn")

    Attributes:
        words: The words in the names of the tensors to transpose.
        axes: The two axes to swap, by default the last two.
    """

    words: str
    axes: tuple[int, int] = (-2, -1)

    def apply(self, weights: Weights) -> Weights:
        """Swaps the axes."""

        def change(weight: Weight) -> Tensor:
            if (dims := len(weight.tensor.shape)) == 1:
                return weight.tensor
            if not all(-dims <= axis < dims for axis in self.axes):
                raise _misfit(weight, f"a tensor with the axes {self.axes}")
            return transposed(weight.tensor, *self.axes)

        return _rearranged(weights, self.words, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Swaps the axes back."""
        return self.apply(weights)


@dataclass(frozen=True)
class Reshape:
    """Gives a tensor another shape, with its elements in the same row-major order.

        Reshape("attn_sink", own=(-1, 1), hf=(-1,))

    Attributes:
        words: The words in the names of the tensors to reshape. Each must have the shape `own`, so end them with
            `.weight` where the layer has a bias too.
        own: The shape in the framework. It may have one -1, for whatever length is left.
        hf: The shape that `save_pretrained` has. It too may have one -1.
    """

    words: str
    own: Sequence[int]
    hf: Sequence[int]

    def apply(self, weights: Weights) -> Weights:
        """Reshapes from `own` to `hf`."""

        def change(weight: Weight) -> Tensor:
            size = weight.tensor.box.size
            before, after = ([n if n >= 0 else size // -prod(shape) for n in shape] for shape in (self.own, self.hf))
            if before != list(weight.tensor.shape) or prod(after) != size:
                raise _misfit(weight, f"{list(self.own)}, to become {list(self.hf)}")
            return reshaped(weight.tensor, tuple(after))

        return _rearranged(weights, self.words, change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Reshapes from `hf` to `own`."""
        return Reshape(self.words, self.hf, self.own).apply(weights)


@dataclass(frozen=True)
class Reorder:
    """Puts the even rows of each attention head before its odd ones. The way back makes them alternate again.

        Reorder("q_proj", Heads.of(config).size)

    Use it on the query and key projections of a model whose rotary embedding pairs neighbouring rows, as Meta's code
    does. That of transformers pairs the two halves of a head.

    Attributes:
        words: The words in the names of the tensors to reorder.
        head: The number of rows in one head, which must be even.
    """

    words: str
    head: int

    def apply(self, weights: Weights) -> Weights:
        """Puts each head's even rows before its odd ones."""
        return _rearranged(weights, self.words, lambda weight: _riffled(weight, self.head, alternate=False))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Makes the rows of each head's two halves alternate."""
        return _rearranged(weights, self.words, lambda weight: _riffled(weight, self.head, alternate=True))


@dataclass(frozen=True)
class Interleave:
    """Makes the rows of a tensor's two halves alternate, as gpt-oss has its gate and up projections.

        Interleave("linear_fc1")

    Attributes:
        words: The words in the names of the tensors to interleave. Each must have an even number of rows.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        """Makes the rows of the two halves alternate."""
        return _rearranged(weights, self.words, lambda fused: _riffled(fused, fused.tensor.shape[0], alternate=True))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Puts the even rows before the odd ones."""
        return _rearranged(weights, self.words, lambda fused: _riffled(fused, fused.tensor.shape[0], alternate=False))


def _riffled(weight: Weight, run: int, *, alternate: bool) -> Tensor:
    """Returns the tensor with the two halves of each `run` of rows alternating, or with that undone."""
    shape = weight.tensor.shape
    if not run or run % 2 or shape[0] % run:
        raise _misfit(weight, f"made of heads of {counted(run, 'row')} in pairs")
    pairs: Shape = (2, run // 2) if alternate else (run // 2, 2)
    return reshaped(transposed(reshaped(weight.tensor, (shape[0] // run, *pairs, *shape[1:])), 1, 2), shape)
