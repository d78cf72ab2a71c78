"""A user's own recipe: a function, a file that they have named, or an installed package's entry point."""

import os
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from importlib.metadata import entry_points
from typing import Any

from unshard.edits.configs import Config
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.steps import Step
from unshard.errors import UnshardError, UsageError
from unshard.options import flag

_GROUP = "unshard.recipes"


def installed_names() -> list[str]:
    """Lists the recipes that installed packages have registered as entry points."""
    return sorted(entry_points(group=_GROUP).names)


def custom_framework(recipe: Any) -> Framework | None:
    """Returns the framework for a function, a .py file or an entry point's name, or None for any other name."""
    if callable(recipe):
        name, function = getattr(recipe, "__name__", type(recipe).__name__), recipe
    elif (name := os.fspath(recipe)).endswith(".py"):
        if not os.path.isfile(name):
            raise UsageError(f"{name} is not a file. Give {flag('recipe')} the path of one on this machine.", path=name)
        function = _function_in(os.path.abspath(name), os.stat(name).st_mtime_ns)
    elif entry := next(iter(entry_points(group=_GROUP, name=name)), None):
        with _blaming(name):
            function = getattr(loaded := entry.load(), "steps", loaded)
    else:
        return None
    return Framework(name=name, steps=partial(_steps, name, function))


@lru_cache(maxsize=4)
def _function_in(path: str, modified: int) -> Callable[[Config], Any]:
    """Runs a recipe's file and returns its `steps`. `modified` is there so that the cache misses after an edit."""
    with _blaming(path):
        function = runpy.run_path(path).get("steps")
    if not callable(function):
        raise UsageError(f"{path} has no function steps(config), which a recipe needs. Define it.", path=path)
    return function


def _steps(name: str, function: Callable[[Config], Any], config: Config, side: Side) -> list[Step]:
    """Calls a user's recipe with a copy of the config, and returns its steps as a flat, checked list."""
    with _blaming(name):
        steps = list(_flattened(function(deepcopy(dict(config)))))
    for step in steps:
        if not isinstance(step, Step) or isinstance(step, type):
            raise UsageError(f"The recipe {name!r} must return a list of steps from unshard.recipes. Got {step!r:.60}.")
    return steps


def _flattened(steps: Any) -> Iterator[Any]:
    if isinstance(steps, Iterable) and not isinstance(steps, str):
        for step in steps:
            yield from _flattened(step)
    else:
        yield steps


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Reports an exception in the user's code as theirs, with its line."""
    try:
        yield
    except UnshardError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        frames = [frame for frame in frames if not frame.filename.startswith("<")]
        line = f" in line {frames[0].lineno} of {os.path.basename(frames[0].filename)}" if frames else ""
        raise UsageError(f"The recipe {name!r} raised {type(error).__name__}{line}: {error}") from error
