"""One catalog of a running job, on rank 0, whose pieces are the memory of the ranks.

Each rank describes what it has, and the descriptions are merged as the files of a checkpoint would be. Replicas are then
compared by fingerprint, and each is assigned to one of its holders, so that the work is spread and nothing moves twice.
"""

import os
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from unshard.api.source import read_reference
from unshard.catalog import Catalog, Held, Info, OptimizerState, Origin, Piece, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.operations import DRIFTED, Replicas
from unshard.catalog.values import leaves
from unshard.edits.arithmetic import with_dtype
from unshard.edits.naming import is_selected
from unshard.edits.options import Edits
from unshard.edits.pipeline import Reference, assembled, fitted
from unshard.errors import UnshardError
from unshard.formats.entries import find_step
from unshard.live import state
from unshard.live.holdings import Holdings
from unshard.live.inventory import Inventory, StageContents
from unshard.live.local import Local
from unshard.live.optimizers import LiveOptimizer
from unshard.notices import notice
from unshard.storage import Storage
from unshard.version import __version__
from unshard.wording import listed, numbered


IN_FLIGHT = (
    "At the save, the pipeline had drawn {} batches that it had not trained on. On resuming, set the loader back by that "
    "many (saved_with.batches_in_flight), or they are skipped."
)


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
        info = Info("running job", mesh=inventory.mesh, batches_in_flight=stage.stage.in_flight)
        part = Catalog(info, plain=True, origin=Origin(label, number))
        wanted = {n: t for n, t in stage.tensors.items() if t.owner.requires_grad or not contents.trainable_only}
        part.model = {name: tensor(name, local) for name, local in wanted.items()}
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


@dataclass
class Census:
    catalog: Catalog
    traced: bool


def take_census(
    holdings: Holdings,
    contents: Callable[[], Contents],
    edits: Callable[[], Edits],
    reference: Callable[[], Reference | None],
) -> Census | None:
    """Collective; None except on rank 0. The arguments are functions so that their errors reach all ranks."""
    team = holdings.team
    descriptions: list[Description] = []
    merged: list[Catalog] = []

    def merge(found: list[Description]) -> list[list[int]]:
        descriptions.extend(found)
        merged.append(_merged(found, edits(), reference()))
        keys: list[list[int]] = [[] for _ in found]
        for _, tensor in merged[0].tensors():
            for rank, key in _replicated(tensor):
                keys[rank].append(key)
        return keys

    def settle(fingerprints: list[dict[int, int]]) -> list[Census | None]:
        catalog = _Settler(fingerprints, descriptions).settle(merged[0])
        census = Census(with_dtype(catalog, edits().dtype, edits().keep_dtype), any(d.traced for d in descriptions))
        return [census, *[None] * (team.size - 1)]

    keys = team.exchange(lambda: describe(contents(), holdings), merge)
    return team.exchange(lambda: holdings.fingerprints(set(keys)), settle)


def _merged(descriptions: list[Description], edits: Edits, reference: Reference | None) -> Catalog:
    parts = [part for description in descriptions for part in description.parts]
    numbers = {part.origin.stage for part in parts}
    if None not in numbers and (missing := set(range(descriptions[0].stages)) - numbers):
        raise UnshardError(
            f"No rank passed {numbered('stage', missing)}. Pass the schedule, or a list of all its stages."
        )
    per_rank, rng = [s for part in parts for s in part.per_rank], [s for part in parts for s in part.rng]
    extra_first = parts[0].extra
    parts.sort(key=lambda part: part.origin.stage or 0)
    catalog = assembled(parts, edits, reference)
    if reference is not None:
        wanted = {name: tensor for name, tensor in reference.items() if is_selected(name, edits)}
        lenient = any(description.traced for description in descriptions)
        catalog = fitted(
            catalog, {name: t for name, t in wanted.items() if name in catalog.model} if lenient else wanted
        )
    if catalog.optimizer_problem:
        raise catalog.optimizer_problem
    if not catalog.model:
        raise UnshardError("The model has no tensors to take. With trainable_only=True, some must require gradients.")
    prover = Prover()
    for name, tensor in catalog.tensors():
        if tensor.is_partial:
            raise UnshardError(
                f"The ranks that called have only a part of {name!r}. Call it on all ranks that share it."
            )
        prover.prove(name, tensor)
    versions = {"unshard": __version__, "torch": str(torch.__version__)}
    nodes = len({description.node for description in descriptions})
    info = replace(
        parts[0].info, world_size=len(descriptions), step=find_step(extra_first), nodes=nodes, versions=versions
    )
    return replace(catalog, info=info, per_rank=per_rank, rng=rng, plain=True)


def _comparable(source: Any) -> list[Held] | None:
    """The copies of a `Replicas`, where each is one rank's memory."""
    if not isinstance(source, Replicas):
        return None
    held = [copy.pieces[0].source for copy in source.inputs if len(copy.pieces) == 1]
    return held if len(held) == len(source.inputs) and all(type(one) is Held for one in held) else None  # type: ignore[return-value]


def _replicated(tensor: Tensor) -> Iterable[Held]:
    for _, source in tensor.pieces:
        yield from _comparable(source) or ()


class _Settler:
    """Replaces replicas by one of their copies. Those that it cannot compare stay, and are compared as they are read."""

    def __init__(self, fingerprints: list[dict[int, int]], descriptions: list[Description]) -> None:
        self._fingerprints, self._descriptions = fingerprints, descriptions
        self._load = [0] * len(descriptions)
        self._drifted: list[str] = []

    def settle(self, catalog: Catalog) -> Catalog:
        for tensor in {tensor for _, tensor in catalog.tensors()}:
            for box, source in tensor.pieces:
                if isinstance(source, Held):
                    self._load[source.rank] += box.size * tensor.dtype.itemsize
        catalog = catalog.map_tensors(lambda t: Tensor(t.shape, t.dtype, [self._piece(p, t) for p in t.pieces]))
        if self._drifted:
            notice(DRIFTED.format(listed(self._drifted)))
        return catalog

    def _piece(self, piece: Piece, tensor: Tensor) -> Piece:
        copies, replicas = _comparable(piece.source), piece.source
        if not copies or not isinstance(replicas, Replicas):
            return piece
        prints = [self._fingerprints[rank][key] for rank, key in copies]
        if len(set(prints)) > 1:
            if not replicas.may_differ and not all(
                key in self._descriptions[rank].follows_rank_0 for rank, key in copies
            ):
                raise replicas.refusal(next(index for index, crc in enumerate(prints) if crc != prints[0]))
            self._drifted.append(replicas.name)
            copies = copies[:1]
        chosen = min(copies, key=lambda held: self._load[held.rank])
        self._load[chosen.rank] += piece.box.size * tensor.dtype.itemsize
        return Piece(piece.box, chosen)


def reference_from(like: Any, storage: Storage) -> Reference | None:
    """`like` is a checkpoint, a module, a state dict, or a function that builds a module."""
    if like is None:
        return None
    if isinstance(like, str | os.PathLike):
        return read_reference(storage.locate(like))[0]
    if isinstance(like, Mapping):
        return {
            name: Tensor(tuple(t.shape), dtype_named(t.dtype), []) for name, t in like.items() if torch.is_tensor(t)
        }
    if not isinstance(like, torch.nn.Module) and callable(like):
        with torch.random.fork_rng(devices=[]):
            like = like()
    return skeleton(dict(Inventory(like)))


def skeleton(tensors: Mapping[str, Local]) -> Reference:
    """Names, shapes and ties."""
    made = {local: Tensor(local.shape, local.dtype, []) for local in tensors.values()}
    return {name: made[local] for name, local in tensors.items()}
