"""Which entry of a saved tree is the model, which are optimizers, and what is left."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, Info, OptimizerState, Tensor
from unshard.catalog.values import Unread, Unreadable, fully_read, leaves
from unshard.containers.torch_objects import ModuleState
from unshard.errors import DamageError, UnshardError
from unshard.messages import listed
from unshard.notices import notice

Path = tuple[Any, ...]
_MODEL_WORD = re.compile(r"(app|state|module|net|network|weights|(model_?)?(state(_?dict)?|weights)?)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"rng|random_state|schedul|scaler|callbacks|loops|hyper_param|loader|sampler", re.IGNORECASE)
_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num")
_TAKEN = object()


class NoSuchKey(UnshardError):
    """`key` names no entry."""


def dotted(path: Path) -> str:
    return ".".join(map(str, path)) or "."


def as_catalog(tree: Any, info: Info, key: str | None = None, *, with_model: bool = True) -> Catalog:
    if not isinstance(tree, dict | list | tuple):
        tree = {"tensor" if isinstance(tree, Tensor) else "value": tree}
    catalog = Catalog(info)
    taken: list[Path] = []
    for path, entry in _optimizers(tree, ()):
        taken.append(path)
        try:
            catalog.optimizers.append(optimizer_state(entry))
        except UnshardError as error:
            catalog.optimizer_problem = error
    if with_model and (chosen := _model_path(tree, key)) is not None:
        taken += _take_model(catalog, tree, chosen, taken, whole=key is not None)
    rest = _without(tree, set(taken), {path[:n] for path in taken for n in range(len(path))}, ())
    catalog.extra = {} if rest is _TAKEN else dict(rest) if isinstance(rest, dict) else {"value": rest}
    if info.step is None and (step := find_step(catalog.extra)) is not None:
        catalog.info = replace(info, step=step)
    if info.world_size is None and isinstance(saved := catalog.extra.get("saved_with"), dict):  # the Lightning plugin's
        counts: dict[str, Any] = {key: saved[key] for key in ("world_size", "nodes") if type(saved.get(key)) is int}
        catalog.info = replace(catalog.info, **counts)
    return catalog


def find_step(extra: dict[Any, Any]) -> int | None:
    for holder in (extra, *(value for value in extra.values() if isinstance(value, dict))):
        for key in _STEP_KEYS:
            value = holder.get(key)
            with suppress(DamageError):  # which is reported where the value itself is wanted
                if type(value := value.read() if isinstance(value, Unread) else value) is int:
                    return value
    return None


def model_names(tree: Any) -> frozenset[str]:
    """The names of all that looks like a model's parameters. Empty for a tree that holds none."""
    return frozenset(name for _, entry in _state_dicts(tree, ()) if has_parameters(entry) for name in entry)


def holds_tensors(tree: Any) -> bool:
    return any(True for _ in _state_dicts(tree, ()))


def _children(tree: Any) -> Iterator[tuple[Any, Any]]:
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return (item for item in items if isinstance(item[1], dict | list | tuple) and not _is_extra_state(item[0]))


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and key.endswith("_extra_state")


def _is_optimizer(tree: Any, path: Path) -> bool:
    if not isinstance(tree, dict) or not tree:
        return False
    if "param_groups" in tree:
        return isinstance(tree.get("state", {}), dict) and isinstance(tree["param_groups"], list | tuple | Unread)
    if list(tree) == ["state"]:  # no groups were saved
        return bool(path) and "optim" in dotted(path).lower() and isinstance(tree["state"], dict)
    flattened = all(isinstance(key, str) and key.startswith(("state.", "param_groups.")) for key in tree)
    return flattened and any(key.startswith("param_groups.") for key in tree)


def _optimizers(tree: Any, path: Path) -> Iterator[tuple[Path, dict[Any, Any]]]:
    if _is_optimizer(tree, path):
        yield path, tree
    else:
        for key, child in _children(tree):
            yield from _optimizers(child, (*path, key))


def optimizer_state(entry: dict[Any, Any]) -> OptimizerState:
    """From an optimizer's state dict: stock, keyed by name, or flattened."""
    if "param_groups" not in entry and "state" not in entry:
        nested: dict[str, dict[Any, dict[str, Any]]] = {"state": {}, "param_groups": {}}
        for key, value in entry.items():
            section, _, rest = key.partition(".")
            name, _, kind = rest.rpartition(".")
            nested[section].setdefault(name, {})[kind] = value
        return OptimizerState(nested["state"], [{**g, "params": [name]} for name, g in nested["param_groups"].items()])

    names: dict[Any, Any] = {}
    groups = []
    saved = entry.get("param_groups", [])
    for group in saved.read() if isinstance(saved, Unread) else saved:
        keys = list(fully_read(group["params"]))
        named = list(fully_read(group.get("param_names")) or keys)
        if len(named) != len(keys) or not all(type(key) in (int, str) for key in (*keys, *named)):
            raise UnshardError("Its parameter groups do not list their parameters by name or position.")
        # DCP turns positions into text. Where it has replaced them by names, `param_names` still has wrappers.
        names |= {str(key): key if isinstance(key, str) else name for key, name in zip(keys, named, strict=True)}
        settings = {key: value for key, value in group.items() if key != "param_names"}
        groups.append({**settings, "params": [names[str(key)] for key in keys]})
    if len(set(names.values())) < len(names):
        raise UnshardError("Two of its parameters have the same name. Build the optimizer from one named_parameters().")
    state = entry.get("state", {})
    for key, values in state.items():
        if type(key) not in (int, str) or not isinstance(values, dict):
            raise UnshardError(f"Its entry {key!r:.60} does not belong to a parameter.")
    ordered = bool(groups) and all(str(key) in names for key in state)
    return OptimizerState({names.get(str(key), key): dict(values) for key, values in state.items()}, groups, ordered)


def _state_dicts(tree: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each dict that holds tensors, with those tensors."""
    if _is_optimizer(tree, path) or (path and _NOT_A_MODEL.search(str(path[-1]))):
        return
    if isinstance(tree, dict):
        own = {key: value for key, value in tree.items() if isinstance(value, Tensor | Unreadable)}
        own = {key: value for key, value in own.items() if isinstance(key, str)}
        if own and (has_parameters(own) or not all(map(_NOT_A_MODEL.search, own))):
            yield path, own
    for key, child in _children(tree):
        yield from _state_dicts(child, (*path, key))


def has_parameters(entry: dict[str, Any]) -> bool:
    """Scalars do not count: they may be metrics, such as `val.loss`."""
    names = (name for name, value in entry.items() if not isinstance(value, Tensor) or value.shape)
    return any("." in name or name in ("weight", "bias") or name.startswith("weight_") for name in names)


def _model_path(tree: Any, key: str | None) -> Path | None:
    found = dict(_state_dicts(tree, ()))
    if key is not None:
        paths = dict.fromkeys(path[:n] for path in found for n in range(len(path) + 1))
        matching = [path for path in paths if dotted(path) == key]
        if not matching:
            raise NoSuchKey(f"--key {key!r} names no entry with tensors. These have: {listed(map(dotted, found), 8)}.")
        return matching[0]
    named = [path for path in found if path and all(_MODEL_WORD.fullmatch(str(word)) for word in path)]
    likely = [path for path, entry in found.items() if has_parameters(entry) or path in named] or list(found)
    if len(likely) <= 1:
        return likely[0] if likely else None
    if len(named) != 1 or () in likely:
        raise UnshardError(
            f"The checkpoint has several entries that could be the model: {listed(map(dotted, likely), 8)}. "
            f"Choose one, as in --key {dotted(likely[0])!r}. An entry above several of them takes them all."
        )
    others = listed(dotted(path) for path in likely if path not in named)
    notice(f"The entry {dotted(named[0])!r} is taken as the model. --key chooses another: {others}.")
    return named[0]


def _take_model(catalog: Catalog, tree: Any, path: Path, optimizers: list[Path], *, whole: bool) -> list[Path]:
    """Returns the paths that it used. Beside a top-level state dict there may be values that are not the model's."""
    entry = tree
    for word in path:
        entry = entry[word]
    if isinstance(entry, ModuleState):
        catalog.wrappers = entry.wrappers
    used = []
    for key, value in entry.items() if isinstance(entry, dict) else enumerate(entry):
        found: dict[str, Any] = {}
        if isinstance(value, Tensor | Unreadable) or _is_extra_state(key):
            found = {str(key): value}
        elif (whole or path) and not any(optimizer[: len(path) + 1] == (*path, key) for optimizer in optimizers):
            found = dict(leaves(value, Tensor, str(key))) | dict(leaves(value, Unreadable, str(key)))
        for name, item in found.items():
            if name in catalog.model:
                raise UnshardError(f"Two entries collide under the name {name!r}. Choose one with --key.")
            (catalog.model if isinstance(item, Tensor) else catalog.model_values)[name] = item
        used += [(*path, key)] * bool(found)
    _refuse_unusable(catalog)
    return used


def _refuse_unusable(catalog: Catalog) -> None:
    if len(catalog.model) > limits.TENSORS:
        raise UnshardError(f"The model has {len(catalog.model):,} tensors; the limit is {limits.TENSORS:,}.")
    for name in (*catalog.model, *catalog.model_values):
        if name.endswith(("_flat_param", ".flat_param")) or name == "flat_param":
            raise UnshardError(
                f"{name!r} is one of FSDP's flat parameters (LOCAL_STATE_DICT), and the files do not say which "
                "weights it holds. Load them in a job like the one that wrote them, and save with unshard.save."
            )


def _without(tree: Any, taken: set[Path], above: set[Path], path: Path) -> Any:
    if path in taken:
        return _TAKEN
    if path not in above:
        return tree
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    kept = {key: left for key, value in items if (left := _without(value, taken, above, (*path, key))) is not _TAKEN}
    return _TAKEN if not kept else kept if isinstance(tree, dict) else list(kept.values())
