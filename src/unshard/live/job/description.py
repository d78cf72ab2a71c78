"""What one rank tells rank 0 about its share of a running job."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from unshard.catalog import Catalog, Held, OptimizerState, Origin, Tensor, Trait
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.values import is_hollow, is_sharded, leaves
from unshard.edits.adapters.peft import plain_name
from unshard.edits.configs import Documents
from unshard.edits.hf.tied_head import is_table
from unshard.errors import UnsupportedError
from unshard.info import Info
from unshard.live.model import state
from unshard.live.model.inventory import Inventory, StageContents, companions_of
from unshard.live.model.local import Local
from unshard.live.model.objects import as_values
from unshard.live.model.optimizers import LiveOptimizer, is_stock
from unshard.live.model.own_state_dict import OwnStateDict
from unshard.live.model.owned_state import is_as_loaded
from unshard.live.model.reference import configs_of, has_added_tokens
from unshard.live.model.rng import rng_state
from unshard.live.model.stateful import is_stateful, state_of
from unshard.live.model.strides import unusual_orders
from unshard.live.transfer.memory import RankMemory
from unshard.messages import listed


@dataclass
class Contents:
    """What a rank is asked to describe."""

    inventory: Inventory
    optimizers: list[LiveOptimizer] = field(default_factory=list)
    extra: Mapping[Any, Any] = field(default_factory=dict)
    per_rank: Mapping[Any, Any] = field(default_factory=dict)
    rng: bool = False
    trainable_only: bool = False
    packs_arrays: bool = False  # long lists and arrays become tensors, which keeps them out of a manifest


class Description(NamedTuple):
    """One rank's share of a running job: a part for each of its stages, and what rank 0 needs to merge them."""

    parts: list[Catalog]
    stages: int  # of the whole pipeline
    traced: bool
    follows_rank_0: set[int]  # keys of buffers that DDP overwrites with rank 0's
    node: tuple[str, str]  # the hostname and torchrun's GROUP_RANK
    unused: Sequence[frozenset[str]]  # for each part, the parameters that no graph reads
    buffers: frozenset[str] = frozenset()
    is_replica: bool = False  # DDP keeps all of its parameters equal to every other rank's
    has_optimizer: bool | None = None  # None on a rank that has nothing to train
    configs: Documents | None = None  # rank 0's, which a reused plan must still have
    # For each optimizer that may give each parameter an owner, the states that this rank keeps, and its `unchanged`.
    owned: Sequence[tuple[frozenset[str], frozenset[str]]] = ()


def describe(contents: Contents, memory: RankMemory) -> Description:
    """Describes this rank's models, optimizers and other state, and adds their tensors to `memory`."""
    inventory, team = contents.inventory, memory.team

    def tensor(name: str, value: torch.Tensor | Local) -> Tensor:
        return memory.add_source(name, value if isinstance(value, Local) else inventory.local(name, value))

    def saved(label: str, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        values = {key: state_of(value) if is_stateful(value) else value for key, value in entries.items()}
        return state.describe(label, values, tensor, packs_arrays=contents.packs_arrays)

    members = [optimizer.members(inventory) for optimizer in contents.optimizers]
    parts = []
    for stage in inventory.stages:
        number = stage.stage.number
        label = f"rank {team.ranks[team.rank]}" + ("" if number is None else f" (stage {number})")
        info = Info(RUNNING_JOB, mesh=inventory.mesh, batches_in_flight=stage.stage.in_flight)
        part = Catalog(info, plain=True, origin=Origin(label, number), traits=Trait.RUNNING)
        wanted = _trained(stage, inventory) if contents.trainable_only else stage.tensors
        part.model = {name: tensor(name, stage.tensors[name]) for name in wanted}
        if not contents.trainable_only:
            part.model_values = {
                name: state.describe(name, entry.get(), tensor) for name, entry in stage.values.items()
            }
            if cut := [path for path, leaf in leaves(part.model_values, Tensor) if leaf.is_partial]:
                raise UnsupportedError(
                    f"{listed(cut, 3)} is sharded, and a module's extra state is taken whole from one rank. Make it a "
                    "buffer, or return its full_tensor()."
                )
        states = [_optimizer_state(*pair, stage, tensor) for pair in zip(contents.optimizers, members, strict=True)]
        part.optimizers = [
            saved_state for saved_state in states if saved_state.parameters or len(inventory.stages) == 1
        ]
        parts.append(part)

    extra = saved("extra", {**contents.extra, **companions_of(contents.optimizers, inventory)})
    # Of the other ranks' entries, only shards count.
    sharded = {key for key, value in extra.items() if is_sharded(value)}
    parts[0].extra = {key: value for key, value in extra.items() if team.rank == 0 or key in sharded}
    parts[0].per_rank = [saved("per_rank", contents.per_rank)]
    parts[0].rng = [saved("rng", rng_state(inventory.devices))] if contents.rng else []
    parts[0].devices = _devices_of(parts, memory)
    buffers = [tensor(name, local) for name, local in inventory if id(local.owner) in inventory.broadcast_buffers]
    trains = any(local.owner.requires_grad for _, local in inventory)
    return Description(
        parts,
        inventory.stages[0].stage.total,
        any(stage.stage.traced for stage in inventory.stages),
        {source.key for buffer in buffers for source in buffer.sources() if isinstance(source, Held)},
        (socket.gethostname(), os.environ.get("GROUP_RANK", "")),
        [stage.unread_parameters() for stage in inventory.stages],
        frozenset(name for name, local in inventory if not local.is_parameter),
        all(id(local.owner) in inventory.replicated for _, local in inventory if local.is_parameter),
        bool(contents.optimizers) if trains else None,
        None if team.rank else configs_of(inventory.model).source,
        [
            (frozenset(map(str, saved_state.state)), saved_state.unchanged)
            for saved_state in parts[0].optimizers
            if saved_state.kind
        ],
    )


def _trained(stage: StageContents, inventory: Inventory) -> list[str]:
    """Names the tensors that `trainable_only` saves, which include frozen embeddings with rows for added tokens."""
    tables = {name for name in stage.tensors if is_table(plain_name(name) or "")}
    names = {*stage.trained(), *(tables if tables and has_added_tokens(inventory.model) else ())}
    return [name for name in stage.tensors if name in names]


def _devices_of(parts: list[Catalog], memory: RankMemory) -> dict[str, str]:
    """Returns the device type of all state that is on an accelerator, by path.

    The weights are left out: they are wherever the model that loads them is.
    """
    if all(view.is_cpu for view in memory.views.values()):
        return {}
    states = (values for part in parts for optimizer in part.optimizers for values in optimizer.state.values())
    groups = (group for part in parts for optimizer in part.optimizers for group in optimizer.groups)
    rests = (rest["values"] for part in parts for optimizer in part.optimizers for rest in optimizer.rests)
    trees = [("extra", parts[0].extra), ("per_rank", parts[0].per_rank[0])]
    trees += [("model", part.model_values) for part in parts] + [
        ("optimizer", values) for values in (*states, *groups, *rests)
    ]
    return {
        path: memory.views[held.key].device.type
        for root, tree in trees
        for path, tensor in leaves(tree, Tensor, root)
        for held in tensor.sources()
        if isinstance(held, Held) and not memory.views[held.key].is_cpu
    }


def _optimizer_state(
    optimizer: LiveOptimizer, members: list[list[Local]], stage: StageContents, tensor: Callable[[str, Any], Tensor]
) -> OptimizerState:
    """Describes an optimizer's groups and state for the parameters of one stage, by their names."""
    names = {local: name for name, local in reversed(stage.tensors.items())}
    traced = stage.stage.traced
    result, real = OptimizerState({}, ordered=stage.stage.total == 1 and not traced), optimizer.optimizer
    may_have_owners = (
        not optimizer.is_sharded and not is_stock(real) and type(optimizer) in (LiveOptimizer, OwnStateDict)
    )

    def described(label: str, values: Any) -> Any:
        return state.describe(label, as_values(values, real), tensor)

    for number, group in enumerate(members):
        in_stage = [local for local in group if local in names]
        settings = described("param_groups", optimizer.settings(number))
        result.groups.append({**settings, "params": [names[local] for local in in_stage]})
        for local in in_stage:
            if values := optimizer.state_of(local):
                result.state[names[local]] = described(f"the state of {names[local]}", values)
                result.orders |= unusual_orders(names[local], optimizer.state.get(local.owner), local.owner)
    if may_have_owners and all(local.is_whole for group in members for local in group):
        result.kind = type(real).__qualname__
        result.unchanged = frozenset(name for local, name in names.items() if is_as_loaded(real, local.owner))
    if result.parameters and (rest := optimizer.rest()) and not (is_hollow(rest) and not optimizer.at):
        parameters = [[names.get(local, "") for local in group] for group in members]
        result.rests = [{"params": parameters, "at": optimizer.at, "values": described("the optimizer's state", rest)}]
    return result
