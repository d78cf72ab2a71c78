"""Making a config.json say what the weights beside it are: their dtype, vocabulary and quantization, and their tie."""

from collections import Counter
from typing import Any

from unshard.catalog import Tensor
from unshard.edits.configs import CONFIG, Config, is_diffusers, vocabulary_size
from unshard.edits.hf.tied_head import EMBEDDINGS, TIE, head_and_embedding, needs_head, says_tied
from unshard.edits.quantized.dequantize import is_dequantized
from unshard.edits.quantized.scales import find_scales, may_be_quantized
from unshard.edits.settings import Edits
from unshard.errors import UnsupportedError
from unshard.messages import listed, notice


def matching_config(config: Config, model: dict[str, Tensor], edits: Edits) -> Config:
    if is_diffusers(config):  # its keys are the arguments of the model's class
        return config
    config = _with_vocabulary(_without_quantization(config, model), model)
    inner = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    dtype, tie = _main_dtype(model), _tie_setting(config, model, edits)
    settings = tie | (dict.fromkeys(("dtype", "torch_dtype"), dtype) if dtype else {})

    def updated(section: Config) -> dict[str, Any]:
        return {key: settings.get(key, value) for key, value in section.items()}

    result = updated(config) | {key: updated(section) for key, section in inner.items()} | tie
    return result | {"dtype": dtype} if dtype and "torch_dtype" not in result else result


def _main_dtype(model: dict[str, Tensor]) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor in model.values():
        if tensor.dtype.is_floating and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.box.size
    return sizes.most_common(1)[0][0] if sizes else None


def _tie_setting(config: Config, model: dict[str, Tensor], edits: Edits) -> dict[str, bool]:
    """The result is empty where the config is right as it is."""
    head, embedding = head_and_embedding(model)
    if not head or not embedding:
        if embedding and not says_tied(config) and needs_head(config):
            notice("There is no lm_head.weight, and config.json ties none: from_pretrained will make a random one.")
        return {}
    also_scales = "t5" in str(config.get("model_type"))  # there the setting changes the logits too
    if not says_tied(config):
        return {TIE: True} if model[head] is model[embedding] and not also_scales else {}
    if edits.holds_same(head, model[head], model[embedding]):  # most formats store no ties
        return {TIE: True}  # which a class's default may not be
    if also_scales and "scale_decoder_outputs" not in config:
        raise UnsupportedError(
            f"{head!r} differs from {embedding!r}, but config.json ties them, and untying a T5 also changes the scale "
            f"of its logits. Write a safetensors file, or give it the config that it was trained with."
        )
    if TIE in config:
        notice(f"{head!r} differs from {embedding!r}, so config.json now has {TIE} false.")
    return {TIE: False}


def _without_quantization(config: Config, model: dict[str, Tensor]) -> Config:
    """A loader would look for scales that have been applied, or that only the base had."""
    if "quantization_config" not in config:
        return config
    if any(map(is_dequantized, model.values())) and (kept := find_scales(model)):
        raise UnsupportedError(
            f"{listed(kept, 3)} stay quantized and other weights do not, which {CONFIG} cannot describe. Write a "
            "safetensors file."
        )
    if any(map(may_be_quantized, model.values())):
        return config
    notice(f"The weights are not quantized, so {CONFIG} has no quantization_config.")
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _with_vocabulary(config: Config, model: dict[str, Tensor]) -> Config:
    """No rows are cut: they may be those of new tokens, and the model computes the same with padding."""
    _, embedding = head_and_embedding(model)
    text = config.get("text_config")
    size = vocabulary_size(config)
    if not embedding or size is None or any(tensor.shape[:1] == (size,) for tensor in _tables(model)):
        return config
    rows = model[embedding].shape[0]
    notice(f"{embedding!r} has {rows:,} rows, so {CONFIG} now has that vocab_size, and not {size}.")
    result = {**config, "text_config": {**text, "vocab_size": rows}} if isinstance(text, dict) else dict(config)
    return result | {"vocab_size": rows} if "vocab_size" in config else result


def _tables(model: dict[str, Tensor]) -> list[Tensor]:
    """Some models have more embeddings than words, and then another table has the vocabulary's size."""
    head, embedding = head_and_embedding(model)
    return [tensor for name, tensor in model.items() if name in (head, embedding) or EMBEDDINGS.fullmatch(name)]
