"""Collects all that a load will read and set, and checks it. Nothing of the user's changes before it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from unshard.api.checkpoint import LazyTensor, OpenSource
from unshard.api.source import Source
from unshard.catalog import Tensor
from unshard.catalog.names import is_running_statistic
from unshard.catalog.values import Unreadable, fully_read, has_tensors, leaves, map_tensors
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.fit import Fit
from unshard.edits.joining.ties import tie_error_maker
from unshard.engine import Reader
from unshard.errors import MismatchError, RankError, UnsupportedError, UsageError, reworded
from unshard.live.job.catalog import IN_FLIGHT
from unshard.live.loading import proofs, sharing
from unshard.live.loading.checksums import read_together
from unshard.live.loading.fills import plan_fills, roundings
from unshard.live.loading.matching import match, outlines_of_job
from unshard.live.loading.optimizers import restore_optimizers
from unshard.live.model import state
from unshard.live.model.inventory import COMPANION, Inventory, companions_of, local_of
from unshard.live.model.local import Local
from unshard.live.model.materialise import materialise, require_init
from unshard.live.model.reference import configs_of
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.rng import set_rng_state
from unshard.live.model.several import optimizers_by_model
from unshard.live.model.stateful import is_stateful, plan_load, with_containers_of
from unshard.live.ranks.node_files import is_pooled
from unshard.live.ranks.team import Team
from unshard.live.transfer.fill import Target as FillTarget
from unshard.live.transfer.fill import fill_targets, targets_of
from unshard.messages import listed, notice
from unshard.results import LoadReport

IfResized = Literal["error", "skip", "all"]
_LARGE_ENTRY = 64 << 20


def _distinct(lists: list[list[Any]]) -> list[Any]:
    return list(dict.fromkeys(item for items in lists for item in items))


class Choices(NamedTuple):
    """The arguments of `load` that say how a model is matched and given memory."""

    strict: bool
    trainable_only: bool
    device: Any
    init: Callable[[nn.Module], object] | None


@dataclass(eq=False)
class Target:
    """One running model, and what the checkpoint has for it."""

    name: str | None
    inventory: Inventory
    source: Source
    checkpoint: FoundCheckpoint
    fit: Fit
    names: list[dict[str, str]]  # for each stage, from its own names to the checkpoint's

    @staticmethod
    def of(
        team: Team,
        name: str | None,
        inventory: Inventory,
        source: Source,
        find: Callable[[Source], FoundCheckpoint],
        choices: Choices,
    ) -> "Target":
        """Matches the model to the checkpoint, on all ranks together."""
        if name is not None:
            source = source.with_edits(options=source.edits.options.but(key=name))
        outlines, own_stages = outlines_of_job(team, inventory)
        checkpoint = find(source)

        def fit() -> Target:
            configs, origin = configs_of(inventory.model), source
            if configs.source:
                origin = source.with_configs(reference=configs.source, running=configs.running)
            matched = match(origin, checkpoint, outlines, strict=choices.strict, trainable_only=choices.trainable_only)
            if origin.edits.options.same_config:
                proofs.require_same_computation(checkpoint, origin.edits.configs, resumes=origin.wants_step)
            if inventory.load_problem:
                raise UsageError(inventory.load_problem)
            require_init(inventory, names := [matched.names[index] for index in own_stages], choices.init)
            return Target(name, inventory, origin, checkpoint, matched, names)

        return team.run(fit)

    def full_names(self, names: list[str]) -> list[str]:
        """Returns the names with the model's own in front, where there are several models."""
        return names if self.name is None else [f"{self.name}.{name}" for name in names]


class Loader:
    """One rank's load. The `add_` methods plan it, `prove` checks it, and `run` carries it out."""

    def __init__(self, team: Team, targets: list[Target], reader: Reader, choices: Choices) -> None:
        self._team, self._targets, self._reader, self._choices = team, targets, reader, choices
        self._origin, self._catalog = targets[0].source, targets[0].fit.catalog  # for what the models share
        self._into = RestorePlan(local_of)
        self._loaded: list[dict[Local, list[str]]] = []
        self._groups: dict[int, tuple[int | None, dict[str, Any]]] = {}
        self._ends = [0]  # of the fills of the models and of the optimizers, each of which other ranks may have too
        self._private: list[FillTarget] = []
        self._shareable: list[tuple[list[FillTarget], sharing.Replica | None]] = []
        self._engine_schedulers: list[Any] = []  # those that the checkpoint has no state for
        self.unproven_settings = set[tuple[int, str]]()  # of the groups that get another stage's
        missing = [name for target in targets for name in target.full_names(target.fit.missing)]
        unexpected = [name for target in targets for name in target.full_names(target.fit.unexpected)]
        self.report = LoadReport(self._catalog.info, missing, unexpected)

    def add_models(self) -> None:
        """Gives memory to meta tensors, and plans to fill each model's tensors and extra state."""
        for target in self._targets:
            target.inventory = materialise(target.inventory, target.names, self._choices.device, self._choices.init)
        self._inventory = self._targets[0].inventory
        self._devices = self._inventory.devices
        first = {device.type: device for device in reversed(self._devices)}
        self._into.devices = {path: first[kind] for path, kind in self._catalog.devices.items() if kind in first}
        for target in self._targets:
            self._add_model(target)
        self.report.inexact += roundings(self._into.fills)
        self._ends.append(len(self._into.fills))

    def _add_model(self, target: Target) -> None:
        inventory, catalog = target.inventory, target.fit.catalog
        self._loaded.append(loaded := dict[Local, list[str]]())
        for contents, names in zip(inventory.stages, target.names, strict=True):
            tensors = contents.targets(names)
            self._into.fills += plan_fills(
                tensors, catalog.model, target.source.edits, self._reader, tie_error_maker(catalog)
            )
            for name, local in tensors.items():
                loaded.setdefault(local, []).append(name)
            if stale := [name for name in contents.trained() if name not in names and is_running_statistic(name)]:
                self.report.inexact.append(f"{listed(stale, 3)} are not loaded, although training changes them.")
        for contents in inventory.stages:
            for name, entry in contents.values.items():
                if name in catalog.model_values or name in catalog.model:
                    value = catalog.model_values.get(name, catalog.model.get(name))
                    self._into.commits.append(partial(entry.set, self._restore(name, value, root=f"model.{name}")))
                elif entry.get() is not None:
                    self.report.inexact.append(f"{name!r} is not in the checkpoint, and stays as it is.")
        self._into.commits += inventory.after_load

    def add_optimizers(self, optimizer: Any, *, expected: bool) -> None:
        """Plans to restore the optimizers. `expected` says that some rank has passed one."""
        if (
            optimizer is None
            and expected
            and any(local.owner.requires_grad for tensors in self._loaded for local in tensors)
        ):
            raise RankError("Other ranks passed an optimizer, and this one none. Pass it on every rank that trains.")
        by_model = optimizers_by_model(optimizer, [target.inventory for target in self._targets])
        rank = self._team.rank if self._catalog.info.world_size == self._team.size else None
        for target, loaded, optimizers in zip(self._targets, self._loaded, by_model, strict=True):
            if not optimizers:
                continue
            catalog, strict = target.fit.catalog, self._choices.strict
            if target.name and not catalog.optimizers and len(self._targets) > 1:
                raise MismatchError(
                    f"The checkpoint holds no optimizer state for the model {target.name!r}. Load without that "
                    "model's optimizer."
                )
            restored = restore_optimizers(
                optimizers, target.inventory, loaded, target.checkpoint, catalog, rank, strict, self._into
            )
            self.report.inexact += restored.inexact
            self._groups |= restored.groups
            if any(map(proofs.has_lost_groups, catalog.optimizers)):
                self.unproven_settings |= proofs.built_settings(optimizers)
            for key, companion in companions_of(optimizers, target.inventory).items():
                self._add_companion(key, companion, catalog.extra)
        self._ends.append(len(self._into.fills))

    def _add_companion(self, key: str, companion: Any, saved: dict[Any, Any]) -> None:
        """Plans to restore what an engine keeps beside its optimizer. Its own checkpoints have that at the top."""
        template = companion.state_dict()
        values = saved.get(key, {name: saved[name] for name in template if saved.get(name) is not None})
        if "lr_scheduler" in template and not values.get("lr_scheduler"):
            self._engine_schedulers.append(companion.scheduler)
        if values:
            restored = self._restore(key, values, template, f"extra.{key}")
            self._into.commits.append(partial(companion.load_state_dict, restored))
        else:
            self.report.inexact.append(f"The checkpoint has no state for the {key.removeprefix(COMPANION)}.")

    def add_extra(self, objects: Mapping[Any, Any]) -> None:
        """Plans to restore the objects of `extra=`, and puts the other saved entries in the report."""
        strict = self._choices.strict
        saved = {key: value for key, value in self._catalog.extra.items() if not str(key).startswith(COMPANION)}
        if strict and any(
            all(scheduler is not given for given in objects.values()) for scheduler in self._engine_schedulers
        ):
            raise MismatchError(
                "The engine has a scheduler, and the checkpoint has no state for it. Pass it in extra=, under the key "
                "that it was saved with, or pass strict=False to start its schedule afresh."
            )
        absent = [key for key, value in objects.items() if key not in saved and is_stateful(value)]
        if absent and strict:
            raise MismatchError(
                f"The checkpoint has no entry {listed(absent)} for extra=. It has: {listed(saved, 12)}."
            )
        for key in objects.keys() & saved.keys() if strict else ():
            proofs.require_scheduler_fits(f"extra[{key!r}]", objects[key], saved[key], self._groups)
        if absent:
            self.report.inexact.append(f"{listed(absent)} of extra= are not in the checkpoint.")
        self.report.extra = self._entries("extra", saved, objects)

    def add_ranks(self, objects: Mapping[Any, Any], if_resized: IfResized, rng: bool) -> None:
        """Plans to restore this rank's `per_rank` state and random generators, as far as the topology allows."""
        catalog, team, info = self._catalog, self._team, self._catalog.info
        if info.batches_in_flight:
            self.report.inexact.append(IN_FLIGHT.format(info.batches_in_flight))
        saved_size = info.world_size or len(catalog.per_rank) or "an unknown number of"
        same_size = saved_size == team.size
        before, now = _mesh(info.mesh), _mesh(self._inventory.mesh)
        change = f"It was saved by {saved_size} ranks{before} and is loaded by {team.size}{now}"
        if same_size and _topology(info.mesh) == _topology(self._inventory.mesh) and len(catalog.per_rank) == team.size:
            saved = catalog.per_rank[team.rank]
            if absent := [key for key, value in objects.items() if key not in saved and is_stateful(value)]:
                raise MismatchError(
                    f"The checkpoint has no entry {listed(absent)} for per_rank=. It has: {listed(saved)}."
                )
            self.report.per_rank = self._entries("per_rank", saved, objects)
        elif objects and if_resized == "error":
            reason = change if any(catalog.per_rank) else "The checkpoint has none"
            raise MismatchError(
                f"The per_rank state {listed(objects)} cannot be restored. {reason}. Pass if_resized='skip' to go on "
                "without it, or if_resized='all' to get every rank's in report.all_ranks."
            )
        elif objects or any(catalog.per_rank):
            self.report.inexact.append(f"The per_rank state is not restored. {change}.")
        if if_resized == "all":
            self.report.all_ranks = self._restore("per_rank", catalog.per_rank)
        if rng and len(catalog.rng) == team.size:
            self._into.commits.append(partial(self._set_rng, self._restore("rng", catalog.rng[team.rank])))
        elif rng:
            reason = change if catalog.rng else "The checkpoint has none in unshard's form"
            self.report.inexact.append(f"The RNG state is not restored. {reason}.")

    def _set_rng(self, saved: dict[str, Any]) -> None:
        if devices := set_rng_state(saved, self._devices):
            self.report.inexact.append(f"The RNG state of {listed(devices)} is not restored: only one side has it.")

    def _entries(self, label: str, saved: dict[Any, Any], objects: Mapping[Any, Any]) -> dict[Any, Any]:
        """Plans to hand each object its saved entry, and returns the entries that no object takes."""
        values = {}
        for key, value in fully_read(saved).items():
            owner: Any = objects.get(key)
            if is_stateful(owner):
                value = with_containers_of(owner, value)
                template = owner.state_dict() if has_tensors(value) else None
                restored = self._restore(f"{label}[{key!r}]", value, template, f"{label}.{key}")
                plan_load(f"{label}[{key!r}]", owner, restored, self._into)
            elif key not in objects and not self._catalog.info.versions and _nbytes(value) > _LARGE_ENTRY:
                notice(f"{label}[{key!r}] is large, so its tensors are not read until .torch() is called on them.")
                values[key] = map_tensors(value, partial(LazyTensor, OpenSource(self._origin.storage), str(key)))
            else:
                values[key] = state.restore(f"{label}[{key!r}]", value, self._into, root=f"{label}.{key}")
        return values

    def _restore(self, label: str, value: Any, template: Any = None, root: str | None = None) -> Any:
        """Turns a saved entry into live values that the load will fill, and refuses one that cannot be read."""
        value = fully_read(value)
        for _, lost in leaves(value, Unreadable):
            raise UnsupportedError(f"{label} cannot be restored: it holds {lost.reason}. Load without it.")
        return state.restore(label, value, self._into, template, root)

    def prove(self) -> None:
        """Checks that the checkpoint has every element of each tensor that will be read."""
        self._reader.prove((name, tensor) for name, tensor, _ in self._into.fills)

    def describe_reads(self) -> list[sharing.Replica | None]:
        """Says what this rank wants of the models and of the optimizers, so that its replicas can be found."""
        fills, team = self._into.fills, self._team
        can_share = team.size > 1 and not is_pooled(self._targets[0].checkpoint.location)
        self._private = targets_of(fills[self._ends[-1] :])
        for start, end in pairwise(self._ends):
            shared: list[FillTarget] = []
            for target in targets_of(fills[start:end]):
                (shared if can_share and sharing.is_worth_sharing(target) else self._private).append(target)
            self._shareable.append((shared, sharing.describe(team, shared, is_remote=self._origin.is_remote)))
        return [replica for _, replica in self._shareable]

    def run(self, replicas: list[sharing.Replicas]) -> None:
        """Reads the tensors, trades shares with this rank's replicas, and sets all other state. All ranks call it."""
        pairs = zip(self._shareable, replicas, strict=True)
        readings = [sharing.SharedReading(self._team, *wanted, peers) for wanted, peers in pairs]
        to_read = [target for reading in readings for target in reading.to_read] + self._private

        def commit() -> list[str]:
            with torch.no_grad():
                for action in self._into.commits:
                    action()
            return self.report.inexact

        try:
            check_slices = self._origin.edits.options.check_slices
            read_together(self._team, self._reader, lambda: fill_targets(to_read, self._reader), check_slices)
            for reading in readings:
                reading.exchange()
            self.report.inexact = self._team.reduce(commit, _distinct)
        except Exception as error:
            cause = self._team.portable(error)
            raise reworded(
                cause,
                f"{cause.message.rstrip('.')}. The load failed halfway, so the model is partly overwritten: load "
                "another checkpoint before using it.",
            ) from error


def _nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for _, tensor in leaves(tree, Tensor))


def _topology(mesh: Mapping[str, int]) -> tuple[int, list[int]]:
    """Returns a key that tells meshes of one world size apart. DDP and a mesh of one dimension divide data alike."""
    sizes = [size for name, size in mesh.items() if size > 1 and name != "pp"]
    return mesh.get("pp", 1), sizes if len(sizes) > 1 else []


def _mesh(mesh: Mapping[str, int]) -> str:
    """Spells a mesh for a message."""
    return f" ({' x '.join(f'{name}={size}' for name, size in mesh.items())})" if mesh else ""
