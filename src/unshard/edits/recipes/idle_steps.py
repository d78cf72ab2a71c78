"""Finding a step of a user's recipe that matches no tensor, as one with a misspelled name does.

Most such steps leave a name or a shape that the model's class refuses. Those that keep both would go unseen.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches

from unshard.catalog import Skeleton
from unshard.edits.recipes.recipe import Recipe, stand_ins
from unshard.edits.recipes.steps import AddOne, Interleave, Reorder, Step, Transpose, Within
from unshard.edits.recipes.steps.weights import Wanted, Weights, pattern
from unshard.errors import MismatchError, UnsupportedError, UsageError
from unshard.messages import held_notices

_Unseen = AddOne | Interleave | Reorder | Transpose


def require_no_idle_step(recipe: Recipe, own: Wanted, saved: Sequence[Skeleton]) -> None:
    """Raises for a step that matches nothing, neither from the framework's names nor back from any in `saved`.

    `saved` has the model in `save_pretrained`'s layout. It should have the whole class too, since a source may be a
    selection of tensors.
    """
    starts = [(Skeleton(dict(own)), None), *((skeleton, own) for skeleton in saved)]
    seen: dict[int, tuple[_Unseen, set[str]]] = {}
    for skeleton, wanted in starts:
        with suppress(MismatchError, UnsupportedError), held_notices():
            for step, weights in _inputs(recipe.steps, stand_ins(skeleton), wanted):
                seen.setdefault(id(step), (step, set()))[1].update(weights)
    for step, names in seen.values():
        if not any(map(pattern(step.words).search, names)):
            close = get_close_matches(step.words, {word for name in names for word in name.split(".")}, 1)
            raise UsageError(
                f"In the recipe {recipe.name!r}, {type(step).__name__}({step.words!r}) matches no tensor. "
                + (f"Is {close[0]!r} meant? " if close else "")
                + "A step sees the names that the one before it left. If this model has no such tensor, leave the "
                "step out for its config."
            )


def _inputs(steps: Sequence[Step], weights: Weights, wanted: Wanted | None) -> Iterator[tuple[_Unseen, Weights]]:
    """Gives each step that keeps names, with the weights that it gets: forwards, or with `wanted` backwards."""
    for step in steps if wanted is None else reversed(steps):
        if isinstance(step, Within):
            selected = {name: weight for name, weight in weights.items() if pattern(step.words).search(name)}
            yield from _inputs(step.steps, selected, wanted)
        elif isinstance(step, _Unseen):
            yield step, weights
        weights = step.apply(weights) if wanted is None else step.undo(weights, wanted)
