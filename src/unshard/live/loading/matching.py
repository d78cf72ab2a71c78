"""Matching a checkpoint to the whole running model, by names and shapes, before anything changes.

Every rank gets an outline of all stages, and so comes to the same verdict without hearing from the others again.
"""

import re

from unshard.api.source import Source
from unshard.catalog.collector import collector_paused
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.fit import Fit, Outline, fit, whole_model
from unshard.edits.names.align import best_prefix
from unshard.edits.settings import Purpose
from unshard.edits.several import require_one_model
from unshard.errors import AmbiguityError
from unshard.live.loading.tolerated import tolerated_names
from unshard.live.model.inventory import Inventory
from unshard.live.ranks.team import Team
from unshard.messages import counted, listed, notice
from unshard.options import flag


def outlines_of_job(team: Team, inventory: Inventory) -> tuple[list[Outline], list[int]]:
    """Returns the outlines of all stages in order, and the indices of this rank's. All ranks call it."""

    def distinct(by_rank: list[list[Outline]]) -> list[Outline]:
        unique: list[Outline] = []
        for outline in (outline for outlines in by_rank for outline in outlines):
            if outline not in unique:
                unique.append(outline)
        return sorted(unique, key=lambda outline: outline.stage or 0)

    own_outlines = [
        contents.outline()._replace(has_global_names=inventory.has_global_names) for contents in inventory.stages
    ]
    outlines = team.reduce(lambda: own_outlines, distinct)
    return outlines, list(map(outlines.index, own_outlines))


@collector_paused()
def match(
    source: Source, checkpoint: FoundCheckpoint, outlines: list[Outline], *, strict: bool, trainable_only: bool
) -> Fit:
    """Fits a checkpoint to the stages' outlines, and refuses it if the shapes or, with `strict`, the names differ."""
    # Stages that count their layers from zero cannot serve as the reference; the checkpoint is theirs instead.
    like = source.edits.reference
    require_one_model(checkpoint.parts[0], source.edits.options.key)
    source = source.with_edits(reference=like or whole_model(outlines), purpose=Purpose.JOB)
    result = fit(source.plain(checkpoint), outlines, source.edits, trainable_only=trainable_only)
    result.require_shapes("the model", source.edits)
    missing, unexpected, traced = result.missing, result.unexpected, any(outline.traced for outline in outlines)
    # The tracer drops what is unused, but not from the plain model.
    surplus = [name for name in unexpected if not traced or (like is not None and name not in like)]
    tolerated = tolerated_names(result, outlines, checkpoint, source.edits) if missing or surplus else set()
    if not any(result.names) or (strict and not tolerated.issuperset((*missing, *surplus))):
        is_staged = any(outline.stage is not None for outline in outlines)
        raise result.error(_describe_mismatch(result, may_be_tied=is_staged and like is None))
    if missing:
        notice(f"Not in the checkpoint, and left as they were: {listed(missing)}.")
    if unexpected:
        notice(f"Not loaded, since the model lacks them: {listed(unexpected)}.")
    return result


def _describe_mismatch(result: Fit, *, may_be_tied: bool) -> str:
    """Returns the message for names that do not match, with the likely remedy.

    `strict=False` is never advised: it leaves layers random, or drops trained ones.
    """
    missing, unexpected, some_match = result.missing, result.unexpected, any(result.names)
    if some_match and not unexpected and result.frozen == set(missing):
        return (
            f"The checkpoint lacks {counted(len(missing), 'tensor')} that the model does not train: "
            f"{listed(missing)}. If it was saved with trainable_only=True, load the model that training started from, "
            "and then this one with trainable_only=True."
        )
    lines = ["The checkpoint does not fit the model." if some_match else "No name of the checkpoint is in the model."]
    if missing:
        lines.append(f"The checkpoint lacks {counted(len(missing), 'tensor')}: {listed(missing)}.")
    if unexpected:
        lines.append(f"The model lacks {counted(len(unexpected), 'tensor')}: {listed(unexpected)}.")
    try:
        strip, add = best_prefix(unexpected, missing)
    except AmbiguityError:
        strip = add = ""
    if strip or add:
        return " ".join([*lines, f"They differ by a prefix: pass rename={{r'^{re.escape(strip)}': {add!r}}}."])
    lines.append("Build the model as it was saved, and check that no stage's or rank's file is missing.")
    if missing and unexpected:
        lines.append(
            f"If those are the same tensors, match the names with {flag('rename')}; tensors that are fused or ordered "
            f"otherwise need a {flag('recipe')}."
        )
    if missing and may_be_tied:
        lines.append(f"If they are tied to weights of another stage, pass {flag('like')} with the plain model.")
    return " ".join(lines)
