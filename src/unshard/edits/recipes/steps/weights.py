"""What a step works on, and how it finds its tensors.

A step names whole words of a name, so `attention.wq` covers its weight and its bias in every layer. `^` anchors the
words at the start, and one `*` stands for a number.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple, Protocol, runtime_checkable

from unshard.catalog import Shape, Tensor
from unshard.errors import MismatchError, UsageError
from unshard.messages import listed


class Weight(NamedTuple):
    """A tensor on its way through a recipe, with the names that it came from."""

    tensor: Tensor
    origins: tuple[str, ...]  # the names of what it is made from
    state: str = ""  # of an optimizer's tensor, its kind, such as `exp_avg`

    def but(self, tensor: Tensor) -> "Weight":
        """Returns the same weight with another tensor."""
        return self._replace(tensor=tensor)


Weights = dict[str, Weight]
Wanted = Mapping[str, Shape]  # the framework's names and shapes, where a reference gives them; otherwise empty


@runtime_checkable
class Step(Protocol):
    """One reversible change of names, shapes or values in a recipe.

        def steps(config) -> list[Step]: ...

    All steps in `unshard.recipes` follow this protocol. A recipe only builds and returns them: unshard calls `apply`
    and `undo`, on the model's tensors and on optimizer state of the same shapes. Neither reads any data.
    """

    def apply(self, weights: Weights) -> Weights:
        """Returns the weights after this step, going from the framework's layout towards `save_pretrained`'s.

        Args:
            weights: All tensors by name, as the steps before this one left them.
        """

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Returns the weights before this step, going from `save_pretrained`'s layout towards the framework's.

        Args:
            weights: All tensors by name, with the steps after this one already undone.
            wanted: The framework's names and shapes, where a reference gives them; otherwise empty.
        """


@cache
def pattern(words: str) -> re.Pattern[str]:
    """Compiles a step's words to a regular expression that matches whole words, with `*` as the group `number`."""
    if words.count("*") > 1:
        raise UsageError(f"A recipe's step may have one `*` in a name, and got {words!r}.")
    body = re.escape(words.removeprefix("^")).replace(r"\*", "(?P<number>[0-9]+)")
    return re.compile(("^" if words.startswith("^") else r"(?<![^.])") + body + r"(?![^.])")


def has_any(names: Collection[str], *marks: str) -> bool:
    """Says whether a name has one of these runs of words."""
    text = "\n".join(names)
    likely = (pattern(mark) for mark in marks if mark.removeprefix("^").partition("*")[0] in text)
    return any(any(map(mark.search, names)) for mark in likely)


def respelled(match: re.Match[str], words: str) -> str:
    """Returns the name that was searched, with `words` in place of those that matched."""
    words = words.removeprefix("^").replace("*", match.groupdict().get("number", "*"))
    return match.string[: match.start()] + words + match.string[match.end() :]


def replaced(weights: Weights, words: str, change: Callable[[re.Match[str], Weight], Weights]) -> Weights:
    """Puts what `change` returns in the place of each weight whose name has these words."""
    result: Weights = {}
    search, plain = pattern(words).search, words.removeprefix("^").partition("*")[0]
    for name, weight in weights.items():
        match = search(name) if plain in name else None
        for new, changed in change(match, weight).items() if match else [(name, weight)]:
            add(result, new, changed)
    return result


def add(weights: Weights, name: str, weight: Weight) -> None:
    """Adds a weight under `name`, and raises `MismatchError` if another tensor has that name already."""
    if (existing := weights.setdefault(name, weight)).tensor is not weight.tensor:
        raise MismatchError(
            f"{listed([*existing.origins, *weight.origins])} both stand for {name!r}, so the checkpoint mixes two "
            "layouts. Give the files of only one."
        )
