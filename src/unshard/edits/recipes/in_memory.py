"""The recipe between a transformers model in memory and its folder: one of our tables, or the installed release's."""

import json
from collections.abc import Callable, Collection
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from unshard.edits.configs import Config, Running, is_diffusers
from unshard.edits.recipes.recipe import Recipe
from unshard.edits.recipes.transformers import table_for

if TYPE_CHECKING:
    from unshard.edits.recipes.installed.diffusers import InstalledDiffusers
    from unshard.edits.recipes.installed.model import InstalledModel

NAME = "transformers"


class InMemory(NamedTuple):
    """How a transformers model in memory differs from its folder."""

    recipe: Recipe
    recognises: Callable[[Collection[str]], bool]  # says whether names are those in memory
    float32: Callable[[str], Collection[str]]  # gives globs for what a cast to this dtype leaves alone
    installed: "InstalledModel | None" = None


def in_memory(config: Config | None, running: Running | None, names: Collection[str]) -> InMemory | None:
    """Returns the recipe between a model's names in memory and its folder's, or None if there is none.

    A running model is asked first, since it also knows the old names of published folders. Then come unshard's tables,
    and then the installed transformers.
    """
    if is_diffusers(running.config if running else config or {}):  # its folder has the names that it has in memory
        return None
    model = running_model(running) if running else None
    if not model and config and (table := table_for(config)):
        return InMemory(Recipe(NAME, table.steps), table.recognises, table.kept_in_float32)
    if model := model or installed_model(config or {}, names):
        return InMemory(Recipe(NAME, [model]), model.recognises, model.float32, model)
    return None


def running_model(running: Running) -> "InstalledModel | None":
    """Builds a running model's class again on the meta device, or returns None if that fails."""
    return _build(running.model_class, json.dumps(running.config), running.conversions)


def _is_installed(library: str) -> bool:
    try:
        return all(map(find_spec, (library, "torch")))
    except ImportError:
        return False


def installed_classes(config: Config) -> list[str]:
    """Lists the classes that the installed transformers has for the config's model type."""
    if not _is_installed("transformers"):
        return []
    from unshard.edits.recipes.installed.model import classes_for

    return [model_class.__name__ for model_class in classes_for({"model_type": config["model_type"]})]


def installed_diffusers(config: Config, running: Running | None) -> "InstalledDiffusers | None":
    """Builds the config's diffusers model on the meta device, or returns None if that is not possible."""
    if not _is_installed("diffusers"):
        return None
    from unshard.edits.recipes.installed.diffusers import InstalledDiffusers

    try:
        return InstalledDiffusers(config, running.model_class if running else None)
    except Exception:  # as in `_build`
        return None


def installed_model(config: Config, names: Collection[str]) -> "InstalledModel | None":
    """Builds the config's transformers model on the meta device, or returns None if that is not possible.

    Where the config names no class, it takes the one whose names are nearest to `names`.
    """
    if "model_type" not in config or not _is_installed("transformers"):
        return None
    from unshard.edits.recipes.installed.model import classes_for

    def distance(model: "InstalledModel") -> int:
        return min(len(set(skeleton) ^ set(names)) for skeleton in (model.in_memory, model.saved))

    models = [model for model_class in classes_for(config) if (model := _build(model_class, json.dumps(config), None))]
    return min(models, key=distance) if len(models) > 1 else next(iter(models), None)


@lru_cache(maxsize=16)  # a job that hands its weights over does so at every step
def _build(model_class: Any, config: str, conversions: tuple[Any, ...] | None) -> "InstalledModel | None":
    """Builds a class from a config in JSON. Returns None if that fails, or if transformers is older than release 5."""
    from unshard.edits.recipes.installed.model import InstalledModel, converts_weights

    if not converts_weights():
        return None
    try:
        return InstalledModel(
            model_class, json.loads(config, object_hook=_special_float), conversions and list(conversions)
        )
    except Exception:  # a model may need a library that is absent, and whoever needs it says that it is unknown
        return None


def _special_float(value: dict[str, Any]) -> Any:
    """Decodes an infinity or a NaN, which transformers spells as an object since JSON has neither."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
