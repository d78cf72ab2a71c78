"""What a model's documents say about its quantization, and whether that is still true of its weights."""

import re
from collections.abc import Mapping
from typing import Any

from unshard.catalog import Tensor
from unshard.edits.configs import CONFIG, QUANTIZERS, Config, Configs, Documents, model_config
from unshard.edits.quantized.scales import find_scales, is_dequantized, leaf_of, may_be_quantized
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import listed, notice
from unshard.options import flag

KEY = "quantization_config"
# For these, a weight is its float8 or MXFP4 numbers times their scales.
_SCALED = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
# These only say how weights are stored. Any other, as BitNet's does, may change what plain weights compute.
_OF_STORAGE = (
    *(*_SCALED, "bitsandbytes", "gptq", "awq", "auto-round", "aqlm", "eetq", "hqq", "quanto", "torchao", "nvfp4"),
    *("quark", "spqr", "vptq"),
)
_OF_A_QUANTIZER = re.compile(r"(.+_)?(weight|input|[kv])_scale(_inv|_2)?|absmax|scales|codebooks|q(weight|zeros)")


def settings_of(documents: Documents) -> Config | None:
    """Returns a model's `quantization_config`."""
    settings = (model_config(documents) or {}).get(KEY)
    return settings if isinstance(settings, dict) else None


def is_only_scaled(settings: Config | None) -> bool:
    """Says whether multiplying the weights by their scales undoes all that these settings describe."""
    return settings is None or (_method(settings) in _SCALED and not _transforms(settings))


def is_described(config: Config, configs: Configs) -> bool:
    """Says whether the config, or a quantizer's file beside the source, describes a quantization."""
    return KEY in config or "quantization" in config or any(name in configs.source for name in QUANTIZERS)


def describing(config: Config, model: Mapping[str, Tensor], edits: Edits) -> dict[str, Config]:
    """Returns the config and the quantizer's own documents, as far as they are true of the weights."""
    scales, settings, configs = find_scales(model), config.get(KEY), edits.configs
    if scales and any(map(is_dequantized, model.values())):
        raise UnsupportedError(
            f"{listed(scales, 3)} stay quantized and other weights do not, which {CONFIG} cannot describe. Write a "
            "safetensors file."
        )
    if any(_is_of_a_quantizer(name, tensor) for name, tensor in model.items()):
        holder = configs.holder() or {}
        documents = {name: holder[name] for name in QUANTIZERS if name in holder}
        if scales and not documents and not is_described(config, configs):
            raise MismatchError(
                f"{listed(scales, 3)} are quantized, and {CONFIG} has no {KEY}, so from_pretrained would ignore their "
                f"scales. Give {flag('config')} the quantized model's folder, or cast float8 with {flag('dtype')}."
            )
        return {CONFIG: config, **documents}
    if not isinstance(settings, dict) or _method(settings) not in _OF_STORAGE or _transforms(settings):
        return {CONFIG: config}
    if not edits.options.quantize:
        notice(f"The weights are not quantized, so {CONFIG} has no {KEY}.")
    return {CONFIG: {key: value for key, value in config.items() if key != KEY}}


def _is_of_a_quantizer(name: str, tensor: Tensor) -> bool:
    return (may_be_quantized(tensor) and len(tensor.shape) > 1) or bool(_OF_A_QUANTIZER.fullmatch(leaf_of(name)))


def _method(settings: Config) -> Any:
    """Returns the `quant_method` of a quantization config, or the one that its other settings imply."""
    return settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "fp8")


def _transforms(settings: Config) -> bool:
    """Says whether activations are rotated at run time to match rotated weights, as compressed-tensors may do."""
    return bool(settings.get("transform_config"))
