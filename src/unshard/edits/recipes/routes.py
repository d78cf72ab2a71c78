"""Choosing recipes: out of the source's layout into `save_pretrained`'s, and from there into the one that is wanted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from unshard.catalog import Catalog, Skeleton
from unshard.edits.configs import CONFIG, Config, model_config
from unshard.edits.hf.expectation import class_of, expectations
from unshard.edits.joining.replicas import one_of
from unshard.edits.joining.ties import tie_is_broken
from unshard.edits.names.renumber import NUMBER
from unshard.edits.recipes.architectures import CLASSES, HEAD, embedding_of
from unshard.edits.recipes.direction import Shown, layout_shown, unknown_direction
from unshard.edits.recipes.fit import require_fit
from unshard.edits.recipes.frameworks import framework_of, frameworks
from unshard.edits.recipes.frameworks.base import Framework, Shapes, Side
from unshard.edits.recipes.frameworks.custom import custom_framework, installed_names
from unshard.edits.recipes.idle_steps import require_no_idle_step
from unshard.edits.recipes.in_memory import NAME as IN_MEMORY
from unshard.edits.recipes.in_memory import InMemory, in_memory
from unshard.edits.recipes.recipe import (
    Recipe,
    Translate,
    Translation,
    stand_ins,
    translate_catalog,
    translate_skeleton,
)
from unshard.edits.recipes.recorded import choose_config, require_same_settings
from unshard.edits.recipes.steps.weights import Weights, has_any
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UnsupportedError, UsageError
from unshard.messages import listed, notice
from unshard.options import flag

HF = "hf"
_UNKNOWN_SIDE = Side({}, {})


@dataclass(frozen=True)
class Layout:
    """The names and shapes that one side gives a model, and the ways between them and `save_pretrained`'s."""

    name: str = HF
    to_hf: Translate = dict
    from_hf: Translate = dict
    side: Side = _UNKNOWN_SIDE
    framework: Framework | None = None

    @staticmethod
    def of(recipe: Recipe, side: Side, framework: Framework | None = None) -> "Layout":
        return Layout(recipe.name, recipe.to_hf, partial(recipe.from_hf, wanted=side.shapes), side, framework)


@dataclass(frozen=True)
class Route:
    """The translation from one layout to another, by way of `save_pretrained`'s."""

    source: Layout
    target: Layout
    edits: Edits
    config: Config | None = None  # where a framework is on either side

    def back(self, skeleton: Skeleton) -> Skeleton:
        """Returns the target's model as the source would have it."""
        return translate_skeleton(skeleton, lambda weights: self.source.from_hf(self.target.to_hf(weights)))

    def run(self, catalog: Catalog) -> Translation:
        """Translates a catalog from the source's layout to the target's, and gives a notice for each recipe used."""
        middle = translate_catalog(catalog, self.source.to_hf)
        end = translate_catalog(self._cross(middle.catalog), self.target.from_hf)
        if end.catalog.model != catalog.model:
            ways = ((self.source.name, "into"), (self.target.name, "out of"))
            for name, way in (pair for pair in ways if pair[0] != HF):
                notice(f"The recipe {name!r} translates the model {way} the layout of save_pretrained.")
        origins = {
            name: sum((middle.origins.get(middle_name, ()) for middle_name in middle_names), ())
            for name, middle_names in end.origins.items()
        }
        return Translation(end.catalog, origins)

    def _cross(self, catalog: Catalog) -> Catalog:
        """Checks a catalog in `save_pretrained`'s layout against the config, and readies it for the target."""
        config, out_of, into = self.config, self.source.framework, self.target.framework
        if config is None or not (framework := out_of or into):
            return catalog
        require_fit(catalog.model, _with_class(config, framework), self.edits, framework.name)
        for layout in (self.source, self.target):
            if layout.framework and layout.framework.model_types is None:
                _require_steps_match(layout.framework, layout.side, catalog, config, self.edits)
        if out_of and (assumption := out_of.assumption(config, self.source.side)):
            notice(assumption)
        if self.target.side.shapes and self.edits.purpose is not Purpose.HF and self.edits.options.same_config:
            require_same_settings(config, into, self.target.side)
        records = {known.document for known in frameworks().values()}
        kept = {name: document for name, document in catalog.configs.items() if name not in records}
        if into and into.document and into.document in self.target.side.documents:
            kept[into.document] = self.target.side.documents[into.document]
        values = {name: value for name, value in catalog.model_values.items() if not name.endswith("._extra_state")}
        catalog = replace(catalog, configs={**kept, CONFIG: config}, model_values=values)
        return _with_head(catalog, config, into, self.target.side) if into else catalog


def _require_steps_match(custom: Framework, side: Side, catalog: Catalog, config: Config, edits: Edits) -> None:
    """Refuses a user's recipe that has a step for no tensor. `catalog` is in `save_pretrained`'s layout."""
    saved, with_class = [Skeleton.of(catalog.model)], _with_class(config, custom)
    if class_of(with_class) and (expected := next(expectations(with_class, edits), None)):
        saved.append(expected.skeleton)
    require_no_idle_step(Recipe(custom.name, custom.steps(config, side)), side.shapes, saved)


def _with_class(config: Config, framework: Framework) -> Config:
    """Returns the config with the class that a recipe leads to in `architectures`.

    That is the language model, unless the recipe is a user's own and the config names a class.
    """
    is_chosen = config.get("architectures") and framework.model_types is None
    name = None if is_chosen else CLASSES.get(config.get("model_type", ""))
    return {**config, "architectures": [name]} if name else config


def _with_head(catalog: Catalog, config: Config, framework: Framework, side: Side) -> Catalog:
    """Returns the catalog with a tied head added or left out, as the framework has it."""
    model, embedding = dict(catalog.model), embedding_of(config)
    is_tied = bool(config.get("tie_word_embeddings", "gemma" in config["model_type"]))
    has_head = framework.has_head(is_tied, side)
    if embedding in model and has_head and is_tied:
        model.setdefault(HEAD, model[embedding])
    elif embedding in model and not has_head and (head := model.pop(HEAD, None)) not in (None, model[embedding]):
        model[embedding] = one_of(
            embedding, [model[embedding], head], [embedding, HEAD], None, make_error=tie_is_broken
        )
    return replace(catalog, model=model)


def route_between(
    shapes: Shapes, reference: Skeleton, edits: Edits, are_transformers: tuple[bool, bool] | None = None
) -> Route | None:
    """Returns the route from a source's layout to the reference's, or None if they are alike or no recipe joins them.

    `are_transformers` says of each side whether it is known to be a transformers model or its folder.
    """
    configs, custom = edits.configs, _custom(edits)
    if edits.options.recipe == "none" or not shapes or (not custom and _covers(shapes, reference)):
        return None
    source, target = Side(shapes, configs.source), Side(reference.shapes, configs.reference)
    # A checkpoint in a user's own layout may have recorded the config too.
    is_reference_known = model_config(configs.reference) is not None and not edits.evidence.is_reference_a_checkpoint
    known = are_transformers or (_is_transformers(edits), is_reference_known)
    if are_transformers is None and known[0] == known[1]:
        _require_direction((source, target), custom, edits)
    out_of, into = (_framework_of(*pair, custom, edits) for pair in zip((source, target), known, strict=True))
    if out_of and into and out_of.has_layout_of(into):
        names = out_of.respell(shapes, reference)
        return Route(Layout(), _respelled(names, target), edits) if names else None
    if (framework := out_of or into) is None and _covers(shapes, reference):
        return None
    if framework not in (None, custom) and not (out_of and into) and not _may_be_hf(reference if out_of else shapes):
        return None
    config = choose_config(framework, source if out_of else None, configs) if framework else _stated_config(edits)
    memory = in_memory(config, configs.running, reference.shapes) if not (out_of and into) else None
    start, end = _layout(out_of, config, memory, source), _layout(into, config, memory, target)
    if memory and memory.installed and configs.running and edits.purpose.is_a_model and not into:
        # A load takes old names and the base model's prefix too, as `from_pretrained` does.
        end = Layout.of(memory.recipe, target)
        if start.name == IN_MEMORY:
            start, end = Layout(), replace(end, to_hf=dict)
    elif end.name == HF and memory:
        end = _spelled_as(reference, target, memory.recipe)
    if start.name == end.name and (end.name != HF or end.from_hf is dict):
        return None
    return Route(start, end, edits, config if framework else None)


def route_to_output(catalog: Catalog, edits: Edits, *, has_saved_layout: bool) -> Route | None:
    """Returns the way to an `hf` folder, or to the recipe that the user named. A source's own recipe leads to `hf`."""
    asked, configs, custom = edits.options.recipe or HF, edits.configs, _custom(edits)
    source = Side({name: tensor.shape for name, tensor in catalog.model.items()}, configs.source)
    is_transformers = _is_transformers(edits) and edits.purpose is not Purpose.HF
    if not is_transformers:
        _require_direction([source], custom, edits)
    out_of, into = _framework_of(source, is_transformers, custom, edits), custom or frameworks().get(str(asked))
    if out_of and into and out_of.has_layout_of(into):
        into = None
    if edits.purpose is Purpose.HF and into:
        raise UsageError(f"An hf folder has transformers' layout. For that of {into.name!r}, choose another format.")
    framework = out_of or into
    config = choose_config(framework, source if out_of else None, configs) if framework else _stated_config(edits)
    needs_memory = asked == IN_MEMORY or not (out_of or (has_saved_layout and not into))
    memory = in_memory(config, configs.running, source.shapes) if needs_memory else None
    if needs_memory and memory is None and not (into and has_saved_layout):
        _mention_unknown_layout(config, edits)
    start, end = _layout(out_of, config, memory, source), _layout(into, config, None, _UNKNOWN_SIDE)
    if asked == IN_MEMORY and memory and start.name != IN_MEMORY and edits.purpose is not Purpose.HF:
        end = Layout.of(memory.recipe, _UNKNOWN_SIDE)
    return None if start.name == end.name else Route(start, end, edits, config if framework else None)


def _custom(edits: Edits) -> Framework | None:
    """Returns the user's own recipe, if `recipe` names none of ours."""
    asked, built_in = edits.options.recipe, ("none", HF, IN_MEMORY, *frameworks())
    if asked is None or asked in built_in:
        return None
    if framework := custom_framework(asked):
        return framework
    known = listed((*built_in, *installed_names()), 30)
    raise UsageError(f"{flag('recipe')} takes a .py file or one of {known}, and got {asked!r}.")


def is_custom(edits: Edits) -> bool:
    return _custom(edits) is not None


def _is_transformers(edits: Edits) -> bool:
    """Says whether the source is a transformers model, or the weights that `from_pretrained` would read."""
    configs = edits.configs
    return edits.evidence.is_pretrained or (configs.running is not None and model_config(configs.reference) is None)


def _framework_of(side: Side, is_transformers: bool, custom: Framework | None, edits: Edits) -> Framework | None:
    """Returns the framework whose layout a side has, or None for one of transformers' layouts.

    With a user's own recipe, names and shapes decide, and where they do not, `is_transformers`.
    """
    built_in = framework_of(side)
    if custom is None:
        return built_in
    match _shown(side, custom, edits):
        case Shown.RECIPE:
            return custom
        case Shown.TRANSFORMERS:
            return None
        case Shown.NEITHER:
            return built_in or (None if is_transformers else custom)
    return None if is_transformers else custom


def _shown(side: Side, custom: Framework, edits: Edits) -> Shown:
    return layout_shown(side, custom, _with_class(choose_config(custom, None, edits.configs), custom), edits)


def _require_direction(sides: Collection[Side], custom: Framework | None, edits: Edits) -> None:
    """Refuses a user's recipe that could run either way between these sides. An `hf` result says which way."""
    if custom and edits.purpose is not Purpose.HF and all(_shown(s, custom, edits) is Shown.EITHER for s in sides):
        raise unknown_direction(custom)


def _mention_unknown_layout(config: Config | None, edits: Edits) -> None:
    """Gives a notice that the model type has no recipe, or raises if the user asked for one."""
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


def _layout(framework: Framework | None, config: Config | None, memory: InMemory | None, side: Side) -> Layout:
    """Returns a side's layout: the framework's, or else transformers' in memory, or else `save_pretrained`'s."""
    if not (framework and config):
        return Layout.of(memory.recipe, side) if memory and memory.recognises(side.shapes) else Layout(side=side)
    if framework.model_types is not None and (kind := config.get("model_type")) not in framework.model_types:
        raise UnsupportedError(
            f"The recipe {framework.name!r} is for the model types {listed(framework.model_types, 30)}, and the config "
            f"has {kind!r}. {flag('recipe', 'none')} keeps the source's own layout."
        )
    return Layout.of(Recipe(framework.name, framework.steps(config, side)), side, framework)


def _spelled_as(reference: Skeleton, side: Side, recipe: Recipe) -> Layout:
    """Returns `save_pretrained`'s layout with the reference's own names.

    A published folder may have older names than `save_pretrained` gives now, and the result is to have those.
    """
    current = recipe.to_hf(recipe.from_hf(stand_ins(reference), {}))
    old = {
        new: weight.origins[0] for new, weight in current.items() if new not in reference and len(weight.origins) == 1
    }
    return _respelled(old, side) if old else Layout(side=side)


def _respelled(names: Mapping[str, str], target: Side) -> Layout:
    """Returns a layout that only renames. `names` gives the target's name for each that it spells otherwise."""
    return Layout(HF, partial(_respell, {a: b for b, a in names.items()}), partial(_respell, names), target)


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
    """Says whether the names have an output projection that is spelled as in a Hugging Face language model."""
    return has_any(names, "self_attn.o_proj", "self_attn.o_a_proj", "attn.wo_a", "mixer.o_proj", "mixer.out_proj")
