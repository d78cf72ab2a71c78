"""Which side of a translation has the layout of a user's recipe, and which that of transformers."""

from contextlib import suppress
from enum import Enum, auto

from unshard.catalog import Skeleton
from unshard.edits.configs import Config
from unshard.edits.recipes.fit import find_misfit
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.in_memory import in_memory
from unshard.edits.recipes.recipe import Recipe, Translate, stand_ins
from unshard.edits.recipes.steps.weights import Weights
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError
from unshard.messages import held_notices
from unshard.options import flag


class Shown(Enum):
    """Which layout a side's names and shapes show."""

    RECIPE = auto()
    TRANSFORMERS = auto()
    EITHER = auto()  # the recipe changes only values, as `Reorder` does
    SAME = auto()  # the recipe changes nothing
    NEITHER = auto()


def layout_shown(side: Side, custom: Framework, config: Config, edits: Edits) -> Shown:
    """Tries a side against the config's class, as it is and through the recipe."""
    weights, recipe = stand_ins(Skeleton(dict(side.shapes))), Recipe(custom.name, custom.steps(config, side))
    memory = in_memory(config, edits.configs.running, side.shapes)

    def if_fitting(translate: Translate) -> Weights | None:
        with suppress(MismatchError, UnsupportedError), held_notices():
            result = translate(weights)
            if not find_misfit({name: weight.tensor for name, weight in result.items()}, config, edits):
                return result
        return None

    as_it_is = if_fitting(memory.recipe.to_hf if memory and memory.recognises(side.shapes) else dict)
    translated = if_fitting(recipe.to_hf)
    if as_it_is is None:
        return Shown.NEITHER if translated is None else Shown.RECIPE
    # Steps pass over names that they do not find, so a transformers model gets through most recipes unchanged.
    with suppress(MismatchError, UnsupportedError), held_notices():
        if _shapes(recipe.from_hf(as_it_is, side.shapes)) != _shapes(as_it_is):
            return Shown.TRANSFORMERS
    if translated is None:
        return Shown.TRANSFORMERS
    if _shapes(translated) != _shapes(weights):
        return Shown.RECIPE
    return Shown.SAME if all(translated[name].tensor is weights[name].tensor for name in weights) else Shown.EITHER


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: weight.tensor.shape for name, weight in weights.items()}


def unknown_direction(custom: Framework) -> AmbiguityError:
    return AmbiguityError(
        f"The recipe {custom.name!r} keeps all names and shapes, so nothing shows which side has its layout. Let "
        "exactly one side be a Hugging Face folder, converting to or from one first if need be. If both sides have "
        f"one layout, leave out {flag('recipe')}."
    )
