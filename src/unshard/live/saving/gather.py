"""`state_dict` and `gather`: the whole model on rank 0, which pulls it from the others a block at a time."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, Unpack

import torch
from torch import nn

from unshard.catalog import Box, Catalog
from unshard.edits.fill import with_ties_of
from unshard.edits.naming import is_selected
from unshard.edits.options import EditOptions, Edits, refuse_unknown
from unshard.edits.steps import require_shapes
from unshard.engine import Reader
from unshard.errors import UnshardError
from unshard.live.loading.fill import fill, roundings, untangled
from unshard.live.model import state
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import as_bytes, on_cpu
from unshard.live.model.materialise import materialise
from unshard.live.model.reference import reference_from, skeleton
from unshard.live.model.restore_plan import Restoration
from unshard.live.ranks.memory import Holdings
from unshard.live.ranks.team import LostRank, Team, TeamOptions, team_options
from unshard.live.saving.description import Contents
from unshard.live.saving.job_catalog import Census, take_census
from unshard.messages import listed
from unshard.notices import give, notice, reported
from unshard.storage import Storage

M = TypeVar("M", bound=nn.Module)
_BLOCK = 16 << 20


class GatherOptions(EditOptions, TeamOptions, total=False):
    like: Any  # the plain model: a module, a function that builds one, or a checkpoint


def _census(verb: str, model: Any, options: dict[str, Any], about: str) -> tuple[Holdings, Census | None]:
    refuse_unknown(options, GatherOptions.__annotations__)
    team = Team.assemble(verb, **team_options(options), about=about)
    holdings = Holdings(team)
    return holdings, take_census(
        holdings,
        lambda: Contents(Inventory(model, alone=team.alone)),
        lambda: Edits.parse(options),
        lambda: reference_from(options.get("like"), Storage()),
    )


def state_dict(model: Any, *, everywhere: bool = False, **options: Unpack[GatherOptions]) -> dict[str, Any] | None:
    """A copy of the whole model's state: plain names, on the CPU. None except on rank 0, unless `everywhere`."""
    with reported():
        holdings, census = _census("state_dict", model, dict(options), "everywhere=True" * everywhere)
        team, into = holdings.team, Restoration()
        tree = census and census.catalog.model | census.catalog.model_values
        if everywhere:
            tree = team.broadcast(lambda: tree)

        def read(reader: Reader) -> dict[str, Any] | None:
            result = None if tree is None else state.restored("", tree, into)
            if team.rank == 0:
                fill(into.fills, reader)
                reader.finish()
            return result

        result = holdings.pulling(read)
        if everywhere:
            _spread(team, [view for *_, local in into.fills for _, view in local.regions])
        return result


def gather(
    model: Any, *, into: M | Callable[[], M], everywhere: bool = False, **options: Unpack[GatherOptions]
) -> M | None:
    """An ordinary module with the model's weights. None except on rank 0, unless `everywhere`.

    `into` is a module, or a function that builds one, which is called only where the result is wanted.
    """
    with reported():
        holdings, census = _census("gather", model, dict(options), "everywhere=True" * everywhere)
        team = holdings.team
        module = team.step(lambda: _built(into, holdings) if everywhere or team.rank == 0 else None)
        values: dict[str, Any] = {}

        def read(reader: Reader) -> None:
            if census and module is not None:
                values.update(_read_into(module, census, Edits.parse(options), reader))

        holdings.pulling(read)
        if everywhere and team.size > 1:
            assert module is not None
            _copy_from_rank_0(team, module, values)
        return module


def _built(into: Any, holdings: Holdings) -> Any:
    if not isinstance(into, nn.Module) and callable(into):
        with torch.random.fork_rng(devices=[]):  # initialising it must not change what training draws next
            into = into()
    if not isinstance(into, nn.Module):
        raise UnshardError(f"into= takes a module or a function that builds one, and gave a {type(into).__name__}.")
    inventory = Inventory(into)
    if not all(local.is_whole and type(local.owner).__name__ != "DTensor" for _, local in inventory):
        raise UnshardError("into= must be a plain module, and this one is sharded. Build another.")
    live = {view.untyped_storage().data_ptr() for view in holdings.views.values()}
    if any(view.untyped_storage().data_ptr() in live for _, local in inventory for _, view in local.regions):
        notice("into= shares memory with the running model, so the result is a copy of it.")
        return copy.deepcopy(into)
    return into


def _read_into(module: nn.Module, census: Census, edits: Edits, reader: Reader) -> dict[str, Any]:
    """Returns the values of the state dict that are not tensors."""
    inventory = Inventory(module)
    contents = inventory.stages[0]
    catalog = with_ties_of(census.catalog, skeleton(contents.tensors))
    kept = _checked_names(catalog, contents.tensors, contents.transient, census.traced, edits)
    require_shapes(catalog, skeleton(contents.tensors), "into=")
    inventory = materialise(inventory, [set(contents.tensors) - set(kept)], "cpu", None)
    contents = inventory.stages[0]
    fills = untangled(contents.tensors, catalog.model, edits, reader)
    give(roundings(fills))
    others = Restoration()
    values = state.restored("", {n: v for n, v in catalog.model_values.items() if n in contents.values}, others)
    fill(fills + others.fills, reader)
    reader.finish()
    _finish(inventory, values)
    return values


def _checked_names(
    catalog: Catalog, wanted: Iterable[str], transient: Iterable[str], traced: bool, edits: Edits
) -> list[str]:
    """Returns the names that keep the values of `into`."""
    missing = [name for name in wanted if name not in catalog.model]
    known = {*wanted, *transient}
    unexpected = [name for name in catalog.model if name not in known]
    lacking = [] if traced else [name for name in missing if is_selected(name, edits)]
    if lacking or (unexpected and (not traced or missing)):
        raise UnshardError(
            f"The model does not fit into=. Only into= has: {listed(missing) or 'nothing'}. Only the running model "
            f"has: {listed(unexpected) or 'nothing'}. If stages number their layers from zero, pass --like with the "
            "plain model; otherwise use --rename or --exclude."
        )
    if missing:
        notice(
            f"{listed(missing)} keep the values of into=: {'the tracer dropped them' if traced else 'not selected'}."
        )
    if unexpected:
        notice(f"Left out, since into= lacks them: {listed(unexpected)}.")
    return missing


def _finish(inventory: Inventory, values: dict[str, Any]) -> None:
    for name, value in values.items():
        inventory.stages[0].values[name].set(value)
    for action in inventory.after_load:
        action()


def _copy_from_rank_0(team: Team, module: nn.Module, values: dict[str, Any]) -> None:
    def layout(inventory: Inventory) -> list[tuple[str, str]]:
        return [(name, str(tensor)) for name, tensor in skeleton(dict(inventory)).items()]

    expected, values = team.broadcast(lambda: (layout(Inventory(module)), values))

    def prepare() -> Inventory:
        if layout(own := Inventory(module)) != expected:
            raise UnshardError("into= is not the same model as on rank 0. Build the same on all ranks.")
        return materialise(own, [{name for name, _ in expected}], "cpu", None)

    inventory = team.step(prepare)
    _spread(team, [view for _, local in inventory for _, view in local.regions])
    team.step(lambda: _finish(inventory, values))


def _spread(team: Team, views: list[torch.Tensor]) -> None:
    """Gives every rank the values that rank 0 has in these tensors."""

    def copy_all() -> None:
        for view in views:
            for box in Box.whole(tuple(view.shape)).blocks(_BLOCK // view.element_size()):
                block = on_cpu(view[box.slices])
                if team.rank:
                    team.receive(0, as_bytes(block))
                    view[box.slices].copy_(block)
                for rank in range(1, team.size) if team.rank == 0 else ():
                    with suppress(LostRank):  # the others must still get all blocks; the end of the step reports it
                        team.send(rank, as_bytes(block))

    team.step(copy_all)
