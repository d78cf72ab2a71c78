"""Files that a training script, Ray Train or Accelerate put in a folder: one, or one per rank or stage.

Files whose names differ only in their numbers are a family. One family holds the model; the others hold optimizers and
further state. A family's files are the parts that `edits.merge` joins.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from unshard.catalog import Catalog, Origin, Tensor
from unshard.catalog.names import natural_order
from unshard.catalog.values import leaves
from unshard.errors import DamageError, UnshardError
from unshard.formats.entries import find_step, holds_tensors, model_names
from unshard.formats.numbering import Numbering, missing_places, numbering
from unshard.formats.readers import dcp, sharded_safetensors
from unshard.formats.readers.single import INDEX_SUFFIX, Saved, read_file, read_index
from unshard.formats.request import Request
from unshard.notices import notice
from unshard.storage import Location
from unshard.wording import listed, numbered

STAGES = "one file per stage"
_MODEL_FILE = re.compile(r"(pytorch_|diffusion_pytorch_)?model(_fsdp)?|weights")
_NEWEST_FILE = re.compile(r"last|latest|final")


class Member(NamedTuple):
    """A file, an index or a DCP subfolder, with its name in the checkpoint."""

    name: str
    location: Location

    @property
    def numbering(self) -> Numbering:
        return numbering(self.name)


class Family(NamedTuple):
    members: list[Member]
    files: list[Saved]

    @property
    def label(self) -> str:
        return self.members[0].numbering.label

    @property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(model_names(saved.tree) for saved in self.files))


class NoModel(UnshardError):
    """The files hold neither a model nor an optimizer."""


def read_member(member: Member, request: Request) -> Saved:
    if member.location.is_folder():
        return dcp.read_saved(member.location, request)
    return read_index(member.location) if member.name.endswith(INDEX_SUFFIX) else read_file(member.location)


def read(members: Sequence[Member], where: object, request: Request, *, explicit: bool = False) -> list[Catalog]:
    """With `explicit`, the user named each member, so all that hold a model are parts of it."""
    families, problem = _families(members, request)
    holders = [family for family in families if family.names]
    holders = holders or [family for family in families if any(holds_tensors(saved.tree) for saved in family.files)]
    if len(members) == 1 and isinstance(families[0].files[0].tree, Tensor):
        holders = families
    others = [family for family in families if not any(family is holder for holder in holders)]
    key = request.key
    if explicit and len(holders) > 1:
        model = Family([m for f in holders for m in f.members], [saved for f in holders for saved in f.files])
    else:
        model, key = _choose(holders, where, key)
    for family in holders if explicit else [model] * bool(holders):
        _require_all(family, where, request)
    if model.files and sharded_safetensors.recognises(model.files):
        return sharded_safetensors.read(model.files, request)

    parts = [_part(member, saved, key) for member, saved in zip(*model, strict=True)]
    for family in sorted(others, key=lambda family: -len(family.files)):
        _attach(parts, family, where)
    if not any(part.model or part.model_values or part.optimizers or part.optimizer_problem for part in parts):
        raise problem or NoModel(f"{where} holds no tensors that could be a model. Give the checkpoint's own path.")
    parts[0].optimizer_problem = parts[0].optimizer_problem or problem
    return _described(parts, model, request)


def _families(members: Sequence[Member], request: Request) -> tuple[list[Family], UnshardError | None]:
    """A damaged optimizer file does not keep the model from coming out; it is the problem that is returned."""
    grouped: dict[str, list[Member]] = {}
    for member in members:
        alone = member.location.is_folder()  # Accelerate numbers its models and optimizers, not their parts
        grouped.setdefault(member.name if alone else member.numbering.family, []).append(member)
    families, problem = [], None
    for group in grouped.values():
        group.sort(key=lambda member: natural_order(member.name))
        try:
            files = [read_member(member, request) for member in group]
        except DamageError as error:
            if len(grouped) == 1 or "optim" not in group[0].name or "model" in group[0].name:
                raise
            problem = error
            continue
        families.append(Family(group, files))
    return families, problem


def _choose(holders: list[Family], where: object, key: str | None) -> tuple[Family, str | None]:
    """The family that is the model, and what is left of `key` for inside its files."""
    if len(holders) <= 1:
        return holders[0] if holders else Family([], []), key
    for family in holders:
        for name in (family.members[0].name, family.label):
            if key is not None and (key == name or key.startswith(name + ".")):
                return family, key[len(name) + 1 :] or None
    # An earlier conversion may have been written beside its source.
    likely = [family for family in holders if not all(saved.own for saved in family.files)] or holders
    alike = len({family.names for family in likely}) == 1
    if named := [f for f in likely if _MODEL_FILE.fullmatch(f.label) or (alike and _NEWEST_FILE.search(f.label))]:
        likely = named
    if {family.label for family in likely} == {"model", "pytorch_model"}:  # as from_pretrained does
        likely = [family for family in likely if "safetensors" in family.members[0].name]
    first_names = [family.members[0].name for family in holders]
    if len(likely) > 1:
        likely = [family for family in likely if not family.members[0].numbering.others and named] or likely
    if len(likely) != 1:
        raise UnshardError(
            f"{where} holds several models: {listed(first_names, 8)}. Give the path of one, or choose it with --key. "
            "If they are parts of one model, name them all as sources."
        )
    chosen = likely[0].members[0].name
    notice(f"The model is taken from {chosen!r}, not from {listed(name for name in first_names if name != chosen)}.")
    return likely[0], key


def _require_all(family: Family, where: object, request: Request) -> None:
    if not request.has_reference and (error := _missing(family, where)):
        request.refuse(error)


def _missing(family: Family, where: object) -> DamageError | None:
    jobs = [saved.job for saved in family.files]
    ranks = [job.rank for job in jobs if job.rank is not None]
    missing = set[int]().union(*(job.ranks for job in jobs)) - set(ranks) if len(ranks) == len(jobs) else None
    if missing and (len(jobs) > 1 or any(tensor.is_partial for _, tensor in leaves(family.files[0].tree, Tensor))):
        return DamageError(
            f"{where} lacks the shards of {numbered('rank', missing)}. Give the folder with the files of all ranks."
        )
    names = [member.numbering for member in family.members]
    if len({name.totals for name in names}) > 1:
        return DamageError(f"{where} mixes the files of jobs of different sizes. Keep only one job's in the folder.")
    if len(names) == 1 and not names[0].totals:
        return None
    if not names[0].places:  # the last number that varies must count the parts
        varying = [axis for axis in range(len(names[0].others)) if len({name.others[axis] for name in names}) > 1]
        names = [name._replace(places=tuple(("part", name.others[axis]) for axis in varying[-1:])) for name in names]
    return missing_places(names, where)


def _part(member: Member, saved: Saved, key: str | None) -> Catalog:
    stage = next((number for word, number in member.numbering.places if word in ("stage", "pp")), saved.job.stage)
    return replace(saved.catalog(key), origin=Origin(member.name, stage))


def _attach(parts: list[Catalog], family: Family, where: object) -> None:
    """Adds a family without a model to the parts, file by file."""
    catalogs = [saved.catalog(with_model=False) for saved in family.files]
    has_optimizer = any(catalog.optimizers or catalog.optimizer_problem for catalog in catalogs)
    if not has_optimizer and len(catalogs) > 1:
        parts += [Catalog(catalogs[0].info)] * (not parts)
        parts[0].per_rank = parts[0].per_rank or [{} for _ in catalogs]
        for state, saved in zip(parts[0].per_rank, family.files, strict=False):
            state[family.label] = saved.tree
        return
    problem = _missing(family, where)
    for index, (member, catalog) in enumerate(zip(family.members, catalogs, strict=True)):
        if index == len(parts):
            parts.append(Catalog(catalog.info, origin=Origin(member.name), plain=catalog.plain))
        part = parts[index]
        part.optimizers = [*part.optimizers, *catalog.optimizers]
        part.optimizer_problem = part.optimizer_problem or catalog.optimizer_problem or problem
        if catalog.extra:
            part.extra = {**part.extra, family.label: catalog.extra if has_optimizer else family.files[index].tree}


def _described(parts: list[Catalog], model: Family, request: Request) -> list[Catalog]:
    info = parts[0].info
    info = replace(info, step=find_step(parts[0].extra) if info.step is None else info.step)
    if len(model.files) > 1:
        job = model.files[0].job
        staged = len({frozenset(part.model) for part in parts[: len(model.files)]}) > 1
        world_size = max(len(model.files), max(job.ranks, default=0) + 1)
        info = replace(info, format=STAGES if staged else "one file per rank", world_size=world_size, mesh=job.mesh)
        if staged and not (request.has_reference or model.members[0].numbering.totals or _counts_ranks(model.files)):
            notice(
                f"Nothing in the files proves that {model.members[-1].name!r} is the last stage. --like checks that."
            )
    for part in parts:
        part.info = info
    return parts


def _counts_ranks(files: Iterable[Saved]) -> bool:
    return len({frozenset(saved.job.ranks) for saved in files} | {frozenset()}) == 2 and all(s.job.ranks for s in files)
