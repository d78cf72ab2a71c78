"""The files of `torch.save`.

Those that unshard writes open with `torch.load(weights_only=True)`, so their pickle holds only what that accepts. A
record of unshard's own, which torch ignores, keeps the exact types.
"""

import os
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Tensor, Trait, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.constant import constant
from unshard.catalog.output import WHOLE, OutputFile, Segment
from unshard.catalog.tensor import checked_shape
from unshard.catalog.values import is_long_and_plain, map_leaves
from unshard.containers.document import compact, from_document, require_known_version, to_document
from unshard.containers.torch_file import OWN_RECORD, ZIP_MAGIC, is_legacy, read_torch_file
from unshard.containers.torch_objects import Loaded, TorchStorage, View
from unshard.containers.torch_writer import append_torch_archive
from unshard.containers.zip_reader import Archive
from unshard.edits.parts import with_rest, without_stand_ins
from unshard.errors import UnsupportedError, parsing
from unshard.formats.base import FileFormat, OutputPlan, Saved, SaveRecord, Target
from unshard.formats.writing import one_or_list
from unshard.messages import listed, notice
from unshard.options import Part, flag
from unshard.schema import decode_json, expect
from unshard.storage import File, Location


def recognises(head: bytes) -> bool:
    if head.startswith(ZIP_MAGIC):
        return b"/data.pkl" in head or b"/version" in head
    return is_legacy(head)


def read(location: Location) -> Saved:
    loaded = read_torch_file(file := location.open())
    return Saved(
        location, "torch.save", loaded.value, loaded.job, _own_catalog(loaded, file), traits=Trait.IN_MODULE_ORDER
    )


def _own_catalog(loaded: Loaded, file: File) -> Catalog | None:
    """Returns the catalog in unshard's own record, or None if the file has none."""
    if loaded.own_record is None or loaded.stored is None:
        return None
    with parsing(file):
        document = decode_json(loaded.own_record)
        require_known_version(document, file)
        tensors = []
        for entry in expect(document.get("tensors"), [{"shape": list, "dtype": DTYPES.keys(), "key": str}]):
            shape, dtype = checked_shape(entry["shape"]), DTYPES[entry["dtype"]]
            tensors.append(
                loaded.stored(View(TorchStorage(entry["key"], dtype, 0), dtype, 0, shape, dense_strides(shape)))
            )
        return from_document(document, tensors, "torch.save")


def read_save_record(location: Location) -> SaveRecord | None:
    file = location.open()
    with parsing(file):
        if file.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
            return None
        archive = Archive(file, 0, file.size)
        if OWN_RECORD.encode() not in archive.records:
            return None
        record = decode_json(archive.read(OWN_RECORD.encode()), dict.fromkeys(("optimizers", "rng", "saved"), object))
        if "run" in record:
            return SaveRecord.of_record(record["run"])
        step = expect(record, {"saved_with": dict})["saved_with"].get("step")
        return SaveRecord(
            bool(record["saved"]), bool(record["optimizers"] or record["rng"]), step if type(step) is int else None
        )


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    catalog = without_stand_ins(catalog)
    catalog = replace(catalog, optimizers=[replace(o, state=map_leaves(o.state, _untied)) for o in catalog.optimizers])

    def describe(key_of: Callable[[Tensor], str]) -> bytes:
        numbers: dict[Tensor, int] = {}
        document = to_document(catalog, lambda tensor: numbers.setdefault(tensor, len(numbers)))
        tensors = [{"dtype": t.dtype.name, "shape": t.shape, "key": key_of(t)} for t in numbers]
        if target.order:
            document["run"] = SaveRecord.of_save(catalog, target.order).record()
        return compact({**document, "saved": Trait.RUNNING in catalog.traits, "tensors": tensors})

    segments: list[Segment] = []
    append_torch_archive(segments, loadable(_contents(catalog, target.part)), describe)
    return OutputPlan([OutputFile(target.name, segments, WHOLE)])


def _untied(value: Any) -> Any:
    """Returns a tensor as a new object, tied to none. Parameters that shared one step count would each advance it."""
    return replace(value) if isinstance(value, Tensor) else value


def _contents(catalog: Catalog, part: Part) -> Any:
    """Returns the object to pickle: the model's state dict, the optimizers', or a dict of everything."""
    model = OrderedDict(catalog.model | catalog.model_values)
    if part != "all":
        return model if part == "model" else one_or_list(catalog, _state_dict)
    entries = {"model_state_dict": model} if model else {}
    return beside(entries, catalog, "optimizer_state_dict", _state_dict)


def beside(
    entries: dict[str, Any], catalog: Catalog, key: str, form: Callable[[OptimizerState], object]
) -> dict[Any, Any]:
    """Returns `entries`, the optimizers under `key`, and all other entries."""
    entries = entries | ({key: one_or_list(catalog, form)} if catalog.optimizers else {})
    if any(catalog.per_rank):
        entries["per_rank"] = catalog.per_rank
    if clashes := entries.keys() & catalog.extra.keys():
        raise UnsupportedError(
            f"The entry {listed(clashes)} has a name that the result needs. Write it with {flag('to', 'sharded')}."
        )
    return entries | catalog.extra


def _state_dict(optimizer: OptimizerState) -> Any:
    return with_rest(optimizer, _in_torchs_form(optimizer))


def _in_torchs_form(optimizer: OptimizerState) -> dict[str, Any]:
    """Returns an optimizer's state dict, keyed by position where the parameters' order is known.

    A stock optimizer matches state by position even where there are names.
    """
    if not optimizer.ordered:
        notice(
            "The parameters' order is not known, so the optimizer state is keyed by name, and a stock load_state_dict "
            f"refuses it. Load it with unshard.load, or give the order with {flag('like')} and the plain model."
        )
        # One group too many makes a stock optimizer raise. Loaders that go by name pass over an empty group.
        return {"state": optimizer.state, "param_groups": [*optimizer.groups, {"params": []}]}
    positions = {key: position for position, key in enumerate(optimizer.parameters)}
    groups = [
        {**group, "params": [positions[key] for key in group["params"]]}
        | ({} if optimizer.by_position else {"param_names": group["params"]})
        for group in optimizer.groups
    ]
    state = {position: optimizer.state[key] for key, position in positions.items() if key in optimizer.state}
    return {"state": state, "param_groups": groups}


def loadable(tree: Any) -> Any:
    """Returns the tree with each value that `weights_only` refuses replaced by the nearest that it accepts."""
    changed: set[str] = set()
    numpy = sys.modules.get("numpy")

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            kind = type(value) if type(value) in (OrderedDict, Counter) else dict
            return kind({visit(key): visit(item) for key, item in value.items()})
        if type(value) in (list, tuple, set) and not is_long_and_plain(value):
            return type(value)(map(visit, value))
        if isinstance(value, Namespace):
            nearest: Any = visit(vars(value))
        elif isinstance(value, frozenset):
            nearest = tuple(sorted(map(visit, value), key=repr))
        elif isinstance(value, os.PathLike):
            nearest = os.fspath(value)
        elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
            is_array = isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc"
            nearest = constant(value) if is_array else value.tolist()
        else:
            return value
        changed.add(type(value).__name__)
        return nearest

    result = visit(tree)
    if changed:
        notice(f"So that torch.load needs no trust, it gets plain values for: {listed(sorted(changed))}.")
    return result


FORMAT = FileFormat(
    name="torch",
    suffixes=(".pt", ".pth", ".bin", ".ckpt"),
    recognises=recognises,
    read=read,
    plan_files=plan_files,
    holds_state=True,
    read_save_record=read_save_record,
)
