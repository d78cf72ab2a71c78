"""One catalog of a running job, on rank 0, whose pieces are the memory of the ranks.

Each rank describes what it has, and the descriptions are merged as the files of a checkpoint would be.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from unshard.catalog import Catalog, Held, Trait
from unshard.catalog.collector import collector_paused
from unshard.catalog.coverage import Prover
from unshard.catalog.held import HeldCopies
from unshard.catalog.operations.replicas import Gap, Replicas
from unshard.discovery.steps import find_step
from unshard.edits.apply import Joined, as_result, join_parts
from unshard.edits.joining.replicas import ReplicaChooser, keys_to_compare
from unshard.edits.joining.ties import without_copy
from unshard.edits.settings import Edits, Purpose
from unshard.errors import DamageError, RankError, UnshardError, UsageError
from unshard.live.job.description import Description
from unshard.live.job.packing import Packed, pack, unpack
from unshard.live.model.inventory import require_all_stages
from unshard.live.transfer.compare import refuse_copies
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices, held_notices, listed, notice, numbered
from unshard.options import Choice, Options, flag
from unshard.version import __version__

IN_FLIGHT = (
    "At the save, the pipeline had drawn {} batches that it had not trained on. On resuming, set the loader back by "
    "that many (saved_with.batches_in_flight), or they are skipped."
)
_NOT_IN_PLAN = {"group", "timeout", "alone", "overwrite", "sync", "storage_options", "memory"}
_PLAIN = {
    "to",
    "max_shard_size",
    "include",
    "exclude",
    "keep_names",
    "dtype",
    "keep_dtype",
    "replicas",
    "merge_lora",
    "recipe",
    "quantize",
}


class JobCatalog(NamedTuple):
    """The catalog of a running job, with the edits that made it and the replicas that were found equal."""

    catalog: Catalog
    edits: Edits  # as they were applied
    equal_copies: Sequence[HeldCopies]  # where the catalog names only the first


def plain_settings(options: Options) -> dict[str, Any] | None:
    """Returns the options that shape a plan, or None if one refers to what may have changed, as `like` does."""
    is_own_recipe = callable(options.recipe) or str(options.recipe).endswith(".py")
    if is_own_recipe or options.given.keys() - _NOT_IN_PLAN - _PLAIN:
        return None
    return {name: getattr(options, name) for name in sorted(_PLAIN)}


class _Merged(NamedTuple):
    edits: Edits
    descriptions: list[Description]
    catalog: Catalog
    compared: list[list[int]]  # for each rank, the keys of its memory that others have copies of


@dataclass
class Memo:
    """Rank 0's last merge. It is reused while the ranks describe the same and `settings` are the same, and not None."""

    settings: object = None
    made_from: object = None
    merged: _Merged | None = None


@collector_paused()
def catalog_of_job(
    memory: RankMemory,
    describe: Callable[[], Description],
    edits: Callable[[], Edits],
    *,
    spread: bool,
    memo: Memo | None = None,
) -> JobCatalog | None:
    """Merges all ranks' descriptions into one catalog, which it returns on rank 0. The others get None.

    All ranks call it. The arguments are functions, so that all ranks hear their errors. Of equal replicas the first is
    kept, or to `spread` the writing, that of the rank with the least to write.
    """
    team, merger = memory.team, Merger(edits, memory.team.ranks, memo)
    keys = team.exchange(lambda: pack(describe()) if team.size > 1 else Packed(describe()), merger.merge)

    def choose_replicas(checksums: list[dict[int, int]]) -> list[tuple[JobCatalog | None, bool]]:
        job = merger.choose_replicas(checksums, spread=spread)
        return [(None if rank else job, merger.refused is not None) for rank in range(team.size)]

    job, is_refused = memory.compare(lambda: memory.checksums(keys), choose_replicas)
    if is_refused:
        memory.run(lambda: refuse_copies(merger.refused, memory.reader()) if merger.refused else None)
    return job


class Merger:
    """Rank 0's side of `catalog_of_job`."""

    def __init__(self, make_edits: Callable[[], Edits], ranks: Sequence[int] = (), memo: Memo | None = None) -> None:
        self._make_edits, self._ranks, self._memo = make_edits, ranks, memo or Memo()
        self._drifted: dict[str, dict[str, None]] = {}  # for each warning, its names
        self.refused: Replicas | None = None  # the first copies that differ and must not

    def merge(self, everyone: list[Packed]) -> list[list[int]]:
        """Merges the descriptions, and returns for each rank the keys of its memory that others have copies of."""
        self._require_all_optimizers([packed.description.has_optimizer for packed in everyone])
        memo = self._memo
        made_from = memo.settings and (memo.settings, pickle.dumps(everyone))
        if not (memo.merged and made_from and made_from == memo.made_from):
            memo.merged, memo.made_from = _merge(everyone, self._make_edits()), made_from
        self._edits, self._descriptions, self._catalog, compared = memo.merged
        return compared

    def _require_all_optimizers(self, given: list[bool | None]) -> None:
        if any(given) and False in given:
            ranks = [self._ranks[place] for place, has in enumerate(given) if has is False]
            raise RankError(
                f"Other ranks passed an optimizer, and {numbered('rank', ranks)} none. Pass it on every rank that "
                "trains.",
                ranks=ranks,
            )

    def choose_replicas(self, checksums: list[dict[int, int]], *, spread: bool = True) -> JobCatalog:
        """Chooses among replicas by the ranks' checksums, and returns the final catalog."""
        catalog, chooser = self._catalog, ReplicaChooser(checksums, self._when_different, spread=spread)
        if any(checksums):
            for tensor in {tensor for _, tensor in catalog.tensors()}:
                chooser.count_load(tensor)
            catalog = catalog.map_tensors(chooser.choose)
        for warning, names in self._drifted.items():
            notice(warning.format(listed(names)))
        return JobCatalog(catalog, self._edits, chooser.equal_copies)

    def _when_different(self, replicas: Replicas, copies: list[Held], different: list[int]) -> Choice:
        """Takes the first of replicas that differ, and notes a warning or else the refusal to raise later."""
        holders = [self._descriptions[held.rank] for held in copies]
        if replicas.may_differ or all(
            held.key in holder.follows_rank_0 for held, holder in zip(copies, holders, strict=True)
        ):
            self._drifted.setdefault(replicas.warning, {})[replicas.name] = None
        elif self.refused is None:
            same_layers = all(holder.parts[0].origin.stage == holders[0].parts[0].origin.stage for holder in holders)
            if same_layers and all(replicas.name in holder.buffers for holder in holders):
                replicas = replace(replicas, make_error=_buffers_differ)
            elif len({held.rank for held in copies}) == len(copies) and all(holder.is_replica for holder in holders):
                replicas = replace(replicas, make_error=_ddp_replicas_differ)
            self.refused = replicas
        return "first"


def _buffers_differ(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return DamageError(
        f"The copies of {name!r} in {first} and {other} differ {gap}. It is a buffer, which no optimizer keeps equal. "
        f"If each rank keeps its own, choose with {flag('replicas', f'{name}=first')} (or last, or mean)."
    )


def _ddp_replicas_differ(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return DamageError(
        f"The copies of {name!r} in {first} and {other} differ {gap}. DDP should keep them equal, so look for a step "
        "that some ranks skip, a call of model.module that bypasses DDP, or a change made on only one rank. To take "
        f"the lowest rank's model as it is, pass {flag('replicas', '*=first')}."
    )


def _mention_tracing(descriptions: list[Description], edits: Edits) -> None:
    may_not_fit = any(rank.traced and (rank.buffers or any(rank.unused)) for rank in descriptions)
    if may_not_fit and edits.reference is None and edits.purpose in (Purpose.PLAIN, Purpose.HF):
        notice(
            "The tracer keeps buffers that are not persistent, and drops unused names and all ties, so the result may "
            f"not fit the plain model. Pass {flag('like')} with that model to get exactly its names."
        )


def _merge(everyone: list[Packed], edits: Edits) -> _Merged:
    """Unpacks and joins the ranks' descriptions, and finds the memory whose replicas must be compared."""

    def with_model(descriptions: list[Description]) -> list[Description]:
        return [description for description in descriptions if description.parts]

    descriptions = unpack(everyone, pooling=True)
    _mention_tracing(descriptions, edits)
    if (joined := _join_if_whole(with_model(descriptions), edits)) is None:
        # Ranks that look alike may hold other layers or hand-split shards, which only their own parts can show.
        descriptions = unpack(everyone, pooling=False)
        joined = _join(with_model(descriptions), edits)
    catalog = _finish(joined, with_model(descriptions))
    compared = keys_to_compare((tensor for _, tensor in catalog.tensors()), len(descriptions))
    return _Merged(edits, descriptions, catalog, compared)


def _join_if_whole(descriptions: list[Description], edits: Edits) -> Joined | None:
    """Joins the descriptions. Returns None if that of several ranks fails to give all that a reference has."""
    if edits.reference is None or len(descriptions) == 1:
        return _join(descriptions, edits)
    with suppress(UnshardError):
        with held_notices() as notices:
            joined = _join(descriptions, edits)
        model, reference = joined.catalog.model, joined.edits.reference or edits.reference
        wanted = (name for name in reference if edits.selects(name) and name not in reference.ties)
        if all(name in model and model[name].shape == reference.shapes[name] for name in wanted):
            emit_notices(notices)
            return joined
    return None


def _join(descriptions: list[Description], edits: Edits) -> Joined:
    """Joins the parts of all ranks, in the order of their stages."""
    parts = _without_stale_copies(descriptions)
    require_all_stages({part.origin.stage for part in parts}, descriptions[0].stages)
    parts.sort(key=lambda part: part.origin.stage or 0)
    if any(description.traced for description in descriptions):
        buffers = frozenset().union(*(description.buffers for description in descriptions))
        parts = [
            replace(part, traits=part.traits | Trait.TRACED, buffers=buffers & part.model.keys()) for part in parts
        ]
    return join_parts(parts, edits)


def _finish(joined: Joined, descriptions: list[Description]) -> Catalog:
    """Applies the last edits, proves the result, and adds what each rank has for itself."""
    parts = [part for description in descriptions for part in description.parts]
    per_rank, rng = [s for part in parts for s in part.per_rank], [s for part in parts for s in part.rng]
    catalog = as_result(joined)
    if catalog.optimizer_problem:
        raise catalog.optimizer_problem
    if not catalog.model:
        raise UsageError("The model has no tensors to take. With trainable_only=True, some must require gradients.")
    prover = Prover()
    for name, tensor in catalog.tensors():
        if tensor.is_partial:
            raise UsageError(f"The ranks that called have only a part of {name!r}. Call it on all ranks that share it.")
        prover.prove(name, tensor)
    versions = {"unshard": __version__, "torch": str(torch.__version__)}
    nodes = len({description.node for description in descriptions})
    first_stage = min(parts, key=lambda part: part.origin.stage or 0)
    step = find_step(parts[0].extra)
    info = replace(first_stage.info, world_size=len(descriptions), step=step, nodes=nodes, versions=versions)
    devices = {path: kind for description in descriptions for path, kind in description.parts[0].devices.items()}
    _note_holders(catalog, descriptions)
    return replace(catalog, info=info, per_rank=per_rank, rng=rng, devices=devices, plain=True)


def _note_holders(catalog: Catalog, descriptions: list[Description]) -> None:
    """Records which ranks keep each optimizer state, where only some of the replicas do."""
    if len({(len(description.owned), description.parts[0].origin.stage) for description in descriptions}) > 1:
        return
    for number, optimizer in enumerate(state for state in catalog.optimizers if state.kind):
        owned = [description.owned[number] for description in descriptions]
        for name in map(str, optimizer.state) if len(set(owned)) > 1 else ():
            ranks = [rank for rank, (kept, _) in enumerate(owned) if name in kept]
            ranks = [rank for rank in ranks if name not in owned[rank][1]] or ranks
            optimizer.holders |= {name: ranks} if 0 < len(ranks) < len(owned) else {}


def _without_stale_copies(descriptions: list[Description]) -> list[Catalog]:
    """Returns all parts, without the unused copies of weights that another stage trains.

    The tracer leaves a stage an untrained copy of a tied weight, under the name that another stage trains it by.
    """
    held = [pair for description in descriptions for pair in zip(description.parts, description.unused, strict=True)]
    parts = []
    for part, unused in held:
        for name in sorted(unused & part.model.keys()):
            if any(name in other_part.model and name not in idle for other_part, idle in held):
                part = without_copy(part, name)
        parts.append(part)
    return parts
