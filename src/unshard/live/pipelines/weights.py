"""Copying a plain model, which every rank has, into the parts that each rank holds of a running one."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from unshard.errors import UnshardError
from unshard.live.loading.matching import Outline, stage_spellings
from unshard.live.model.inventory import Inventory, StageContents
from unshard.live.model.local import Local
from unshard.live.ranks.memory import Holdings
from unshard.live.ranks.team import Team
from unshard.messages import listed
from unshard.notices import notice


def prepare_copy(team: Team, plain: nn.Module, running: Any) -> Callable[[], None]:
    """Collective. Checks everything, and returns the action that copies."""
    given, inventory = team.step(lambda: (Inventory(plain).stages[0], Inventory(running)))
    prints = team.reduce(lambda: _fingerprints(team, given), _same_on_all_ranks)
    own = [Outline.of(contents) for contents in inventory.stages]
    names = team.reduce(lambda: own, lambda outlines: _matched(outlines, given, prints))
    pairs = [
        (name, contents.tensors[own_name], given.tensors[name])
        for contents, outline in zip(inventory.stages, own, strict=True)
        for own_name, name in names[outline].items()
    ]
    team.step(lambda: _check_memory(pairs))

    def run() -> None:
        with torch.no_grad():
            for _, target, source in pairs:
                for box, view in target.regions:
                    view.copy_(source.regions[0][1][box.slices])
            for name, entry in (item for contents in inventory.stages for item in contents.values.items()):
                if name in given.values:
                    entry.set(copy.deepcopy(given.values[name].get()))
            for action in inventory.after_load:
                action()

    return run


def refuse_misfit(reason: str) -> NoReturn:
    raise UnshardError(f"The model does not fit the pipeline, and nothing was changed: {reason}.")


def require_same_names(missing: list[str], unexpected: list[str]) -> None:
    if missing or unexpected:
        refuse_misfit(
            f"only the pipeline has {listed(missing) or 'nothing'}, and only the model has "
            f"{listed(unexpected) or 'nothing'}. Pass a model of the class that the pipeline was built from"
        )


def require_same_shape(name: str, given: tuple[int, ...], own: tuple[int, ...]) -> None:
    if given != own:
        refuse_misfit(f"{name!r} is {list(given)} in the model and {list(own)} in the pipeline")


def _fingerprints(team: Team, given: StageContents) -> dict[str, Any]:
    holdings = Holdings(team)
    keys = {}
    for name, local in given.tensors.items():
        if not local.is_whole or len(local.regions) > 1:
            refuse_misfit(f"its {name!r} is sharded. Pass a plain model, such as detach(..., into=) gives")
        keys[name] = [source.key for source in holdings.describe(name, local).sources()]  # type: ignore[union-attr]
    found = holdings.fingerprints(holdings.views)
    return {name: (given.tensors[name].shape, [found[key] for key in own]) for name, own in keys.items()}


def _same_on_all_ranks(prints: list[dict[str, Any]]) -> dict[str, Any]:
    for other in prints:
        if names := [name for name in prints[0] | other if prints[0].get(name) != other.get(name)]:
            raise UnshardError(
                f"The ranks passed different models to attach: {listed(names)} differ. Nothing was changed. Make the "
                "same edit on every rank."
            )
    return prints[0]


def _matched(found: list[list[Outline]], given: StageContents, prints: dict[str, Any]) -> dict[Outline, dict[str, str]]:
    """For each stage: from its names to the plain model's."""
    outlines = sorted(dict.fromkeys(o for own in found for o in own), key=lambda outline: outline.stage or 0)
    names = dict(zip(outlines, stage_spellings(outlines, given.tensors), strict=True))
    used = {name for spelling in names.values() for name in spelling.values()}
    unused = [name for name in given.tensors if name not in used]
    traced = any(outline.traced for outline in outlines)
    # The tracer makes buffers of constants and of those that are not persistent, and drops what is unused.
    missing = [
        name
        for outline, spelling in names.items()
        for own, name in spelling.items()
        if name not in given.tensors and not (traced and own in outline.buffers)
    ]
    require_same_names(missing, [] if traced and not missing else unused)
    for outline in outlines:
        spelling = names[outline] = {own: name for own, name in names[outline].items() if name in given.tensors}
        for own, shape, first in (entry for entry in outline.tensors if entry[0] in spelling):
            require_same_shape(spelling[own], given.tensors[spelling[own]].shape, shape)
            if first in spelling and prints[spelling[own]] != prints[spelling[first]]:
                refuse_misfit(f"the pipeline ties {spelling[first]!r} and {spelling[own]!r}, whose values differ")
    if unused:
        notice(f"Not attached, since the traced stages lack them: {listed(unused)}.")
    return names


def _check_memory(pairs: list[tuple[str, Local, Local]]) -> None:
    if empty := [name for name, target, _ in pairs if any(view.is_meta for _, view in target.regions)]:
        raise UnshardError(f"The pipeline has no memory for {listed(empty)}. Call to_empty on its modules first.")
    if cast := [name for name, target, source in pairs if target.dtype != source.dtype]:
        notice(f"Cast to the pipeline's dtypes: {listed(cast, 3)}.")
