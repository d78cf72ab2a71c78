"""Where the edits change layouts: for the base, for the reference, and for the result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from unshard.catalog import Catalog, Shape, Skeleton, Tensor, Trait
from unshard.edits.adapters.peft import ADAPTER_TENSOR, has_adapters, inside_shell, plain_name, plain_skeleton
from unshard.edits.configs import ADAPTER, CONFIG, MEGATRON, Configs, Documents, model_config
from unshard.edits.joining.ties import restore_ties
from unshard.edits.names.align import best_prefix
from unshard.edits.names.naming import apply_renames
from unshard.edits.recipes.frameworks import frameworks
from unshard.edits.recipes.frameworks.base import DERIVED, Side
from unshard.edits.recipes.in_memory import in_memory
from unshard.edits.recipes.routes import Route, is_custom, route_between, route_to_output
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UsageError
from unshard.info import Info
from unshard.messages import held_notices

_TEXT_MODEL = "model.language_model."


def _shapes(parts: Sequence[Catalog]) -> dict[str, Shape]:
    return {name: tensor.shape for part in parts for name, tensor in part.model.items()}


def with_base_in_layout(parts: Sequence[Catalog], edits: Edits) -> Edits:
    """Returns the edits with the `fill_from` base translated to the source's layout.

    In another layout the base would seem to have all that the source lacks, and would replace what was trained.
    """
    if edits.base is None:
        return edits
    shapes = _shapes(parts if edits.options.merge_lora else apply_renames(parts, edits))
    base, is_adapted = edits.base, has_adapters(shapes)
    trained = _adapted_layers(shapes, edits) if is_adapted else Skeleton(shapes)
    if is_adapted and (edits.purpose is Purpose.HF or edits.reference is None):
        base = _with_prefix(base, trained)
    if is_adapted and has_adapters(edits.reference or ()):  # the adapter may be too small to show its layout
        trained = plain_skeleton(edits.reference or trained)
    sides = replace(edits.configs, source=edits.configs.base, reference=edits.configs.source)
    with held_notices():
        shapes = {name: tensor.shape for name, tensor in base.items()}
        are_transformers = model_config(edits.configs.base) is not None, edits.evidence.is_pretrained or is_adapted
        route = route_between(shapes, trained, replace(edits, configs=sides), are_transformers)
        return replace(edits, base=route.run(Catalog(Info(""), dict(base))).catalog.model if route else base)


def _adapted_layers(shapes: Mapping[str, Shape], edits: Edits) -> Skeleton:
    """Returns the plain names of the weights that an adapter changes or holds. Their shapes are not known."""
    parameters = (edits.configs.find(ADAPTER) or {}).get("target_parameters") or ()
    leaves = {str(name).rpartition(".")[2] for name in parameters} - {"weight"}
    names = []
    for name in map(inside_shell, shapes):
        match = ADAPTER_TENSOR.fullmatch(name)
        is_stack = match and leaves and "experts" in match["module"].split(".")[-3:]
        names += [f"{match['module']}.{leaf}" for leaf in (leaves if is_stack else ["weight"])] if match else [name]
    return Skeleton(dict.fromkeys(filter(None, map(plain_name, names)), ()))


def _with_prefix(base: Mapping[str, Tensor], trained: Skeleton) -> Mapping[str, Tensor]:
    """Returns the base with its prefix changed to match the trained names.

    A model with a head may have been started from a folder of the bare base model, or the other way round.
    """
    strip, add = ("", "") if any(name in base for name in trained) else best_prefix(base, trained)
    return {add + name.removeprefix(strip): tensor for name, tensor in base.items() if name.startswith(strip)}


def names_in_text_model(parts: Sequence[Catalog], edits: Edits) -> dict[str, str]:
    """Returns the base's names as its text model has them, if the adapter was trained on only that, or else nothing.

    `AutoModelForCausalLM` opens some multimodal folders as their text model, without `language_model` in its names.
    """
    base, trained = edits.base or {}, _adapted_layers(_shapes(parts), edits)
    names = {name: "model." + name.removeprefix(_TEXT_MODEL) for name in base if name.startswith(_TEXT_MODEL)}
    return names if any(new in trained for new in names.values()) and base.keys().isdisjoint(names.values()) else {}


def without_peft_reference(parts: Sequence[Catalog], edits: Edits) -> Edits:
    """Returns the edits with a PEFT reference replaced by the model inside it, if the source has no adapters."""
    if edits.reference is None or not has_adapters(edits.reference) or has_adapters(_shapes(parts)):
        return edits
    return replace(edits, reference=plain_skeleton(edits.reference))


def route_to_reference(parts: Sequence[Catalog], edits: Edits) -> Route | None:
    """Returns the route from the source's layout to the reference's, or None if none is needed or possible."""
    if edits.reference is None or has_adapters(edits.reference):
        return None
    shapes = _shapes(apply_renames(parts, edits))
    if has_adapters(shapes):
        return None
    if shapes and not edits.options.merge_lora:
        shapes = {name: tensor.shape for name, tensor in (edits.base or {}).items()} | shapes
    return route_between(shapes, edits.reference, edits)


def guided_by(route: Route) -> Edits:
    """Returns the edits with the reference translated to the source's layout.

    `include` is left out, since it is about the reference's names and so comes later.
    """
    edits = route.edits
    assert edits.reference is not None
    return replace(edits, reference=route.back(edits.reference), options=edits.options.but(include=()))


def without_derived(edits: Edits) -> Edits:
    """Returns the edits with the rotary tables taken out of the reference.

    torchtitan and Meta's code compute those and once saved them, and no other layout has them.
    """
    reference = edits.reference
    assert reference is not None
    shapes = {name: shape for name, shape in reference.shapes.items() if name not in DERIVED}
    return replace(edits, reference=replace(reference, shapes=shapes))


def route_to_result(catalog: Catalog, edits: Edits, taken: Route | None) -> Route | None:
    """Returns the route to the result's layout, or None if the catalog stays in its own.

    Only an `hf` or Megatron folder, or a recipe that the user named, leads away from the layout of the source or the
    reference. `taken` is the route that has already led to the reference's.
    """
    if edits.purpose is Purpose.MEGATRON:
        return route_to_megatron(catalog, edits, taken)
    asked = edits.options.recipe
    if asked == "none" or edits.purpose.is_a_model or not catalog.model or has_adapters(catalog.model):
        return None
    if edits.purpose is not Purpose.HF and (not asked or (taken and asked in (taken.source.name, taken.target.name))):
        return None
    if taken and is_custom(edits):  # which has run already
        edits = replace(edits, options=edits.options.but(recipe=None))
        if edits.purpose is not Purpose.HF:
            return None
    if taken:  # the catalog's settings are now the reference's
        documents = {**catalog.configs} if CONFIG in catalog.configs else edits.configs.source
        edits = replace(edits, configs=replace(edits.configs, source=documents))
    # What unshard wrote may be in another layout, and so may a pytorch_model.bin.
    is_saved = edits.evidence.is_pretrained and Trait.OMITS_TIES in catalog.traits and not catalog.plain
    return route_to_output(catalog, edits, has_saved_layout=taken.target.name == "hf" if taken else is_saved)


def route_to_megatron(catalog: Catalog, edits: Edits, taken: Route | None) -> Route | None:
    """Returns the route to Megatron's layout, or None if the catalog has that already."""
    if edits.options.recipe not in (None, MEGATRON) or has_adapters(catalog.model):
        raise UsageError(
            f"A Megatron folder has the recipe {MEGATRON!r}, and no adapters. Convert to a Hugging Face folder first."
        )
    if frameworks()[MEGATRON].recognises(Side(_shapes([catalog]), {})):
        return None
    return route_to_result(
        catalog, replace(edits, options=edits.options.but(recipe=MEGATRON), purpose=Purpose.PLAIN), taken
    )


def kept_in_float32(catalog: Catalog, edits: Edits) -> Collection[str]:
    """Returns globs for what a transformers model does not cast, in a job or for its folder."""
    configs = edits.configs
    if not (edits.purpose is Purpose.HF or configs.running) or not any(
        t.dtype.name == "float32" for t in catalog.model.values()
    ):
        return ()
    config = model_config(catalog.configs) or model_config(configs.holder() or {})
    memory = in_memory(config, configs.running, catalog.model)
    return memory.float32(str(edits.dtype)) if memory else ()


def in_one_layout(
    catalogs: Sequence[Catalog],
    documents: Sequence[Documents],
    edits: Edits,
    are_pretrained: Sequence[bool],
    home: int | None = None,
) -> list[Catalog]:
    """Brings checkpoints of one model, each with its documents, into the layout of `home` or of one with a config.

    Each also gets a tied head that its folder left out, if another has that name. `are_pretrained` says which are
    folders for `from_pretrained`, since a config beside a checkpoint does not rule out a user's own layout.
    """
    if home is None:
        home = next(
            (place for place, source_documents in enumerate(documents) if model_config(source_documents)),
            len(catalogs) - 1,
        )
    target, names = Skeleton.of(catalogs[home].model), {name for catalog in catalogs for name in catalog.model}
    known = are_pretrained if is_custom(edits) else [model_config(held) is not None for held in documents]
    results = []
    for catalog, source_documents, is_known in zip(catalogs, documents, known, strict=True):
        sides = replace(edits, configs=replace(edits.configs, source=source_documents, reference=documents[home]))
        are_transformers = is_known, known[home]
        route = (
            None if catalog is catalogs[home] else route_between(_shapes([catalog]), target, sides, are_transformers)
        )
        results.append(route.run(catalog).catalog if route else catalog)
        names.update(results[-1].model)
    for place, source_documents in enumerate(documents):
        stated = next(
            (candidate for candidate in (source_documents, documents[home]) if model_config(candidate)),
            edits.configs.given,
        )
        results[place] = restore_ties(results[place], Edits(configs=Configs(source=stated)), names)
    return results
