"""`detach`, `attach`, `detached` and `switch`"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Unpack

import torch
from torch import nn

from unshard.edits.options import refuse_unknown
from unshard.errors import UnshardError
from unshard.live.model.adapters import wrapper_state
from unshard.live.model.inventory import Inventory, stages_of
from unshard.live.model.preserve import in_eval_mode, kept_buffers, kept_rng
from unshard.live.pipelines.pipeline import Pipeline
from unshard.live.ranks.team import DEFAULT_TIMEOUT, Team, TeamOptions, team_options
from unshard.live.saving.gather import GatherOptions, gather

Into = nn.Module | Callable[[], nn.Module] | None


def detach(pipeline: Any, *, into: Into = None, everywhere: bool = True, **options: Unpack[GatherOptions]) -> Any:
    """A module that is called like the plain model, while the weights stay where they are. With `into`, a plain copy.

    Without `everywhere`, only a schedule's last stage gets the output, and only rank 0 gets a copy.
    """
    if into is not None:
        return gather(pipeline, into=into, everywhere=everywhere, **options)
    team, found = _begin("detach", pipeline, options, everywhere)
    model = found.detach(team, everywhere, options.get("timeout", DEFAULT_TIMEOUT))
    found.keep_model()
    return model


def attach(pipeline: Any, model: Any = None, *, optimizer: Any = None, **options: Unpack[TeamOptions]) -> None:
    """Puts `model` into the pipeline, or the original back.

    The weights of a plain model are copied in place. A TorchRec pipeline swaps to a sharded model, and trains it with
    `optimizer`, or else with the one that it has.
    """
    refuse_unknown(options, TeamOptions.__annotations__)
    team = Team.assemble("attach", **options, about="pipeline" if model is None else "pipeline, model")

    def check() -> Pipeline:
        if not isinstance(model, nn.Module | None):
            raise UnshardError(f"attach takes a module, and got a {type(model).__name__}.")
        return _pipeline_of(pipeline, team)

    found = team.step(check)
    if team.reduce(lambda: model is not None and found.is_own(model) and optimizer is None, all):
        team.step(found.reattach)
    else:
        found.attach(team, model, optimizer)
    wrapper_state.reshard(found.modules)


@contextmanager
def detached(
    pipeline: Any, *, into: Into = None, everywhere: bool = True, **options: Unpack[GatherOptions]
) -> Iterator[Any]:
    """As `detach`, in eval mode and without gradients. Whatever the block does, training goes on as if it had not run.

    Leaving the block involves no other rank.
    """
    with ExitStack() as undo:
        undo.enter_context(kept_rng())
        if into is not None:
            model = gather(pipeline, into=into, everywhere=everywhere, **options)
        else:
            team, found = _begin("detached", pipeline, options, everywhere)
            undo.enter_context(kept_buffers(found.modules))
            if found.is_attached:
                undo.callback(found.reattach)
            model = found.detach(team, everywhere, options.get("timeout", DEFAULT_TIMEOUT))
            undo.enter_context(wrapper_state.kept(found.modules, team.ranks))
        if model is not None:
            undo.enter_context(in_eval_mode(model))
        with torch.no_grad():
            yield model


def switch(old: Any, new: Any, batches: Iterable[Any] | None = None, **options: Unpack[TeamOptions]) -> Iterator[Any]:
    """Moves training to another pipeline over the same model. Returns the batches in flight, then the rest."""
    refuse_unknown(options, TeamOptions.__annotations__)
    team = Team.assemble("switch", **options)

    def check() -> tuple[Pipeline, Pipeline]:
        if not isinstance(batches, Iterable | None):
            raise UnshardError(f"switch takes the iterator of the batches, and got a {type(batches).__name__}.")
        source, target = _pipeline_of(old, team), _pipeline_of(new, team)
        source.check_switch(target, batches)
        return source, target

    source, target = team.step(check)
    return team.step(lambda: source.switch(target, () if batches is None else batches))


def _begin(verb: str, pipeline: Any, options: Any, everywhere: bool) -> tuple[Team, Pipeline]:
    refuse_unknown(options, GatherOptions.__annotations__)
    rest = dict(options)
    shared = team_options(rest)
    if rest:
        raise UnshardError(f"{next(iter(rest))}= applies to a copy of the model. Pass into= too, or leave it out.")
    team = Team.assemble(verb, **shared, about="" if everywhere else "everywhere=False")
    return team, team.step(lambda: _pipeline_of(pipeline, team))


def _pipeline_of(held: Any, team: Team) -> Pipeline:
    if team.alone:
        Inventory(held, alone=True)  # refuses a model that is sharded
    if stages_of(held)[0].number is not None:
        from unshard.live.pipelines.adapters.schedules import Schedule

        return Schedule(held)
    if "torchrec.distributed" in sys.modules:
        from unshard.live.pipelines.adapters.torchrec import pipeline_of

        return pipeline_of(held)
    return Pipeline(held)
