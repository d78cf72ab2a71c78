"""`load`: any checkpoint into any layout. All is checked on all ranks first, then each reads its own slices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Unpack, get_args

import torch
from torch import nn

from unshard.api.checkpoint import LazyTensor
from unshard.api.source import ReadOptions, Source, Sources
from unshard.catalog import Catalog, Info, Tensor
from unshard.catalog.values import Unreadable, fully_read, leaves, map_tensors
from unshard.edits.options import parse_size, refuse_unknown
from unshard.engine import Budget, Reader
from unshard.errors import UnshardError
from unshard.live.loading.checksums import finish_together
from unshard.live.loading.fill import fill, roundings, untangled
from unshard.live.loading.matching import Match, Outline, match
from unshard.live.loading.optimizers import restore_optimizers
from unshard.live.model import state
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import Local
from unshard.live.model.materialise import materialise, require_init
from unshard.live.model.optimizers import optimizers_of
from unshard.live.model.reference import reference_from
from unshard.live.model.restore_plan import Restoration
from unshard.live.ranks.node_files import found_together
from unshard.live.ranks.team import Team, TeamOptions, last_name, team_options
from unshard.live.saving import background
from unshard.live.saving.job_catalog import IN_FLIGHT
from unshard.messages import in_python, listed
from unshard.notices import give, held_notices, notice

IfResized = Literal["error", "skip", "all"]
_MEMORY = 24 << 20
_LARGE_ENTRY = 64 << 20


class LoadOptions(ReadOptions, TeamOptions, total=False):
    pass


@dataclass
class LoadReport:
    saved_with: Info
    missing: list[str]  # in the model, not in the checkpoint
    unexpected: list[str]  # the reverse
    extra: dict[Any, Any] = field(default_factory=dict)  # the entries that no object took
    per_rank: dict[Any, Any] = field(default_factory=dict)  # the same, of this rank
    all_ranks: list[dict[Any, Any]] = field(default_factory=list)  # with if_resized="all": every saved rank's
    inexact: list[str] = field(default_factory=list)  # what could not be restored exactly
    notices: list[str] = field(default_factory=list)


@torch.inference_mode(False)  # state that is made here must be able to train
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
    memory: int | str | None = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Loads anything that `convert` reads into a running model, in place.

    Objects in `extra` and `per_rank` are restored through `load_state_dict`. Where the topology has changed, `per_rank`
    state is an error, unless `if_resized` is `"skip"` or `"all"`. Random generators are restored along with any such
    state or an optimizer, or as `rng` says. A meta model gets memory on `device`, and `init(model)` fills what the
    checkpoint lacks.
    """
    refuse_unknown(options, LoadOptions.__annotations__)
    rest: dict[str, Any] = dict(options)
    background.join()
    team = Team.assemble("load", **team_options(rest), about=last_name(source))

    def begin() -> tuple[Source, Inventory]:
        background.wait()
        if if_resized not in get_args(IfResized):
            raise UnshardError(f"if_resized= takes 'error', 'skip' or 'all', and got {if_resized!r}.")
        origin = Source.of(source, {**rest, "like": None})
        origin.reference = reference_from(rest.get("like"), origin.storage)
        return origin, Inventory(model, alone=team.alone)

    with held_notices() as notices:
        origin, inventory = team.step(begin)
        own = [Outline.of(contents) for contents in inventory.stages]
        outlines = sorted(team.reduce(lambda: own, _distinct), key=lambda outline: outline.stage or 0)
        some_optimize = team.reduce(lambda: optimizer is not None, any)
        with found_together(team, origin) as found:
            matched = team.step(lambda: match(origin, found.parts, outlines, strict, trainable_only))
            names = [matched.names[outline] for outline in own]
            team.step(lambda: require_init(inventory, names, init))
            budget = parse_size("--memory", memory) or _MEMORY * (8 if origin.is_remote else 1)
            job = _Job(team, matched, names, Reader(Budget.of(budget, remote=origin.is_remote)))

            def prepare() -> None:
                job.add_model(materialise(inventory, names, device, init), origin)
                job.add_optimizers(optimizer, strict, expected=some_optimize)
                job.add_extra(state.checked_entries("extra", extra), strict)
                resuming = optimizer is not None or bool(extra or per_rank)
                job.add_ranks(state.checked_entries("per_rank", per_rank), if_resized, resuming if rng is None else rng)

            team.step(prepare)
            job.run()
    report = job.report
    report.inexact = team.reduce(lambda: report.inexact, _distinct)
    notices += report.inexact
    report.notices = give(notices) if team.rank == 0 else list(map(in_python, notices))
    return report


def _distinct(lists: list[list[Any]]) -> list[Any]:
    return list(dict.fromkeys(item for own in lists for item in own))


class _Job:
    """Collects what is to be read and set. Nothing of the user's changes before `run`."""

    def __init__(self, team: Team, matched: Match, names: list[dict[str, str]], reader: Reader) -> None:
        self._team, self._names, self._reader = team, names, reader
        self._catalog: Catalog = matched.catalog
        self._into = Restoration()
        self._loaded: dict[Local, list[str]] = {}
        self.report = LoadReport(matched.catalog.info, matched.missing, matched.unexpected)

    def add_model(self, inventory: Inventory, origin: Source) -> None:
        self._inventory = inventory
        for contents, names in zip(inventory.stages, self._names, strict=True):
            targets = {name: contents.tensors[own] for own, name in names.items()}
            self._into.fills += untangled(targets, self._catalog.model, origin.edits, self._reader)
            for name, local in targets.items():
                self._loaded.setdefault(local, []).append(name)
        self.report.inexact += roundings(self._into.fills)
        for contents in inventory.stages:
            for name, entry in contents.values.items():
                if name in self._catalog.model_values or name in self._catalog.model:
                    value = self._catalog.model_values.get(name, self._catalog.model.get(name))
                    self._into.commits.append(partial(entry.set, self._restored(name, value)))
                else:
                    self.report.inexact.append(f"{name!r} is not in the checkpoint, and stays as it is.")
        self._into.commits += inventory.after_load

    def add_optimizers(self, optimizer: Any, strict: bool, *, expected: bool) -> None:
        if optimizer is None and expected and any(local.owner.requires_grad for local in self._loaded):
            raise UnshardError("Other ranks passed an optimizer, and this one none. Pass it on every rank that trains.")
        if optimizers := optimizers_of(optimizer, self._inventory):
            self.report.inexact += restore_optimizers(
                optimizers, self._inventory, self._loaded, self._catalog, strict, self._into
            )

    def add_extra(self, objects: Mapping[Any, Any], strict: bool) -> None:
        saved = self._catalog.extra
        absent = [key for key, value in objects.items() if key not in saved and state.is_stateful(value)]
        if absent and strict:
            raise UnshardError(f"The checkpoint has no entry {listed(absent)} for extra=. It has: {listed(saved, 12)}.")
        for key in objects.keys() & saved.keys() if strict else ():
            state.require_same_scheduler(f"extra[{key!r}]", objects[key], saved[key])
        self.report.inexact += [f"{listed(absent)} of extra= are not in the checkpoint."] * bool(absent)
        self.report.extra = self._entries("extra", saved, objects)

    def add_ranks(self, objects: Mapping[Any, Any], if_resized: IfResized, rng: bool) -> None:
        catalog, team, info = self._catalog, self._team, self._catalog.info
        self.report.inexact += [IN_FLIGHT.format(info.batches_in_flight)] * bool(info.batches_in_flight)
        same_size = info.world_size == team.size
        before, now = _mesh(info.mesh), _mesh(self._inventory.mesh)
        change = f"It was saved by {info.world_size} ranks{before} and is loaded by {team.size}{now}"
        if same_size and _topology(info.mesh) == _topology(self._inventory.mesh) and len(catalog.per_rank) == team.size:
            saved = catalog.per_rank[team.rank]
            if absent := [key for key, value in objects.items() if key not in saved and state.is_stateful(value)]:
                raise UnshardError(
                    f"The checkpoint has no entry {listed(absent)} for per_rank=. It has: {listed(saved)}."
                )
            self.report.per_rank = self._entries("per_rank", saved, objects)
        elif objects and if_resized == "error":
            reason = change if any(catalog.per_rank) else "The checkpoint has none"
            raise UnshardError(
                f"The per_rank state {listed(objects)} cannot be restored. {reason}. Pass if_resized='skip' to go on "
                "without it, or if_resized='all' to get every rank's in report.all_ranks."
            )
        elif objects or any(catalog.per_rank):
            self.report.inexact.append(f"The per_rank state is not restored. {change}.")
        if if_resized == "all":
            self.report.all_ranks = self._restored("per_rank", catalog.per_rank)
        if rng and len(catalog.rng) == team.size:
            self._into.commits.append(partial(self._set_rng, self._restored("rng", catalog.rng[team.rank])))
        elif rng:
            reason = change if catalog.rng else "The checkpoint has none in unshard's form"
            self.report.inexact.append(f"The RNG state is not restored. {reason}.")

    def _set_rng(self, saved: dict[str, Any]) -> None:
        if devices := state.set_rng_state(saved):
            self.report.inexact.append(f"The RNG state of {listed(devices)} is not restored: only one side has it.")

    def _entries(self, label: str, saved: dict[Any, Any], objects: Mapping[Any, Any]) -> dict[Any, Any]:
        """Hands each object its entry, and returns the others."""
        values = {}
        for key, value in fully_read(saved).items():
            owner: Any = objects.get(key)
            if state.is_stateful(owner):
                value = state.with_keys_of(owner, value)
                tensors = any(True for _ in leaves(value, Tensor))
                restored = self._restored(f"{label}[{key!r}]", value, owner.state_dict() if tensors else None)
                self._into.commits.append(partial(owner.load_state_dict, restored))
            elif key not in objects and not self._catalog.info.versions and _nbytes(value) > _LARGE_ENTRY:
                notice(f"{label}[{key!r}] is large, so its tensors are not read until .torch() is called on them.")
                values[key] = map_tensors(value, partial(LazyTensor, str(key)))
            else:
                values[key] = state.restored(f"{label}[{key!r}]", value, self._into)
        return values

    def _restored(self, label: str, value: Any, template: Any = None) -> Any:
        value = fully_read(value)
        for _, lost in leaves(value, Unreadable):
            raise UnshardError(f"{label} cannot be restored: it holds {lost.reason}. Load without it.")
        return state.restored(label, value, self._into, template)

    def run(self) -> None:
        def commit() -> None:
            with torch.no_grad():
                for action in self._into.commits:
                    action()

        self._team.step(lambda: self._reader.prove((name, tensor) for name, tensor, _ in self._into.fills))
        try:
            self._team.step(lambda: fill(self._into.fills, self._reader))
            finish_together(self._team, self._reader)
            self._team.step(commit)
        except Exception as error:
            cause = error.args[0] if isinstance(error, UnshardError) else f"{type(error).__name__}: {error}."
            raise UnshardError(
                f"{cause} The load failed halfway, so the model is partly overwritten: load another checkpoint before "
                "using it."
            ) from error


def _nbytes(tree: Any) -> int:
    return sum(tensor.nbytes for _, tensor in leaves(tree, Tensor))


def _topology(mesh: Mapping[str, int]) -> tuple[int, list[int]]:
    """For one world size. DDP, which has no mesh, and a mesh of one dimension divide the data alike."""
    sizes = [size for name, size in mesh.items() if size > 1 and name != "pp"]
    return mesh.get("pp", 1), sizes if len(sizes) > 1 else []


def _mesh(mesh: Mapping[str, int]) -> str:
    return f" ({' x '.join(f'{name}={size}' for name, size in mesh.items())})" if mesh else ""
