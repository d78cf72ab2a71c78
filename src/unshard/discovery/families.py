"""Files whose names differ only in their numbers are a family. Which family is the model, and is it complete?"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from unshard.catalog.values import is_sharded
from unshard.containers.entries import model_names
from unshard.discovery.missing import MissingPart, missing_places
from unshard.errors import AmbiguityError, DamageError
from unshard.formats.base import Request, Saved
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.messages import listed, notice, numbered
from unshard.options import flag
from unshard.runs.names import Name, read_name
from unshard.runs.words import Meaning, any_of
from unshard.storage import Location

_MODEL_FILE = re.compile(r"(pytorch_|diffusion_pytorch_|adapter_)?model(_fsdp)?|weights")


class SeveralModels(AmbiguityError):
    """A folder holds several files or subfolders of which each is a model."""


def is_called_model(name: str) -> bool:
    return bool(_MODEL_FILE.fullmatch(read_name(name).label))


class Member(NamedTuple):
    """A file, an index or a DCP subfolder, with its name in the checkpoint."""

    name: str
    location: Location

    @property
    def reading(self) -> Name:
        return read_name(self.name)


class Family(NamedTuple):
    """Files whose names differ only in their numbers, with what each holds."""

    members: list[Member]
    files: list[Saved]

    @property
    def name(self) -> str:
        return self.members[0].name

    @property
    def label(self) -> str:
        return self.members[0].reading.label

    @property
    def words(self) -> set[str]:
        """The words and numbers in its name, without the extension."""
        return set(re.findall(r"[a-z]+|[0-9]+", self.name.partition(".")[0].lower()))

    @property
    def tensor_names(self) -> frozenset[str]:
        return frozenset().union(*(model_names(saved.tree) for saved in self.files))


def choose_model(candidates: Sequence[Family], where: object, key: str | None) -> tuple[Family, str | None]:
    """Returns the family that is the model, and what is left of `key` for inside its files."""
    if len(candidates) == 1:
        return candidates[0], key
    for names in ([family.name for family in candidates], [family.label for family in candidates]):
        named = [n for n, name in enumerate(names) if key is not None and f"{key}.".startswith(f"{name}.")]
        if key is not None and len(named) == 1:
            return candidates[named[0]], key[len(names[named[0]]) + 1 :] or None
    likely = _likely_models(candidates)
    if len(likely) != 1:
        choice = f", or choose it with {flag('key')}" if key is None else ""
        raise SeveralModels(
            f"{where} holds several models: {listed((family.name for family in candidates), 8)}. If they are parts of "
            f"one, name them all as sources. Otherwise give the path of one{choice}.",
            path=where,
        )
    others, taken = [family for family in candidates if family is not likely[0]], likely[0].tensor_names
    notice(f"The model is taken from {likely[0].name!r}, not from {listed((family.name for family in others), 20)}.")
    for family in others:
        if (held := family.tensor_names) and not held & taken and not all(saved.recorded for saved in family.files):
            notice(
                f"{family.name!r} has other tensors, such as {min(held)!r}. If they belong to the model, name all "
                "files of both as sources."
            )
    return likely[0], key


def refuse_base_without_adapter(base: object, adapter: object, request: Request) -> None:
    """Refuses weights that lie with an adapter, since they may be its untrained base or have it merged already."""
    if request.wants_model and not request.wants_base and not request.passed & {"merge_lora", "fill_from", "key"}:
        request.refuse(
            AmbiguityError(
                f"{base} has an adapter too, in {adapter}, which the result would lack. To merge it, convert the "
                f"adapter with {flag('merge_lora')} and {flag('fill_from', str(base))}. For the other weights alone, "
                "give their file.",
                path=base,
            )
        )


def _likely_models(candidates: Sequence[Family]) -> list[Family]:
    """Narrows several families down to those whose file names most suggest the model."""
    # An earlier conversion may have been written beside its source.
    likely = [family for family in candidates if not all(saved.recorded for saved in family.files)] or list(candidates)
    alike = len({family.tensor_names for family in likely}) == 1
    named = [
        f for f in likely if _MODEL_FILE.fullmatch(f.label) or (alike and re.search(any_of(Meaning.LAST), f.label))
    ]
    # from_pretrained takes a variant, such as `model.fp16.safetensors`, only when it is asked to.
    named = [family for family in named if family.name.removesuffix(INDEX_SUFFIX).count(".") == 1] or named
    if {family.label for family in named} == {"model", "pytorch_model"}:  # as from_pretrained does
        named = [family for family in named if "safetensors" in family.name]
    # Under FSDP the Trainer saves the weights twice. It resumes from this file; the other may hold flat slices.
    named = [family for family in named if family.label == "pytorch_model_fsdp"] or named
    # Accelerate calls a second model `model_1`.
    return [family for family in named if not family.members[0].reading.others] or named or likely


def missing_part(family: Family, where: object, request: Request | None = None) -> DamageError | None:
    """Returns an error if a family lacks a file, or else None. It asks the files' contents first, then their names."""
    jobs = [saved.job for saved in family.files]
    if all(job.rank is not None for job in jobs) and (len(jobs) > 1 or is_sharded(family.files[0].tree)):
        present = {job.rank for job in jobs}
        if missing := {rank for job in jobs for rank in job.ranks if rank not in present}:
            return MissingPart(
                f"{where} lacks the shards of {numbered('rank', missing)}. Give the folder with the files of all "
                "ranks.",
                path=where,
                ranks=missing,
            )
    names = [member.reading for member in family.members]
    if len({name.totals for name in names}) > 1:
        return DamageError(
            f"{where} mixes the files of jobs of different sizes. Keep only one job's in the folder.", path=where
        )
    if len(names) == 1 and not names[0].totals:
        return None
    return missing_places(names if names[0].places else _placed_by_what_varies(names), where, request)


def _placed_by_what_varies(names: list[Name]) -> list[Name]:
    """Returns the names with a place each: the last of their unlabelled numbers that differs among them."""
    varying = [axis for axis in range(len(names[0].others)) if len({name.others[axis] for name in names}) > 1]
    return [name._replace(places=tuple(("part", name.others[axis]) for axis in varying[-1:])) for name in names]
