"""`load`: any checkpoint into any layout. All is checked on all ranks first, then each reads its own slices."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack, get_args

import torch
from torch import nn

from unshard.api.checkpoint import LazyTensor, OpenSource
from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.values import Unreadable, fully_read, has_tensors, leaves, map_tensors
from unshard.edits.fit import Fit
from unshard.edits.ties import tie_complaint
from unshard.engine import Budget, Reader
from unshard.errors import MismatchError, RankError, UnsupportedError, UsageError, reworded
from unshard.live.loading.checksums import read_together
from unshard.live.loading.fill import fill, plan_fills, roundings
from unshard.live.loading.matching import match, outlines_of_job
from unshard.live.loading.optimizers import restore_optimizers
from unshard.live.model import state
from unshard.live.model.inventory import Inventory, local_of, optimizers_of
from unshard.live.model.lineage import descents_from, descents_of
from unshard.live.model.local import Local
from unshard.live.model.materialise import materialise, require_init
from unshard.live.model.reference import configs_of, reference_from
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.rng import set_rng_state
from unshard.live.ranks.node_files import find_together
from unshard.live.ranks.team import Team, last_name
from unshard.live.saving import background
from unshard.live.saving.job_catalog import IN_FLIGHT
from unshard.messages import emit_notices, held_notices, listed, notice
from unshard.options import LoadOptions, Options, Sources
from unshard.results import LoadReport
from unshard.storage import files_closed

IfResized = Literal["error", "skip", "all"]
_MEMORY = 24 << 20
_LARGE_ENTRY = 64 << 20


@torch.inference_mode(False)  # state that is made here must be able to train
@files_closed()
def load(
    source: Sources,
    model: Any,
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    if_resized: IfResized = "error",
    rng: bool | None = None,
    strict: bool = True,
    trainable_only: bool = False,
    device: Any = None,
    init: Callable[[nn.Module], object] | None = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Loads any checkpoint that `convert` reads into a running model, in place. All ranks must call it.

        report = unshard.load("run/step-2000", model, optimizer, extra={"scheduler": scheduler})

    Each rank reads only its own slices. Nothing changes until names and shapes have been checked on all ranks.

    Args:
        source: A source, as `convert` takes it. Its layout and world size need not be the model's.
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
        optimizer: One optimizer or a list of them.
        extra: Objects to restore through `load_state_dict`, under the keys that they were saved with.
        per_rank: The same, for each rank's own state.
        if_resized: What to do with `per_rank` on another topology: refuse it, `"skip"` it, or report `"all"` ranks'.
        rng: Whether to restore the random generators. By default they are, if anything but the model is.
        strict: With False, names that only one side has are reported instead of refused.
        trainable_only: Load only the parameters that require gradients.
        device: Where a model on the meta device gets its memory.
        init: For such a model, a function that takes it and fills what the checkpoint lacks.
        **options: `convert`'s for reading, and `memory`; and `group`, `timeout` and `alone`.

    Returns:
        How the checkpoint was saved, the entries that no object took, and what was not restored exactly.
    """
    checked = Options(LoadOptions, options)
    background.join()
    team = Team.assemble("load", checked, about=last_name(source))

    def begin() -> tuple[Source, Inventory]:
        background.wait()
        if if_resized not in get_args(IfResized):
            raise UsageError(f"if_resized= takes 'error', 'skip' or 'all', and got {if_resized!r}.")
        origin, own = Source.of(source, checked, reference_from), configs_of(model)
        if own.own:
            origin = origin.with_configs(reference=own.own, running=own.running)
        return origin, Inventory(model, alone=team.alone)

    with held_notices() as notices:
        begun, some_optimize = team.step_and_reduce(begin, lambda _: optimizer is not None, any)
        origin, inventory = begun
        origin = replace(origin, wants_step=some_optimize or bool(extra or per_rank))
        outlines, own = outlines_of_job(team, inventory)
        with find_together(team, origin) as found:

            def fit() -> tuple[Fit, list[dict[str, str]]]:
                matched = match(origin, found, outlines, strict=strict, trainable_only=trainable_only)
                require_init(inventory, names := [matched.names[index] for index in own], init)
                return matched, names

            matched, names = team.step(fit)
            budget = checked.memory or _MEMORY * (8 if origin.is_remote else 1)
            loader = _Loader(team, origin, matched, names, Reader(Budget.of(budget, remote=origin.is_remote)))

            def prepare() -> None:
                loader.add_model(materialise(inventory, names, device, init))
                loader.add_optimizers(optimizer, strict, expected=some_optimize)
                loader.add_extra(state.checked_entries("extra", extra), strict)
                resuming = optimizer is not None or bool(extra or per_rank)
                loader.add_ranks(
                    state.checked_entries("per_rank", per_rank), if_resized, resuming if rng is None else rng
                )
                loader.prove()

            team.step(prepare)
            descents = descents_of(model)
            descents.clear()
            inherited = descents_from(found.location) if team.rank == 0 else {}
            loader.run()
            descents.update(inherited)
    report = loader.report
    notices += report.inexact
    report.notices = emit_notices(notices) if team.rank == 0 else notices
    return report


def _distinct(lists: list[list[Any]]) -> list[Any]:
    return list(dict.fromkeys(item for own in lists for item in own))


class _Loader:
    """Collects what is to be read and set. Nothing of the user's changes before `run`."""

    def __init__(self, team: Team, origin: Source, matched: Fit, names: list[dict[str, str]], reader: Reader) -> None:
        self._team, self._origin, self._names, self._reader = team, origin, names, reader
        self._catalog: Catalog = matched.catalog
        self._into = RestorePlan(local_of)
        self._loaded: dict[Local, list[str]] = {}
        self.report = LoadReport(matched.catalog.info, matched.missing, matched.unexpected)

    def add_model(self, inventory: Inventory) -> None:
        self._devices = inventory.devices
        first = {device.type: device for device in reversed(self._devices)}
        self._into.devices = {path: first[kind] for path, kind in self._catalog.devices.items() if kind in first}
        self._inventory, complaint = inventory, tie_complaint(self._catalog)
        for contents, names in zip(inventory.stages, self._names, strict=True):
            targets = contents.targets(names)
            self._into.fills += plan_fills(targets, self._catalog.model, self._origin.edits, self._reader, complaint)
            for name, local in targets.items():
                self._loaded.setdefault(local, []).append(name)
        self.report.inexact += roundings(self._into.fills)
        for contents in inventory.stages:
            for name, entry in contents.values.items():
                if name in self._catalog.model_values or name in self._catalog.model:
                    value = self._catalog.model_values.get(name, self._catalog.model.get(name))
                    self._into.commits.append(partial(entry.set, self._restore(name, value, root=f"model.{name}")))
                else:
                    self.report.inexact.append(f"{name!r} is not in the checkpoint, and stays as it is.")
        self._into.commits += inventory.after_load

    def add_optimizers(self, optimizer: Any, strict: bool, *, expected: bool) -> None:
        if optimizer is None and expected and any(local.owner.requires_grad for local in self._loaded):
            raise RankError("Other ranks passed an optimizer, and this one none. Pass it on every rank that trains.")
        if optimizers := optimizers_of(optimizer, self._inventory):
            self.report.inexact += restore_optimizers(
                optimizers, self._inventory, self._loaded, self._catalog, strict, self._into
            )

    def add_extra(self, objects: Mapping[Any, Any], strict: bool) -> None:
        saved = self._catalog.extra
        absent = [key for key, value in objects.items() if key not in saved and state.is_stateful(value)]
        if absent and strict:
            raise MismatchError(
                f"The checkpoint has no entry {listed(absent)} for extra=. It has: {listed(saved, 12)}."
            )
        for key in objects.keys() & saved.keys() if strict else ():
            state.require_same_scheduler(f"extra[{key!r}]", objects[key], saved[key])
        if absent:
            self.report.inexact.append(f"{listed(absent)} of extra= are not in the checkpoint.")
        self.report.extra = self._entries("extra", saved, objects)

    def add_ranks(self, objects: Mapping[Any, Any], if_resized: IfResized, rng: bool) -> None:
        catalog, team, info = self._catalog, self._team, self._catalog.info
        if info.batches_in_flight:
            self.report.inexact.append(IN_FLIGHT.format(info.batches_in_flight))
        same_size = info.world_size == team.size
        before, now = _mesh(info.mesh), _mesh(self._inventory.mesh)
        change = f"It was saved by {info.world_size} ranks{before} and is loaded by {team.size}{now}"
        if same_size and _topology(info.mesh) == _topology(self._inventory.mesh) and len(catalog.per_rank) == team.size:
            saved = catalog.per_rank[team.rank]
            if absent := [key for key, value in objects.items() if key not in saved and state.is_stateful(value)]:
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
        """Hands each object its entry, and returns the others."""
        values = {}
        for key, value in fully_read(saved).items():
            owner: Any = objects.get(key)
            if state.is_stateful(owner):
                value = state.with_keys_of(owner, value)
                template = owner.state_dict() if has_tensors(value) else None
                restored = self._restore(f"{label}[{key!r}]", value, template, f"{label}.{key}")
                self._into.commits.append(partial(owner.load_state_dict, restored))
            elif key not in objects and not self._catalog.info.versions and _nbytes(value) > _LARGE_ENTRY:
                notice(f"{label}[{key!r}] is large, so its tensors are not read until .torch() is called on them.")
                values[key] = map_tensors(value, partial(LazyTensor, OpenSource(self._origin.storage), str(key)))
            else:
                values[key] = state.restore(f"{label}[{key!r}]", value, self._into, root=f"{label}.{key}")
        return values

    def _restore(self, label: str, value: Any, template: Any = None, root: str | None = None) -> Any:
        value = fully_read(value)
        for _, lost in leaves(value, Unreadable):
            raise UnsupportedError(f"{label} cannot be restored: it holds {lost.reason}. Load without it.")
        return state.restore(label, value, self._into, template, root)

    def prove(self) -> None:
        self._reader.prove((name, tensor) for name, tensor, _ in self._into.fills)

    def run(self) -> None:
        def commit() -> list[str]:
            with torch.no_grad():
                for action in self._into.commits:
                    action()
            return self.report.inexact

        try:
            check_slices = self._origin.edits.options.check_slices
            read_together(self._team, self._reader, lambda: fill(self._into.fills, self._reader), check_slices)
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
    """Tells layouts of one world size apart. DDP and a mesh of one dimension divide the data alike."""
    sizes = [size for name, size in mesh.items() if size > 1 and name != "pp"]
    return mesh.get("pp", 1), sizes if len(sizes) > 1 else []


def _mesh(mesh: Mapping[str, int]) -> str:
    return f" ({' x '.join(f'{name}={size}' for name, size in mesh.items())})" if mesh else ""
