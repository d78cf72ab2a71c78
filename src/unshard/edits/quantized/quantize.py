"""Quantizing a model to the form that its base is served in: which weights, under which names, and their config."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from unshard.catalog import Catalog, Skeleton, Tensor, Trait
from unshard.catalog.names import matches
from unshard.catalog.operations.moves import unstacked
from unshard.catalog.operations.quantize import in_float4, in_float8
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.edits.adapters.peft import has_adapters
from unshard.edits.configs import CONFIG, Config, model_config
from unshard.edits.names.renumber import NUMBER
from unshard.edits.quantized.methods import KEY, settings_of
from unshard.edits.quantized.scales import MXFP4_BLOCK, find_scales, leaf_of, module_of
from unshard.edits.recipes.architectures import CLASSES
from unshard.edits.recipes.in_memory import in_memory, installed_model
from unshard.edits.recipes.recipe import translate_skeleton
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UnsupportedError, UsageError, tolerating_errors
from unshard.messages import counted, listed, notice
from unshard.options import flag

Model = Mapping[str, Tensor]
_SKIPPED = "modules_to_not_convert"
_FP8: Config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MXFP4_SKIPS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_MXFP4: Config = {"quant_method": "mxfp4", _SKIPPED: _MXFP4_SKIPS}
# No loader expects scales for these: embeddings, heads and routers.
_NEVER = re.compile(r".*(embed|relative_attention_bias|head|eh_proj|router).*|.*\.gate")
# Nor do the published models have any for these: small gates, and the encoders of other senses.
_SELDOM = re.compile(r".*(visual|vision|audio|projector).*|.*\.(shared_expert_gate|in_proj_(a|b|ba))")


def quantized(catalog: Catalog, uncast: Model, edits: Edits) -> Catalog:
    """Replaces the weights that `quantize` is for by codes and scales. Those come from `uncast`, to round only once."""
    method = str(edits.options.quantize)
    _require_plain_weights(catalog, edits)
    documents = (edits.configs.given, edits.configs.reference, edits.configs.base, edits.configs.source)
    stated = next((form for form in map(settings_of, documents) if form and form.get("quant_method") == method), None)
    tied = {name for pair in catalog.ties.items() for name in pair}
    weights = {name: tensor for name, tensor in uncast.items() if tensor.dtype.is_floating and tensor.box.size}
    is_free = {name: name not in tied and not matches(name, edits.options.keep_dtype) for name in weights}
    free = {name: tensor for name, tensor in weights.items() if is_free[name]}
    if method == "fp8":
        results, settings = _in_fp8(weights, free, stated, model_config(catalog.configs), edits)
    else:
        results, settings = _in_mxfp4(weights, free, stated)
    notice(f"Quantized to {method}: {counted(len(results), 'weight')}, {listed(results, 3)}.")
    model = {
        new: stored
        for name, tensor in catalog.model.items()
        for new, stored in results.get(name, {name: tensor}).items()
    }
    described = {CONFIG: {**config, KEY: settings}} if (config := model_config(catalog.configs)) else {}
    return replace(catalog, model=model, configs=catalog.configs | described)


def _require_plain_weights(catalog: Catalog, edits: Edits) -> None:
    """Refuses to quantize a result that is for training, has adapters, or is quantized already."""
    option = flag("quantize")
    is_resumable = Trait.RUNNING in catalog.traits and catalog.optimizers
    if is_resumable or edits.options.part != "model" or edits.purpose is Purpose.MEGATRON:
        raise UsageError(
            f"{option} is for a model that is to be served, and this result is for training. Leave it out."
        )
    if has_adapters(catalog.model):
        raise UsageError(f"The model has adapters, which {option} cannot take. Pass {flag('merge_lora')}.")
    if scales := find_scales(catalog.model):
        raise UsageError(
            f"{listed(scales, 3)} are quantized already. Leave out {option}; or to quantize them anew, add "
            f"{flag('dtype', 'bfloat16')}."
        )


def _in_fp8(
    weights: Model, free: Model, stated: Config | None, config: Config | None, edits: Edits
) -> tuple[dict[str, Model], Config]:
    """Returns the FP8 codes and scales that replace each chosen weight, and the `quantization_config` for them.

    `free` are the weights that may be quantized, and `stated` is the base's `quantization_config`, if it has one.
    """
    settings = {**_FP8, **(stated or {})}
    block = _require_block(settings)
    matrices = {module_of(name): t for name, t in weights.items() if len(t.shape) == 2 and leaf_of(name) == "weight"}
    skips = settings.get(_SKIPPED) or settings.get("ignored_layers") or []
    candidates = {module for module in matrices if f"{module}.weight" in free and not _is_skipped(module, skips)}
    if (in_base := _scaled_in_base(edits)) is not None:
        chosen, expected = candidates & in_base, in_base
    else:
        chosen = _linear_layers(candidates, config, is_stated=stated is not None)
        expected = {layer for layer in matrices if not _is_skipped(layer, skips) and not _NEVER.fullmatch(layer)}
    if config and not stated:  # transformers takes a block's size from the number of scales
        ragged = {
            _unit(layer)
            for layer in chosen
            if any(n > size and n % size for n, size in zip(matrices[layer].shape, block, strict=True))
        }
        if left := sorted(layer for layer in chosen if _unit(layer) in ragged):
            notice(f"Not quantized, since their layers are not made of whole blocks: {listed(left, 3)}.")
        chosen.difference_update(left)
    _require_whole_experts(chosen, matrices)
    if not chosen:
        raise UnsupportedError(f"The model has no linear weight in a numbered layer that {flag('quantize')} can take.")
    stacks = _stacked_experts(weights, config)
    if not stated or stacks or (expected & matrices.keys()) - chosen:
        left = [
            layer.partition(".experts.")[0] + ".experts" * (".experts." in layer)
            for layer in matrices
            if layer not in chosen
        ]
        stated = settings | {_SKIPPED: list(dict.fromkeys([*skips, *left, *stacks, "lm_head"]))}
    results: dict[str, Model] = {}
    for module in (layer for layer in matrices if layer in chosen):
        name, is_exact = f"{module}.weight", settings.get("scale_fmt") == "ue8m0"
        pair = in_float8(name, matrices[module], block, powers_of_two=is_exact)
        results[name] = dict(zip((name, f"{name}_scale_inv"), pair, strict=True))
    return results, stated


def _stacked_experts(weights: Model, config: Config | None) -> list[str]:
    """Returns the modules whose experts are saved as one tensor, and so stay plain, by the names that a loader has."""
    stacks = Skeleton({name: tensor.shape for name, tensor in weights.items() if len(tensor.shape) == 3})
    names = list(stacks)
    with tolerating_errors():
        if names and (memory := in_memory(config, None, weights)):
            names += translate_skeleton(stacks, lambda saved: memory.recipe.from_hf(saved, {}))
    return list(dict.fromkeys(module_of(name) for name in names if ".experts." in name))


def _require_block(settings: Config) -> tuple[int, int]:
    """Returns the size of a block, unless the base has a form of FP8 that needs more than its weights to make."""
    sizes = settings["weight_block_size"]
    needs = {"fmt": "e4m3", "activation_scheme": "dynamic", "expert_dtype": "fp8", "modules_to_convert": None}
    odd = [f"{key}={settings[key]!r}" for key, value in needs.items() if (settings.get(key) or value) != value]
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and 0 < n <= 4096 for n in sizes)):
        odd.append(f"weight_block_size={sizes!r}")
    if odd:
        raise UnsupportedError(
            f"The base's {KEY} has {', '.join(odd)}, and unshard writes only e4m3 in blocks, with no calibration. "
            f"For that form, give {flag('config')} a config without a {KEY}."
        )
    return sizes[0], sizes[1]


def _is_skipped(module: str, skips: Collection[str]) -> bool:
    """Says whether `skips` lists a module. As in transformers, each is a pattern for a name's start, or its end."""
    for words in skips:
        with suppress(re.error):
            if module.endswith(words) or re.match(rf"(?:{words})(?:(?<=\.)|(?=\.|$))", module):
                return True
    return False


def _scaled_in_base(edits: Edits) -> set[str] | None:
    """Returns the modules that have scales in the base, if its weights lie beside its config."""
    for config, skeleton in edits.evidence.models_beside():
        scaled = {module_of(name) for name in skeleton if leaf_of(name) == "weight_scale_inv"}
        if scaled and KEY in config:
            return scaled
    return None


def _linear_layers(modules: Collection[str], config: Config | None, *, is_stated: bool) -> set[str]:
    """Returns those of the modules that a loader would give scales to: linear ones in numbered layers."""
    kind, not_linear = (config or {}).get("model_type"), set[str]()
    if kind == "gpt2":  # whose matrices are transposed
        return set()
    if config and kind not in CLASSES and (installed := installed_model(config, ())):
        not_linear = installed.other_matrices()
    layers = {module for module in modules if NUMBER.search(f"{module}.") and leaf_of(module) not in not_linear}
    return {
        module for module in layers if not _NEVER.fullmatch(module) and (is_stated or not _SELDOM.fullmatch(module))
    }


def _unit(module: str) -> str:
    """Returns the attention or the MLP around a module. Servers fuse its matrices, which must then be alike."""
    return module.partition(".experts.")[0] + ".experts" if ".experts." in module else module_of(module)


def _require_whole_experts(chosen: Collection[str], matrices: Collection[str]) -> None:
    """Refuses a choice that quantizes only some of a layer's experts."""
    units = {_unit(module) for module in chosen if ".experts." in module}
    if left := [module for module in matrices if module not in chosen and _unit(module) in units]:
        raise UsageError(
            f"{listed(left, 3)} would stay plain beside quantized experts, and loaders stack them. Leave out all of a "
            "layer's experts, or none."
        )


def _in_mxfp4(weights: Model, free: Model, stated: Config | None) -> tuple[dict[str, Model], Config]:
    """Returns the MXFP4 blocks and scales that replace each stack of gpt-oss's experts, and their config.

    gpt-oss has each expert's matrix transposed, and its quantized form does not.
    """
    experts = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    experts = [name for name in experts if f"{name}_bias" in weights and len(weights[name].shape) == 3]
    settings = dict(stated or _MXFP4)
    skips = list(settings.get(_SKIPPED) or ())
    kept = {module_of(name) for name in experts if name not in free}
    results: dict[str, Model] = {}
    for name in (
        stack for stack in experts if module_of(stack) not in kept and not _is_skipped(module_of(stack), skips)
    ):
        total, inputs, rows = weights[name].shape
        if inputs % MXFP4_BLOCK:
            raise UnsupportedError(f"{name!r} has {inputs} inputs, and MXFP4 takes blocks of {MXFP4_BLOCK}. Use fp8.")
        pairs = [in_float4(name, transposed(unstacked(weights[name], n), 0, 1), MXFP4_BLOCK) for n in range(total)]
        blocks = [reshaped(codes, (rows, inputs // MXFP4_BLOCK, MXFP4_BLOCK // 2)) for codes, _ in pairs]
        results[name] = {f"{name}_blocks": stacked(blocks), f"{name}_scales": stacked([scale for _, scale in pairs])}
    if experts and not results:
        raise UsageError(
            f"No experts are left for {flag('quantize', 'mxfp4')}: {flag('keep_dtype')} or the base's {KEY} spares "
            "all. A layer's experts are quantized together or not at all."
        )
    if not results:
        raise UnsupportedError(
            f"{flag('quantize', 'mxfp4')} is for the experts of gpt-oss, which this model lacks. Use fp8 for others."
        )
    return results, settings | ({_SKIPPED: skips + sorted(kept)} if kept else {})
