"""Giving a TorchRec pipeline another sharded model, and its optimizer that model's parameters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchrec.optim import CombinedOptimizer
from torchrec.optim.fused import FusedOptimizer

from unshard.errors import MismatchError
from unshard.live.model.adapters.torchrec_optimizers import in_backward, nested
from unshard.live.model.adapters.torchrec_queue import is_pipelined
from unshard.live.model.inventory import Inventory
from unshard.live.pipelines.weights import fit_model, misfit
from unshard.live.ranks.team import Team
from unshard.live.transfer.memory import RankMemory
from unshard.messages import listed, notice

Counterparts = dict[torch.Tensor, torch.Tensor]


def prepare_swap(pipeline: Any, model: nn.Module, optimizer: Any) -> Callable[[], Callable[[Any], None]]:
    """Checks that a pipeline can take another model, and returns the action that swaps.

    That action returns another, which swaps a pipeline back.
    """
    old, old_optimizer = pipeline._model, pipeline._optimizer
    _require_fit(pipeline, model)
    counterparts = _counterparts(old_optimizer, old, model) if optimizer is None else {}

    def swap() -> Callable[[Any], None]:
        _install(pipeline, model, old_optimizer if optimizer is None else optimizer)
        restore = _retarget(old_optimizer, counterparts)

        def undo(swapped: Any) -> None:
            restore()
            _install(swapped, old, old_optimizer)

        return undo

    return swap


def _require_fit(pipeline: Any, model: nn.Module) -> None:
    fit_model(RankMemory(Team.solo()), Inventory(model).stages[0], [Inventory(pipeline).stages[0].outline()])
    if model is not pipeline._model and any(map(is_pipelined, model.modules())):
        raise misfit("it is attached to another pipeline. Detach that one first")
    if getattr(pipeline, "_model_fwd", pipeline._model) is not pipeline._model:
        raise misfit("custom_model_fwd would go on calling the old model. Build a new pipeline")


def _install(pipeline: Any, model: nn.Module, optimizer: Any) -> None:
    pipeline._model, pipeline._optimizer = model, optimizer
    if hasattr(pipeline, "_model_fwd"):  # TorchRec's own attach leaves this on the old model
        pipeline._model_fwd = model


def _stepped(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters that no optimizer steps during the backward pass, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if not in_backward(parameter)}


def _counterparts(optimizer: Any, old: nn.Module, new: nn.Module) -> Counterparts:
    """Returns, for each parameter that the optimizer steps in the old model, that of the same name in the new one."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    before, after = _stepped(old), _stepped(new)
    if held.intersection(after.values()):  # it was built for both
        return {}
    shapes = [{name: parameter.shape for name, parameter in side.items()} for side in (before, after)]
    if differing := [name for name in before | after if shapes[0].get(name) != shapes[1].get(name)]:
        raise MismatchError(
            f"The pipeline's optimizer cannot train this model: {listed(differing)} are fused or sharded in another "
            "way. Nothing was changed. Pass optimizer=, built for the new model."
        )
    if any(isinstance(inner, FusedOptimizer) for inner in nested(optimizer)):
        notice("The new model's fused tables keep their own learning rate. To schedule it, pass optimizer=.")
    return {parameter: after[name] for name, parameter in before.items() if parameter in held}


def _retarget(optimizer: Any, counterparts: Counterparts) -> Callable[[], None]:
    """Points an optimizer at the new parameters, with a copy of the state, and returns the action that undoes it.

    It works in place, so that schedulers stay valid.
    """
    optimizers = [inner for inner in nested(optimizer) if not isinstance(inner, CombinedOptimizer | FusedOptimizer)]
    original = {old: inner.state[old] for inner in optimizers for old in counterparts if old in inner.state}
    _replace(optimizers, counterparts, {counterparts[old]: copy.deepcopy(state) for old, state in original.items()})
    return lambda: _replace(optimizers, {new: old for old, new in counterparts.items()}, original)


def _replace(optimizers: list[Any], counterparts: Counterparts, states: dict[torch.Tensor, Any]) -> None:
    """Replaces the optimizers' parameters by their counterparts, in place, and gives those these `states`."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [counterparts.get(parameter, parameter) for parameter in group["params"]]
        if isinstance(by_name := getattr(optimizer, "params", None), dict):
            by_name.update({name: counterparts.get(parameter, parameter) for name, parameter in by_name.items()})
        for parameter in [parameter for parameter in optimizer.state if parameter in counterparts]:
            del optimizer.state[parameter]
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        optimizer.state.update({parameter: state for parameter, state in states.items() if parameter in held})
