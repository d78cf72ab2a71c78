"""One safetensors file. It has no ties, so each name gets its own copy."""

from collections.abc import Mapping

from unshard.catalog import Catalog, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.output import OutputFile
from unshard.containers.document import compact
from unshard.containers.safetensors import safetensors_segments
from unshard.edits.parts import optimizer_tensors
from unshard.errors import UnshardError
from unshard.formats.files import OWN_METADATA
from unshard.formats.layout import Layout
from unshard.messages import listed
from unshard.notices import notice


def layout(catalog: Catalog, name: str) -> Layout:
    state = optimizer_tensors(catalog)
    if clashes := state.keys() & catalog.model.keys():
        raise UnshardError(f"{listed(clashes)} name both a weight and optimizer state. Write a torch file instead.")
    mention_values_left_out(catalog)
    entries = [(name.rpartition(".")[0], name.rpartition(".")[2]) for name in state]
    positions = any(optimizer.by_position for optimizer in catalog.optimizers)
    entries_json = [[int(key) if positions and key.isdecimal() else key, kind] for key, kind in entries]
    return Layout(
        [
            safetensors_file(
                name, catalog.model | state, catalog, optimizer=entries_json, saved=catalog.info.format == RUNNING_JOB
            )
        ]
    )


def safetensors_file(name: str, tensors: Mapping[str, Tensor], catalog: Catalog, **more: object) -> OutputFile:
    own = {key: value for key, value in {"plain": catalog.plain, "ties": catalog.ties, **more}.items() if value}
    return OutputFile(name, safetensors_segments(tensors, {OWN_METADATA: compact(own).decode()})[0])


def mention_values_left_out(catalog: Catalog) -> None:
    lost = [*catalog.model_values, *catalog.extra]
    lost += ["param_groups"] * any(o.groups for o in catalog.optimizers) + ["per_rank"] * any(catalog.per_rank)
    if lost:
        notice(f"Left out, since safetensors holds only named tensors: {listed(lost, 8)}. A torch file keeps them.")
