"""PEFT's names.

A `PeftModel` puts `base_model.model.` in front of every name, moves an adapted layer's weights to `base_layer`, and
keeps a fully trained module twice, as `original_module` and `modules_to_save.<adapter>`. An adapter folder has the same
names without the adapter's own, and only what was trained.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from unshard.catalog import Catalog, Skeleton
from unshard.edits.configs import ADAPTER, Config, differences
from unshard.edits.hf.tied_head import is_table
from unshard.edits.names.naming import rename
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError
from unshard.messages import listed
from unshard.options import flag

# A tensor of the adapter itself.
ADAPTER_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<kind>weight|bias))?"
)
TOKENS, MAGNITUDES = "token_adapter.trainable_tokens_delta", "lora_magnitude_vector"
_SHELL = re.compile(r"(?<![^.])base_model\.model\.")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_REPEAT = re.compile(r"\.modules_to_save(?=\.[^.]+$)")
_ORIGINAL = ".original_module."
_WRAPPED = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices")
_LEAVE_TO_PEFT = "Load it into its PEFT model with unshard.load, and call that one's save_pretrained."


def has_adapters(names: Collection[str]) -> bool:
    return any(".lora_" in name and ADAPTER_TENSOR.fullmatch(name) for name in names)


def is_adapter_folder(names: Collection[str]) -> bool:
    """Says whether the names are as PEFT's `save_pretrained` gives them, without the adapter's name in them."""
    return any(match and not match["adapter"] for match in map(ADAPTER_TENSOR.fullmatch, names))


def plain_name(name: str) -> str | None:
    """Returns a PEFT name as the plain model has it, or None for the original of a module that was trained in full."""
    return None if _ORIGINAL in name else _WRAPPED.sub("", _TRAINED_COPY.sub("", _SHELL.sub("", name, count=1)))


def inside_shell(name: str) -> str:
    """Returns what follows `base_model.model.` in a name, or the whole name if it lacks that."""
    return _SHELL.split(name, maxsplit=1)[-1]


def _saved_name(name: str) -> str:
    """Returns what an adapter folder calls the tensor."""
    if match := ADAPTER_TENSOR.fullmatch(name):
        kind = f".{match['kind']}" if match["kind"] and match["part"] != MAGNITUDES else ""
        name = f"{match['module']}.{match['part']}{kind}"
    return f"base_model.model.{_TRAINED_COPY.sub('', inside_shell(name))}"


def adapter_names(names: Collection[str]) -> list[str]:
    """Lists the names of the adapters that the tensors belong to, such as `default`."""
    return sorted({str(match["adapter"]) for match in map(ADAPTER_TENSOR.fullmatch, names) if match})


def plain_skeleton(skeleton: Skeleton) -> Skeleton:
    """Returns the base model inside a PEFT model."""
    plain = {name: new for name in skeleton if not ADAPTER_TENSOR.fullmatch(name) and (new := plain_name(name))}
    ties = {plain[name]: plain[first] for name, first in skeleton.ties.items() if name in plain and first in plain}
    return Skeleton({new: skeleton.shapes[name] for name, new in plain.items()}, ties)


def in_peft_names(base: Collection[str], source: Collection[str]) -> dict[str, str]:
    """Returns, for each name of the plain model, what the PEFT model in `source` calls that weight."""
    prefix = next((name[: shell.end()] for name in source if (shell := _SHELL.search(name))), "")
    adapter_matches = filter(None, map(ADAPTER_TENSOR.fullmatch, source))
    homes = {
        match["module"]: "token_adapter.base_layer" if match["part"] == TOKENS else "base_layer"
        for match in adapter_matches
    }
    homes |= {name[: copy.start()]: "original_module" for name in source if (copy := _TRAINED_COPY.search(name))}

    def spelled(name: str) -> str:
        for dot in re.finditer(r"\.", name):
            if (path := name[: dot.start()]) in homes:
                while path in homes:  # each adapted parameter of one module wraps it once more
                    path = f"{path}.{homes[path]}"
                return path + name[dot.start() :]
        return name

    return {name: spelled(prefix + name) for name in base}


def without_repeats(catalog: Catalog, edits: Edits) -> Catalog:
    """Drops each `modules_to_save` tensor that equals the one saved under its module's own name.

    Where tokens were added, PEFT saves an embedding that it trained in full under both.
    """
    model = catalog.model
    twins = {name: _REPEAT.sub("", name) for name in model if _REPEAT.search(name)}
    pairs = {name: (model[name], model[twin]) for name, twin in twins.items() if twin in model}
    repeats = {name for name, pair in pairs.items() if edits.comparisons.are_equal(name, [pair])}
    return rename(catalog, lambda name: None if name in repeats else name) if repeats else catalog


def into_peft_model(catalog: Catalog, edits: Edits) -> Catalog:
    """Gives an adapter folder's tensors, or a plain model's, the names of the PEFT model that is the reference."""
    reference, is_adapted = edits.reference or Skeleton({}), has_adapters(catalog.model)
    if is_adapted and edits.options.same_config:
        _compare_scaling(edits)
    if is_adapted and not is_adapter_folder(catalog.model):
        return catalog
    if is_adapted and len(adapters := adapter_names(reference)) > 1:
        raise AmbiguityError(f"The model has the adapters {listed(adapters)}. Choose one with PEFT's load_adapter.")

    def key(name: str) -> str | None:
        return _saved_name(name) if ADAPTER_TENSOR.fullmatch(name) else plain_name(name)

    catalog = without_repeats(catalog, edits)
    name_by_key = {key(name): name for name in catalog.model if _ORIGINAL not in name}
    spelling = {name_by_key[key(name)]: name for name in reference if key(name) in name_by_key}
    # A module that is trained in full starts as a copy of its original.
    untrained = (edits.base or {}) if is_adapted else catalog.model
    originals = {name: plain_name(name.replace(_ORIGINAL, ".")) for name in reference if _ORIGINAL in name}
    supplied = {name: untrained[plain] for name, plain in originals.items() if plain and plain in untrained}
    result = rename(catalog, lambda name: spelling.get(name, name))
    return replace(result, model=supplied | result.model)


def _compare_scaling(edits: Edits) -> None:
    """Refuses a model whose adapter is scaled otherwise than the checkpoint's was.

    The scale is in no tensor, so the model applies its own to whatever it is given.
    """
    in_model, in_checkpoint = edits.configs.reference.get(ADAPTER, {}), edits.configs.source.get(ADAPTER, {})
    if changed := differences({key: in_model.get(key) for key in _SCALING}, in_checkpoint):
        raise MismatchError(
            f"The model's adapter has other settings than the checkpoint's was trained with: {changed}. Build it from "
            f"the {ADAPTER} of the checkpoint. If the change is meant, pass {flag('same_config')}."
        )


def refuse_other_methods(catalog: Catalog, config: Config | None) -> None:
    """Refuses to make a folder of a PEFT model whose method is not LoRA."""
    method = (config or {}).get("peft_type")
    if method not in (None, "LORA") and any(
        name.startswith(("base_model.", "prompt_encoder.")) for name in catalog.model
    ):
        raise UnsupportedError(
            f"The source has a PEFT adapter of the type {method!r}, and unshard writes only LoRA's folder. "
            f"{_LEAVE_TO_PEFT}"
        )


def as_adapter_folder(catalog: Catalog, config: Config | None) -> Catalog:
    """Gives an adapter the names and the config of PEFT's folder. A whole PEFT model has no folder that opens."""
    wrapped = {
        name.rpartition(".base_layer.")[0]
        for name in catalog.model
        if not ADAPTER_TENSOR.fullmatch(name) and not name.endswith(".bias")
    }
    adapted = {match["module"] for match in map(ADAPTER_TENSOR.fullmatch, catalog.model) if match}
    # An adapter has the base's embedding and head where tokens were added, so other layers tell.
    layers = {module for module in adapted if not is_table(f"{plain_name(module)}.weight")} or adapted
    if len(names := adapter_names(catalog.model)) > 1:
        raise UnsupportedError(f"The model has the adapters {listed(names)}, and a folder holds one. {_LEAVE_TO_PEFT}")
    if not is_adapter_folder(catalog.model) and layers & wrapped:
        raise MismatchError(
            f"The names are those of a PEFT model, which from_pretrained does not know. {flag('merge_lora')} "
            f"restores them. For the adapter alone, pass {flag('include', '*.lora_*')}, and likewise what else was "
            "trained, such as '*.modules_to_save.*'."
        )
    if config is None:
        raise MismatchError(
            f"The source is an adapter, and PEFT opens none without its {ADAPTER}. Pass {flag('config')} with the "
            "folder that has it, or write a safetensors file."
        )
    tied = {name for name in catalog.ties if TOKENS in name}  # a head's rows are the embedding's
    catalog = rename(catalog, lambda name: None if name in tied else _saved_name(name))
    return replace(catalog, configs={ADAPTER: {**config, "inference_mode": True}})
