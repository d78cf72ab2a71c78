"""Matching a checkpoint to the whole running model, by names and shapes, before anything changes.

Every rank gets an outline of all stages, and so comes to the same verdict without hearing from the others again.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from unshard.api.source import Source
from unshard.catalog import Catalog, Reference, Shape, Tensor
from unshard.catalog.collector import collector_paused
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.names import matches
from unshard.catalog.operations.arithmetic import with_dtype
from unshard.edits.align import best_prefix, spellings
from unshard.edits.fill import with_ties_of
from unshard.edits.naming import is_selected
from unshard.edits.steps import assembled, require_shapes
from unshard.errors import UnshardError
from unshard.live.model.inventory import StageContents
from unshard.messages import counted, listed
from unshard.notices import notice


class Outline(NamedTuple):
    """One stage's names. Ranks that hold shards or replicas of it have equal outlines."""

    stage: int | None
    tensors: tuple[tuple[str, Shape, str], ...]  # with its first name, which differs for a tie
    frozen: frozenset[str]
    buffers: frozenset[str]
    others: frozenset[str]  # extra state, and buffers that are not persistent
    traced: bool

    @staticmethod
    def of(contents: StageContents) -> "Outline":
        first = {local: name for name, local in reversed(contents.tensors.items())}
        return Outline(
            contents.stage.number,
            tuple((name, local.shape, first[local]) for name, local in contents.tensors.items()),
            frozenset(name for name, local in contents.tensors.items() if not local.owner.requires_grad),
            frozenset(name for name, local in contents.tensors.items() if not local.is_parameter),
            frozenset((*contents.values, *contents.transient)),
            contents.stage.traced,
        )


@dataclass
class Match:
    catalog: Catalog
    names: dict[Outline, dict[str, str]]  # for each stage: from its names to the checkpoint's, for what is loaded
    missing: list[str]
    unexpected: list[str]


@collector_paused()
def match(source: Source, parts: list[Catalog], outlines: list[Outline], strict: bool, trainable_only: bool) -> Match:
    edits = source.edits
    # Stages that count their layers from zero cannot serve as the reference; the checkpoint is theirs instead.
    reference = source.reference or (None if _collide(outlines) else _union(outlines))
    catalog = with_dtype(
        assembled(parts, edits, reference, prefixes=bool(source.reference)), edits.dtype, edits.keep_dtype
    )
    names: dict[Outline, dict[str, str]] = {}
    missing: dict[str, None] = {}
    traced = any(outline.traced for outline in outlines)
    spelled = stage_spellings(outlines, catalog.model)
    for outline, spelling in zip(outlines, spelled, strict=True):
        tied = {first: Tensor(shape, DTYPES["uint8"], []) for _, shape, first in outline.tensors}
        wanted = {
            spelling[name]: tied[first]
            for name, _, first in outline.tensors
            if is_selected(spelling[name], edits) and not (trainable_only and name in outline.frozen)
        }
        catalog = with_ties_of(catalog, wanted)
        require_shapes(catalog, wanted, "the model")
        names[outline] = {own: name for own, name in spelling.items() if name in wanted and name in catalog.model}
        # The tracer makes every buffer persistent.
        optional = {spelling[name] for name in outline.buffers} if outline.traced else set()
        missing |= {name: None for name in wanted if name not in catalog.model and name not in optional}

    known = {name for spelling in spelled for name in spelling.values()}.union(*(o.others for o in outlines))
    unexpected = [name for name in catalog.model if name not in known and not matches(name, edits.exclude)]
    if not any(names.values()) or (strict and (missing or (unexpected and not traced))):
        frozen = {own[name] for outline, own in zip(outlines, spelled, strict=True) for name in outline.frozen}
        if missing and not unexpected and frozen.issuperset(missing) and any(names.values()):
            raise UnshardError(
                f"The checkpoint lacks {counted(len(missing), 'tensor')} that the model does not train: "
                f"{listed(missing)}. If it was saved with trainable_only=True, pass that here too; or strict=False."
            )
        raise _mismatch(list(missing), unexpected, any(names.values()))
    if missing:
        notice(f"Not in the checkpoint, and left as they were: {listed(missing)}.")
    if unexpected:
        notice(f"Not loaded, since the model lacks them: {listed(unexpected)}.")
    return Match(catalog, names, list(missing), unexpected)


def stage_spellings(outlines: list[Outline], plain: Collection[str]) -> list[dict[str, str]]:
    """For each stage: from its names to the plain model's, which differ where stages count their layers from zero."""
    names = [[name for name, *_ in outline.tensors] for outline in outlines]
    if not _collide(outlines):
        return [{name: name for name in own} for own in names]
    return spellings([(None, own) for own in names], plain, prefixes=False)


def _collide(outlines: list[Outline]) -> bool:
    return len(_union(outlines)) < sum(len(outline.tensors) for outline in outlines)


def _union(outlines: list[Outline]) -> Reference:
    return {name: Tensor(shape, DTYPES["uint8"], []) for outline in outlines for name, shape, _ in outline.tensors}


def _mismatch(missing: list[str], unexpected: list[str], some_match: bool) -> UnshardError:
    lines = ["The checkpoint does not fit the model." if some_match else "No name of the checkpoint is in the model."]
    lines += [f"The checkpoint lacks {counted(len(missing), 'tensor')}: {listed(missing)}."] * bool(missing)
    lines += [f"The model lacks {counted(len(unexpected), 'tensor')}: {listed(unexpected)}."] * bool(unexpected)
    try:
        strip, add = best_prefix(unexpected, missing)
    except UnshardError:
        strip = add = ""
    if strip or add:
        lines.append(f"They differ by a prefix: pass rename={{r'^{re.escape(strip)}': {add!r}}}.")
    else:
        lines.append(f"Match the names with rename= or like={', or pass strict=False' * some_match}.")
    return UnshardError(" ".join(lines))
