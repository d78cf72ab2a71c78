"""The edits in their order: from the parts that a reader found to one catalog of the plain model."""

from collections.abc import Sequence
from dataclasses import replace

from unshard.catalog import Catalog, Tensor
from unshard.catalog.names import matches
from unshard.catalog.values import Unreadable
from unshard.edits.align import aligned
from unshard.edits.arithmetic import with_dtype
from unshard.edits.merge import merged
from unshard.edits.naming import all_names, is_selected, renamed, selected, stripped, with_user_names
from unshard.edits.options import Edits
from unshard.errors import UnshardError
from unshard.notices import notice
from unshard.wording import counted, listed

Reference = dict[str, Tensor]  # only names, shapes and ties count


def assembled(
    parts: Sequence[Catalog], edits: Edits, reference: Reference | None = None, *, prefixes: bool = True
) -> Catalog:
    """With a reference, names are made to fit it as far as they do. `fitted` then insists on it."""
    parts = list(parts) if edits.keep_names else stripped(parts)
    _mention_idle_patterns(all_names(parts), edits, reference)
    if reference is None:
        parts = with_user_names(selected(parts, edits), edits)
    else:
        parts = with_user_names(selected(parts, replace(edits, include=())), edits)
        wanted = {name: None for name in reference if not matches(name, edits.exclude)}
        parts = selected(aligned(parts, wanted, prefixes=prefixes), edits)
    for part in parts:
        for name, value in part.model_values.items():
            if isinstance(value, Unreadable) and (reference is None or name in reference):
                raise UnshardError(f"{name!r} cannot be read: it is {value.reason}. Leave it out with --exclude.")
    _refuse_zero3_placeholders(parts)
    shapes = {name: tensor.shape for name, tensor in (reference or {}).items()}
    return replace(merged(parts, edits, shapes), plain=not edits.keep_names or all(part.plain for part in parts))


def plain_model(parts: Sequence[Catalog], edits: Edits, reference: Reference | None = None) -> Catalog:
    catalog = assembled(parts, edits, reference)
    if reference is not None:
        catalog = fitted(catalog, {name: t for name, t in reference.items() if is_selected(name, edits)})
    return with_dtype(catalog, edits.dtype, edits.keep_dtype)


def with_ties_of(catalog: Catalog, reference: Reference) -> Catalog:
    """Supplies each name that the source lacks and that the reference ties to one that it has."""
    present = {tensor: catalog.model[name] for name, tensor in reversed(reference.items()) if name in catalog.model}
    return replace(catalog, model={name: present[t] for name, t in reference.items() if t in present} | catalog.model)


def fitted(catalog: Catalog, reference: Reference) -> Catalog:
    if not catalog.model:
        return catalog
    catalog = with_ties_of(catalog, reference)
    extra = [name for name in catalog.model if name not in reference]
    if missing := [name for name in reference if name not in catalog.model]:
        unmatched = f" The source has {listed(extra, 3)}, which the reference lacks." if extra else ""
        raise UnshardError(
            f"The source lacks {counted(len(missing), 'tensor')} of the reference: {listed(missing)}.{unmatched} "
            "Add the stage or rank that holds them, match the names with --rename, or leave them out with --exclude."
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
            "is missing, or leave it out with --exclude."
        )


def _refuse_zero3_placeholders(parts: Sequence[Catalog]) -> None:
    weights = {name: tensor for part in parts for name, tensor in part.model.items() if name.endswith("weight")}
    empty = [name for name, tensor in weights.items() if tensor.shape == (0,)]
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
    known = [*names, *renamed_names, *(reference or ())]
    for option, globs in (("--exclude", edits.exclude), ("--keep-dtype", edits.keep_dtype)):
        for glob in globs:
            if not any(matches(name, [glob]) for name in known):
                notice(f"{option} {glob!r} matches no name.")
