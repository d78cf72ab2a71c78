"""`detach`, `attach`, `detached` and `switch`: the public verbs for pipelines."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Unpack

import torch
from torch import nn

from unshard.errors import UsageError
from unshard.live.model.adapters import wrapper_state
from unshard.live.model.inventory import Inventory, stages_of
from unshard.live.model.preserve import in_eval_mode, kept_buffers
from unshard.live.model.rng import kept_rng
from unshard.live.pipelines.pipeline import Pipeline
from unshard.live.ranks.team import Team
from unshard.live.saving.gather import gather
from unshard.options import GatherOptions, Options, TeamOptions, declared

Into = nn.Module | Callable[[], nn.Module] | None


def detach(pipeline: Any, *, into: Into = None, everywhere: bool = True, **options: Unpack[GatherOptions]) -> Any:
    """Takes a model out of its pipeline, so that it is called like the plain model. All ranks must call it.

        logits = unshard.detach(schedule)(tokens)

    Args:
        pipeline: A schedule, its stages, a TorchRec train pipeline, or any other running model.
        into: A plain module or a function that builds one, to get a copy as from `gather`. Without it, the weights stay
            where they are, and all ranks must call the result together.
        everywhere: With False, only a schedule's last stage gets the output, and only rank 0 gets a copy.
        **options: `group`, `timeout` and `alone`; with `into`, also those of `gather`.

    Returns:
        The module, or None on the ranks that get no copy. `attach` puts the model back.
    """
    if into is not None:
        return gather(pipeline, into=into, everywhere=everywhere, **options)
    team, running, timeout = _begin("detach", pipeline, options, everywhere)
    model = running.detach(team, everywhere, timeout)
    running.keep_model()
    return model


def attach(pipeline: Any, model: Any = None, *, optimizer: Any = None, **options: Unpack[TeamOptions]) -> None:
    """Puts a model into a pipeline, or the original back. All ranks must call it.

        unshard.attach(schedule, edited_copy)

    Args:
        pipeline: What `detach` was given.
        model: A plain model, the same on every rank, whose weights are copied in place. A TorchRec pipeline also takes
            another sharded model, and swaps to it. By default the original goes back.
        optimizer: For such a swap, the optimizer to train with. By default it is the pipeline's own.
        **options: `group`, `timeout` and `alone`.
    """
    team = Team.assemble(
        "attach", Options(TeamOptions, options), about="pipeline" if model is None else "pipeline, model"
    )

    def check() -> Pipeline:
        if not isinstance(model, nn.Module | None):
            raise UsageError(f"attach takes a module, and got a {type(model).__name__}.")
        return _pipeline_of(pipeline, team)

    running = team.run(check)
    if team.reduce(lambda: model is not None and running.is_own(model) and optimizer is None, all):
        team.run(running.reattach)
    else:
        running.attach(team, model, optimizer)
    wrapper_state.reshard(running.modules)


@contextmanager
def detached(
    pipeline: Any, *, into: Into = None, everywhere: bool = True, **options: Unpack[GatherOptions]
) -> Iterator[Any]:
    """Detaches a model for an evaluation, after which training goes on as if it had not run. All ranks must enter.

        with unshard.detached(schedule) as model:
            logits = model(tokens)

    The block runs in eval mode and without gradients. Leaving it involves no other rank.

    Args:
        pipeline: A schedule, its stages, a TorchRec train pipeline, or any other running model.
        into: A plain module or a function that builds one, to evaluate a copy, as in `detach`.
        everywhere: With False, only a schedule's last stage gets the output, and only rank 0 gets a copy.
        **options: As in `detach`.

    Yields:
        The module, or None on the ranks that get no copy.
    """
    with ExitStack() as undo:
        undo.enter_context(kept_rng())
        if "torchrec.distributed" in sys.modules:
            from unshard.live.pipelines.adapters.torchrec import without_progress

            undo.enter_context(without_progress(pipeline))
        if into is not None:
            model = gather(pipeline, into=into, everywhere=everywhere, **options)
        else:
            team, running, timeout = _begin("detached", pipeline, options, everywhere)
            undo.enter_context(kept_buffers(running.modules))
            if running.is_attached:
                undo.callback(running.reattach)
            model = running.detach(team, everywhere, timeout)
            undo.enter_context(wrapper_state.kept(running.modules, team.ranks))
            if "torch.distributed.fsdp" in sys.modules:
                from unshard.live.pipelines.adapters.fsdp1 import only_through_wrappers

                undo.enter_context(only_through_wrappers(running.modules))
        if model is not None:
            undo.enter_context(in_eval_mode(model))
        with torch.no_grad():
            yield model


def switch(old: Any, new: Any, batches: Iterable[Any] | None = None, **options: Unpack[TeamOptions]) -> Iterator[Any]:
    """Moves training to another pipeline over the same model. All ranks must call it.

        batches = unshard.switch(old, new, batches)

    Args:
        old: The pipeline that has been training.
        new: A pipeline of the same framework, built on the same modules.
        batches: The iterator that `old` has been drawing from.
        **options: `group`, `timeout` and `alone`.

    Returns:
        An iterator over the batches that `old` had in flight, and then the rest.
    """
    team = Team.assemble("switch", Options(TeamOptions, options))

    def check() -> tuple[Pipeline, Pipeline]:
        if not isinstance(batches, Iterable | None):
            raise UsageError(f"switch takes the iterator of the batches, and got a {type(batches).__name__}.")
        source, target = _pipeline_of(old, team), _pipeline_of(new, team)
        source.check_switch(target, batches)
        return source, target

    source, target = team.run(check)
    return team.run(lambda: source.switch(target, () if batches is None else batches))


def _begin(verb: str, pipeline: Any, given: Mapping[str, Any], everywhere: bool) -> tuple[Team, Pipeline, float]:
    """Checks the options and meets the other ranks. Returns the team, the pipeline and the timeout."""
    options = Options(GatherOptions, given)
    for name in (name for name in given if name not in declared(TeamOptions)):
        raise UsageError(f"{name}= applies to a copy of the model. Pass into= too, or leave it out.")
    team = Team.assemble(verb, options, about="" if everywhere else "everywhere=False")
    return team, team.run(lambda: _pipeline_of(pipeline, team)), options.timeout


def _pipeline_of(held: Any, team: Team) -> Pipeline:
    """Wraps what the user passed in the `Pipeline` for its framework."""
    if team.alone:
        Inventory(held, alone=True)  # refuses a model that is sharded
    if stages_of(held)[0].number is not None:
        from unshard.live.pipelines.adapters.schedules import Schedule

        return Schedule(held)
    if "torchrec.distributed" in sys.modules:
        from unshard.live.pipelines.adapters.torchrec import pipeline_of

        return pipeline_of(held)
    return Pipeline(held)
