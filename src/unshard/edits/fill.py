"""Supplying what a checkpoint left out, and cutting off what it added."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from unshard.catalog import Catalog, Reference, Tensor
from unshard.catalog.operations import window
from unshard.edits.peft import has_adapters, in_peft_names
from unshard.errors import UnshardError
from unshard.messages import counted, listed
from unshard.notices import notice

_POSITIONS = re.compile(r"pos|wpe")


def with_ties_of(catalog: Catalog, reference: Mapping[str, Tensor]) -> Catalog:
    """Supplies each name that the source lacks and that the reference ties to one that it has."""
    present = {
        tensor: catalog.model[name] for name, tensor in reversed(list(reference.items())) if name in catalog.model
    }
    return replace(catalog, model={name: present[t] for name, t in reference.items() if t in present} | catalog.model)


def filled(catalog: Catalog, base: Mapping[str, Tensor], wanted: Callable[[str], bool] = lambda _: True) -> Catalog:
    """Adds the weights of `base` that the catalog lacks."""
    if has_adapters(catalog.model):  # PEFT unties a module that it trains in full, so the base's ties do not carry over
        base = {spelled: base[name] for name, spelled in in_peft_names(base, catalog.model).items()}
        related = any(".base_layer." in name for name in base)
    else:
        related = any(name in base for name in catalog.model)
        catalog = with_ties_of(catalog, {n: t for n, t in base.items() if wanted(n) or n in catalog.model})
        if related and (new := [name for name in catalog.model if name not in base]):
            notice(f"The model in --fill-from lacks {listed(new)}. If it has them under other names, use --rename.")
    if not related:
        raise UnshardError(
            f"The source ({listed(catalog.model, 2)}) has no layer in common with --fill-from ({listed(base, 2)}). "
            "Check that it is the right base, or match the names with --rename."
        )
    base = {name: tensor for name, tensor in base.items() if wanted(name)}
    if added := [name for name in base if name not in catalog.model]:
        notice(f"Taken from --fill-from: {counted(len(added), 'tensor')}, {listed(added, 3)}.")
    return replace(catalog, model=base | catalog.model)


def is_padded(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """An embedding, a head or its bias, with more rows than it should have."""
    alike = len(shape) == len(wanted) in (1, 2) and shape[1:] == wanted[1:]
    return alike and shape[0] > wanted[0] and not _POSITIONS.search(name)


def trimmed(catalog: Catalog, reference: Reference | None) -> Catalog:
    """Cuts padded vocabulary rows, from the weights and from their optimizer state."""
    if reference is None:
        raise UnshardError("--trim-padding cuts to the shapes of a reference. Pass one with --like.")
    shapes = {name: tensor.shape for name, tensor in reference.items()}
    rows = {n: shapes[n][0] for n, t in catalog.model.items() if n in shapes and is_padded(n, t.shape, shapes[n])}
    if not rows:
        return catalog
    if len(set(rows.values())) > 1:
        raise UnshardError(
            f"{listed(rows)} are too long for the reference in different ways, so that is more than a padded "
            "vocabulary. Check that they are the same model."
        )
    size = next(iter(rows.values()))
    notice(f"Cut to {counted(size, 'row')}: {listed(rows)}.")
    catalog = replace(catalog, optimizer_problem=catalog.optimizer_problem or _unable_to_follow(catalog))
    padded = {catalog.model[name] for name in rows} | {
        value
        for optimizer in catalog.optimizers
        for name in rows
        for value in optimizer.state.get(name, {}).values()
        if isinstance(value, Tensor) and value.shape[:1] == catalog.model[name].shape[:1]
    }
    return catalog.map_tensors(lambda t: window(t, t.box.along(0, 0, size)) if t in padded else t)


def _unable_to_follow(catalog: Catalog) -> UnshardError | None:
    if any(optimizer.by_position for optimizer in catalog.optimizers):
        return UnshardError("It is keyed by position, so --trim-padding cannot cut it too. Convert only the model.")
    return None
