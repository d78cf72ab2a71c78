"""Objects that are saved and restored through their `state_dict` and `load_state_dict`, such as schedulers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from inspect import isroutine
from typing import Any

import numpy
from torch.optim.lr_scheduler import LRScheduler

from unshard.catalog.values import is_hollow, is_long_and_plain, leaves, map_leaves
from unshard.errors import MismatchError
from unshard.live.model.objects import as_objects, as_values
from unshard.live.model.restore_plan import RestorePlan

# Stands for a scheduler or a function inside a state dict. The running program has its own, which gets the state.
_HELD = "unshard.held"


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def state_of(owner: Any) -> Any:
    """Returns an object's state dict as plain values, with markers for the schedulers and functions in it."""

    def change(value: Any) -> Any:
        if isinstance(value, LRScheduler):
            return {_HELD: state_of(value)}
        return {_HELD: None} if _is_function(value) else value

    return as_values(map_leaves(owner.state_dict(), change))


def plan_load(label: str, owner: Any, saved: Any, into: RestorePlan) -> None:
    """Plans that `owner` loads state from `state_of`, with its own schedulers and functions for the markers."""

    def with_held(tree: Any, running: Any) -> Any:
        if not _has_key(tree, _HELD.__eq__):
            return tree
        if tree == {_HELD: None} and _is_function(running):
            return running
        if isinstance(tree, dict) and tree.get(_HELD) and isinstance(running, LRScheduler):
            plan_load(label, running, tree[_HELD], into)
            return running
        if isinstance(tree, dict) and _HELD not in tree and isinstance(running, dict):
            return {key: with_held(value, running.get(key)) for key, value in tree.items()}
        if type(tree) in (list, tuple) and type(running) is type(tree) and len(running) == len(tree):
            return type(tree)(map(with_held, tree, running))
        raise MismatchError(f"{label} lacks a scheduler or a function that it was saved with. Build it as it was then.")

    saved = with_held(saved, owner.state_dict()) if _has_key(saved, _HELD.__eq__) else saved
    into.commits.append(partial(owner.load_state_dict, as_objects(saved)))


def with_containers_of(owner: Any, saved: Any) -> Any:
    """Applies `with_containers_like` with the owner's state dict as the template, if that is needed.

    It is not always done, since asking a data loader for its state starts its workers.
    """
    is_scheduler = isinstance(owner, LRScheduler)
    has_defaults = any(type(value) is defaultdict for value in getattr(owner, "__dict__", {}).values())
    if is_scheduler or has_defaults or _has_key(saved, _is_numeral):
        return with_containers_like(owner.state_dict(), saved, adds_hollow=is_scheduler)
    return saved


def with_containers_like(template: Any, tree: Any, *, adds_hollow: bool = False) -> Any:
    """Returns `tree` with what files lose put back from `template`.

    That is a defaultdict's type, and in DCP the keys that are numbers and, with `adds_hollow`, the empty dicts.
    """
    inner = partial(with_containers_like, adds_hollow=adds_hollow)
    if type(tree) is list and isinstance(template, list) and len(tree) == len(template):
        return tree if is_long_and_plain(tree) else list(map(inner, template, tree))
    if not isinstance(tree, dict) or not isinstance(template, dict):
        return tree
    spelled: dict[Any, Any] = {str(key): key for key in template}
    numbered = bool(template) and all(type(key) is int for key in template)
    result = (template if type(template) in (Counter, defaultdict) else tree).copy()
    result.clear()
    for key, value in tree.items():
        live_key = int(key) if numbered and _is_numeral(key) and "." not in key else key
        live_key = spelled.get(live_key, live_key) if _is_numeral(live_key) and live_key not in template else live_key
        result[live_key] = inner(template.get(live_key), value)
    if adds_hollow:
        result.update({key: value for key, value in template.items() if key not in result and is_hollow(value)})
    return result


def _has_key(tree: Any, is_wanted: Callable[[str], bool]) -> bool:
    """Says whether any dict in the tree has a string key that `is_wanted` accepts."""
    dicts = (mapping for _, mapping in leaves(tree, dict))
    return any(
        any(isinstance(key, str) and is_wanted(key) for key in mapping) or _has_key(list(mapping.values()), is_wanted)
        for mapping in dicts
    )


def _is_function(value: Any) -> bool:
    return isroutine(value) or isinstance(value, numpy.ufunc | partial)


def _is_numeral(key: Any) -> bool:
    return isinstance(key, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) is not None
