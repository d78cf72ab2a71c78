"""Files that a training script, Ray Train or Accelerate put in a folder: one, or one per rank or stage.

One family of files holds the model; the others hold optimizers and further state. A family's files are the parts that
`edits.joining.merge` joins.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from unshard.catalog import Catalog, Origin, Tensor
from unshard.catalog.names import natural_order
from unshard.containers.entries import has_weights, holds_tensors
from unshard.discovery.families import Family, Member, choose_model, missing_part, refuse_base_without_adapter
from unshard.errors import UnshardError, UnsupportedError, UsageError
from unshard.formats import sharded_safetensors
from unshard.formats.base import Request, Saved
from unshard.formats.colossalai.fused_moments import interleaving
from unshard.formats.dcp import reader as dcp
from unshard.formats.files import read_file
from unshard.formats.hf.reader import INDEX_SUFFIX, read_index
from unshard.info import Info
from unshard.messages import listed, notice

_TRAINING_STATE = re.compile(r"optim|schedul|(?<![a-z])(scaler|sampler|rng)|random_state|extra_state|training_args")
_MOMENTS = ("exp_avg", "momentum_buffer")  # state with one value for each element of its parameter


class NoModel(UsageError):
    """The files hold neither a model nor an optimizer."""


def is_training_state(name: str) -> bool:
    """Says whether a file's name is that of an optimizer's, a scheduler's or other training state."""
    return "model" not in name and bool(_TRAINING_STATE.search(name))


def read_member(member: Member, request: Request) -> Saved:
    if member.location.is_folder():
        return dcp.read_saved(member.location, request)
    return read_index(member.location) if member.name.endswith(INDEX_SUFFIX) else read_file(member.location)


def read(members: Sequence[Member], where: object, request: Request, *, explicit: bool = False) -> list[Catalog]:
    """Reads loose files into the parts of one checkpoint. `where` names them in messages.

    With `explicit`, the user named each member, so all that hold a model are parts of it.
    """
    families, problem = _families(members, request)
    candidates = _candidates(families)
    chosen, key = candidates, request.key
    if candidates and not explicit:
        family, key = choose_model(candidates, where, key)
        chosen = [family]
        if adapter := next(
            (rival for rival in candidates if rival is not family and rival.label == "adapter_model"), None
        ):
            refuse_base_without_adapter(where, adapter.members[0].location, request)
    for family in chosen:
        if not request.has_reference and (error := missing_part(family, where, request)):
            request.refuse(error)
    model = Family([m for family in chosen for m in family.members], [s for family in chosen for s in family.files])
    if chosen and sharded_safetensors.recognises(model.files):
        return sharded_safetensors.read(model.files, request)

    parts = [_part(member, saved, key) for member, saved in zip(*model, strict=True)]
    if parts and len(chosen) < len(candidates):
        parts[0].passed_over = {family.name: family.tensor_names for family in candidates if family is not chosen[0]}
    for family in _companions(families, candidates, chosen):
        _attach(parts, family, where)
    if not any(part.model or part.model_values or part.optimizers or part.optimizer_problem for part in parts):
        raise problem or NoModel(
            f"{where} holds no tensors that could be a model. Give the checkpoint's own path.", path=where
        )
    for optimizer in parts[0].optimizers if len(parts) == 1 and not parts[0].plain else ():
        problem = problem or interleaving(optimizer, parts[0].model, where)
    parts[0].optimizer_problem = parts[0].optimizer_problem or problem or _flat_state(parts, where)
    info = _info(parts, model, request)
    return [replace(part, info=info) for part in parts]


def _flat_state(parts: list[Catalog], where: object) -> UnshardError | None:
    """Returns an error if the optimizer state is over FSDP1's flat parameters, or else None.

    Under FSDP1, an optimizer's own state dict has one rank's slices, which nothing marks as such.
    """
    optimizers = [optimizer for part in parts for optimizer in part.optimizers if optimizer.by_position]
    if len(parts) < 2 or not optimizers:
        return None
    weights = {tensor.shape for part in parts for tensor in part.model.values()}
    moments = [values.get(kind) for holder in optimizers for values in holder.state.values() for kind in _MOMENTS]
    shapes = {moment.shape for moment in moments if isinstance(moment, Tensor)}
    if any(len(shape) > 1 for shape in weights) and shapes - weights and all(len(shape) == 1 for shape in shapes):
        return UnsupportedError(
            f"In {where} it is over each rank's slices of FSDP's flat parameters, and the files do not say which "
            "weights those hold. Resume in the job that wrote it, and save with unshard.save.",
            path=where,
        )
    return None


def _families(members: Sequence[Member], request: Request) -> tuple[list[Family], UnshardError | None]:
    """Groups the members into families and reads them. Returns those, and the error of any unreadable training state.

    That error does not keep the model from coming out.
    """
    grouped: dict[str, list[Member]] = {}
    for member in members:
        # Accelerate numbers the folders of its models and optimizers, not of their parts.
        alone = member.location.is_folder() or member.reading.is_variant
        grouped.setdefault(member.name if alone else member.reading.family, []).append(member)
    families, problem = [], None
    for group in grouped.values():
        group.sort(key=lambda member: natural_order(member.name))
        try:
            families.append(Family(group, [read_member(member, request) for member in group]))
        except UnshardError as error:
            if not is_training_state(group[0].location.name):
                raise
            problem = error
    return families, problem


def _candidates(families: list[Family]) -> list[Family]:
    """Returns the families that may be the model: those with names like a model's, or else those with any tensors."""
    if len(families) == 1 and isinstance(families[0].files[0].tree, Tensor):
        return families
    named = [family for family in families if family.tensor_names]
    if any(has_weights(saved.tree) for family in named for saved in family.files):
        return named
    holders = [family for family in families if any(holds_tensors(saved.tree) for saved in family.files)]
    return [f for f in holders if not named or f.tensor_names or any(has_weights(saved.tree) for saved in f.files)]


def _companions(families: list[Family], candidates: list[Family], chosen: list[Family]) -> list[Family]:
    """Returns the families without a model, largest first.

    `optim_best.pt` belongs to `model_best.pt`, and to no other.
    """
    foreign = {word for family in candidates for word in family.words} - {w for family in chosen for w in family.words}
    taken = {family.name for family in candidates}
    others = [family for family in families if family.name not in taken and not family.words & foreign]
    if left := [family.name for family in families if family.name not in taken and family.words & foreign]:
        notice(f"Not read, since by their names they go with another model: {listed(left)}.")
    return sorted(others, key=lambda family: -len(family.files))


def _part(member: Member, saved: Saved, key: str | None) -> Catalog:
    stage = member.reading.stage
    return replace(saved.catalog(key), origin=Origin(member.name, saved.job.stage if stage is None else stage))


def _attach(parts: list[Catalog], family: Family, where: object) -> None:
    """Adds a family without a model to the parts, file by file."""
    catalogs = [saved.catalog(with_model=False) for saved in family.files]
    has_optimizer = any(catalog.optimizers or catalog.optimizer_problem for catalog in catalogs)
    if not has_optimizer and len(catalogs) > 1:
        if parts:
            _attach_per_rank(parts[0], family)
        return
    problem = missing_part(family, where)
    for index, (member, saved, catalog) in enumerate(zip(*family, catalogs, strict=True)):
        if index == len(parts):
            parts.append(Catalog(catalog.info, origin=Origin(member.name), plain=catalog.plain))
        part = parts[index]
        part.optimizers = [*part.optimizers, *catalog.optimizers]
        part.optimizer_problem = part.optimizer_problem or catalog.optimizer_problem or problem
        if catalog.extra:
            part.extra = {**part.extra, family.label: catalog.extra if has_optimizer else saved.tree}


def _attach_per_rank(part: Catalog, family: Family) -> None:
    """Adds each file of a family to the part, as the `per_rank` state of one rank."""
    part.per_rank = [*part.per_rank, *({} for _ in family.files[len(part.per_rank) :])]
    for state, saved in zip(part.per_rank, family.files, strict=False):
        state[family.label] = saved.tree


def _info(parts: list[Catalog], model: Family, request: Request) -> Info:
    """Returns how the files were saved, and gives a notice where a missing last stage would go unnoticed."""
    info = parts[0].info
    if len(model.files) <= 1:
        return info
    job = model.files[0].job
    staged = len({frozenset(part.model) for part in parts[: len(model.files)]}) > 1
    counted = model.members[0].reading.totals or (job.ranks and all(s.job.ranks == job.ranks for s in model.files))
    if staged and not counted and not request.has_reference:
        advice = request.advise("like", "{} checks that.")
        notice(f"Nothing in the files proves that {model.members[-1].name!r} is the last stage.{advice}")
    world_size = max(len(model.files), max(job.ranks, default=0) + 1)
    name = "one file per stage" if staged else "one file per rank"
    return replace(info, format=name, world_size=world_size, mesh=job.mesh)
