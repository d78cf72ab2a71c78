"""One catalog of a running job, on rank 0, whose pieces are the memory of the ranks.

Each rank describes what it has, and the descriptions are merged as the files of a checkpoint would be.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from unshard.api.source import read_reference
from unshard.catalog import Catalog, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import dtype_named
from unshard.collector import collector_paused
from unshard.edits.arithmetic import with_dtype
from unshard.edits.naming import is_selected
from unshard.edits.options import Edits
from unshard.edits.pipeline import Reference, assembled, fitted
from unshard.errors import UnshardError
from unshard.formats.entries import find_step
from unshard.live.description import Contents, Description, describe
from unshard.live.holdings import Holdings
from unshard.live.inventory import Inventory
from unshard.live.local import Local
from unshard.live.replicas import Settler, replicated
from unshard.storage import Storage
from unshard.version import __version__
from unshard.wording import numbered

IN_FLIGHT = (
    "At the save, the pipeline had drawn {} batches that it had not trained on. On resuming, set the loader back by "
    "that many (saved_with.batches_in_flight), or they are skipped."
)


@dataclass
class Census:
    catalog: Catalog
    traced: bool


@collector_paused()
def take_census(
    holdings: Holdings,
    contents: Callable[[], Contents],
    edits: Callable[[], Edits],
    reference: Callable[[], Reference | None],
) -> Census | None:
    """Collective; None except on rank 0. The arguments are functions so that their errors reach all ranks."""
    team = holdings.team
    descriptions: list[Description] = []
    merged: list[Catalog] = []

    def merge(found: list[Description]) -> list[list[int]]:
        descriptions.extend(found)
        merged.append(_merged(found, edits(), reference()))
        keys: list[list[int]] = [[] for _ in found]
        for _, tensor in merged[0].tensors():
            for rank, key in replicated(tensor):
                keys[rank].append(key)
        return keys

    def settle(fingerprints: list[dict[int, int]]) -> list[Census | None]:
        catalog = Settler(fingerprints, descriptions).settle(merged[0])
        census = Census(with_dtype(catalog, edits().dtype, edits().keep_dtype), any(d.traced for d in descriptions))
        return [census, *[None] * (team.size - 1)]

    keys = team.exchange(lambda: describe(contents(), holdings), merge)
    return team.exchange(lambda: holdings.fingerprints(set(keys)), settle)


def _merged(descriptions: list[Description], edits: Edits, reference: Reference | None) -> Catalog:
    parts = [part for description in descriptions for part in description.parts]
    numbers = {part.origin.stage for part in parts}
    if None not in numbers and (missing := set(range(descriptions[0].stages)) - numbers):
        raise UnshardError(
            f"No rank passed {numbered('stage', missing)}. Pass the schedule, or a list of all its stages."
        )
    per_rank, rng = [s for part in parts for s in part.per_rank], [s for part in parts for s in part.rng]
    extra_first = parts[0].extra
    parts.sort(key=lambda part: part.origin.stage or 0)
    catalog = assembled(parts, edits, reference)
    if reference is not None:
        wanted = {name: tensor for name, tensor in reference.items() if is_selected(name, edits)}
        lenient = any(description.traced for description in descriptions)
        catalog = fitted(
            catalog, {name: t for name, t in wanted.items() if name in catalog.model} if lenient else wanted
        )
    if catalog.optimizer_problem:
        raise catalog.optimizer_problem
    if not catalog.model:
        raise UnshardError("The model has no tensors to take. With trainable_only=True, some must require gradients.")
    prover = Prover()
    for name, tensor in catalog.tensors():
        if tensor.is_partial:
            raise UnshardError(
                f"The ranks that called have only a part of {name!r}. Call it on all ranks that share it."
            )
        prover.prove(name, tensor)
    versions = {"unshard": __version__, "torch": str(torch.__version__)}
    nodes = len({description.node for description in descriptions})
    info = replace(
        parts[0].info, world_size=len(descriptions), step=find_step(extra_first), nodes=nodes, versions=versions
    )
    return replace(catalog, info=info, per_rank=per_rank, rng=rng, plain=True)


def reference_from(like: Any, storage: Storage) -> Reference | None:
    """`like` is a checkpoint, a module, a state dict, or a function that builds a module."""
    if like is None:
        return None
    if isinstance(like, str | os.PathLike):
        return read_reference(storage.locate(like))[0]
    if isinstance(like, Mapping):
        return {
            name: Tensor(tuple(t.shape), dtype_named(t.dtype), []) for name, t in like.items() if torch.is_tensor(t)
        }
    if not isinstance(like, torch.nn.Module) and callable(like):
        with torch.random.fork_rng(devices=[]):
            like = like()
    return skeleton(dict(Inventory(like)))


def skeleton(tensors: Mapping[str, Local]) -> Reference:
    """Names, shapes and ties."""
    made = {local: Tensor(local.shape, local.dtype, []) for local in tensors.values()}
    return {name: made[local] for name, local in tensors.items()}
