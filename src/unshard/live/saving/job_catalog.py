"""One catalog of a running job, on rank 0, whose pieces are the memory of the ranks.

Each rank describes what it has, and the descriptions are merged as the files of a checkpoint would be.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from unshard.catalog import Catalog, Reference
from unshard.catalog.collector import collector_paused
from unshard.catalog.coverage import Prover
from unshard.catalog.operations.arithmetic import with_dtype
from unshard.containers.entries import find_step
from unshard.edits.naming import is_selected
from unshard.edits.options import Edits
from unshard.edits.steps import assembled, fitted
from unshard.errors import UnshardError
from unshard.live.model.checksums import Settler, replicated
from unshard.live.model.inventory import require_all_stages
from unshard.live.ranks.memory import Holdings
from unshard.live.saving.description import Contents, Description, describe
from unshard.version import __version__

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
    team, merger = holdings.team, Merger(edits, reference)
    keys = team.exchange(lambda: describe(contents(), holdings), merger.merge)
    others = [None] * (team.size - 1)
    return team.exchange(lambda: holdings.fingerprints(set(keys)), lambda found: [merger.settle(found), *others])


class Merger:
    """Rank 0's side of a census."""

    def __init__(self, edits: Callable[[], Edits], reference: Callable[[], Reference | None]) -> None:
        self._edits, self._reference = edits, reference

    def merge(self, descriptions: list[Description]) -> list[list[int]]:
        """Returns, for each rank, the keys of its holdings that others have too."""
        self._descriptions, self._catalog = descriptions, _merged(descriptions, self._edits(), self._reference())
        keys: list[list[int]] = [[] for _ in descriptions]
        for _, tensor in self._catalog.tensors():
            for rank, key in replicated(tensor):
                keys[rank].append(key)
        return keys

    def settle(self, fingerprints: list[dict[int, int]]) -> Census:
        catalog, edits = Settler(fingerprints, self._descriptions).settle(self._catalog), self._edits()
        traced = any(description.traced for description in self._descriptions)
        return Census(with_dtype(catalog, edits.dtype, edits.keep_dtype), traced)


def _merged(descriptions: list[Description], edits: Edits, reference: Reference | None) -> Catalog:
    parts = _without_stale_copies(descriptions)
    require_all_stages({part.origin.stage for part in parts}, descriptions[0].stages)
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


def _without_stale_copies(descriptions: list[Description]) -> list[Catalog]:
    """The tracer leaves a stage an untrained copy of a tied weight, under the name that another stage trains it by."""
    held = [pair for description in descriptions for pair in zip(description.parts, description.unused, strict=True)]
    for part, unused in held:
        for name in unused & part.model.keys():
            if any(name in other.model and name not in idle for other, idle in held):
                del part.model[name]
    return [part for part, _ in held]
