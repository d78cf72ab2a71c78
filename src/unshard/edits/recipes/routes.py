"""Choosing recipes: out of the source's layout into `save_pretrained`'s, and from there into the one that is wanted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from unshard.catalog import Catalog, Shape, Skeleton
from unshard.edits.configs import CONFIG, MEGATRON, META, Config, Documents, model_config
from unshard.edits.joining.replicas import one_of
from unshard.edits.joining.ties import tie_is_broken
from unshard.edits.names.renumber import NUMBER
from unshard.edits.recipes import frameworks, megatron
from unshard.edits.recipes.architectures import EMBEDDING, HEAD, causal_skeleton, require_shapes
from unshard.edits.recipes.in_memory import NAME as IN_MEMORY
from unshard.edits.recipes.in_memory import InMemory, in_memory
from unshard.edits.recipes.recipe import (
    Recipe,
    Translate,
    Translation,
    has_any,
    stand_ins,
    translate_catalog,
    translate_skeleton,
)
from unshard.edits.recipes.steps import Weights
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UnsupportedError, UsageError
from unshard.messages import listed, notice
from unshard.options import flag

HF = "hf"
Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class Layout:
    name: str = HF
    to_hf: Translate = dict
    from_hf: Translate = dict
    shapes: Shapes = field(default_factory=dict)  # of the side that has this layout, where they are known

    @staticmethod
    def of(recipe: Recipe, shapes: Shapes) -> "Layout":
        return Layout(recipe.name, recipe.to_hf, partial(recipe.from_hf, wanted=shapes), shapes)

    @property
    def is_framework(self) -> bool:
        return self.name in frameworks.NAMES


@dataclass(frozen=True)
class Route:
    source: Layout
    target: Layout
    edits: Edits
    config: Config | None = None  # where a framework is on either side

    def back(self, skeleton: Skeleton) -> Skeleton:
        """Returns the target's model as the source would have it."""
        return translate_skeleton(skeleton, lambda weights: self.source.from_hf(self.target.to_hf(weights)))

    def run(self, catalog: Catalog) -> Translation:
        middle = translate_catalog(catalog, self.source.to_hf)
        end = translate_catalog(self._cross(middle.catalog), self.target.from_hf)
        if end.catalog.model != catalog.model:
            ways = ((self.source.name, "into"), (self.target.name, "out of"))
            for name, way in (pair for pair in ways if pair[0] != HF):
                notice(f"The recipe {name!r} translates the model {way} the layout of save_pretrained.")
        origins = {name: sum((middle.origins.get(one, ()) for one in own), ()) for name, own in end.origins.items()}
        return Translation(end.catalog, origins)

    def _cross(self, catalog: Catalog) -> Catalog:
        """Checks a catalog in `save_pretrained`'s layout against the config, and readies it for the target."""
        config, configs = self.config, self.edits.configs
        if config is None:
            return catalog
        require_shapes(catalog.model, causal_skeleton(config))
        if self.source.is_framework:
            frameworks.mention_assumptions(self.source.name, config, configs.own)
        if self.target.shapes and self.edits.purpose is not Purpose.HF and self.edits.options.same_config:
            frameworks.require_same_settings(config, configs.reference, self.target.shapes)
        kept = {name: document for name, document in catalog.configs.items() if name not in (MEGATRON, META)}
        if self.target.name == "megatron" and MEGATRON in configs.reference:
            kept[MEGATRON] = configs.reference[MEGATRON]
        values = {name: value for name, value in catalog.model_values.items() if not name.endswith("._extra_state")}
        catalog = replace(catalog, configs={**kept, CONFIG: config}, model_values=values)
        return self._with_targets_head(catalog, config) if self.target.is_framework else catalog

    def _with_targets_head(self, catalog: Catalog, config: Config) -> Catalog:
        """torchtitan lists a tied weight twice, and Megatron once."""
        model, is_tied = dict(catalog.model), config.get("tie_word_embeddings")
        has_head = self.target.name != "megatron" or (
            megatron.HEAD in self.target.shapes if self.target.shapes else not is_tied
        )
        if EMBEDDING in model and has_head and is_tied:
            model.setdefault(HEAD, model[EMBEDDING])
        elif EMBEDDING in model and not has_head and (head := model.pop(HEAD, None)) not in (None, model[EMBEDDING]):
            copies = [model[EMBEDDING], head]
            model[EMBEDDING] = one_of(EMBEDDING, copies, [EMBEDDING, HEAD], None, complaint=tie_is_broken)
        return replace(catalog, model=model)


def route_between(source: Shapes, target: Skeleton, edits: Edits) -> Route | None:
    """Returns None where the two are in one layout, or in layouts that no recipe connects."""
    if edits.options.recipe == "none" or not source or _covers(source, target):
        return None
    configs = edits.configs
    out_of = frameworks.framework_of(source, configs.own)
    into = frameworks.framework_of(target.shapes, configs.reference)
    if out_of == into == "megatron" and (norms := megatron.respell_norms(source, target)):
        return Route(Layout(), _respelled(norms, target), edits)
    if framework := out_of or into:
        is_connected = _may_be_hf(target.shapes if out_of else source)
        if frameworks.are_alike(out_of, into) if out_of and into else not is_connected:
            return None
    config = frameworks.choose_config(framework, configs, source) if framework else _stated_config(edits)
    memory = in_memory(config, configs.running, target.shapes) if not (out_of and into) else None
    start = _layout(out_of, config, memory, source, configs.own)
    end = _layout(into, config, memory, target.shapes, configs.reference)
    if memory and memory.installed and configs.running and edits.purpose.is_a_model and not into:
        # A load takes old names and the base model's prefix too, as `from_pretrained` does.
        end = Layout.of(memory.recipe, target.shapes)
        if start.name == IN_MEMORY:
            start, end = Layout(), replace(end, to_hf=dict)
    elif end.name == HF and memory:
        end = _spelled_as(target, memory.recipe)
    if start.name == end.name and (end.name != HF or end.from_hf is dict):
        return None
    return Route(start, end, edits, config if framework else None)


def route_to_output(catalog: Catalog, edits: Edits, *, has_saved_layout: bool) -> Route | None:
    """Is for an `hf` folder, and for a recipe that the user named. One for the source's own layout leads to `hf`."""
    asked, configs = edits.options.recipe or HF, edits.configs
    if asked not in (HF, IN_MEMORY, *frameworks.NAMES):
        known = listed(("none", HF, IN_MEMORY, *frameworks.NAMES), 9)
        raise UsageError(f"{flag('recipe')} takes one of {known}, and got {asked!r}.")
    shapes = {name: tensor.shape for name, tensor in catalog.model.items()}
    out_of = frameworks.framework_of(shapes, configs.own)
    into = asked if asked in frameworks.NAMES and not (out_of and frameworks.are_alike(out_of, asked)) else None
    if edits.purpose is Purpose.HF and into:
        raise UsageError(f"An hf folder has transformers' layout. For that of {into!r}, choose another format.")
    framework = out_of or into
    config = frameworks.choose_config(framework, configs, shapes) if framework else _stated_config(edits)
    needs_memory = asked == IN_MEMORY or not (out_of or (has_saved_layout and not into))
    memory = in_memory(config, configs.running, shapes) if needs_memory else None
    if needs_memory and memory is None:
        _mention_unknown_layout(config, edits)
    start, end = _layout(out_of, config, memory, shapes, configs.own), _layout(into, config, None, {}, {})
    if asked == IN_MEMORY and memory and start.name != IN_MEMORY and edits.purpose is not Purpose.HF:
        end = Layout.of(memory.recipe, {})
    return None if start.name == end.name else Route(start, end, edits, config if framework else None)


def _mention_unknown_layout(config: Config | None, edits: Edits) -> None:
    if config is None and edits.options.recipe:
        raise UsageError(f"{flag('recipe', edits.options.recipe)} goes by the model's type. Pass {flag('config')}.")
    if config is None or "model_type" not in config or "auto_map" in config:
        return
    unknown = (
        f"unshard has no recipe for {config['model_type']!r}, and no installed transformers 5 can build that model"
    )
    if edits.options.recipe:
        raise UnsupportedError(f"{unknown}. Install a release that can.")
    notice(f"{unknown}. The names stay as they are: from_pretrained takes them, and other readers may not.")


def _stated_config(edits: Edits) -> Config | None:
    holder = edits.configs.holder()
    return model_config(holder) if holder else None


def _layout(
    framework: str | None, config: Config | None, memory: InMemory | None, shapes: Shapes, documents: Documents
) -> Layout:
    if framework and config:
        return Layout.of(frameworks.recipe_for(framework, config, shapes, documents), shapes)
    return Layout.of(memory.recipe, shapes) if memory and memory.recognises(shapes) else Layout(shapes=shapes)


def _spelled_as(reference: Skeleton, recipe: Recipe) -> Layout:
    """A published folder may have older names than `save_pretrained` gives now, and the result is to have its own."""
    current = recipe.to_hf(recipe.from_hf(stand_ins(reference), {}))
    old = {new: own[0] for new, (_, own) in current.items() if new not in reference and len(own) == 1}
    return _respelled(old, reference) if old else Layout(shapes=reference.shapes)


def _respelled(names: Mapping[str, str], target: Skeleton) -> Layout:
    return Layout(HF, partial(_respell, {a: b for b, a in names.items()}), partial(_respell, names), target.shapes)


def _respell(names: Mapping[str, str], weights: Weights) -> Weights:
    return {names.get(name, name): weight for name, weight in weights.items()}


def _covers(source: Shapes, target: Skeleton) -> bool:
    """Says whether the source has all of the target's names, up to their numbers. Stacked experts may be transposed."""
    if any(len(shape) == 3 and source.get(name, shape) != shape for name, shape in target.shapes.items()):
        return False
    held = {target.first_name(name) for name in source}
    absent = {NUMBER.sub("#", name) for name in target if target.first_name(name) not in held}
    return not absent or absent <= {NUMBER.sub("#", name) for name in source}


def _may_be_hf(names: Collection[str]) -> bool:
    return has_any(names, "self_attn.o_proj")
