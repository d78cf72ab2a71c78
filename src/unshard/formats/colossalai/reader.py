"""ColossalAI's Booster: the model and the optimizer, each one file or a folder of shards with an index.

Every plugin gathers tensors before it saves them, so the shards hold whole ones. Single files beside each other, and
the ColoTensor files of 2022, are ordinary torch.save files, which `loose` reads.
"""

import re
from typing import Any, NamedTuple

from unshard.catalog import Catalog, Stored, Tensor
from unshard.containers.entries import optimizer_state
from unshard.containers.torch_objects import Builder, View
from unshard.containers.unpickle import unpickle
from unshard.errors import AmbiguityError, DamageError, Malformed, UnshardError, parsing
from unshard.formats.base import Request, Saved
from unshard.formats.colossalai.fused_moments import interleaving
from unshard.formats.files import read_file, read_json
from unshard.formats.hf.reader import read_index
from unshard.info import Info
from unshard.messages import listed
from unshard.options import flag
from unshard.schema import decode_json, decode_with, expect
from unshard.storage import Location, Stat

NAME = "ColossalAI"
_MODEL_INDEX = re.compile(r"(pytorch_model\.bin|model\.safetensors)\.index(?P<prefix>\..+)?\.json")
_OPTIMIZER_INDEX = re.compile(r"(pytorch_optim\.bin|optimizer\.safetensors)\.index(?P<prefix>\..+)?\.json")
_PREFIX = r"(\.(?!.*-of-).+)"  # Hugging Face's variants look alike, but their shards say how many there are
_STAGE = r"-stage-[0-9]{5}(-[0-9]{5})?-shard"
_MODEL_SHARD = re.compile(rf"(pytorch_)?model{_PREFIX}?({_STAGE})?-[0-9]{{5}}\.(bin|safetensors)")
# Names that no one else gives to a file.
_OWN_FILE = re.compile(
    rf"pytorch_optim(_group{_PREFIX}?\.bin|{_PREFIX}?-[0-9]{{5}}\.bin|\.bin\.index.*\.json)"
    rf"|pytorch_model{_PREFIX}?-00001\.bin|model{_PREFIX}-00001\.safetensors|.+{_STAGE}-[0-9]{{5}}\.(bin|safetensors)"
)
_SUFFIX = r"(\.(pt|pth|bin|ckpt|safetensors))"
_MODEL, _OPTIMIZER = re.compile(rf"model(ing)?{_SUFFIX}?"), re.compile(rf"optimizer{_SUFFIX}?")
_SCHEDULER = re.compile(rf"(lr_)?scheduler{_SUFFIX}?")
READS = re.compile(
    "|".join(regex.pattern for regex in (_MODEL_SHARD, _OWN_FILE, _MODEL, _OPTIMIZER, _SCHEDULER))
    + rf"|pytorch_model{_SUFFIX}|optimizer[-.].*|.*\.index(\..+)?\.json"
)
_PROGRESS = "running_states.json"  # ColossalAI's examples keep the epoch and the step there


class _Pair(NamedTuple):
    model: str
    optimizer: str


def recognises(children: dict[str, Stat]) -> bool:
    return _has_own_files(children) or _pair(children) is not None


def _has_own_files(children: dict[str, Stat]) -> bool:
    """Says whether a file has a name that only ColossalAI gives."""
    return any(map(_OWN_FILE.fullmatch, children))


def _pair(children: dict[str, Stat]) -> _Pair | None:
    """Returns a model and an optimizer, at least one of them a folder, with no other weights beside them."""
    names = [
        name
        for name, stat in children.items()
        if stat.is_folder or re.search(rf"{_SUFFIX}$", name) or _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)
    ]
    names = sorted(name for name in names if not _SCHEDULER.fullmatch(name) and not name.startswith("."))
    if len(names) == 2 and _MODEL.fullmatch(names[0]) and _OPTIMIZER.fullmatch(names[1]):
        return _Pair(*names) if any(children[name].is_folder for name in names) else None
    return None


def read(folder: Location, request: Request) -> list[Catalog] | None:
    children = folder.children()
    model, optimizer = folder, folder
    if not _has_own_files(children) and (pair := _pair(children)):
        model, optimizer = folder / pair.model, folder / pair.optimizer
        inside = [*model.children(), *optimizer.children()]
        if not any(_OWN_FILE.fullmatch(name) or _MODEL_SHARD.fullmatch(name) for name in inside):
            return None  # other training scripts call their files and folders `model` and `optimizer` too
    catalog, prefix = _read_model(model, request)
    if not catalog.model and model is not folder:
        raise DamageError(
            f"{model} holds no model. Copy it again, or give {optimizer} for the optimizer state alone.", path=model
        )
    try:
        _add_optimizer(catalog, optimizer, prefix, expected=optimizer is not folder)
    except UnshardError as error:
        if not catalog.model:
            raise
        catalog.optimizer_problem = error
    for name, stat in children.items():
        if _SCHEDULER.fullmatch(name) and not stat.is_folder:
            catalog.extra[name.partition(".")[0]] = read_file(folder / name).tree
    if _PROGRESS in children:
        catalog.extra["running_states"] = read_json(folder / _PROGRESS)
    catalog.info = Info(NAME)
    return [catalog]


def _read_model(location: Location, request: Request) -> tuple[Catalog, str | None]:
    """Returns the model, and the prefix that was given to `save_model`."""
    if location.is_file():
        return read_file(location).catalog(request.key), None
    children = location.children()
    indexes = {name: match["prefix"] for name in sorted(children) if (match := _MODEL_INDEX.fullmatch(name))}
    if not indexes:
        if any(map(_MODEL_SHARD.fullmatch, children)):
            raise _no_index(location, "model")
        whole = next((name for name in sorted(children) if re.fullmatch(rf"(pytorch_)?model{_SUFFIX}", name)), None)
        return (read_file(location / whole).catalog(request.key) if whole else Catalog(Info(NAME))), None
    name, key = (request.key, None) if request.key in indexes else (next(iter(indexes)), request.key)
    if len(set(indexes.values())) > 1 and request.key not in indexes:
        raise AmbiguityError(
            f"{location} holds several models: {listed(indexes)}. Choose one, as in {flag('key', name)}.", path=location
        )
    return read_index(location / str(name)).catalog(key), indexes[str(name)]


def _no_index(folder: Location, what: str) -> DamageError:
    return DamageError(
        f"{folder} lacks the {what}'s index (*.index.json), which ColossalAI writes last. Either the save did not "
        "finish, or the index was lost in a copy.",
        path=folder,
    )


def _add_optimizer(catalog: Catalog, location: Location, prefix: str | None, *, expected: bool) -> None:
    """Reads the optimizer at `location` into the catalog. If it is `expected`, its absence is damage."""
    if location.is_file():
        saved = read_file(location)
        with parsing(location):
            entry = _unflattened(saved) if saved.format == "safetensors" else saved.tree
    elif index := _optimizer_index(location, prefix, expected):
        entry = _read_shards(index)
    else:
        return
    with parsing(location):
        optimizer = optimizer_state(expect(entry, dict))
        if problem := interleaving(optimizer, catalog.model, location):
            raise problem
        catalog.optimizers = [optimizer]


def _optimizer_index(folder: Location, prefix: str | None, expected: bool) -> Location | None:
    """Returns the index of the optimizer that goes with the model's `prefix`, or None if the folder has none."""
    children = folder.children()
    indexes = {name: match["prefix"] for name in children if (match := _OPTIMIZER_INDEX.fullmatch(name))}
    if not indexes:
        if expected or any(name.startswith("pytorch_optim") for name in children):
            raise _no_index(folder, "optimizer")
        return None
    matching = [name for name, its_prefix in indexes.items() if its_prefix == prefix or len(indexes) == 1]
    if len(matching) != 1:
        raise AmbiguityError(
            f"{folder} holds several optimizers: {listed(indexes)}. Keep only one's files in it.", path=folder
        )
    return folder / matching[0]


def _read_shards(index: Location) -> dict[str, Any]:
    """Returns the optimizer's state dict. Pipeline stages number their parameters as the whole model does."""
    document = read_json(index, {"metadata": {"param_groups": str}, "weight_map": {str: str}})
    with parsing(index):
        groups = document["metadata"]["param_groups"]
        places = {decode_with(int, position): name for position, name in document["weight_map"].items()}
        if list(map(str, places)) != list(document["weight_map"]):
            raise Malformed("a parameter's position is malformed")
        names = dict.fromkeys(places.values())
        if missing := [name for name in (groups, *names) if not (index.parent / name).is_file()]:
            raise DamageError(
                f"{index} lists {listed(missing)}, which are missing. Copy or download all shards.", path=index
            )
        shards = {name: read_file(index.parent / name) for name in names}
        states = {name: _unflattened(s)["state"] if s.format == "safetensors" else s.tree for name, s in shards.items()}
        if lacking := [name for position, name in places.items() if position not in expect(states[name], dict)]:
            raise DamageError(f"{lacking[0]} lacks state that {index} places there. Copy both again.", path=index)
        state = {position: states[places[position]][position] for position in sorted(places)}
        return {"state": state, "param_groups": read_file(index.parent / groups).tree}


def _unflattened(saved: Saved) -> dict[str, Any]:
    """Rebuilds an optimizer's state dict from a safetensors file.

    An asynchronous save writes `state.<position>.<kind>`, and pickles into a tensor whatever is not one.
    """
    pickled = set(decode_json(saved.metadata.get("non_tensor_keys", "[]"), [str]))
    entry: dict[str, Any] = {"state": {}}
    for key, tensor in saved.tree.items():
        value = _unpickled(tensor) if key in pickled else tensor
        if key == "param_groups":
            entry[key] = value
        else:
            _, position, kind = expect(key.split("."), (str, str, str))
            entry["state"].setdefault(decode_with(int, position), {})[kind] = value
    return entry


def _unpickled(tensor: Tensor) -> Any:
    """Returns the plain value that is pickled in a tensor's bytes."""

    def no_tensor(_: View) -> Tensor:
        raise Malformed("a pickled value holds a tensor")

    (source,) = expect(list(tensor.sources()), (Stored,))
    data = bytearray(source.span.size)
    source.span.file.read_into(source.span.start, memoryview(data))
    return Builder(no_tensor, len(data), keep_objects=False).load(unpickle(bytes(data))[0]).value
