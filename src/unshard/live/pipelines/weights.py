"""Copying a plain model, which every rank has, into the shards that each rank holds of a running one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from unshard.catalog import Catalog, Held, Shape, Trait
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.operations.replicas import Gap
from unshard.edits.fit import Fit, Outline, fit
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, RankError, UsageError
from unshard.info import Info
from unshard.live.loading.fills import plan_fills
from unshard.live.loading.matching import outlines_of_job
from unshard.live.model.inventory import Inventory, StageContents
from unshard.live.model.local import Local
from unshard.live.model.restore_plan import Fill
from unshard.live.ranks.team import Team
from unshard.live.saving import background
from unshard.live.transfer.fill import fill
from unshard.live.transfer.memory import RankMemory
from unshard.messages import listed, notice

_MISFIT = "The model does not fit the pipeline, and nothing was changed: {}."
_Checksums = dict[str, tuple[Shape, list[int]]]


def prepare_copy(team: Team, plain: nn.Module, running: Any) -> Callable[[], None]:
    """Checks that a plain model can be copied into a running one, and returns the action that copies.

    All ranks call it.
    """
    given, inventory = team.run(lambda: (Inventory(plain).stages[0], Inventory(running)))
    memory = RankMemory(team)
    memory.compare(lambda: _checksums(memory, given), _require_same_on_all_ranks)
    outlines, own_stages = outlines_of_job(team, inventory)
    reader = memory.reader()

    def plan() -> list[Fill]:
        matched = fit_model(memory, given, outlines)
        if matched.unexpected and team.rank == 0:
            notice(f"Not attached, since the traced stages lack them: {listed(matched.unexpected)}.")
        fills = []
        for contents, index in zip(inventory.stages, own_stages, strict=True):
            targets = contents.targets(matched.names[index])
            _require_memory(targets)
            fills += plan_fills(targets, matched.catalog.model, Edits(), reader, _tie_is_broken)
        if cast := [name for name, source, target in fills if source.dtype != target.dtype]:
            notice(f"Cast to the pipeline's dtypes: {listed(cast, 3)}.")
        return fills

    fills = team.run(plan)

    def run() -> None:
        background.wait_for_snapshot()
        fill(fills, reader)
        with torch.no_grad():
            for name, entry in (item for contents in inventory.stages for item in contents.values.items()):
                if name in given.values:
                    entry.set(copy.deepcopy(given.values[name].get()))
            for action in inventory.after_load:
                action()

    return run


def fit_model(memory: RankMemory, given: StageContents, outlines: list[Outline]) -> Fit:
    """Matches a model to the stages' outlines, and refuses other names or shapes.

    The tracer may have dropped what is unused.
    """
    catalog = Catalog(
        Info(RUNNING_JOB), {name: memory.add(local) for name, local in given.tensors.items()}, traits=Trait.RUNNING
    )
    matched = fit(catalog, outlines, Edits())
    if matched.missing or (matched.unexpected and not any(outline.traced for outline in outlines)):
        reason = (
            f"only the pipeline has {listed(matched.missing) or 'nothing'}, and only the model has "
            f"{listed(matched.unexpected) or 'nothing'}. Pass a model of the class that the pipeline was built from"
        )
        raise matched.error(_MISFIT.format(reason))
    for name, shape in matched.misshapen.items():
        raise misfit(
            f"{name!r} is {list(matched.catalog.model[name].shape)} in the model and {list(shape)} in the pipeline"
        )
    return matched


def misfit(reason: str) -> MismatchError:
    return MismatchError(_MISFIT.format(reason))


def _tie_is_broken(name: str, first: str, other: str, gap: Gap) -> MismatchError:
    return misfit(f"the pipeline ties {first!r} and {other!r}, whose values differ {gap}")


def _checksums(memory: RankMemory, given: StageContents) -> _Checksums:
    """Returns the shape and the checksums of each tensor of a plain model, and refuses a sharded one."""
    keys = {}
    for name, local in given.tensors.items():
        if not local.is_whole or len(local.regions) > 1:
            raise misfit(f"its {name!r} is sharded. Pass a plain model, such as detach(..., into=) gives")
        keys[name] = [held.key for held in memory.add_source(name, local).sources() if isinstance(held, Held)]
    by_key = memory.checksums(memory.views)
    return {name: (given.tensors[name].shape, [by_key[key] for key in held_keys]) for name, held_keys in keys.items()}


def _require_same_on_all_ranks(by_rank: list[_Checksums]) -> list[None]:
    first = by_rank[0]
    for of_rank in by_rank:
        if names := [name for name in first | of_rank if first.get(name) != of_rank.get(name)]:
            raise RankError(
                f"The ranks passed different models to attach: {listed(names)} differ. Nothing was changed. Make the "
                "same edit on every rank."
            )
    return [None] * len(by_rank)


def _require_memory(targets: dict[str, Local]) -> None:
    if empty := [name for name, local in targets.items() if any(view.is_meta for _, view in local.regions)]:
        raise UsageError(f"The pipeline has no memory for {listed(empty)}. Call to_empty on its modules first.")
