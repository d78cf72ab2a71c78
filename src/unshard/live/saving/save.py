"""`save`"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack, overload

import torch

from unshard.catalog import Catalog
from unshard.catalog.collector import collector_paused
from unshard.edits.settings import Edits, Purpose
from unshard.edits.several import combined
from unshard.engine import Reader, write_files
from unshard.errors import UsageError
from unshard.formats.base import Beside, FileFormat, Layout
from unshard.formats.sharded import FORMAT as SHARDED
from unshard.formats.sharded.writer import Plan, ShardFiles, Share
from unshard.live.job.catalog import IN_FLIGHT, catalog_of_job
from unshard.live.job.description import Contents, Description, describe
from unshard.live.model import state
from unshard.live.model.inventory import Inventory
from unshard.live.model.lineage import descents_of
from unshard.live.model.reference import edits_of_job
from unshard.live.model.several import models_in, optimizers_by_model
from unshard.live.ranks.team import Team, last_name
from unshard.live.saving import background as saves_in_background
from unshard.live.saving import sharded
from unshard.live.saving.overlap import Overlap, changed_only_by_steps
from unshard.live.saving.reads import reads_of_own_memory
from unshard.live.saving.reservation import Placing, Reservation, may_replace
from unshard.live.saving.reuse import Assignment, PlanReuse
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices, held_notices, listed, notice, notices_on_success
from unshard.options import Options, Part, PathLike, SaveOptions
from unshard.output.destination import Destination, require_within_limits
from unshard.runs.retention import Keep, as_policy
from unshard.storage import Storage, files_closed

State = Mapping[str, Any] | None


@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: Literal[True, "overlap"],
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None]: ...
@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: Literal[False] = False,
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> None: ...
@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: bool | Literal["overlap"],
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None] | None: ...
@files_closed()
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: bool | Literal["overlap"] = False,
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None] | None:
    """Saves a running model, all of it or nothing. All ranks must call it.

        unshard.save("run/step-2000", model, optimizer, extra={"step": 2000}, keep=3)

    Args:
        path: A path or a URL. With `.safetensors` or `.pt` it is a plain file, which rank 0 streams. Anything else is
            a sharded folder, which all ranks write, unless `to` names another format.
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
            Or a dict of several such, by name.
        optimizer: One optimizer or a list of them.
        extra: Further state, as rank 0 has it: plain values, tensors, and objects with a `state_dict`.
        per_rank: The same, for state of which each rank has its own.
        keep: After the commit, only this many checkpoints of the same series stay, or those that a `Keep` names.
        background: Return once a snapshot is in host memory, and write it while training goes on. With
            `"overlap"`, return before that: the next step of an optimizer waits for the snapshot.
        trainable_only: Save only the parameters that require gradients.
        **options: `convert`'s for writing, names and dtypes; and `group`, `timeout` and `alone`.

    Returns:
        With `background`, a future whose `result()` waits for the commit and raises any failure. Otherwise None.
    """
    checked = Options(SaveOptions, options)
    saves_in_background.join()
    team = Team.assemble("save", checked, about=_about(path, model, background), background=bool(background))
    saver = _Saver(RankMemory(team), checked, background)

    def contents() -> dict[str | None, Contents]:
        saves_in_background.wait()
        if isinstance(background, str) and background != "overlap":
            raise UsageError(f"background= takes True, False or 'overlap', and got {background!r}.")
        policy = as_policy(keep)
        location = saver.storage.locate(path)
        if background and not location.is_remote:  # the working directory may change meanwhile
            location = location.at(os.path.abspath(location.path))
        models = models_in(model)
        inventories = [Inventory(one, alone=team.alone) for one in models.values()]
        first, *others = (
            Contents(inventory, optimizers, trainable_only=trainable_only)
            for inventory, optimizers in zip(inventories, optimizers_by_model(optimizer, inventories), strict=True)
        )
        first.extra, first.per_rank = state.checked_entries("extra", extra), state.checked_entries("per_rank", per_rank)
        score = _score(policy.by, first.extra) if policy and policy.by and team.rank == 0 else None
        saver.placing = Placing(policy, score, descents_of(first.inventory.model))
        by_name = dict(zip(models, (first, *others), strict=True))
        saver.prepare(Destination.of(location, checked.check(), "sharded"), by_name)
        return by_name

    try:
        with notices_on_success(), collector_paused():
            if isinstance(model, Mapping):
                saver.agree_on_plan_for_several(team.step(contents))
            else:
                saver.agree_on_plan(lambda: describe(contents()[None], saver.memory), model)
        if background:
            saver.snapshot()
            return saves_in_background.start(saver.write, saver.overlap)
    except BaseException:
        saver.release()
        raise
    saver.write()
    return None


def _about(path: PathLike, model: Any, background: object) -> str:
    """Returns what all ranks must agree on."""
    models = f" of {listed(model, 100)}" if isinstance(model, Mapping) else ""
    return last_name(path) + models + (", overlapped" if background == "overlap" else "")


def _score(key: str, extra: Mapping[Any, Any]) -> tuple[str, float | None]:
    if key not in extra:
        raise UsageError(f"Keep goes by {key!r}, which is not in extra=. Pass None for it in a save that has no value.")
    value = extra[key].detach() if isinstance(extra[key], torch.Tensor) else extra[key]
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"Keep goes by extra[{key!r}], which must be one number. It is {value!r:.60}.") from None
    return key, number if math.isfinite(number) else None


class _Saver:
    """The steps of one save, in their order."""

    destination: Destination
    placing: Placing
    reader: Reader
    part: Part = "model"
    trainable_only = False
    plan: Plan | Layout | None = None  # on rank 0
    shards: ShardFiles | None = None
    reservation: Reservation | None = None
    config_folders: Sequence[Beside] = ()
    overlap: Overlap | None = None
    models: Sequence[Contents] = ()
    clients: set[int]  # the ranks that read from others

    def __init__(self, memory: RankMemory, options: Options, background: bool | str) -> None:
        self.memory, self.options, self.background = memory, options, background
        self.storage = Storage(options.storage_options)

    def prepare(self, destination: Destination, models: Mapping[str | None, Contents]) -> None:
        self.destination, self.models, uploads = destination, list(models.values()), destination.location.is_remote
        self.reader = self.memory.reader(self.options.memory, uploads=uploads, background=bool(self.background))
        team, kind = self.memory.team, self.destination.format
        contents, optimizers = next(iter(models.values())), [one for own in models.values() for one in own.optimizers]
        self.part = "all" if optimizers or contents.extra or contents.per_rank or None not in models else "model"
        if None not in models and kind.name not in ("sharded", "torch"):
            raise UsageError(f"The format {kind.name!r} holds one model. Save several to a folder or a .pt file.")
        contents.packs_arrays, self.trainable_only = kind is SHARDED, contents.trainable_only
        contents.rng = kind is SHARDED or self.part == "all"
        if self.part == "all" and not kind.holds_state:
            raise UsageError(
                f"The format {kind.name!r} holds only a model. Save the optimizer and other state to a .pt file or a "
                "folder."
            )
        if self.placing.keep and not kind.read_stamp:
            raise UsageError(f"keep= prunes sharded folders and single files, not the format {kind.name!r}.")
        if team.alone and any(optimizer.is_sharded for optimizer in optimizers):
            raise UsageError("alone=True is refused: the optimizer's state is sharded. Call save on all ranks.")
        inventories = [own.inventory for own in models.values()]
        is_sharded = any(one.stages[0].stage.total > 1 or not all(t.is_whole for _, t in one) for one in inventories)
        if is_sharded and any(isinstance(value, torch.optim.Optimizer) for value in contents.extra.values()):
            raise UsageError("extra= would keep only rank 0's part of an optimizer. Pass it after the model.")
        if team.rank == 0:
            if may_replace(destination, self.placing):
                self.destination = destination = replace(destination, overwrite=True)
            self.destination.require_free()
            self.destination.mention_surprises()
            self.destination = destination.as_private_as_before()

    def agree_on_plan(self, describe_own: Callable[[], Description], model: Any) -> None:
        """`describe_own` calls `prepare`."""
        memory, team, reuse = self.memory, self.memory.team, PlanReuse(self.memory, self.options)

        share: Share | None
        if recalled := reuse.recall(describe_own, lambda: self.destination.format is SHARDED):
            self.plan, share, self.clients = recalled
        else:
            with held_notices() as notices:
                job = catalog_of_job(memory, lambda: reuse.description, partial(self._edits_for, model), spread=True)
                share, self.clients = team.scatter(lambda: self.assign(job.catalog) if job else [])
            emit_notices(notices)
            if share and not isinstance(self.plan, Layout):
                reuse.remember(Assignment(self.plan, share, self.clients), notices)
        team.step(lambda: self.lay_out(share))

    def agree_on_plan_for_several(self, models: Mapping[str | None, Contents]) -> None:
        memory, catalogs = self.memory, {}
        for name, contents in models.items():
            edits = partial(self._edits_for, contents.inventory.model)
            if job := catalog_of_job(memory, partial(describe, contents, memory), edits, spread=True):
                catalogs[str(name)] = job.catalog
        shared = next(iter(models.values())).extra.keys()
        share, self.clients = memory.team.scatter(lambda: self.assign(combined(catalogs, shared)) if catalogs else [])
        memory.team.step(lambda: self.lay_out(share))

    def _edits_for(self, model: Any) -> Edits:
        """A job resumes from a sharded folder with each stage's copy of a tied weight. A config can untie a head."""
        edits, self.config_folders = edits_of_job(model, self.options, self.storage)
        edits = replace(edits, evidence=replace(edits.evidence, is_selection=self.trainable_only))
        if self.destination.format is SHARDED:
            return edits.towards(Purpose.AS_TRAINED)
        return self.destination.needs_of(edits)

    def assign(self, catalog: Catalog) -> Sequence[tuple[Share | None, set[int]]]:
        """Runs on rank 0, and returns each rank's share with the ranks that read from others."""
        if count := catalog.info.batches_in_flight:
            notice(IN_FLIGHT.format(count))
        ranks = self.memory.team.size
        if self.destination.format is not SHARDED:
            self.plan = self._layout(catalog)
            return [(None, {0})] * ranks
        require_within_limits(catalog)
        self.plan, clients = sharded.plan(catalog, ranks, self.destination.max_shard_size)
        return [(share, clients) for share in self.plan.shares]

    def lay_out(self, share: Share | None) -> None:
        self.shards = None if share is None else ShardFiles(share)

    def snapshot(self) -> None:
        """Copies all of this rank's memory that any rank will read."""
        writes = self.plan if isinstance(self.plan, Layout) else self.shards
        wanted = reads_of_own_memory(self.memory, writes.files if writes else (), self.clients)

        def take() -> Overlap | None:
            later = changed_only_by_steps(self.models) if self.background == "overlap" else []
            return saves_in_background.snapshot(self.memory, wanted, later)

        self.overlap = self.memory.team.step(take)

    def _layout(self, catalog: Catalog) -> Layout:
        if self.part == "model":
            catalog = replace(catalog, per_rank=[])
        if isinstance(self.destination.format, FileFormat):
            # The file's header holds its place in the run, so that is settled before the layout.
            self.reservation = Reservation(self.destination, self.placing)
            self.reservation.begin_alone(catalog.info.step)
            return self.destination.lay_out(catalog, self.part, order=self.reservation.order)
        layout = self.destination.lay_out(catalog, self.part, self.config_folders)
        self.destination.require_no_config_lost(layout)
        return layout

    def write(self) -> None:
        try:
            if self.background == "overlap":
                self.memory.team.step(lambda: self.overlap.run() if self.overlap else None)
            if self.shards:
                planned = self.plan if isinstance(self.plan, Plan) else None
                self.reservation = reservation = Reservation(self.destination, self.placing)
                sharded.write(
                    self.memory, self.reader, self.shards, planned, self.clients, self.destination, reservation
                )
            else:
                self.memory.step(self._write_layout)
        finally:
            self.release()
        # No rank returns before the claims are released, so that its next call finds the run at rest.
        with closing(self.storage):
            self.memory.team.step(lambda: self.reservation.prune() if self.reservation else None)

    def _write_layout(self) -> None:
        if not isinstance(layout := self.plan, Layout):
            return
        if self.reservation and (claim := self.reservation.claim):
            self.reservation.guarded(lambda: write_files(layout.files, lambda _, size: claim.create(size), self.reader))
        else:
            self.destination.write(layout, self.reader)

    def release(self) -> None:
        if self.reservation:
            self.reservation.release()
        self.storage.close()
