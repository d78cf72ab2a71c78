"""Letting edits depend on whether tensors are equal, without reading them.

An edit asks, and gets the likely answer. Whoever is going to read the result checks the answers first, and runs the
edits again if one was wrong. A dry run does not, and so reads no tensor.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from unshard.catalog import Held, Tensor

Pair = tuple[Tensor, Tensor]


@dataclass(eq=False)
class Comparisons:
    """The questions of one run of the edits. A question is known by its text, which is the same in the next run."""

    answers: dict[str, bool] = field(default_factory=dict)
    _guessed: dict[str, tuple[list[Pair], bool]] = field(default_factory=dict)

    def are_equal(self, question: str, pairs: Iterable[Pair], *, likely: bool = True) -> bool:
        """Says whether both tensors of every pair hold the same bits. In a running model, only a tie makes them so."""
        pairs = [(first, second) for first, second in pairs if first is not second]
        if not pairs or not all(map(_can_be_compared, pairs)):
            return not pairs
        if question in self.answers:
            return self.answers[question]
        return self._guessed.setdefault(question, (pairs, likely))[1]

    def check(self, compare: Callable[[str, Tensor, Tensor], bool]) -> bool:
        """Finds the true answers to all that was guessed, and says whether the guesses were right."""
        guessed, self._guessed = self._guessed, {}
        for question, (pairs, _) in guessed.items():
            self.answers[question] = all(compare(question, *pair) for pair in pairs)
        return all(self.answers[question] == guess for question, (_, guess) in guessed.items())


def _can_be_compared(pair: Pair) -> bool:
    first, second = pair
    return str(first) == str(second) and not any(isinstance(s, Held) for tensor in pair for s in tensor.sources())
