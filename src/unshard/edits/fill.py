"""Supplying what a checkpoint left out, and cutting off what it added."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from unshard.catalog import Catalog, Skeleton, Tensor
from unshard.catalog.operations.moves import window
from unshard.edits.adapters.peft import has_adapters, in_peft_names, plain_name
from unshard.edits.configs import Configs, model_config, vocabulary_size
from unshard.edits.fit import supply_ties
from unshard.edits.hf.tied_head import head_and_embedding
from unshard.edits.quantized.scales import find_scales
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnshardError, UnsupportedError, UsageError
from unshard.messages import counted, listed, notice
from unshard.options import flag

_POSITIONS = re.compile(r"pos|wpe")


def fill_from_base(
    catalog: Catalog, base: Mapping[str, Tensor], configs: Configs, wanted: Callable[[str], bool] = lambda _: True
) -> Catalog:
    """Adds the weights of `base` that the catalog lacks."""
    if has_adapters(catalog.model):  # PEFT unties a module that it trains in full, so the base's ties do not carry over
        base = {spelled: base[name] for name, spelled in in_peft_names(base, catalog.model).items()}
        related = any(".base_layer." in name for name in base)
    else:
        related = any(name in base for name in catalog.model)
        catalog = supply_ties(catalog, Skeleton.of({n: t for n, t in base.items() if wanted(n) or n in catalog.model}))
        if related and (new := [name for name in catalog.model if name not in base]):
            notice(
                f"The model in {flag('fill_from')} lacks {listed(new)}. If it has them under other names, use "
                f"{flag('rename')}."
            )
    if not related:
        raise MismatchError(
            f"The source ({listed(catalog.model, 2)}) has no layer in common with {flag('fill_from')} "
            f"({listed(base, 2)}). Check that it is the right base, and that the two name their layers alike."
        )
    base = {name: tensor for name, tensor in base.items() if wanted(name)}
    if added := [name for name in base if name not in catalog.model]:
        _refuse_replacing(catalog, base, added)
        _refuse_losing_tokens({plain: base[name] for name in added if (plain := plain_name(name))}, configs)
        notice(f"Taken from {flag('fill_from')}: {counted(len(added), 'tensor')}, {listed(added, 3)}.")
    return replace(catalog, model=base | catalog.model)


def _refuse_replacing(catalog: Catalog, base: Mapping[str, Tensor], added: list[str]) -> None:
    """Refuses to take from the base the scale of a trained weight, or what a file beside the source has trained."""
    for name, scales in find_scales(base).items():
        if name in catalog.model and (foreign := [scale for scale in scales if scale not in catalog.model]):
            raise MismatchError(
                f"{name!r} is in the source, and would get {listed(foreign)} of the quantized base, which are for "
                "other values. The base must be the unquantized model."
            )
    supplied = set(map(plain_name, added))
    for file, names in catalog.passed_over.items():
        # A file with all that is needed is a copy of the base, or an earlier result.
        if (in_file := {plain_name(name) for name in names} - {None}) and in_file < supplied:
            raise AmbiguityError(
                f"{file} holds {listed(sorted(names), 3)}, which would be taken from the base instead. Name each file "
                "that holds trained weights as a source."
            )


def _refuse_losing_tokens(added: Mapping[str, Tensor], configs: Configs) -> None:
    """Refuses to take an embedding or a head from a base that has fewer tokens than the source's model.

    An embedding that was resized and then frozen is not among the trained weights, and not in the base either.
    """
    if not (tables := list(filter(None, head_and_embedding(added)))):
        return
    size, before = (vocabulary_size(model_config(documents) or {}) for documents in (configs.source, configs.base))
    if size and before and size > before and (short := [name for name in tables if added[name].shape[0] < size]):
        raise MismatchError(
            f"The source's model has {size:,} tokens, and {listed(short)} would come from {flag('fill_from')}, which "
            f"has {before:,}. The rows of the added tokens are in neither. The base must be the resized model that "
            "training started from."
        )


def _is_padded(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Says whether this is an embedding, a head or its bias, with more rows than it should have."""
    alike = len(shape) == len(wanted) in (1, 2) and shape[1:] == wanted[1:]
    return alike and shape[0] > wanted[0] and not _POSITIONS.search(name)


def trim_padding(catalog: Catalog, edits: Edits) -> Catalog:
    """Cuts padded vocabulary rows, from the weights and from their optimizer state."""
    if (reference := edits.reference) is None:
        raise UsageError(f"{flag('trim_padding')} cuts to the shapes of a reference. Pass one with {flag('like')}.")
    shapes = reference.shapes
    rows = {n: shapes[n][0] for n, t in catalog.model.items() if n in shapes and _is_padded(n, t.shape, shapes[n])}
    if not rows:
        return catalog
    if len(set(rows.values())) > 1:
        raise MismatchError(
            f"{listed(rows)} are too long for the reference in different ways, so that is more than a padded "
            "vocabulary. Check that they are the same model."
        )
    size = next(iter(rows.values()))
    if size < (tokens := edits.evidence.added_tokens) <= max(catalog.model[name].shape[0] for name in rows):
        raise MismatchError(
            f"The tokenizer beside the source has {tokens:,} tokens, so cutting {listed(rows)} to {size:,} "
            f"rows would drop trained ones. Resize the plain model to {tokens:,} rows."
        )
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
    """Returns the error for optimizer state that cannot be trimmed since it is keyed by position, or None."""
    if any(optimizer.by_position for optimizer in catalog.optimizers):
        return UnsupportedError(
            f"It is keyed by position, so {flag('trim_padding')} cannot cut it too. Convert only the model."
        )
    return None
