"""The edits in their order: from the parts that files or ranks hold to one catalog of the plain model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from unshard.catalog import Catalog, Skeleton, Trait
from unshard.catalog.names import is_derived, matches
from unshard.catalog.operations.arithmetic import cast
from unshard.catalog.values import Unreadable
from unshard.edits.adapters.lora import merge_lora
from unshard.edits.adapters.lora_config import LoraConfig
from unshard.edits.adapters.other_forms import in_pefts_form
from unshard.edits.adapters.peft import has_adapters, into_peft_model, without_repeats
from unshard.edits.configs import ADAPTER, CONFIG, LITGPT, SELECTION, model_config
from unshard.edits.fill import fill_from_base, trim_padding
from unshard.edits.fit import Fit, Outline, fit
from unshard.edits.hf import folder
from unshard.edits.joining.merge import merge_parts
from unshard.edits.joining.order import check_optimizer_order, order_like_reference
from unshard.edits.joining.placeholders import refuse_placeholders
from unshard.edits.joining.ties import check_ties, drop_unused_copies, restore_ties
from unshard.edits.layouts import (
    guided_by,
    kept_in_float32,
    names_in_text_model,
    route_to_reference,
    route_to_result,
    with_base_in_layout,
    without_derived,
    without_peft_reference,
)
from unshard.edits.names.align import align
from unshard.edits.names.naming import Names, all_names, apply_renames, rename, rename_keys, select, strip_wrappers
from unshard.edits.names.wrappers import strip_outer_wrappers
from unshard.edits.quantized.dequantize import apply_scales
from unshard.edits.quantized.methods import settings_of
from unshard.edits.quantized.quantize import quantized
from unshard.edits.quantized.scales import find_uncastable, may_be_quantized, require_scales_kept
from unshard.edits.recipes.routes import Route
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UnsupportedError
from unshard.messages import counted, listed, notice
from unshard.options import flag

Parts = list[Catalog]
T = TypeVar("T")


class Joined(NamedTuple):
    """The whole model, before it gets the layout and the dtype of the result."""

    catalog: Catalog
    edits: Edits
    route: Route | None  # which took it to the reference's layout
    saved_names: list[str]  # before any selection or renaming
    plain: bool  # as in `Catalog`


def apply_edits(parts: Sequence[Catalog], edits: Edits) -> Catalog:
    """Joins parts, which are in order of stage and rank, and applies all edits to give the result's catalog."""
    return as_result(join_parts(parts, edits))


def join_parts(parts: Sequence[Catalog], edits: Edits) -> Joined:
    """Runs the first half of the edits: cleans, names and joins the parts, and fits the model to the reference."""
    plain = not edits.options.keep_names or all(part.plain for part in parts)
    parts = _run(_CLEANING_THE_PARTS, list(parts), edits)
    saved = all_names(parts)
    parts, edits = _choose_component(parts, edits)
    edits = with_base_in_layout(parts, edits)
    parts = _merge_adapters(parts, edits)

    # Parts are joined in their own layout, so the reference is translated to that first.
    plain_edits = without_peft_reference(parts, edits)
    route = route_to_reference(parts, plain_edits)
    guided = guided_by(route) if route else plain_edits
    catalog = _merge_parts(_run(_NAMING_THE_PARTS, parts, guided), guided)
    catalog = _run(_IN_THE_SOURCES_LAYOUT, catalog, guided)
    if route:
        catalog = select([route.run(catalog).catalog], plain_edits)[0]
        edits = without_derived(edits)
    return Joined(_run(_IN_THE_REFERENCES_LAYOUT, catalog, edits), edits, route, saved, plain)


def as_result(joined: Joined) -> Catalog:
    """Runs the second half of the edits: gives the model the result's layout, configs, dtype and quantization."""
    catalog, edits, route, saved, plain = joined
    is_folder, untrained = edits.purpose is Purpose.HF, set((edits.base or {}).values())
    has_new_head = bool(untrained) and edits.reference is None and _has_more_than_base(catalog, edits)
    catalog = folder.unwrapped(catalog, edits) if is_folder else catalog
    supplied = {name for name, tensor in catalog.model.items() if tensor in untrained}
    last = route_to_result(catalog, edits, route)
    catalog, origins = last.run(catalog) if last else (catalog, {})
    from_base = {name for name in catalog.model if supplied.issuperset(origins.get(name) or [name])}
    if is_folder:
        translated = next((candidate.config for candidate in (last, route) if candidate and candidate.config), None)
        catalog = folder.as_hf_folder(catalog, edits, translated, from_base)
        result = folder.with_final_dtype(_cast(catalog, edits, origins))
    else:
        catalog = folder.without_unused_base(catalog, edits, from_base) if has_new_head else catalog
        result = _record_configs(_cast(catalog, edits, origins), edits)
    catalog = quantized(result, catalog.model, edits) if edits.options.quantize else result
    _mention_idle_patterns(saved, catalog, edits)
    return replace(catalog, plain=plain)


def _has_more_than_base(catalog: Catalog, edits: Edits) -> bool:
    """Says whether a plain result has tensors that its base lacks, such as a new head, and the base has a config."""
    is_new = any(name not in (edits.base or ()) for name in catalog.model) and not has_adapters(catalog.model)
    return is_new and edits.purpose is Purpose.PLAIN and model_config(edits.configs.base) is not None


def _run(sequence: Sequence[Callable[[T, Edits], T]], subject: T, edits: Edits) -> T:
    for edit in sequence:
        subject = edit(subject, edits)
    return subject


def _merge_parts(parts: Parts, edits: Edits) -> Catalog:
    if len(parts) == 1:
        return parts[0]
    return merge_parts(parts, edits)


def _choose_component(parts: Parts, edits: Edits) -> tuple[Parts, Edits]:
    """Brings adapters that are to be merged into PEFT's form, keeping only those for the base's component."""
    if not edits.options.merge_lora:
        return parts, edits
    return in_pefts_form(parts, edits)


def _merge_adapters(parts: Parts, edits: Edits) -> Parts:
    """Joins the parts, fills them from the base and merges their LoRA adapters, if `merge_lora` asks for that."""
    if not edits.options.merge_lora:
        return parts
    document = edits.configs.find(ADAPTER)
    config = None if document is None else LoraConfig.parse(document, ADAPTER)
    saved = without_repeats(_merge_parts(parts, replace(edits, reference=None)), edits)
    if edits.base is None:
        return [merge_lora(saved, config, edits, saved.model)]
    as_trained = names_in_text_model([saved], edits)
    base = rename_keys(dict(edits.base), lambda name: as_trained.get(name, name))
    merged = merge_lora(fill_from_base(saved, base, edits.configs), config, edits, saved.model)
    as_in_base = {new: name for name, new in as_trained.items()}
    return [rename(merged, lambda name: as_in_base.get(name, name))]


def _choose_names(parts: Parts, edits: Edits) -> Parts:
    chosen = _select_and_rename(parts, edits)
    require_scales_kept(parts, chosen, edits)
    return chosen


def _select_and_rename(parts: Parts, edits: Edits) -> Parts:
    """Applies `exclude`, `rename` and `include`, and aligns the names with the reference if there is one.

    With a reference, `include` is about the reference's names, and so comes last.
    """
    if edits.reference is None:
        return apply_renames(select(parts, edits), edits)
    parts = apply_renames(select(parts, replace(edits, options=edits.options.but(include=()))), edits)
    wanted = {name: None for name in edits.reference if not matches(name, edits.options.exclude)}
    adapts_prefix = edits.purpose is not Purpose.JOB or edits.options.like is not None
    changes = align(list(map(Names.of, parts)), wanted, adapts_prefix=adapts_prefix)
    return select(list(map(rename, parts, changes)), edits)


def _mention_idle_patterns(names: list[str], result: Catalog, edits: Edits) -> None:
    """Gives a notice for each `rename`, `exclude` or `keep_dtype` pattern that matches no name, as with a typo."""
    renamed_names = list(names)
    for pattern, replacement in edits.options.rename:
        if not any(map(pattern.search, renamed_names)):
            notice(f"{flag('rename', pattern.pattern)} matches no name.")
        renamed_names = [pattern.sub(replacement, name) for name in renamed_names]
    known = [*names, *renamed_names, *result.model, *(edits.reference or ()), *(edits.base or ())]
    for option, globs in (("exclude", edits.options.exclude), ("keep_dtype", edits.options.keep_dtype)):
        for glob in globs:
            if not any(matches(name, [glob]) for name in known):
                notice(f"{flag(option, glob)} matches no name.")


def _refuse_unreadable(parts: Parts, edits: Edits) -> Parts:
    for part in parts:
        for name, value in part.model_values.items():
            if isinstance(value, Unreadable) and (edits.reference is None or name in edits.reference):
                raise UnsupportedError(
                    f"{name!r} cannot be read: it is {value.reason}. Save it as a plain tensor; or, if the model "
                    f"computes nothing with it, leave it out with {flag('exclude')}."
                )
    return parts


def _fill_from_base(catalog: Catalog, edits: Edits) -> Catalog:
    if edits.base is None or edits.options.merge_lora:  # a merge has filled it already
        return catalog
    return fill_from_base(catalog, edits.base, edits.configs, edits.selects)


def _apply_scales(catalog: Catalog, edits: Edits) -> Catalog:
    if not any(map(may_be_quantized, catalog.model.values())):
        return catalog
    return apply_scales(catalog, edits)


def _trim_padding(catalog: Catalog, edits: Edits) -> Catalog:
    return trim_padding(catalog, edits) if edits.options.trim_padding else catalog


def _fit_to_reference(catalog: Catalog, edits: Edits) -> Catalog:
    """Checks the model's names and shapes against the reference, and drops untrained tensors that it lacks."""
    reference = edits.reference
    if reference is None or edits.purpose.is_a_model or not catalog.model:
        return catalog
    if Trait.TRACED in catalog.traits:
        held = {reference.first_name(name) for name in catalog.model}
        shapes = {name: shape for name, shape in reference.shapes.items() if reference.first_name(name) in held}
        if unused := [name for name in reference if name not in shapes and edits.selects(name)]:
            notice(f"Not in the result, since the tracer dropped them: {listed(unused)}.")
        reference = Skeleton(shapes, {name: first for name, first in reference.ties.items() if name in shapes})
    fitted = fit(catalog, [Outline(reference)], edits)
    trained = [name for name in fitted.unexpected if _may_be_trained(name, catalog)]
    # A fine-tune may have another head or more tokens than its base, which the proof of a folder sees.
    if edits.purpose is not Purpose.HF or not _will_be_proven(catalog, edits):
        _require_fit(fitted, trained, edits)
    if dropped := [name for name in fitted.unexpected if name not in trained]:
        notice(f"Left out, since the reference lacks them and they are not trained: {listed(dropped)}.")
    surplus = fitted.catalog.model.keys() - {*reference, *trained}
    return rename(fitted.catalog, lambda name: None if name in surplus else name) if surplus else fitted.catalog


def _may_be_trained(name: str, catalog: Catalog) -> bool:
    tensor = catalog.model[name]
    is_mask = tensor.dtype.name in ("bool", "int64")
    return not (name in catalog.buffers or is_derived(name) or is_mask or not tensor.box.size)


def _will_be_proven(catalog: Catalog, edits: Edits) -> bool:
    """Says whether the proof of an `hf` folder will check the model against a class."""
    has_config = model_config(edits.configs.reference) is not None
    return has_config and edits.options.recipe != "none" and not has_adapters(catalog.model)


def _require_fit(result: Fit, trained: list[str], edits: Edits) -> None:
    if result.missing:
        raise result.error(
            f"The source lacks {counted(len(result.missing), 'tensor')} of the reference: {listed(result.missing)}. "
            f"{_advice_for_missing(result, edits)}"
        )
    result.require_shapes("the reference", edits)
    if trained:
        raise result.error(
            f"The reference lacks {counted(len(trained), 'tensor')} of the source: {listed(trained)}. Give "
            f"{flag('like')} the model that was trained. If the result is to do without them, name them with "
            f"{flag('exclude')}."
        )


def _advice_for_missing(result: Fit, edits: Edits) -> str:
    """Returns what to advise where the source lacks tensors of the reference.

    A base is advised only for adapters: in place of a lost stage or rank it would give untrained layers.
    """
    if has_adapters(result.catalog.model):
        flags = [] if edits.base is not None else [f"{flag('fill_from')} with the model that they were trained on"]
        flags += [] if edits.options.merge_lora else [flag("merge_lora")]
        if flags:
            return f"It holds LoRA adapters: pass {' and '.join(flags)}."
    if not result.unexpected:
        return "Add the file of the stage or rank that holds them."
    return (
        f"The source has {listed(result.unexpected, 3)}, which the reference lacks. If those are the same tensors, "
        f"match the names with {flag('rename')}. Otherwise add the file of the stage or rank that holds them."
    )


def _into_peft_model(catalog: Catalog, edits: Edits) -> Catalog:
    return into_peft_model(catalog, edits) if has_adapters(edits.reference or ()) else catalog


def _cast(catalog: Catalog, edits: Edits, origins: Mapping[str, Sequence[str]]) -> Catalog:
    """Casts the model's floating-point tensors. A tie keeps its dtype if any of its names is to."""
    if (dtype := edits.dtype) is None:
        return catalog

    def among(globs: Collection[str]) -> set[str]:
        return {
            name
            for name in catalog.model
            if any(matches(spelling, globs) for spelling in (name, *origins.get(name, ())))
        }

    precise = {name for name in among(kept_in_float32(catalog, edits)) if catalog.model[name].dtype.itemsize == 4}
    if precise:
        notice(f"Not cast, since the model keeps them in float32: {listed(sorted(precise), 3)}.")
    is_described = settings_of(catalog.configs if edits.purpose is Purpose.HF else edits.configs.source) is not None
    kept = find_uncastable(catalog.model, is_described=is_described) | among(edits.options.keep_dtype) | precise
    changed = {catalog.model[name]: catalog.model[name] for name in kept}
    for name, tensor in catalog.model.items():
        if tensor not in changed:
            changed[tensor] = cast(name, tensor, dtype) if tensor.dtype.is_floating else tensor
    return replace(catalog, model={name: changed[tensor] for name, tensor in catalog.model.items()})


def _record_configs(catalog: Catalog, edits: Edits) -> Catalog:
    """Returns the catalog with the configs to store in the result.

    A checkpoint of a running model keeps its configs, so that it can be exported later without `config`.
    """
    configs, options = edits.configs, edits.options
    known = {**configs.reference, **configs.source} if Trait.RUNNING in catalog.traits else {}
    known |= catalog.configs
    ignored = (LITGPT,) if model_config(configs.given) else (LITGPT, CONFIG)
    given = {name: configs.given[name] for name in configs.given if name not in ignored}
    known = known | given if configs.given_wins else given | known
    if options.merge_lora:
        known.pop(ADAPTER, None)
    if edits.base is not None:
        known.pop(SELECTION, None)
    if model_config(known) and (edits.evidence.is_selection or options.include or options.exclude):
        known[SELECTION] = {}
    return replace(catalog, configs=known)


_CLEANING_THE_PARTS = (strip_wrappers, strip_outer_wrappers, refuse_placeholders)
# Adapters are merged before these, since an adapter's config speaks of the names that it was trained with.
_NAMING_THE_PARTS = (_choose_names, _refuse_unreadable, drop_unused_copies)
_IN_THE_SOURCES_LAYOUT = (check_optimizer_order, _fill_from_base, _apply_scales)
_IN_THE_REFERENCES_LAYOUT = (
    restore_ties,
    _into_peft_model,
    _trim_padding,
    order_like_reference,  # before the model takes the reference's order
    _fit_to_reference,
    check_ties,
)
