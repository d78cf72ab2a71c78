"""Deciding which rank writes what. Rank 0 merges the ranks' descriptions, or uses the last save's plan again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unshard.catalog import Catalog
from unshard.edits.settings import Edits, Purpose
from unshard.edits.several import combined
from unshard.formats.base import Beside, FileFormat, OutputPlan
from unshard.formats.sharded import FORMAT as SHARDED
from unshard.formats.sharded.writer import Plan, Share
from unshard.live.job.catalog import IN_FLIGHT, catalog_of_job
from unshard.live.model.reference import edits_of_job
from unshard.live.saving import sharded
from unshard.live.saving.request import SaveRequest
from unshard.live.saving.reservation import Reservation
from unshard.live.saving.reuse import Assignment, PlanReuse
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices, held_notices, notice
from unshard.output.destination import require_within_limits
from unshard.storage import Storage


class Export(NamedTuple):
    """A save in any format but the sharded one. Rank 0 writes all of it."""

    output: OutputPlan | None  # on rank 0


def plan_save(
    request: SaveRequest, memory: RankMemory, storage: Storage, reservation: Reservation
) -> Assignment | Export:
    """Returns what this rank writes. All ranks call it."""
    planner = _Planner(request, memory, storage)
    if request.destination.format is not SHARDED:
        return planner.plan_export(reservation)
    if None not in request.descriptions:
        return planner.plan_shards()
    reuse = PlanReuse(memory, request.options, request.descriptions[None])
    if assignment := reuse.recall():
        return assignment
    with held_notices() as notices:
        assignment = planner.plan_shards()
    emit_notices(notices)
    reuse.remember(assignment, notices)
    return assignment


class _Planner:
    """Makes a new plan for one save. All ranks call its public methods."""

    def __init__(self, request: SaveRequest, memory: RankMemory, storage: Storage) -> None:
        self._request, self._memory, self._storage = request, memory, storage
        self._config_folders: Sequence[Beside] = ()

    def plan_shards(self) -> Assignment:
        """Spreads the tensors over all ranks' files, on rank 0, and returns this rank's share."""
        team, catalogs = self._memory.team, self._catalogs()
        plan: Plan | None = None

        def spread() -> list[tuple[Share, set[int]]]:
            nonlocal plan
            require_within_limits(catalog := self._one_catalog(catalogs))
            plan, clients = sharded.plan(catalog, team.size, self._request.destination.max_shard_size)
            return [(share, clients) for share in plan.shares]

        share, clients = team.scatter(spread)
        return Assignment(plan, share, clients)

    def plan_export(self, reservation: Reservation) -> Export:
        """Plans the files of a save that rank 0 writes alone. The others learn only whether that succeeded."""
        catalogs = self._catalogs()
        return Export(self._memory.team.run(lambda: self._plan_files(catalogs, reservation) if catalogs else None))

    def _plan_files(self, catalogs: dict[str | None, Catalog], reservation: Reservation) -> OutputPlan:
        destination, part, catalog = self._request.destination, self._request.part, self._one_catalog(catalogs)
        if part == "model":
            catalog = replace(catalog, per_rank=[])
        if isinstance(destination.format, FileFormat):
            reservation.begin_alone(catalog.info.step)  # now, since the file's header holds its place in the run
            return destination.plan_files(catalog, part, order=reservation.order)
        output = destination.plan_files(catalog, part, self._config_folders)
        destination.require_no_config_lost(output)
        return output

    def _catalogs(self) -> dict[str | None, Catalog]:
        """Merges all ranks' descriptions into a catalog for each model. The result is empty except on rank 0."""
        catalogs = {name: self._catalog_of(name) for name in self._request.descriptions}
        return {name: catalog for name, catalog in catalogs.items() if catalog is not None}

    def _catalog_of(self, name: str | None) -> Catalog | None:
        description = self._request.descriptions[name]
        job = catalog_of_job(self._memory, lambda: description, lambda: self._edits_of(name), spread=True)
        return job.catalog if job else None

    def _edits_of(self, name: str | None) -> Edits:
        request, contents = self._request, self._request.contents[name]
        edits, self._config_folders = edits_of_job(contents.inventory.model, request.options, self._storage)
        edits = replace(edits, evidence=replace(edits.evidence, is_selection=contents.trainable_only))
        if request.destination.format is SHARDED:  # a job resumes from it, with each stage's copy of a tied weight
            return edits.towards(Purpose.AS_TRAINED)
        return request.destination.needs_of(edits)

    def _one_catalog(self, catalogs: dict[str | None, Catalog]) -> Catalog:
        """Combines several models' catalogs, and mentions any batches that a pipeline has in flight."""
        if None in catalogs:
            catalog = catalogs[None]
        else:
            shared = next(iter(self._request.contents.values())).extra.keys()
            catalog = combined({str(name): of_model for name, of_model in catalogs.items()}, shared)
        if count := catalog.info.batches_in_flight:
            notice(IN_FLIGHT.format(count))
        return catalog
