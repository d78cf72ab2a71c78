"""`diff`: compares two checkpoints by their plain names, whatever their formats and world sizes."""

from typing import Unpack

from unshard.api.differences import Tolerance, differences, pair_by_values
from unshard.api.references import documents_of, is_pretrained
from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.values import leaves
from unshard.containers.entries import NoSuchKey
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.adapters.peft import has_adapters
from unshard.edits.layouts import in_one_layout
from unshard.edits.names.naming import all_names
from unshard.edits.parts import optimizer_tensors, take_part
from unshard.edits.recipes.routes import is_custom
from unshard.engine import Budget, Reader
from unshard.messages import notices_on_success
from unshard.options import DiffOptions, Options, Part, Sources
from unshard.results import Comparison
from unshard.storage import files_closed


@files_closed()
def diff(a: Sources, b: Sources, **options: Unpack[DiffOptions]) -> Comparison:
    """Compares two checkpoints by their plain names, whatever their formats and world sizes. It needs no torch.

        assert unshard.diff("run/step-1000", "model.safetensors").equal

    Args:
        a: A source, as `convert` takes it.
        b: The other source.
        **options: With `atol` or `rtol`, values of any dtypes are equal where `|a - b| <= atol + rtol * |b|`; without,
            their bits must be. `part`, `memory` and the options of reading are `convert`'s, and apply to both sides.
            `key` and `merge_lora` apply to each side that has such an entry or adapters.

    Returns:
        The names that only one side has, how each tensor that differs does, and whether only names or dtypes do.
    """
    checked = Options(DiffOptions, options).check()
    tolerance = None if checked.atol is None and checked.rtol is None else (checked.atol or 0.0, checked.rtol or 0.0)
    with notices_on_success():
        sources = [Source.of(side, checked) for side in (a, b)]
        left, right = (_tensors(catalog, checked.part) for catalog in _catalogs(sources))
        reader = Reader(Budget.of(checked.memory, remote=any(source.is_remote for source in sources)))
        reader.prove([*left.items(), *right.items()])
        result = _compare(left, right, tolerance, reader)
        reader.finish()
    return result


def _catalogs(sources: list[Source]) -> list[Catalog]:
    """Returns the plain models of both sides in one layout, merging adapters only on a side that has some.

    One side is often the other's export, which has neither its several entries nor its adapters.
    """
    checkpoints = _find_both(sources)
    adapted = [has_adapters(all_names(checkpoint.parts)) for checkpoint in checkpoints]
    for side, source in enumerate(sources):
        if any(adapted) and not adapted[side]:
            sources[side] = source.with_edits(options=source.edits.options.but(merge_lora=False), base=None)
    edits = sources[0].edits
    if has_recipe := is_custom(edits):  # which leads from one side to the other
        sources = [source.with_edits(options=source.edits.options.but(recipe=None)) for source in sources]
    catalogs = [source.plain(checkpoint) for source, checkpoint in zip(sources, checkpoints, strict=True)]
    if catalogs[0].model.keys() == catalogs[1].model.keys() and not has_recipe:
        return catalogs
    return in_one_layout(catalogs, list(map(documents_of, checkpoints)), edits, list(map(is_pretrained, checkpoints)))


def _find_both(sources: list[Source]) -> list[FoundCheckpoint]:
    """Finds both checkpoints. A side that lacks the entry `key` is read without that option, unless both do."""
    checkpoints, lacking = [], 0
    for source in sources:
        try:
            checkpoints.append(source.find())
        except NoSuchKey:
            if (lacking := lacking + 1) == len(sources):
                raise
            checkpoints.append(source.with_edits(options=source.edits.options.but(key=None)).find())
    return checkpoints


def _tensors(catalog: Catalog, part: Part) -> dict[str, Tensor]:
    """Returns all tensors of a catalog that `part=` selects, under flat names."""
    catalog = take_part(catalog, part)
    return catalog.model | optimizer_tensors(catalog) | dict(leaves(catalog.extra, Tensor, "extra"))


def _compare(left: dict[str, Tensor], right: dict[str, Tensor], tolerance: Tolerance, reader: Reader) -> Comparison:
    """Compares the tensors by name, and finds out whether the sides differ only in names or dtypes."""
    both = [name for name in left if name in right]
    result = Comparison(
        len(both), [n for n in left if n not in right], [n for n in right if n not in left], in_both=both
    )
    result.different = differences({name: (left[name], right[name]) for name in both}, tolerance, reader)
    if result.equal or not all(difference.is_cast for difference in result.different.values()):
        return result
    pairs = pair_by_values({n: left[n] for n in result.only_in_a}, {n: right[n] for n in result.only_in_b}, reader)
    if pairs is None:
        return result
    among_renamed = differences(
        {name: (left[name], right[name_in_b]) for name, name_in_b in pairs.items()}, tolerance, reader
    )
    if all(difference.is_cast for difference in among_renamed.values()):
        kinds = {"names": pairs, "dtypes": result.different or among_renamed}
        result.renamed, result.differs_only_in = pairs, [kind for kind, differs in kinds.items() if differs]
    return result
