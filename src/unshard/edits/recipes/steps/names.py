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
    """Renames tensors, by putting the words `hf` in place of the words `own`.

        Rename("attention.wq", "self_attn.q_proj")

    Attributes:
        own: The words in the framework's names.
        hf: The words that `save_pretrained` has in their place. A `*` gets the number that the `*` in `own` matched.
        also: Other words that the framework may have instead of `own`. The way back takes the spelling that the
            reference has, or else one of these that belongs to a module which is there, or else `own`.
    """

    own: str
    hf: str
    also: tuple[str, ...] = ()

    def apply(self, weights: Weights) -> Weights:
        """Replaces `own`, and each of `also`, by `hf`."""
        for words in (self.own, *self.also):
            weights = replaced(weights, words, lambda match, weight: {respelled(match, self.hf): weight})
        return weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Replaces `hf` by `own`, or by the one of `also` that fits."""
        modules = {name.rpartition(".")[0] for name in weights} if self.also else set()

        def change(match: re.Match[str], weight: Weight) -> Weights:
            usual, *alternatives = (respelled(match, words) for words in (self.own, *self.also))
            choices = [name for name in (usual, *alternatives) if name in wanted]
            choices += [name for name in alternatives if name.rpartition(".")[0] in modules]
            return {next(iter(choices), usual): weight}

        return replaced(weights, self.hf, change)


def renames(table: Mapping[str, str]) -> list[Step]:
    """Returns a `Rename` for each pair of a table, in its order.

        renames({"^blocks": "^model.layers", "attention": "self_attn"})

    Args:
        table: For the framework's words, those that `save_pretrained` has in their place. Each pair applies to the
            names that the pairs before it left.

    Returns:
        The steps, to be put among a recipe's others.
    """
    return [Rename(framework_words, hf_words) for framework_words, hf_words in table.items()]


@dataclass(frozen=True)
class Renumber:
    """Renames tensors and changes a number in their names, such as a layer's.

        Renumber("^mtp.layers.*", "^model.layers.*", {0: 61})

    Attributes:
        own: The words in the framework's names, with a `*` for the number.
        hf: The words that `save_pretrained` has in their place, with a `*` for the new number.
        numbers: The new number for each old one. A name with any other number stays as it is.
    """

    own: str
    hf: str
    numbers: Mapping[int, int]

    def apply(self, weights: Weights) -> Weights:
        """Replaces `own` by `hf` with the new number."""

        def change(match: re.Match[str], weight: Weight) -> Weights:
            number = self.numbers.get(int(match["number"]))
            return {match.string if number is None else respelled(match, self.hf.replace("*", str(number))): weight}

        return replaced(weights, self.own, change) if self.numbers else weights

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Replaces `hf` by `own` with the old number."""
        return Renumber(self.hf, self.own, {new: old for old, new in self.numbers.items()}).apply(weights)


@dataclass(frozen=True)
class Copy:
    """Gives a tensor a second name, where `save_pretrained` stores twice what the framework has once.

        Copy("^model.embed_tokens", "^model.layers.61.embed_tokens")

    On the way back the second name goes, and its tensor must have the same values as the first.

    Attributes:
        words: The words in the tensor's name, which it keeps.
        copy: The words that the second name has in their place.
    """

    words: str
    copy: str

    def apply(self, weights: Weights) -> Weights:
        """Adds the second name."""
        return replaced(
            weights, self.words, lambda match, weight: {match.string: weight, respelled(match, self.copy): weight}
        )

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Removes the second name. Its values are compared with the first's when they are read."""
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
    """Runs some steps on only the tensors whose names have certain words.

        Within("^vision_encoder", [Rename("layers", "blocks")])

    Attributes:
        words: The words that select the tensors. The steps must leave them in the names, so that the way back selects
            the same tensors.
        steps: The steps to run, in order. They see whole names.
    """

    words: str
    steps: Sequence[Step]

    def apply(self, weights: Weights) -> Weights:
        """Applies the steps to the selected tensors, in order."""
        inside = self._inside(weights)
        for step in self.steps:
            inside = step.apply(inside)
        return self._with_others(weights, inside)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Undoes the steps on the selected tensors, in reverse order."""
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
