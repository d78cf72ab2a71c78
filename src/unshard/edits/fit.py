"""The one place where a catalog's names meet a model.

`fit` only finds out. What may be missing or left over, and what to advise, depends on the verb, so its caller decides.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from unshard.catalog import Catalog, Origin, Shape, Skeleton, Tensor
from unshard.catalog.names import matches
from unshard.catalog.operations.constant import constant
from unshard.edits.names.align import align
from unshard.edits.names.naming import Names, rename_keys
from unshard.edits.names.wrappers import AVERAGED_COUNT
from unshard.edits.quantized.scales import require_scales_used
from unshard.edits.settings import Edits
from unshard.errors import MismatchError
from unshard.messages import listed, notice
from unshard.options import flag


class Outline(NamedTuple):
    """One stage of the model that is to be filled. Ranks that hold shards or replicas of it have equal outlines."""

    skeleton: Skeleton
    stage: int | None = None
    frozen: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()  # buffers of a traced stage, since the tracer makes them all persistent
    others: frozenset[str] = frozenset()  # extra state, and buffers that are not persistent
    traced: bool = False
    statistics: frozenset[str] = frozenset()  # those among the frozen that training may change all the same
    has_global_names: bool = False  # as a traced stage has too: its numbers are those of the whole model


class Fit(NamedTuple):
    """How a catalog's names and shapes match those of a model."""

    catalog: Catalog  # with each further name that the model ties to one of the source's
    names: list[dict[str, str]]  # for each outline: from its names to the catalog's, for all that will be filled
    missing: list[str]  # wanted by the model, and not in the catalog
    unexpected: list[str]  # in the catalog, and unknown to the model
    misshapen: dict[str, Shape]  # the model's shape, where the catalog has another
    frozen: set[str]  # what the model does not train

    def error(self, message: str) -> MismatchError:
        return MismatchError(message, missing=self.missing, unexpected=self.unexpected)

    def require_shapes(self, whose: str, edits: Edits) -> None:
        """Raises `MismatchError` if a shape differs. `whose` names the model in the message."""
        if not self.misshapen:
            return
        name, *further = self.misshapen
        also = f" So do {listed(further, 3)}." if further else ""
        raise self.error(
            f"The shape of {name!r} differs: {list(self.catalog.model[name].shape)} in the checkpoint and "
            f"{list(self.misshapen[name])} in {whose}.{also} {self._shape_advice(edits)}"
        )

    def _shape_advice(self, edits: Edits) -> str:
        pairs = [(self.catalog.model[name].shape, shape) for name, shape in self.misshapen.items()]
        lengths = {(has[:1], wanted[:1]) for has, wanted in pairs}
        only_rows = len(lengths) == 1 and all(len(a) == len(b) and a[1:] == b[1:] and a > b for a, b in pairs)
        if not only_rows or edits.options.trim_padding:
            return "Check that they are the same model and that no shard is missing."
        rows, wanted = pairs[0][0][0], pairs[0][1][0]
        resize = f"If training added tokens, resize the plain model to {rows:,} rows."
        # Padding rounds up to a multiple of a power of two. Rows beyond that can only have been added to be used.
        if (multiple := rows & -rows) < 8 or rows - wanted >= multiple or wanted % 64 == 0:
            return resize
        return f"{resize} If it added none and only padded the vocabulary, cut that with {flag('trim_padding')}."


def fit(catalog: Catalog, outlines: Sequence[Outline], edits: Edits, *, trainable_only: bool = False) -> Fit:
    """Matches a catalog's names to a model's, and returns what is filled, missing, unexpected or misshapen.

    `outlines` are those of all the model's stages, in order.
    """
    names, missing, misshapen = [], dict[str, None](), dict[str, Shape]()
    known, frozen = set[str](), set[str]()
    for outline, spelling in zip(outlines, _spellings(outlines, catalog.model), strict=True):
        wanted = {
            local: name
            for local, name in spelling.items()
            if edits.selects(name)
            and not (
                trainable_only
                and local in outline.frozen
                and not (local in outline.statistics and name in catalog.model)
            )
        }
        shapes = {name: outline.skeleton.shapes[local] for local, name in wanted.items()}
        ties = {spelling[local]: spelling[first] for local, first in outline.skeleton.ties.items()}
        catalog = _supply_counts(supply_ties(catalog, Skeleton(shapes, ties)), shapes)
        names.append(filled := {local: name for local, name in wanted.items() if name in catalog.model})
        missing |= {
            name: None for local, name in wanted.items() if local not in filled and local not in outline.optional
        }
        misshapen |= {name: shapes[name] for name in filled.values() if catalog.model[name].shape != shapes[name]}
        known.update(spelling.values(), outline.others)
        saved_statistics = {local for local in outline.statistics if spelling[local] in catalog.model}
        frozen.update(spelling[local] for local in outline.frozen - saved_statistics)
    unexpected = [name for name in catalog.model if name not in known and not matches(name, edits.options.exclude)]
    if unexpected:
        used = {name for stage_names in names for name in stage_names.values()}
        placed = {catalog.model[name] for name in used}  # a further name of one of these loses nothing
        unexpected = [name for name in unexpected if catalog.model[name] not in placed]
        require_scales_used(catalog.model, used, unexpected)
    return Fit(catalog, names, list(missing), unexpected, misshapen, frozen)


def supply_ties(catalog: Catalog, skeleton: Skeleton) -> Catalog:
    """Adds each name that the catalog lacks and the skeleton ties to one that it has. The order is the skeleton's."""
    present = {skeleton.first_name(n): catalog.model[n] for n in reversed(list(skeleton)) if n in catalog.model}
    tied = {name: present[first] for name in skeleton if (first := skeleton.first_name(name)) in present}
    return replace(catalog, model=tied | catalog.model)


def _supply_counts(catalog: Catalog, wanted: Collection[str]) -> Catalog:
    """Adds the counters that a sound checkpoint may lack, of a BatchNorm or an AveragedModel.

    torch too loads a BatchNorm that was saved before it had a counter.
    """
    counts = {}
    for name in (name for name in wanted if name not in catalog.model):
        stem = name.removesuffix("num_batches_tracked")
        if name == AVERAGED_COUNT and isinstance(count := catalog.extra.get(name), Tensor):
            catalog = replace(catalog, model=catalog.model | {name: count})
        elif name == AVERAGED_COUNT or (stem != name and f"{stem}running_mean" in catalog.model):
            counts[name] = constant(0)
    if not counts:
        return catalog
    notice(f"The checkpoint lacks the counters {listed(counts, 3)}, which start again from zero.")
    return replace(catalog, model=catalog.model | counts)


def whole_model(outlines: Sequence[Outline]) -> Skeleton | None:
    """Returns the stages as one model. That is None where names repeat, as when each counts its layers from zero."""
    shapes = {name: shape for outline in outlines for name, shape in outline.skeleton.shapes.items()}
    repeats = len(shapes) < sum(len(outline.skeleton) for outline in outlines)
    return (
        None if repeats and not all(stage.traced or stage.has_global_names for stage in outlines) else Skeleton(shapes)
    )


def _spellings(outlines: Sequence[Outline], plain: Collection[str]) -> list[dict[str, str]]:
    """Maps each stage's names to the plain model's, which differ only where the stages' names repeat."""
    if whole_model(outlines) is not None:
        return [{name: name for name in outline.skeleton} for outline in outlines]
    return spell_stages([(None, outline.skeleton) for outline in outlines], plain, adapts_prefix=False)


def spell_stages(
    stages: Sequence[tuple[int | None, Collection[str]]], plain: Collection[str], *, adapts_prefix: bool
) -> list[dict[str, str]]:
    """Maps each stage's names to the plain model's. A stage is its number, if it has one, and its names."""
    stage_names = [
        Names(list(names), [], Origin(f"stage {place if number is None else number}", number))
        for place, (number, names) in enumerate(stages)
    ]
    changes = align(stage_names, plain, adapts_prefix=adapts_prefix)
    by_plain_name = (
        rename_keys({n: n for n in p.model}, change) for p, change in zip(stage_names, changes, strict=True)
    )
    return [{local: name for name, local in spelling.items()} for spelling in by_plain_name]
