"""Megatron-Core's `torch_dist` folders: DCP, with `common.pt` for what is not sharded and `metadata.json`."""

import re
from argparse import Namespace
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.values import leaves
from unshard.containers.entries import as_catalog
from unshard.edits.configs import MEGATRON
from unshard.edits.recipes.frameworks.megatron_settings import UNREADABLE, settings_from
from unshard.errors import DamageError, MismatchError, UnshardError, UnsupportedError, parsing
from unshard.formats.base import Request
from unshard.formats.dcp import reader as dcp
from unshard.formats.files import read_file, read_json, read_pointer, read_yaml
from unshard.formats.megatron.keys import plain_objects, plain_tensors, unflattened_grid
from unshard.formats.megatron.masters import refuse_interleaved, restore_masters
from unshard.info import Info
from unshard.messages import notice
from unshard.schema import decode_json, decode_with, expect
from unshard.storage import Location, Stat

NAME = "Megatron-Core"
BACKEND, COMMON, _TRACKER = "metadata.json", "common.pt", "latest_checkpointed_iteration.txt"
_RUN_CONFIG = "run_config.yaml"
_COMMON_KEY = "common_state/shard_0_1"  # in newer releases, in place of common.pt
_ITERATION = re.compile(r"iter_[0-9]{7,}|release")
_LEGACY_RANK = re.compile(r"mp_rank_[0-9]{2}(_[0-9]{3}){0,2}")
_LEGACY_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")
_STATE = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(?P<kind>[^.]+)\.(?P<key>.+)")
_BUCKET = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.(?!state\.)")  # mostly `optimizer.distributed.`
_NEMO_WEIGHTS = "model_weights.ckpt"
READS = re.compile(rf"{_ITERATION.pattern}|{_LEGACY_RANK.pattern}|common\.pt|{dcp.READS.pattern}")
_SAVE_AGAIN = "Load it with Megatron and save it with `--ckpt-format torch_dist`."


def recognises(children: dict[str, Stat]) -> bool:
    if _is_run(children) or _legacy_ranks(children):
        return True
    if dcp.recognises(children):
        return BACKEND in children or COMMON in children
    has_zarr_arrays = any(stat.is_folder and name.endswith(".weight") for name, stat in children.items())
    return has_zarr_arrays and BACKEND in children


def read(folder: Location, request: Request) -> list[Catalog] | None:
    children = folder.children()
    if _is_run(children):
        folder = find_iteration(folder)
        notice(f"Reading {folder.name!r}, which {_TRACKER} names.")
        children = folder.children()
    if ranks := _legacy_ranks(children):
        if (folder / ranks[0] / _NEMO_WEIGHTS).is_file():  # NeMo has such folders too, with plain state dicts
            return None
        return [_read_legacy(folder, ranks, request)]
    config = read_json(folder / BACKEND) if BACKEND in children else None
    if isinstance(config, dict) and "sharded_backend" in config:
        backend = config["sharded_backend"], config.get("sharded_backend_version", 1)
        if backend != ("torch_dist", 1):
            raise UnsupportedError(
                f"{folder} is in Megatron's format {backend[0]!r}, version {backend[1]!r}, which unshard does not "
                f"read. {_SAVE_AGAIN}",
                path=folder,
            )
        return [replace(_read_torch_dist(folder, request), unsealed=dcp.METADATA)]
    if not dcp.recognises(children):
        raise DamageError(
            f"{folder} holds no complete Megatron checkpoint. Give the folder of another iteration.", path=folder
        )
    # Megatron has no `planner_data`: its keys are flat to begin with.
    if COMMON in children and not dcp.Metadata(folder, replace(request, problems=[])).fields.get("planner_data"):
        raise DamageError(
            f"{folder} lacks {BACKEND}, which Megatron writes last. The save did not finish.", path=folder
        )
    return dcp.read(folder, request)


def enclosing(source: Location) -> Location | None:
    """Returns the legacy checkpoint of several ranks in which `source` is one rank's folder or file, or None."""
    for rank in (source, source.parent):
        if _LEGACY_RANK.fullmatch(rank.name) and len(_legacy_ranks(rank.parent.children())) > 1:
            return rank.parent
    return None


def _is_run(children: dict[str, Stat]) -> bool:
    """Says whether the folder is a Megatron run, with a tracker file that names an iteration.

    Other trainers, such as verl, write the tracker beside folders of their own.
    """
    return _TRACKER in children and (len(children) == 1 or any(map(_ITERATION.fullmatch, children)))


def find_iteration(folder: Location) -> Location:
    """Returns the iteration's folder that a run's tracker file names, or the folder itself if it is no run."""
    if not _is_run(folder.children()):
        return folder
    with parsing(folder / _TRACKER):
        text = read_pointer(folder / _TRACKER)
        name = text if text == "release" else f"iter_{decode_with(int, text):07d}"
    if not (folder / name).children():
        raise DamageError(
            f"{folder / _TRACKER} names {name!r}, which is missing. Give the folder of an iteration.",
            path=folder / _TRACKER,
        )
    return folder / name


def _read_torch_dist(folder: Location, request: Request) -> Catalog:
    metadata = dcp.Metadata(folder, request)
    with parsing(folder / dcp.METADATA):
        tensors, objects, states = _sorted_entries(metadata)
        extra_states, others = plain_objects(objects)
        model = plain_tensors(tensors) | extra_states
        common = others.pop(_COMMON_KEY).read() if _COMMON_KEY in others else _read_common(folder, request)
    with parsing(folder / COMMON):
        common = dict(expect(common, dict))
        # Lightning, under NeMo, has names of its own for these entries.
        settings = [common.pop(key, None) for key in ("optimizer", "optimizer_states")]
        for key in ("model", "state_dict"):
            model |= dict(leaves(common.pop(key, {}), Tensor))
        catalog = as_catalog({"model": model, **common, **others}, Info(NAME, metadata.world_size), request.key)
        # The release that first applies a rotary interpolation is the one that moved the arguments into the shards.
        catalog.configs = _settings(folder, common.get("args"), applies_interpolation=_COMMON_KEY in metadata.entries)
        catalog.configs |= _own_record(metadata).get("configs", {})
        try:
            _refuse_buckets(metadata, folder)
            _add_optimizer(catalog, states, settings, model, common.get("args"))
        except UnshardError as error:
            catalog.optimizer_problem = error
    return catalog


def _settings(folder: Location, args: Any, *, applies_interpolation: bool | None) -> dict[str, Any]:
    """Returns the job's settings as configs: from Megatron-LM's pickled arguments, or Megatron-Bridge's file."""
    raw = vars(args) if isinstance(args, Namespace) else None
    if raw is None and (folder / _RUN_CONFIG).is_file():
        try:
            document = read_yaml(folder / _RUN_CONFIG)
        except UnsupportedError as error:
            return {MEGATRON: {UNREADABLE: error.message}}
        raw = document.get("model") if isinstance(document, dict) else None
    return {MEGATRON: settings_from(raw, applies_interpolation=applies_interpolation)} if isinstance(raw, dict) else {}


def _read_common(folder: Location, request: Request) -> Any:
    if (folder / COMMON).is_file():
        return read_file(folder / COMMON).tree
    request.refuse(DamageError(f"{folder} lacks {COMMON}. Copy or download the whole folder again.", path=folder))
    return {}


def _sorted_entries(metadata: dcp.Metadata) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, dict[str, Tensor]]]:
    """Returns the model's tensors, the pickled objects, and each kind of optimizer state."""
    tensors, objects, states = {}, {}, dict[str, dict[str, Tensor]]()
    flattened = expect(metadata.fields.get("mcore_data") or {}, dict)
    aliases = set(_own_record(metadata).get("aliases", ()))
    for key, entry in metadata.entries.items():
        if _BUCKET.match(key) or key in aliases:
            continue
        if not isinstance(entry, Tensor):
            objects[key] = entry
            continue
        if shape := expect(flattened.get(key, {}), dict).get("nd_reformulated_orig_global_shape"):
            entry = unflattened_grid(entry, shape)
        if state := _STATE.fullmatch(key):
            kind = "fp32_param" if state["kind"] == "param" else state["kind"]  # both are the master weights
            states.setdefault(kind, {})[state["key"]] = entry
        else:
            tensors[key] = entry
    return tensors, objects, states


def _own_record(metadata: dcp.Metadata) -> Any:
    """Returns what unshard has noted in a folder that it wrote."""
    return decode_json(metadata.fields.get("unshard") or "{}", {"aliases?": [str], "configs?": dict})


def _refuse_buckets(metadata: dcp.Metadata, folder: Location) -> None:
    if any(map(_BUCKET.match, metadata.entries)):
        raise UnsupportedError(
            f"{folder} holds the buckets of Megatron's distributed optimizer, and the files do not say which "
            "parameters are in them. Resume in Megatron and save with `--dist-ckpt-optim-fully-reshardable`.",
            path=folder,
        )


def _add_optimizer(
    catalog: Catalog, kinds: dict[str, dict[str, Tensor]], settings: Any, model: dict[str, Any], args: Any
) -> None:
    """Adds the optimizer's state, groups and gradient scaler to the catalog. `kinds` has the tensors by kind."""
    state: dict[Any, dict[str, Any]] = {}
    for kind, tensors in kinds.items():
        for name, tensor in plain_tensors(tensors).items():
            if name in model and model[name].shape != tensor.shape:
                raise MismatchError(f"Its {kind} of {name!r} is {tensor}, and the weight is {model[name]}.")
            state.setdefault(name, {})[kind] = tensor
    if getattr(args, "use_precision_aware_optimizer", True):
        restore_masters(state, model)
    refuse_interleaved(state, model, args)
    groups = [group for groups in _values_of("param_groups", settings) for group in groups]
    if (step := _common_step(settings, groups)) is not None:
        for values in state.values():  # a tensor each, or the counts would be tied
            values.setdefault("step", Tensor(step.shape, step.dtype, step.pieces) if isinstance(step, Tensor) else step)
    # Megatron does not save which parameters are in which group.
    if state:
        catalog.optimizers = [OptimizerState(state, [{**groups[0], "params": list(state)}] if len(groups) == 1 else [])]
    if groups:
        catalog.extra["optimizer_groups"] = groups
    if scalers := _values_of("grad_scaler", settings):
        catalog.extra["grad_scaler"] = scalers[0]


def _common_step(settings: Any, groups: list[dict[str, Any]]) -> Any:
    """Returns the one step count that Megatron keeps for all parameters, beside the state or in the groups."""
    steps = [*_values_of("common_step", settings), *(group.get("step") for group in groups)]
    return next((step for step in steps if step is not None), None)


def _values_of(key: str, tree: Any) -> list[Any]:
    """Returns the values under `key` at any depth of a tree, since optimizers wrap and chain each other."""
    if isinstance(tree, dict) and key in tree:
        return [tree[key]]
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return [value for child in children for value in _values_of(key, child)]


def _legacy_ranks(children: dict[str, Stat]) -> list[str]:
    return [name for name, stat in children.items() if stat.is_folder and _LEGACY_RANK.fullmatch(name)]


def _read_legacy(folder: Location, ranks: list[str], request: Request) -> Catalog:
    """Reads the legacy format, which has a folder per model-parallel rank. It refuses more than one rank."""
    split = UnsupportedError(
        f"{folder} is in Megatron's legacy mp_rank format, whose files do not say how each tensor was split over the "
        f"ranks. {_SAVE_AGAIN}",
        path=folder,
    )
    if ranks != ["mp_rank_00"]:
        raise split
    files = [folder / ranks[0] / name for name in ("model_optim_rng.pt", "model_rng.pt")]
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        raise DamageError(
            f"{files[0]} is missing. If the weights are in a file of another name, give that file.", path=files[0]
        )
    with parsing(file):
        tree = dict(expect(read_file(file).tree, dict))
        if any((getattr(tree.get("args"), size, None) or 1) > 1 for size in _LEGACY_SIZES):
            raise split
        groups = [group for groups in _values_of("param_groups", tree.get("optimizer")) for group in groups]
        in_buckets = any("params" not in group for group in groups)
        if in_buckets:
            del tree["optimizer"]
        catalog = as_catalog(tree, Info("Megatron-LM"), request.key)
        catalog.configs = _settings(folder, tree.get("args"), applies_interpolation=None)
    if in_buckets:
        catalog.optimizer_problem = UnsupportedError(
            f"Megatron's distributed optimizer keeps it in distrib_optim.pt, without names. {_SAVE_AGAIN}"
        )
    return catalog
