"""Which entry of a saved tree is the model, which are optimizers, and what is left."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.values import Unread, Unreadable, fully_read, has_tensors, leaves
from unshard.containers.flat_parameters import refuse_flat_parameters
from unshard.containers.torch_objects import ModuleState
from unshard.errors import AmbiguityError, UnshardError, UnsupportedError, UsageError
from unshard.info import Info
from unshard.messages import listed, notice
from unshard.options import flag
from unshard.schema import expect

Path = tuple[Any, ...]
_MODEL_WORD = re.compile(r"(app|state|module|net|network|weights|(model_?)?(state(_?dict)?|weights)?)", re.IGNORECASE)
_TRAINING_STATE = re.compile(
    r"rng|random_state|schedul|(?<!up)scaler|loader|(?<!re)(?<!up)(?<!down)sampler", re.IGNORECASE
)
_LIGHTNING_RECORDS = re.compile(r"callbacks|loops|.*hyper_param.*")  # may hold copies of the model, which `key` reaches
_GENERATOR_BYTES = 5056  # of torch's random generator on the CPU
_TAKEN = object()
DCP = "torch.distributed.checkpoint"


class NoSuchKey(UsageError):
    """`key` names no entry."""


def dotted(path: Path) -> str:
    """Spells a path as `key=` takes it, such as `app.model`. The root is `.`."""
    return ".".join(map(str, path)) or "."


def as_catalog(tree: Any, info: Info, key: str | None = None, *, with_model: bool = True) -> Catalog:
    """Sorts a saved tree into a catalog's model, optimizers and `extra`. `key` says which entry is the model."""
    if not isinstance(tree, dict | list | tuple):
        tree = {"tensor" if isinstance(tree, Tensor) else "value": tree}
    catalog = Catalog(info)
    taken: list[Path] = []
    is_dcp = info.format == DCP
    inside: dict[str, Any] = {}  # what a wrapper keeps in its optimizer's state dict, such as averaged weights
    for path, entry in _optimizers(tree, ()):
        taken.append(path)
        for word in entry.keys() - {"state", "param_groups"} if "param_groups" in entry else ():
            if has_tensors(entry[word]) and (name := dotted((*path, word))) != key:
                inside[name] = entry[word]
        try:
            catalog.optimizers.append(replace(optimizer_state(entry), path=path if is_dcp else None))
        except UnshardError as error:
            catalog.optimizer_problem = error
    if with_model and (chosen := _model_path(tree, key)) is not None:
        catalog.path = chosen if is_dcp else None
        taken += _take_model(catalog, tree, chosen, taken, whole=key is not None)
        refuse_flat_parameters(catalog, tree.get("shard_metadata") if isinstance(tree, dict) else None)
    rest = _without(tree, set(taken), {path[:n] for path in taken for n in range(len(path))}, ())
    catalog.extra = {} if rest is _TAKEN else dict(rest) if isinstance(rest, dict) else {"value": rest}
    catalog.extra |= sorted(inside.items())
    if info.world_size is None and isinstance(saved := catalog.extra.get("saved_with"), dict):  # the Lightning plugin's
        counts: dict[str, Any] = {key: saved[key] for key in ("world_size", "nodes") if type(saved.get(key)) is int}
        catalog.info = replace(catalog.info, **counts)
    return catalog


def model_names(tree: Any) -> frozenset[str]:
    """Returns the names of all that looks like a model's parameters. Empty for a tree that holds none."""
    return frozenset(name for _, entry in _state_dicts(tree, ()) if has_parameters(entry) for name in entry)


def holds_model(tree: Any) -> bool:
    return any(has_parameters(entry) or has_weights(entry) for _, entry in _state_dicts(tree, ()))


def holds_optimizer(tree: Any) -> bool:
    return any(True for _ in _optimizers(tree, ()))


def holds_tensors(tree: Any) -> bool:
    """Says whether the tree has a dict of tensors that may be a model's, as against only training state."""
    return any(True for _ in _state_dicts(tree, ()))


def _children(tree: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the containers in a container, each with its key, except a module's `_extra_state`."""
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return (item for item in items if isinstance(item[1], dict | list | tuple) and not _is_extra_state(item[0]))


def _is_extra_state(key: Any) -> bool:
    return isinstance(key, str) and key.endswith("_extra_state")


def _is_optimizer(tree: Any, path: Path) -> bool:
    if not isinstance(tree, dict) or not tree:
        return False
    if tree.keys() == {"state", "param_to_group_meta"}:
        return True
    if "param_groups" in tree:
        return isinstance(tree.get("state", {}), dict) and isinstance(tree["param_groups"], list | tuple | Unread)
    if list(tree) == ["state"]:  # no groups were saved
        return bool(path) and "optim" in dotted(path).lower() and isinstance(tree["state"], dict)
    flattened = all(isinstance(key, str) and key.startswith(("state.", "param_groups.")) for key in tree)
    return flattened and any(key.startswith("param_groups.") for key in tree)


def _optimizers(tree: Any, path: Path) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Yields each optimizer's state dict in a tree, with its path."""
    if _is_optimizer(tree, path):
        yield path, tree
    else:
        for key, child in _children(tree):
            yield from _optimizers(child, (*path, key))


def optimizer_state(entry: dict[Any, Any]) -> OptimizerState:
    """Reads an optimizer's state dict: stock, keyed by name, or flattened."""
    if "param_to_group_meta" in entry:
        raise UnsupportedError(
            "It is in Megatron's format fsdp_dtensor, of which unshard reads only the model. Resume in Megatron, and "
            "save with `--ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable`."
        )
    if "param_groups" not in entry and "state" not in entry:
        nested: dict[str, dict[Any, dict[str, Any]]] = {"state": {}, "param_groups": {}}
        for key, value in expect(entry, {str: object}).items():
            section, _, rest = key.partition(".")
            name, _, kind = rest.rpartition(".")
            nested[expect(section, nested.keys())].setdefault(name, {})[kind] = value
        groups = [{**group, "params": [name]} for name, group in nested["param_groups"].items()]
        return OptimizerState(nested["state"], groups, is_flattened=True)

    names: dict[Any, Any] = {}
    groups = []
    saved = entry.get("param_groups", [])
    for group in expect(saved.read() if isinstance(saved, Unread) else saved, [{"params": object}]):
        keys = list(expect(fully_read(group["params"]), Iterable))
        named = list(expect(fully_read(group.get("param_names")) or keys, Iterable))
        if len(named) != len(keys) or not all(type(key) in (int, str) for key in (*keys, *named)):
            raise UnsupportedError("Its parameter groups do not list their parameters by name or position.")
        # DCP turns positions into text. Where it has replaced them by names, `param_names` still has wrappers.
        names |= {str(key): key if isinstance(key, str) else name for key, name in zip(keys, named, strict=True)}
        settings = {key: value for key, value in group.items() if key != "param_names"}
        groups.append({**settings, "params": [names[str(key)] for key in keys]})
    if len(set(names.values())) < len(names):
        raise UnsupportedError(
            "Two of its parameters have the same name. Build the optimizer from one named_parameters()."
        )
    state = expect(entry.get("state", {}), dict)
    # Entries with tensors may be weights, which `as_catalog` keeps where `key` reaches them.
    rest = {
        key: value for key, value in entry.items() if key not in ("state", "param_groups") and not has_tensors(value)
    }
    if shared := {
        key: v for key, v in state.items() if type(key) is str and key not in names and not isinstance(v, dict)
    }:
        rest["state"], state = shared, {key: value for key, value in state.items() if key not in shared}
    for key, values in state.items():
        if type(key) not in (int, str) or not isinstance(values, dict):
            raise UnsupportedError(f"Its entry {key!r:.60} does not belong to a parameter.")
    ordered = bool(groups) and all(str(key) in names for key in state)
    rests = [{"params": None, "at": (), "values": rest}] if rest else []
    return OptimizerState({names.get(str(key), key): dict(v) for key, v in state.items()}, groups, ordered, rests)


def _state_dicts(tree: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the path of each dict whose tensors may be a model's, with those tensors.

    A name such as `sampler` rules an entry out only if its tensors do not look like trained weights either.
    """
    if _is_optimizer(tree, path) or (path and _LIGHTNING_RECORDS.fullmatch(str(path[-1]))):
        return
    if isinstance(tree, dict):
        tensors = {key: value for key, value in tree.items() if isinstance(value, Tensor | Unreadable)}
        tensors = {key: value for key, value in tensors.items() if isinstance(key, str)}
        if tensors and _may_be_model(tensors, path):
            yield path, tensors
    for key, child in _children(tree):
        yield from _state_dicts(child, (*path, key))


def _may_be_model(entry: dict[str, Any], path: Path) -> bool:
    if any(_TRAINING_STATE.search(str(word)) for word in path):
        return has_parameters({n: t for n, t in entry.items() if isinstance(t, Tensor) and t.dtype.is_floating})
    return has_parameters(entry) or not all(_is_training_state(*item) for item in entry.items())


def _is_training_state(name: str, value: Any) -> bool:
    is_bytes = isinstance(value, Tensor) and value.dtype.name == "uint8" and len(value.shape) == 1
    return bool(_TRAINING_STATE.search(name)) or (is_bytes and (value.shape == (_GENERATOR_BYTES,) or "seed" in name))


def _find_entry(tree: Any, key: str, path: Path = ()) -> Path | None:
    """Returns the path of the entry that `key` names, if that is a tensor or holds one."""
    if dotted(path) == key:
        return path if any(chain(leaves(tree, Tensor), leaves(tree, Unreadable))) else None
    if path and not key.startswith(f"{dotted(path)}."):
        return None
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else ()
    return next(filter(None, (_find_entry(child, key, (*path, word)) for word, child in items)), None)


def has_parameters(entry: dict[str, Any]) -> bool:
    """Says whether a tensor is named like a module's parameter.

    Scalars do not count, as they may be metrics such as `val.loss`.
    """
    names = (name for name, value in entry.items() if not isinstance(value, Tensor) or value.shape)
    return any("." in name or name in ("weight", "bias") or name.startswith("weight_") for name in names)


def has_weights(tree: Any) -> bool:
    """Says whether it holds a matrix of floats, or a tensor that is called a weight or a bias."""
    return any(
        name.endswith(("weight", "bias")) or (tensor.dtype.is_floating and len(tensor.shape) > 1)
        for name, tensor in leaves(tree, Tensor)
    )


def _model_path(tree: Any, key: str | None) -> Path | None:
    """Returns the path of the model: the entry that `key` names, or else the only likely one. None if there is none."""
    candidates = dict(_state_dicts(tree, ()))
    if key is not None:
        if (chosen := _find_entry(tree, key)) is None:
            raise NoSuchKey(
                f"{flag('key', key)} names no entry with tensors. These have: {listed(map(dotted, candidates), 8)}."
            )
        return chosen
    named = [path for path in candidates if path and all(_MODEL_WORD.fullmatch(str(word)) for word in path)]
    likely = [path for path, entry in candidates.items() if has_parameters(entry) or path in named] or list(candidates)
    if not named and not any(has_weights(candidates[path]) for path in likely):  # a curve, `train.loss`, has a dot too
        likely = [path for path, entry in candidates.items() if path in likely or has_weights(entry)]
    if len(likely) <= 1:
        return likely[0] if likely else None
    if len(named) != 1 or () in likely:
        raise AmbiguityError(
            f"The checkpoint has several entries that could be the model: {listed(map(dotted, likely), 8)}. "
            f"If one is all of it, choose that with {flag('key')}. If they are its parts, "
            f"{flag('key', dotted(_above(likely)))} takes them all."
        )
    if others := listed(dotted(path) for path in likely if path[: len(named[0])] != named[0]):
        notice(f"The entry {dotted(named[0])!r} is taken as the model. {flag('key')} chooses another: {others}.")
    else:
        notice(f"The entry {dotted(named[0])!r} is taken as the model, with the entries inside it.")
    return named[0]


def _above(paths: list[Path]) -> Path:
    """Returns the longest path with which all of these start."""
    return tuple(words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*paths, strict=False)))


def _take_model(catalog: Catalog, tree: Any, path: Path, optimizers: list[Path], *, whole: bool) -> list[Path]:
    """Puts the entry at `path` into the catalog as its model, and returns the paths that it used.

    Containers beside a top-level state dict may not be the model's, so they are taken only with `whole`.
    """
    entry = tree
    for word in path:
        entry = entry[word]
    if isinstance(entry, Tensor | Unreadable):
        (catalog.model if isinstance(entry, Tensor) else catalog.model_values)[str(path[-1])] = entry  # type: ignore[assignment]
        return [path]
    if isinstance(entry, ModuleState):
        catalog.wrappers = entry.wrappers
    used = []
    for key, value in entry.items() if isinstance(entry, dict) else enumerate(entry):
        taken: dict[str, Any] = {}
        if isinstance(value, Tensor | Unreadable) or _is_extra_state(key):
            taken = {str(key): value}
        elif (whole or path) and not any(optimizer[: len(path) + 1] == (*path, key) for optimizer in optimizers):
            taken = dict(leaves(value, Tensor, str(key))) | dict(leaves(value, Unreadable, str(key)))
        for name, item in taken.items():
            if name in catalog.model:
                raise AmbiguityError(f"Two entries collide under the name {name!r}. Save one under another name.")
            (catalog.model if isinstance(item, Tensor) else catalog.model_values)[name] = item
        if taken:
            used.append((*path, key))
    if len(catalog.model) > limits.TENSORS:
        raise UnsupportedError(f"The model has {len(catalog.model):,} tensors; the limit is {limits.TENSORS:,}.")
    return used


def _without(tree: Any, taken: set[Path], above: set[Path], path: Path) -> Any:
    """Returns the tree without the `taken` paths, or `_TAKEN` if nothing is left. `above` are their ancestors."""
    if path in taken:
        return _TAKEN
    if path not in above:
        return tree
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    kept = {key: left for key, value in items if (left := _without(value, taken, above, (*path, key))) is not _TAKEN}
    return _TAKEN if not kept else kept if isinstance(tree, dict) else list(kept.values())
