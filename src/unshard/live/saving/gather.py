"""`state_dict` and `gather`: the whole model on rank 0, which reads it from the others a block at a time."""

import copy
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar, Unpack

from torch import nn

from unshard.catalog import DType, Shape, Trait
from unshard.edits.fit import Fit, fit
from unshard.edits.settings import Edits, Purpose
from unshard.engine import Reader
from unshard.errors import RankError, UsageError
from unshard.live.job.catalog import JobCatalog, Memo, catalog_of_job
from unshard.live.job.description import Contents, Description, describe
from unshard.live.loading.fills import plan_fills, roundings
from unshard.live.model import state
from unshard.live.model.inventory import Inventory, local_of, stages_of
from unshard.live.model.materialise import materialise
from unshard.live.model.reference import build_module, edits_of_job
from unshard.live.model.restore_plan import Fill, RestorePlan
from unshard.live.ranks.team import Team
from unshard.live.transfer.broadcast import broadcast
from unshard.live.transfer.collective import Collective, backend_device
from unshard.live.transfer.fill import fill, targets_of
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices, listed, notice, notices_on_success
from unshard.options import GatherOptions, Options, flag
from unshard.storage import Storage, files_closed

M = TypeVar("M", bound=nn.Module)


@files_closed()
def state_dict(model: Any, *, everywhere: bool = False, **options: Unpack[GatherOptions]) -> dict[str, Any] | None:
    """Copies the whole state of a running model to the CPU, under its plain names. All ranks must call it.

        weights = unshard.state_dict(model)

    Args:
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
        everywhere: Every rank gets the result, not only rank 0.
        **options: The options of `convert` for names and dtypes, such as `include`; and `group`, `timeout` and `alone`.

    Returns:
        A state dict that the plain model loads, or None on the ranks that get none.
    """
    with notices_on_success():
        memory, checked = _begin("state_dict", everywhere, options)
        job = catalog_of_model(memory, model, lambda: edits_of_job(model, checked, Storage())[0])
        team, into = memory.team, RestorePlan(local_of)
        tree = job and job.catalog.model | job.catalog.model_values
        if everywhere:
            tree = team.broadcast(lambda: tree)

        def read() -> dict[str, Any] | None:
            result = None if tree is None else state.restore("", tree, into)
            if job:
                fill(into.fills, reader := memory.reader())
                reader.finish()
            return result

        result = memory.run(read)
        if everywhere and team.size > 1:
            broadcast(team, [local for *_, local in into.fills])
        return result


@files_closed()
def gather(
    model: Any, *, into: M | Callable[[], M], everywhere: bool = False, **options: Unpack[GatherOptions]
) -> M | None:
    """Copies the weights of a running model into an ordinary module. All ranks must call it.

        plain = unshard.gather(model, into=Net)

    Args:
        model: The running model, as `state_dict` takes it.
        into: A plain module, which may be on the meta device; or a function that builds one, which is called only on
            the ranks that get the result. It also serves as `like`.
        everywhere: Every rank gets the result, not only rank 0.
        **options: As in `state_dict`.

    Returns:
        The filled module, or None on the ranks that get none.
    """
    with notices_on_success():
        memory, checked = _begin("gather", everywhere, options)
        team, build = memory.team, cache(lambda: _plain_module(into))
        job = catalog_of_model(memory, model, lambda: _edits_for(build(), model, checked, team))
        module, over_backend = team.run_and_reduce(
            lambda: _unshared(build(), memory) if everywhere or team.rank == 0 else None,
            partial(_can_use_backend, memory),
            all,
        )
        if over_backend:
            values = _read_over_backend(module, job, memory)
        else:
            values = memory.run(lambda: _read_into(module, job, memory) if job and module is not None else {})
        if everywhere and team.size > 1:
            assert module is not None
            _copy_module_to_all(team, module, values, over_backend=over_backend)
        return module


def _begin(verb: str, everywhere: bool, given: Mapping[str, Any]) -> tuple[RankMemory, Options]:
    """Checks the options and meets the other ranks."""
    options = Options(GatherOptions, given)
    return RankMemory(Team.assemble(verb, options, about="everywhere=True" if everywhere else "")), options


def catalog_of_model(
    memory: RankMemory, model: Any, edits: Callable[[], Edits], memo: Memo | None = None
) -> JobCatalog | None:
    """Returns the catalog of a running model on rank 0, and None on the others.

    All ranks call it. With a `memo`, as in a stream, a rank may have no model.
    """

    def own() -> Description:
        if model is None and memo:
            return Description([], 1, False, set(), ("", ""), [])
        return describe(Contents(Inventory(model, alone=memory.team.alone)), memory)

    return catalog_of_job(memory, own, edits, spread=False, memo=memo)


def _edits_for(into: nn.Module, model: Any, options: Options, team: Team) -> Edits:
    """Returns the edits for gathering a model, with `into` as the reference where that is safe.

    Ties are compared later, since those of `into` count.
    """
    edits = edits_of_job(model, options, Storage())[0].towards(Purpose.AS_TRAINED)
    # Bare modules on several ranks may be replicas, which a model with more layers would take for its stages.
    is_clear = team.size == 1 or stages_of(model)[0].number is not None or options.trim_padding
    if edits.reference is not None or not is_clear or options.keep_names:
        return edits
    return edits_of_job(model, options, Storage(), into)[0].towards(Purpose.MODULE)


def _plain_module(into: Any) -> nn.Module:
    """Builds `into` if it is a function, and refuses anything but an unsharded module."""
    module = build_module(into)
    if not isinstance(module, nn.Module):
        raise UsageError(f"into= takes a module or a function that builds one, and gave a {type(module).__name__}.")
    if not all(local.is_whole and type(local.owner).__name__ != "DTensor" for _, local in Inventory(module)):
        raise UsageError("into= must be a plain module, and this one is sharded. Build another.")
    return module


def _unshared(into: nn.Module, memory: RankMemory) -> Any:
    """Returns `into`, or a copy of it if it shares memory with the running model."""
    inventory = Inventory(into)
    live = {view.untyped_storage().data_ptr() for view in memory.views.values()}
    if any(view.untyped_storage().data_ptr() in live for _, local in inventory for _, view in local.regions):
        notice("into= shares memory with the running model, so the result is a copy of it.")
        return copy.deepcopy(into)
    return into


def _can_use_backend(memory: RankMemory, module: nn.Module | None) -> bool:
    """Says whether the job's backend can move memory on the devices of both the running model and the module."""
    running = memory.bus.devices
    wanted = running if module is None else [parameter.device for parameter in module.parameters()]
    return all(backend_device(memory.team, devices) for devices in (running, wanted))


class _Filling(NamedTuple):
    inventory: Inventory
    fills: list[Fill]
    values: dict[str, Any]  # those of the state dict that are not tensors


def _read_into(module: nn.Module, job: JobCatalog, memory: RankMemory) -> dict[str, Any]:
    """Fills the module from the ranks' memory, and returns the entries of its state dict that are not tensors."""
    inventory, fills, values = _plan_filling(module, job, reader := memory.reader())
    fill(fills, reader)
    reader.finish()
    _finish(inventory, values)
    return values


def _read_over_backend(module: nn.Module | None, job: JobCatalog | None, memory: RankMemory) -> dict[str, Any]:
    """Fills rank 0's module as `_read_into` does, but over the job's backend. All ranks call it."""
    team = memory.team
    filling = memory.run(lambda: _plan_filling(module, job, memory.reader()) if job and module is not None else None)
    targets = targets_of(filling.fills) if filling else []
    tensors = team.broadcast(lambda: [(target.name, target.tensor) for target in targets])
    Collective(memory, (0,)).fill(tensors, [target.view for target in targets] or None)
    team.run(lambda: _finish(filling.inventory, filling.values) if filling else None)
    return filling.values if filling else {}


def _plan_filling(module: nn.Module, job: JobCatalog, reader: Reader) -> _Filling:
    """Matches the job's catalog to the module, gives that memory, and plans what fills each tensor."""
    inventory = Inventory(module)
    # Fitted without the options, so that what they leave out is named too.
    matched = fit(job.catalog, [inventory.stages[0].outline()], Edits())
    _require_fit(matched, job.edits)
    inventory = materialise(inventory, matched.names, "cpu", None)
    contents, catalog = inventory.stages[0], matched.catalog
    fills = plan_fills(contents.tensors, catalog.model, job.edits, reader)
    emit_notices(roundings(fills))
    value_plan = RestorePlan(local_of)
    values = state.restore("", {n: v for n, v in catalog.model_values.items() if n in contents.values}, value_plan)
    return _Filling(inventory, fills + value_plan.fills, values)


def _require_fit(name_fit: Fit, edits: Edits) -> None:
    """Refuses a module whose names or shapes are not the model's, and mentions the differences that may stay."""
    missing, unexpected, traced = name_fit.missing, name_fit.unexpected, Trait.TRACED in name_fit.catalog.traits
    if (not traced and any(map(edits.selects, missing))) or (unexpected and (not traced or missing)):
        advice = "Build into= as the model that was trained."
        if missing and unexpected:
            advice += f" If those are the same tensors, match the names with {flag('rename')}."
        if missing and edits.reference is None:
            advice += f" If the ranks hold stages, pass the schedule, or {flag('like')} with the plain model."
        raise name_fit.error(
            f"The model does not fit into=. Only into= has: {listed(missing) or 'nothing'}. Only the running model "
            f"has: {listed(unexpected) or 'nothing'}. {advice}"
        )
    name_fit.require_shapes("into=", edits)
    if missing:
        why = "the tracer dropped them" if traced else "not selected"
        notice(f"{listed(missing)} keep the values of into=: {why}.")
    if unexpected:
        notice(f"Left out, since into= lacks them: {listed(unexpected)}.")


def _finish(inventory: Inventory, values: dict[str, Any]) -> None:
    """Sets a filled module's extra state, and runs what must follow a load."""
    for name, value in values.items():
        inventory.stages[0].values[name].set(value)
    for action in inventory.after_load:
        action()


def _copy_module_to_all(team: Team, module: nn.Module, values: dict[str, Any], *, over_backend: bool) -> None:
    def output(inventory: Inventory) -> list[tuple[str, Shape, DType]]:
        return [(name, local.shape, local.dtype) for name, local in inventory]

    expected, values = team.broadcast(lambda: (output(Inventory(module)), values))

    def prepare() -> Inventory:
        if output(built := Inventory(module)) != expected:
            raise RankError("into= is not the same model as on rank 0. Build the same on all ranks.")
        return materialise(built, [{name for name, *_ in expected}], "cpu", None)

    inventory = team.run(prepare)
    broadcast(team, [local for _, local in inventory], over_backend=over_backend)
    team.run(lambda: _finish(inventory, values))
