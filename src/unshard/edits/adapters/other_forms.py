"""Adapters that PEFT did not save. Those of diffusers get PEFT's form, and the others are refused as what they are."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, Tensor
from unshard.edits.adapters.peft import ADAPTER_TENSOR
from unshard.edits.configs import ADAPTER, CONFIG, HEADER, Config, is_diffusers, without_header_entries
from unshard.edits.names.naming import all_names, rename
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError, parsing
from unshard.messages import listed, notice
from unshard.options import flag
from unshard.schema import decode_json

_SETTINGS = "lora_adapter_metadata"  # in the header: PEFT's settings, each behind the name of its component
_DOWN_AND_UP = re.compile(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$")  # as diffusers' training scripts save them
_FORMS = {
    "a LoRA in kohya's form": re.compile(r"\.lora_(down|up)\.weight$"),
    "a LyCORIS adapter": re.compile(r"\.(hada_w1_a|lokr_w1(_a)?|oft_blocks)$"),
    "a LoRA in an old form of diffusers": re.compile(r"_lora\.(down|up)\.weight$"),
}


def in_pefts_form(parts: list[Catalog], edits: Edits) -> tuple[list[Catalog], Edits]:
    """Gives a diffusers LoRA PEFT's names, and returns it with edits that have the settings from its file's header.

    Of a pipeline's LoRA, only the component that the base is stays.
    """
    if any(map(_DOWN_AND_UP.search, all_names(parts))):
        parts = [rename(part, _as_factor) for part in parts]
    names = all_names(parts)
    if ADAPTER not in edits.configs.source:
        _refuse_other_forms(names)
    header = parts[0].configs.get(HEADER, {})
    component = _component({name: t for part in parts for name, t in part.model.items()}, edits)
    if _SETTINGS in header:
        with parsing(f"The header's {_SETTINGS}"):
            settings = decode_json(header[_SETTINGS], dict)
        lora_settings = {
            key.removeprefix(component): value for key, value in settings.items() if key.startswith(component)
        }
        documents: Any = ChainMap({ADAPTER: _as_config(lora_settings)}, edits.configs.source)  # type: ignore[arg-type]
        edits = replace(edits, configs=replace(edits.configs, source=documents)) if "r" in lora_settings else edits
        parts = [without_header_entries(part, _SETTINGS) for part in parts]
    if not component:
        return parts, edits
    if left_out := sorted({name.partition(".")[0] for name in names if not name.startswith(component)}):
        notice(
            f"The base is the component {component[:-1]!r}. Merge into {listed(left_out)} too, which it also adapts."
        )
    new_names = {name: name.removeprefix(component) for name in names if name.startswith(component)}
    return [rename(part, new_names.get) for part in parts], edits


def _as_factor(name: str) -> str:
    """Respells diffusers' `lora.down` and `lora.up` as `lora_A` and `lora_B`."""
    return _DOWN_AND_UP.sub(lambda match: f".lora_{'A' if match[1] == 'down' else 'B'}.weight", name)


def _as_config(settings: Config) -> Config:
    return {"peft_type": "LORA", "lora_alpha": settings.get("r"), **settings}


def _refuse_other_forms(names: list[str]) -> None:
    """Refuses adapters that cannot be merged, such as kohya's and LyCORIS, and says which kind they are."""
    factored = {match["module"] for match in map(ADAPTER_TENSOR.fullmatch, names) if match}
    unsupported = [(form, name) for form, mark in _FORMS.items() for name in names if mark.search(name)]
    unsupported += [
        ("a LoRA with an alpha for each layer", f"{module}.alpha")
        for module in factored & {n[:-6] for n in names if n.endswith(".alpha")}
    ]
    for form, name in unsupported:
        raise UnsupportedError(
            f"The source is {form} ({name!r}), and {flag('merge_lora')} knows only those of PEFT and of today's "
            "diffusers. Merge it with a pipeline's load_lora_weights and fuse_lora."
        )


def _component(model: Mapping[str, Tensor], edits: Edits) -> str:
    """Returns the prefix of the pipeline component whose adapters fit the base, such as `unet.`, or "" for none."""
    base = edits.base or {}
    factors = {name: match for name in model if (match := ADAPTER_TENSOR.fullmatch(name)) and match["part"] == "lora_A"}
    if any(f"{match['module']}.weight" in base for match in factors.values()):
        return ""
    fits: dict[str, bool] = {}
    for name, match in factors.items():
        word, _, module = match["module"].partition(".")
        weight = base.get(f"{module}.weight")
        fits[word] = fits.get(word, True) and weight is not None and model[name].shape[1] in weight.shape
    fitting = [word for word, does in fits.items() if does]
    if len(fitting) > 1 and edits.evidence.base_name not in fitting:
        raise AmbiguityError(
            f"The adapters of {listed(fitting)} fit the base alike. Give {flag('fill_from')} a folder that is named "
            "after its component, as in a pipeline."
        )
    if len(fitting) == 1 and edits.evidence.base_name.rstrip("_0123456789") == fitting[0].rstrip("_0123456789"):
        _require_same_component(fitting[0], edits.evidence.base_name)
    is_pipelines = (
        is_diffusers(edits.configs.base.get(CONFIG, {}))
        or _SETTINGS in edits.configs.source.get(HEADER, {})
        or len(fits) > 1
        or any(word.startswith("text_encoder") for word in fits)
    )
    return f"{edits.evidence.base_name if len(fitting) > 1 else fitting[0]}." if fitting and is_pipelines else ""


def _require_same_component(word: str, folder: str) -> None:
    if word != folder:
        raise MismatchError(
            f"The adapter is for {word!r}, and the base is {folder!r}. Give {flag('fill_from')} that component."
        )
