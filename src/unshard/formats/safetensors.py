"""One safetensors file. It has no ties, so each name gets its own copy."""

from typing import Any

from unshard.catalog import Catalog, OptimizerState, Tensor, Trait
from unshard.catalog.operations.replicas import Gap, Replicas
from unshard.containers.document import compact, decode_configs, encode_configs
from unshard.containers.safetensors import SafetensorsFile, checked_file, is_safetensors, read_safetensors
from unshard.edits.configs import HEADER
from unshard.edits.parts import optimizer_tensors
from unshard.edits.secrets import without_secrets
from unshard.errors import DamageError, UnshardError, UnsupportedError, parsing
from unshard.formats.base import FileFormat, OutputPlan, Saved, SaveRecord, Target
from unshard.info import Info
from unshard.messages import listed, notice
from unshard.schema import decode_json
from unshard.storage import Location

OWN_METADATA = "unshard"  # the key in a header under which unshard notes ties and optimizer state
_OWN_FORM = {"optimizer?": [(str | int, str)], "ties?": {str: str}, "omitted?": {str: str}}


def read(location: Location) -> Saved:
    contents = read_safetensors(location.open())
    catalog = own_catalog(contents, location)
    return Saved(
        location,
        "safetensors",
        contents.tensors,
        recorded=catalog,
        metadata=contents.metadata,
        is_rewritten=contents.is_rewritten,
        traits=Trait.SORTED | Trait.OMITS_TIES,
    )


def own_catalog(contents: SafetensorsFile, location: Location) -> Catalog | None:
    """Returns the catalog that unshard's entry in the header describes, or None if there is no such entry.

    Other tools keep a header's metadata when they change its tensors, so it is checked before it is believed.
    """
    if OWN_METADATA not in contents.metadata:
        return None
    tensors = dict(contents.tensors)
    with parsing(location):
        record = decode_json(contents.metadata[OWN_METADATA], _OWN_FORM)
        catalog = Catalog(
            Info("safetensors"), plain=bool(record.get("plain")), configs=decode_configs(record.get("configs"))
        )
        if entries := record.get("optimizer"):
            state: dict[Any, dict[str, Tensor]] = {}
            for parameter, kind in entries:
                if (name := f"{parameter}.{kind}") in tensors:
                    state.setdefault(parameter, {})[kind] = tensors.pop(name)
            catalog.optimizers = [OptimizerState(state)]
        ties: dict[str, list[str]] = {}
        for alias, first in ({} if contents.is_rewritten else record.get("ties") or {}).items():
            if alias in tensors and first in tensors and str(tensors[alias]) == str(tensors[first]):
                ties.setdefault(first, [first]).append(alias)
    for first, names in ties.items():
        copies = tuple(tensors[name] for name in names)
        tied = Tensor.of(copies[0].shape, copies[0].dtype, Replicas(copies, first, names, make_error=_tie_is_broken))
        tensors |= dict.fromkeys(names, tied)
    omitted = {name: tensors[first] for name, first in (record.get("omitted") or {}).items() if first in tensors}
    catalog.model = tensors | {name: tensor for name, tensor in omitted.items() if name not in tensors}
    return catalog


def _tie_is_broken(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return DamageError(
        f"{first!r} and {other!r} were saved as one tensor, and now differ {gap}. If another tool changed one on "
        f"purpose, save the file again without the metadata entry {OWN_METADATA!r}."
    )


def read_save_record(location: Location) -> SaveRecord | None:
    if (contents := read_safetensors(location.open())).is_rewritten:
        return None
    with parsing(location):
        record = decode_json(contents.metadata.get(OWN_METADATA, "{}"), dict)
        if "run" in record:
            return SaveRecord.of_record(record["run"])
        return SaveRecord(True, False) if record.get("saved") else None


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    state = optimizer_tensors(catalog)
    if clashes := state.keys() & catalog.model.keys():
        raise UnsupportedError(f"{listed(clashes)} name both a weight and optimizer state. Write a torch file instead.")
    mention_values_left_out(catalog)
    entries = [(name.rpartition(".")[0], name.rpartition(".")[2]) for name in state]
    positions = any(optimizer.by_position for optimizer in catalog.optimizers)
    entries_json = [[int(key) if positions and key.isdecimal() else key, kind] for key, kind in entries]
    run = SaveRecord.of_save(catalog, target.order).record() if target.order else None
    more = {
        "optimizer": entries_json,
        "saved": Trait.RUNNING in catalog.traits,
        "run": run,
        "configs": encode_configs({name: document for name, document in catalog.configs.items() if name != HEADER}),
    }
    return OutputPlan([checked_file(target.name, catalog.model | state, own_metadata(catalog, **more))])


def own_metadata(catalog: Catalog, **more: object) -> dict[str, str]:
    """Returns the metadata for a header: the source's without credentials, and unshard's entry with `more` in it."""
    record = {key: value for key, value in {"plain": catalog.plain, "ties": catalog.ties, **more}.items() if value}
    return {**without_secrets(catalog.configs.get(HEADER, {}), "the header"), OWN_METADATA: compact(record).decode()}


def mention_values_left_out(catalog: Catalog) -> None:
    """Gives a notice about the catalog's values that are no named tensors, which safetensors cannot hold."""
    lost = [*catalog.model_values, *catalog.extra]
    if any(optimizer.groups for optimizer in catalog.optimizers):
        lost.append("param_groups")
    if any(catalog.per_rank):
        lost.append("per_rank")
    if lost:
        notice(f"Left out, since safetensors holds only named tensors: {listed(lost, 8)}. A torch file keeps them.")


FORMAT = FileFormat(
    name="safetensors",
    suffixes=(".safetensors",),
    recognises=is_safetensors,
    read=read,
    plan_files=plan_files,
    read_save_record=read_save_record,
)
