"""What one rank tells rank 0 about its parameters and their gradients."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from unshard.catalog import Tensor
from unshard.catalog.names import without_wrappers
from unshard.errors import UnsupportedError, UsageError
from unshard.live.gradients.memory import GradientMemory, GradientShard
from unshard.live.model import adapters
from unshard.live.model.inventory import Inventory, StageContents, unwrap
from unshard.live.model.local import Local
from unshard.live.ranks.team import Team
from unshard.messages import notice, numbered


class ParameterShard(NamedTuple):
    """What one rank has of one tensor of the model."""

    rank: int  # in the world
    weights: Tensor
    gradient: GradientShard | None
    fused: bool  # its gradient is applied during the backward pass
    tie: Hashable


class StageShards(NamedTuple):
    """What one rank has of one stage's tensors, by name."""

    number: int | None
    total: int
    shards: dict[str, ParameterShard]
    unread: frozenset[str] = frozenset()  # the tracer's further names and copies of tied weights


def describe_stages(inventory: Inventory, memory: GradientMemory) -> list[StageShards]:
    """Describes this rank's weights and gradients, and refuses gradients that cannot be edited now."""
    team, made, stages = memory.team, dict[Local, ParameterShard](), []
    _require_scaled_once(inventory)
    for contents in inventory.stages:
        _require_editable(contents.stage.module, team)
        shards, unread = {}, contents.unread_parameters()
        for name, local in (contents.tensors | _unlisted(contents, inventory)).items():
            if local not in made:
                fused = id(local.owner) in inventory.fused
                gradient = None if fused else memory.add_gradient(name, local)
                made[local] = ParameterShard(team.ranks[team.rank], memory.add(local), gradient, fused, local.tie)
            shard = made[local]
            # The tracer leaves a stage an unused copy of a weight that was tied.
            if not contents.stage.traced or shard.gradient or shard.fused or not local.owner.requires_grad:
                shards[name] = shard
        stages.append(StageShards(contents.stage.number, contents.stage.total, shards, unread))
    return stages


def _require_scaled_once(inventory: Inventory) -> None:
    """Refuses a parameter whose gradient a schedule has scaled twice.

    A schedule scales each stage's gradients when that stage is done, and so a parameter of two stages twice.
    """
    holders: dict[Local, StageContents] = {}
    for contents in (contents for contents in inventory.stages if contents.stage.divisor != 1):
        for name, local in contents.tensors.items():
            first = holders.setdefault(local, contents)
            if first is contents or not local.is_parameter or local.owner.grad is None:
                continue
            shared = f"{name!r} is one parameter in the stages {first.stage.number} and {contents.stage.number}"
            if contents.stage.divisor is not None:
                raise UnsupportedError(
                    f"{shared}, so the schedule has divided a part of its gradient by {contents.stage.divisor} twice. "
                    "Build the schedule with scale_grads=False, and divide the loss by the number of microbatches."
                )
            notice(f"{shared}. Its gradient is right only with scale_grads=False: pass the schedule, which shows that.")


def _require_editable(stage: torch.nn.Module, team: Team) -> None:
    """Refuses a stage whose gradients a wrapper keeps out of reach, or shares with ranks outside the team."""
    active, present = adapters.active(), set(team.ranks)
    for module in stage.modules():
        for adapter in active:
            if problem := adapter.gradient_problem(module):
                raise UnsupportedError(problem)
            if absent := set(adapter.ranks_sharing_gradients(module)) - present:
                raise UsageError(
                    f"The model is shared with {numbered('rank', absent)}, which an edit would not reach. Make the "
                    "call on all ranks that train it, without alone=True."
                )


def _unlisted(contents: StageContents, inventory: Inventory) -> dict[str, Local]:
    """Finds the parameters that train, and that a module's own `state_dict` leaves out or replaces."""
    known = inventory.hidden | {id(local.owner) for local in contents.tensors.values()}
    named = unwrap(contents.stage.module).named_parameters()
    strays = {without_wrappers(name): p for name, p in named if id(p) not in known and p.is_leaf and p.grad is not None}
    return {name: inventory.local(name, parameter) for name, parameter in strays.items()}
