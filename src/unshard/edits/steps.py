"""The edits in their order: from the parts that a reader found to one catalog of the plain model."""

from collections.abc import Sequence
from dataclasses import replace

from unshard.catalog import Catalog, Reference
from unshard.catalog.names import matches
from unshard.catalog.operations.arithmetic import with_dtype
from unshard.catalog.values import Unreadable
from unshard.edits.align import aligned
from unshard.edits.fill import filled, trimmed, with_ties_of
from unshard.edits.lora import with_lora_merged
from unshard.edits.merge import merged
from unshard.edits.naming import all_names, is_selected, renamed, selected, stripped, with_user_names
from unshard.edits.options import Edits
from unshard.edits.order import with_proven_order
from unshard.errors import UnshardError
from unshard.messages import counted, listed
from unshard.notices import notice


def assembled(
    parts: Sequence[Catalog], edits: Edits, reference: Reference | None = None, *, prefixes: bool = True
) -> Catalog:
    """With a reference, names are made to fit it as far as they do. `fitted` then insists on it."""
    parts = list(parts) if edits.keep_names else stripped(parts)
    _refuse_zero3_placeholders(parts, edits)
    if edits.merge_lora:
        parts = [_without_adapters(merged(parts, edits, {}), edits)]
    parts = _named(parts, edits, reference, prefixes)
    _refuse_unreadable(parts, reference)
    catalog = merged(parts, edits, {name: tensor.shape for name, tensor in (reference or {}).items()})
    catalog = with_proven_order(catalog)
    if edits.base is not None and not edits.merge_lora:
        catalog = filled(catalog, edits.base, lambda name: is_selected(name, edits))
    if edits.trim_padding:
        catalog = trimmed(catalog, reference)
    return replace(catalog, plain=not edits.keep_names or all(part.plain for part in parts))


def _without_adapters(catalog: Catalog, edits: Edits) -> Catalog:
    """Comes before all renaming, since an adapter's config speaks of the names that it was trained with."""
    whole = catalog if edits.base is None else filled(catalog, edits.base)
    return with_lora_merged(whole, edits.lora, catalog.model)


def _named(parts: list[Catalog], edits: Edits, reference: Reference | None, prefixes: bool) -> list[Catalog]:
    _mention_idle_patterns(all_names(parts), edits, reference)
    if reference is None:
        return with_user_names(selected(parts, edits), edits)
    parts = with_user_names(selected(parts, replace(edits, include=())), edits)
    wanted = {name: None for name in reference if not matches(name, edits.exclude)}
    return selected(aligned(parts, wanted, prefixes=prefixes), edits)


def _refuse_unreadable(parts: Sequence[Catalog], reference: Reference | None) -> None:
    for part in parts:
        for name, value in part.model_values.items():
            if isinstance(value, Unreadable) and (reference is None or name in reference):
                raise UnshardError(f"{name!r} cannot be read: it is {value.reason}. Leave it out with --exclude.")


def plain_model(parts: Sequence[Catalog], edits: Edits, reference: Reference | None = None) -> Catalog:
    catalog = assembled(parts, edits, reference)
    if reference is not None:
        catalog = fitted(catalog, {name: t for name, t in reference.items() if is_selected(name, edits)})
    return with_dtype(catalog, edits.dtype, edits.keep_dtype)


def fitted(catalog: Catalog, reference: Reference) -> Catalog:
    if not catalog.model:
        return catalog
    catalog = with_ties_of(catalog, reference)
    extra = [name for name in catalog.model if name not in reference]
    if missing := [name for name in reference if name not in catalog.model]:
        unmatched = f" The source has {listed(extra, 3)}, which the reference lacks." if extra else ""
        raise UnshardError(
            f"The source lacks {counted(len(missing), 'tensor')} of the reference: {listed(missing)}.{unmatched} "
            "Add the stage or rank that holds them, take them from another model with --fill-from, match the names "
            "with --rename, or leave them out with --exclude."
        )
    require_shapes(catalog, reference, "the reference")
    if extra:
        notice(f"Left out, since the reference lacks them: {listed(extra)}.")
        dropped = set(extra)
        catalog = renamed(catalog, lambda name: None if name in dropped else name)
    return catalog


def require_shapes(catalog: Catalog, reference: Reference, whose: str) -> None:
    wrong = [name for name, t in catalog.model.items() if name in reference and reference[name].shape != t.shape]
    if wrong:
        name = wrong[0]
        others = f" So do {listed(wrong[1:], 3)}." if wrong[1:] else ""
        raise UnshardError(
            f"The shape of {name!r} differs: {list(catalog.model[name].shape)} in the checkpoint and "
            f"{list(reference[name].shape)} in {whose}.{others} Check that they are the same model and that no shard "
            "is missing. Cut a padded vocabulary with --trim-padding, or leave it out with --exclude."
        )


def _refuse_zero3_placeholders(parts: Sequence[Catalog], edits: Edits) -> None:
    weights = {name: tensor for part in parts for name, tensor in part.model.items() if name.endswith("weight")}
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,) and is_selected(name, edits)]
    if len(empty) > max(1, len(weights) // 3):
        raise UnshardError(
            f"{listed(empty, 3)} have no elements: they are the placeholders of a ZeRO-3 or FSDP job, saved without "
            "being gathered. Give the folder that the framework's own save_checkpoint wrote."
        )


def _mention_idle_patterns(names: list[str], edits: Edits, reference: Reference | None) -> None:
    """A pattern with a typo would otherwise do nothing, silently."""
    renamed_names = list(names)
    for pattern, replacement in edits.rename:
        if not any(map(pattern.search, renamed_names)):
            notice(f"--rename {pattern.pattern!r} matches no name.")
        renamed_names = [pattern.sub(replacement, name) for name in renamed_names]
    known = [*names, *renamed_names, *(reference or ()), *(edits.base or ())]
    for option, globs in (("--exclude", edits.exclude), ("--keep-dtype", edits.keep_dtype)):
        for glob in globs:
            if not any(matches(name, [glob]) for name in known):
                notice(f"{option} {glob!r} matches no name.")
