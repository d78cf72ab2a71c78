"""Checking a model's names and shapes against what its consumer expects."""

from collections.abc import Collection
from typing import NamedTuple

from unshard.catalog import Shape, Skeleton
from unshard.catalog.names import is_derived, matches
from unshard.edits.configs import Config
from unshard.edits.hf.expectation import Expectation, Model, predicts_further_tokens
from unshard.edits.names.renumber import NUMBER
from unshard.edits.quantized.scales import may_be_quantized, module_of
from unshard.errors import tolerating_errors
from unshard.options import Options


class Verdict(NamedTuple):
    """How a model's tensors differ from those that its consumer, such as `from_pretrained`, expects."""

    missing: list[str]  # the consumer would make these at random
    ignored: list[str]  # it would not load these, which training may have changed
    misshapen: dict[str, Shape]  # as it wants them
    unused: list[str]  # it would not load these either, and no harm is done
    ties: dict[str, str]  # for each further name of a weight, the one that is saved

    @property
    def fits(self) -> bool:
        return not (self.missing or self.ignored or self.misshapen)


class Judge(NamedTuple):
    """Compares a model with an expectation, knowing which of its tensors may be missing or left over."""

    options: Options
    from_base: Collection[str]  # the names that `fill_from` has supplied
    carried: Collection[str]  # the names in a published folder that the model comes from
    is_quantized: bool
    is_whole: bool  # whatever wrote the config wrote these tensors with it

    def judge(self, model: Model, config: Config, expected: Expectation) -> Verdict:
        """Returns the verdict on a model's names as they are, or as the consumer converts them if only those fit."""
        verdict = self._compare(model, config, expected, expected.skeleton)
        if not verdict.fits and expected.as_loaded:
            with tolerating_errors():
                loaded, skeleton = expected.as_loaded(model)
                spelling = {tensor: name for name, tensor in model.items()}
                origins = {name: spelling.get(tensor, name) for name, tensor in loaded.items()}
                again = self._respelled(origins)._compare(loaded, config, expected, skeleton)
                if again.fits:
                    return again._replace(unused=[origins[name] for name in again.unused], ties={})
        return verdict

    def _respelled(self, origins: dict[str, str]) -> "Judge":
        """Returns this judge for converted names. `origins` gives the name that each had before."""
        from_base = {name for name, origin in origins.items() if origin in self.from_base}
        carried = {name for name, origin in origins.items() if origin in self.carried}
        return self._replace(from_base=from_base, carried=carried)

    def _compare(self, model: Model, config: Config, expected: Expectation, skeleton: Skeleton) -> Verdict:
        held, modules = {skeleton.first_name(name) for name in model}, set(map(module_of, skeleton))
        unknown = [name for name in model if name not in skeleton]
        kinds = {NUMBER.sub("#", module) for module in modules} if unknown else set()
        stacks = {kind.partition("#")[0] for kind in kinds if "#" in kind}
        packed = _quantized_modules(model, skeleton, modules) if self.is_quantized else {}

        def is_harmless(name: str) -> bool:
            if is_derived(name) or expected.computes(name) or name in self.from_base or name in packed:
                return True
            # A published folder has the heads of its pre-training. Further layers or biases are another matter.
            is_head = module_of(name) not in modules and NUMBER.sub("#", name).partition("#")[0] not in stacks
            return predicts_further_tokens(name, config, model) or (is_head and name in self.carried)

        def may_lack(name: str) -> bool:
            if self.options.include or matches(name, self.options.exclude) or module_of(name) in quantized:
                return True
            if expected.is_a_sample and (is_derived(name) or predicts_further_tokens(name, config, skeleton.shapes)):
                return True
            # A class may be built without its pooler, and a folder may be older than a vector such as wav2vec2's mask.
            is_vector = not NUMBER.search(name) and not name.endswith((".weight", ".bias", "_mean", "_var"))
            is_optional = name.startswith("pooler.") or (is_vector and bool(self.carried))
            return expected.may_lack(name) or (self.is_whole and is_optional)

        quantized, unused = set(packed.values()), set(filter(is_harmless, unknown))
        shapes = {name: shape for name, shape in skeleton.shapes.items() if module_of(name) not in quantized}
        return Verdict(
            [name for name in skeleton if skeleton.first_name(name) not in held and not may_lack(name)],
            [name for name in unknown if name not in unused],
            {name: shape for name, shape in shapes.items() if name in model and model[name].shape != shape},
            [name for name in unknown if name in unused],
            dict(skeleton.ties),
        )


def _quantized_modules(model: Model, skeleton: Skeleton, modules: set[str]) -> dict[str, str]:
    """Returns the tensors that a quantizer has made, each with the module that it is in.

    The quantizer decides their names and shapes, so only that the module is there can be proven.
    """
    homes: dict[str, str] = {}
    for name, tensor in model.items():
        if name not in skeleton or may_be_quantized(tensor):
            module = module_of(name)
            while module and module not in modules and not module.rpartition(".")[2].isdecimal():
                module = module_of(module)
            is_in_a_layer = module and (module in modules or any(known.startswith(f"{module}.") for known in modules))
            homes |= {name: module} if is_in_a_layer else {}
    return homes
