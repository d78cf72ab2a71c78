"""What one rank tells rank 0 about its part of a running job."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from unshard.catalog import Catalog, Held, Info, OptimizerState, Origin, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.names import is_running_statistic
from unshard.catalog.values import leaves
from unshard.live.model import state
from unshard.live.model.inventory import Inventory, StageContents
from unshard.live.model.local import Local
from unshard.live.model.optimizers import LiveOptimizer
from unshard.live.ranks.memory import Holdings
from unshard.messages import listed
from unshard.notices import notice


@dataclass
class Contents:
    """What a rank is asked to describe."""

    inventory: Inventory
    optimizers: list[LiveOptimizer] = field(default_factory=list)
    extra: Mapping[Any, Any] = field(default_factory=dict)
    per_rank: Mapping[Any, Any] = field(default_factory=dict)
    rng: bool = False
    trainable_only: bool = False


class Description(NamedTuple):
    parts: list[Catalog]
    stages: int
    traced: bool
    follows_rank_0: set[int]  # keys of buffers that DDP overwrites with rank 0's
    node: tuple[str, str]
    unused: Sequence[frozenset[str]]  # for each part, as in `Stage`


def describe(contents: Contents, holdings: Holdings) -> Description:
    inventory, team = contents.inventory, holdings.team

    def tensor(name: str, value: torch.Tensor | Local) -> Tensor:
        return holdings.describe(name, value if isinstance(value, Local) else inventory.local(name, value))

    def saved(label: str, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        values = {key: value.state_dict() if state.is_stateful(value) else value for key, value in entries.items()}
        return state.described(label, values, tensor)

    members = [optimizer.members(inventory) for optimizer in contents.optimizers]
    parts = []
    for stage in inventory.stages:
        number = stage.stage.number
        label = f"rank {team.ranks[team.rank]}" + ("" if number is None else f" (stage {number})")
        info = Info(RUNNING_JOB, mesh=inventory.mesh, batches_in_flight=stage.stage.in_flight)
        part = Catalog(info, plain=True, origin=Origin(label, number))
        wanted = {n: t for n, t in stage.tensors.items() if t.owner.requires_grad or not contents.trainable_only}
        part.model = {name: tensor(name, local) for name, local in wanted.items()}
        if moving := [name for name in stage.tensors if name not in wanted and is_running_statistic(name)]:
            notice(f"trainable_only=True leaves out {listed(moving, 2)}, which change in training mode too.")
        if not contents.trainable_only:
            part.model_values = {
                name: state.described(name, entry.get(), tensor) for name, entry in stage.values.items()
            }
        states = [_optimizer_state(*pair, stage, tensor) for pair in zip(contents.optimizers, members, strict=True)]
        part.optimizers = [one for one in states if one.parameters or len(inventory.stages) == 1]
        parts.append(part)

    extra = saved("extra", contents.extra)
    # Of the other ranks' entries, only shards count.
    sharded = {key for key, value in extra.items() if any(t.is_partial for _, t in leaves(value, Tensor))}
    parts[0].extra = {key: value for key, value in extra.items() if team.rank == 0 or key in sharded}
    parts[0].per_rank = [saved("per_rank", contents.per_rank)]
    parts[0].rng = [saved("rng", state.rng_state())] if contents.rng else []
    buffers = [tensor(name, local) for name, local in inventory if id(local.owner) in inventory.broadcast_buffers]
    return Description(
        parts,
        inventory.stages[0].stage.total,
        any(stage.stage.traced for stage in inventory.stages),
        {source.key for buffer in buffers for source in buffer.sources() if isinstance(source, Held)},
        (socket.gethostname(), os.environ.get("GROUP_RANK", "")),
        [stage.stage.unused for stage in inventory.stages],
    )


def _optimizer_state(
    optimizer: LiveOptimizer, members: list[list[Local]], stage: StageContents, tensor: Callable[[str, Any], Tensor]
) -> OptimizerState:
    names = {local: name for name, local in reversed(stage.tensors.items())}
    result = OptimizerState({}, ordered=stage.stage.total == 1)
    for number, group in enumerate(members):
        own = [local for local in group if local in names]
        settings = state.described("param_groups", optimizer.settings(number), tensor)
        result.groups.append({**settings, "params": [names[local] for local in own]})
        for local in own:
            if values := optimizer.state_of(local):
                result.state[names[local]] = state.described(f"the state of {names[local]}", values, tensor)
    return result
