"""Steps that change only names, and those that say where other steps apply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unshard.catalog.operations.replicas import Gap
from unshard.edits.joining.replicas import one_of
from unshard.edits.recipes.steps.weights import Step, Wanted, Weight, Weights, pattern, replaced, respelled
from unshard.errors import MismatchError, UnshardError
from unshard.options import flag


@dataclass(frozen=True)
class Rename:
    """Puts the words `hf` in place of `own`.

    `also` lists other names that the framework may have for it. The way back takes the one that the reference has, or
    else one that belongs to a module which is there.
    """

    own: str
    hf: str
    also: tuple[str, ...] = ()

    def apply(self, weights: Weights) -> Weights:
        for words in (self.own, *self.also):
            weights = replaced(weights, words, lambda match, weight: {respelled(match, self.hf): weight})
        return weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        modules = {name.rpartition(".")[0] for name in weights} if self.also else set()

        def change(match: re.Match[str], weight: Weight) -> Weights:
            own, *others = (respelled(match, words) for words in (self.own, *self.also))
            choices = [name for name in (own, *others) if name in wanted]
            choices += [name for name in others if name.rpartition(".")[0] in modules]
            return {next(iter(choices), own): weight}

        return replaced(weights, self.hf, change)


def renames(table: Mapping[str, str]) -> list[Step]:
    """Returns a `Rename` for each pair, in their order."""
    return [Rename(own, hf) for own, hf in table.items()]


@dataclass(frozen=True)
class Renumber:
    """Renames `own` to `hf` where its `*` is a key of `numbers`, and gives it that key's value."""

    own: str
    hf: str
    numbers: Mapping[int, int]

    def apply(self, weights: Weights) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            number = self.numbers.get(int(match["number"]))
            return {match.string if number is None else respelled(match, self.hf.replace("*", str(number))): weight}

        return replaced(weights, self.own, change) if self.numbers else weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Renumber(self.hf, self.own, {new: old for old, new in self.numbers.items()}).apply(weights)


@dataclass(frozen=True)
class Copy:
    """Gives a tensor a second name. On the way back that one goes, and must have the same values."""

    words: str
    copy: str

    def apply(self, weights: Weights) -> Weights:
        return replaced(weights, self.words, lambda match, one: {match.string: one, respelled(match, self.copy): one})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        result = dict(weights)
        for match in filter(None, map(pattern(self.copy).search, weights)):
            copy = result.pop(match.string)
            kept = result.setdefault(name := respelled(match, self.words), copy)
            if str(kept.tensor) != str(copy.tensor):
                raise _not_a_copy(name, match.string, f"as {kept.tensor} and {copy.tensor}")
            if kept.tensor is not copy.tensor:
                both = [kept.tensor, copy.tensor]
                result[name] = kept.but(one_of(name, both, [name, match.string], None, make_error=_values_differ))
        return result


def _values_differ(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return _not_a_copy(first, other, str(gap))


def _not_a_copy(first: str, other: str, how: str) -> UnshardError:
    return MismatchError(
        f"The other layout has one tensor for {first!r} and {other!r}, which differ {how}. To keep the first, pass "
        f"{flag('exclude', other)}."
    )


@dataclass(frozen=True)
class Within:
    """Runs `steps` on only the names that have `words`, which the steps must leave in them."""

    words: str
    steps: Sequence[Step]

    def apply(self, weights: Weights) -> Weights:
        inside = self._inside(weights)
        for step in self.steps:
            inside = step.apply(inside)
        return self._with_others(weights, inside)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        inside = self._inside(weights)
        for step in reversed(self.steps):
            inside = step.undo(inside, wanted)
        return self._with_others(weights, inside)

    def _inside(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in filter(pattern(self.words).search, weights)}

    def _with_others(self, weights: Weights, inside: Weights) -> Weights:
        """Puts the changed tensors where the first of them stood."""
        pending = [inside]
        return replaced(weights, self.words, lambda *_: pending.pop() if pending else {})


@dataclass(frozen=True)
class OneWay:
    """Runs a step only towards `save_pretrained`, for a variant that is read and never written."""

    step: Step

    def apply(self, weights: Weights) -> Weights:
        return self.step.apply(weights)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return weights


@dataclass(frozen=True)
class OldName:
    """On the way back, also takes `old` for `new`, since Hugging Face folders have both."""

    old: str
    new: str

    def apply(self, weights: Weights) -> Weights:
        return weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return Rename(self.old, self.new).apply(weights)
