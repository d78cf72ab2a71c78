"""`save`"""

import copy
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Unpack

import torch

from unshard.api.source import PathLike
from unshard.catalog import Catalog, Held, Tensor
from unshard.catalog.collector import collector_paused
from unshard.discovery.run import prune
from unshard.edits.options import Edits, parse_size, refuse_unknown
from unshard.edits.parts import Part
from unshard.edits.peft import LoraConfig
from unshard.engine import Reader
from unshard.errors import UnshardError
from unshard.formats.layout import Layout
from unshard.formats.sharded.writer import Plan, ShardFiles, Share
from unshard.live.model import state
from unshard.live.model.inventory import Inventory, stages_of, unwrap
from unshard.live.model.optimizers import optimizers_of
from unshard.live.model.reference import reference_from
from unshard.live.ranks.memory import Holdings
from unshard.live.ranks.team import Team, last_name, team_options
from unshard.live.saving import background as backstage
from unshard.live.saving import sharded as save_sharded
from unshard.live.saving.description import Contents
from unshard.live.saving.gather import GatherOptions
from unshard.live.saving.job_catalog import IN_FLIGHT, take_census
from unshard.notices import notice, reported
from unshard.output.destination import Destination, Format, format_for
from unshard.storage import Storage


def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    to: Format | None = None,
    keep: int | None = None,
    background: bool = False,
    trainable_only: bool = False,
    overwrite: bool = False,
    sync: bool = True,
    max_shard_size: int | str | None = None,
    memory: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[GatherOptions],
) -> Future[None] | None:
    """Saves a running model, all of it or nothing. With `background`, returns a Future once it has a snapshot.

    The format follows from `path`: `.safetensors` and `.pt` are plain files, which rank 0 streams; anything else is a
    sharded folder, which all ranks write. `extra` is rank 0's further state, and `per_rank` each rank's own.
    """
    refuse_unknown(options, GatherOptions.__annotations__)
    rest = dict(options)
    backstage.join()
    team = Team.assemble("save", **team_options(rest), about=last_name(path), background=background)
    job = _Job(Holdings(team), Storage(storage_options), keep)

    def contents() -> Contents:
        backstage.wait()
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UnshardError(f"keep= is how many checkpoints stay, 1 or more, and is {keep!r}.")
        location = job.storage.locate(path)
        if background and not location.is_remote:  # the working directory may change meanwhile
            location = location.at(os.path.abspath(location.path))
        shard_size = parse_size("--max-shard-size", max_shard_size)
        job.memory = parse_size("--memory", memory)
        job.destination = Destination(location, format_for(location, to, "sharded"), overwrite, sync, shard_size)
        inventory = Inventory(model, alone=team.alone)
        found = Contents(
            inventory,
            optimizers_of(optimizer, inventory),
            state.checked_entries("extra", extra),
            state.checked_entries("per_rank", per_rank),
            trainable_only=trainable_only,
        )
        job.prepare(found)
        return found

    with reported(), collector_paused():
        census = take_census(
            job.holdings, contents, lambda: _edits(rest, model), lambda: reference_from(rest.get("like"), job.storage)
        )
        share = team.scatter(lambda: job.assign(census.catalog, model) if census else [])
        team.step(lambda: job.lay_out(share))
    if not background:
        job.write()
        return None
    pulled = team.scatter(job.reads)
    team.step(lambda: backstage.snapshot(job.holdings, pulled | job.reads()[team.rank]))
    return backstage.start(job.write)


class _Job:
    destination: Destination
    memory: int | None = None
    part: Part = "model"
    plan: Plan | Layout | None = None  # on rank 0
    shards: ShardFiles | None = None

    def __init__(self, holdings: Holdings, storage: Storage, keep: int | None) -> None:
        self.holdings, self.storage, self.keep = holdings, storage, keep

    def prepare(self, contents: Contents) -> None:
        team, kind = self.holdings.team, self.destination.format
        self.part = "all" if contents.optimizers or contents.extra or contents.per_rank else "model"
        contents.rng = kind == "sharded" or (kind == "torch" and self.part == "all")
        if self.part == "all" and kind in ("safetensors", "hf"):
            raise UnshardError(
                f"The format {kind!r} holds only a model. Save the optimizer and other state to a .pt file or a folder."
            )
        if self.keep is not None and kind in ("hf", "dcp"):
            raise UnshardError(f"keep= prunes sharded folders and single files, not the format {kind!r}.")
        if team.alone and any(optimizer.is_sharded for optimizer in contents.optimizers):
            raise UnshardError("alone=True is refused: the optimizer's state is sharded. Call save on all ranks.")
        sharded = contents.inventory.stages[0].stage.total > 1 or not all(t.is_whole for _, t in contents.inventory)
        if sharded and any(isinstance(value, torch.optim.Optimizer) for value in contents.extra.values()):
            raise UnshardError("extra= would keep only rank 0's part of an optimizer. Pass it after the model.")
        if team.rank == 0:
            self.destination.require_free()
            self.destination.mention_surprises()

    def assign(self, catalog: Catalog, model: Any) -> Sequence[Share | None]:
        """On rank 0."""
        if count := catalog.info.batches_in_flight:
            notice(IN_FLIGHT.format(count))
        ranks = self.holdings.team.size
        if self.destination.format != "sharded":
            self.plan = self._layout(catalog, model)
            return [None] * ranks
        self.plan = save_sharded.plan(catalog, ranks, self.destination.max_shard_size)
        return self.plan.shares

    def lay_out(self, share: Share | None) -> None:
        self.shards = None if share is None else ShardFiles(share)

    def reads(self) -> list[set[int]]:
        """For each rank, the keys of its holdings that go into this rank's files."""
        writes = self.plan if isinstance(self.plan, Layout) else self.shards
        keys: list[set[int]] = [set() for _ in range(self.holdings.team.size)]
        for segment in (segment for file in (writes.files if writes else ()) for segment in file.segments):
            for source in segment.sources() if isinstance(segment, Tensor) else ():
                if isinstance(source, Held):
                    keys[source.rank].add(source.key)
        return keys

    def _layout(self, catalog: Catalog, model: Any) -> Layout:
        if self.part == "model":
            catalog = replace(catalog, per_rank=[])
        if self.destination.format != "hf":
            return self.destination.layout(catalog, self.part)
        with tempfile.TemporaryDirectory() as folder:
            module: Any = unwrap(stages_of(model)[0].module)
            # With the base model's config, from_pretrained would accept unmerged adapters and ignore them.
            if not any(".lora_" in name for name in catalog.model):
                _write_configs(module.get_base_model() if hasattr(module, "get_base_model") else module, folder)
            return self.destination.layout(catalog, self.part, [Storage().locate(folder)])

    def write(self) -> None:
        destination, plan = self.destination, self.plan
        if self.shards:
            planned = plan if isinstance(plan, Plan) else None
            keeper = save_sharded.write(self.holdings, self.shards, planned, destination, self.memory)
        else:

            def stream(reader: Reader) -> None:
                if isinstance(plan, Layout):
                    destination.write(plan, reader)

            self.holdings.pulling(stream, self.memory, remote=destination.location.is_remote)
            keeper = plan is not None
        if keep := self.keep:
            self.holdings.team.step(
                lambda: prune(destination.location, keep, sync=destination.sync) if keeper else None
            )


def _edits(options: Mapping[str, Any], model: Any) -> Edits:
    """A PEFT model has the adapter's config with it, which for files lies beside them."""
    edits = Edits.parse(options)
    configs = list(getattr(unwrap(stages_of(model)[0].module), "peft_config", {}).values()) if edits.merge_lora else []
    if len(configs) != 1:
        return edits
    config = json.loads(json.dumps(configs[0].to_dict(), default=list))
    return replace(edits, lora=LoraConfig.parse(config, "The model's peft_config"))


def _write_configs(module: Any, folder: str) -> None:
    """Those of a transformers model."""
    if hasattr(getattr(module, "config", None), "save_pretrained"):
        config = copy.deepcopy(module.config)
        # fully_shard gives the module a class of its own, named after the real one.
        config.architectures = [next(c for c in type(module).__mro__ if not c.__name__.startswith("FSDP")).__name__]
        config.save_pretrained(folder)
    if hasattr(getattr(module, "generation_config", None), "to_json_file"):
        module.generation_config.to_json_file(f"{folder}/generation_config.json")
