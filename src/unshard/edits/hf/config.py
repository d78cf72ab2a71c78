"""The config.json of a result: whose it is, and making it say the dtype and the vocabulary of the weights."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from unshard.catalog import Tensor
from unshard.edits.configs import (
    CONFIG,
    GENERATION,
    ROTARY,
    TOKEN_IDS,
    Config,
    Configs,
    differences,
    is_diffusers,
    model_config,
    vocabulary_size,
)
from unshard.edits.hf.tied_head import EMBEDDINGS, TIE, head_and_embedding
from unshard.edits.settings import Edits
from unshard.errors import MismatchError
from unshard.messages import listed, notice
from unshard.options import flag

_OF_A_TASK = ("id2label", "label2id", "problem_type")


def stated_config(configs: Configs) -> Config | None:
    """Returns the checkpoint's own config, with what it lacks from the given one; or else the first that there is."""
    saved, given, holder = model_config(configs.source), model_config(configs.given), configs.holder()
    config = holder[CONFIG] if holder else None
    if saved and given and configs.given_wins:
        config = {**given, **{key: saved[key] for key in _OF_A_TASK if given.get(key) is None and key in saved}}
        config |= {key: saved[key] for key in TOKEN_IDS if saved.get(key) is not None}  # they go with the tokenizer
    elif saved and given:
        config = _completed(saved, given)
    if config and config.get("architectures"):  # fully_shard renames a model's class, and the Trainer saves that name
        return {**config, "architectures": [str(name).removeprefix("FSDP") for name in config["architectures"]]}
    return config


def _completed(recorded: Config, given: Config) -> Config:
    """Returns the checkpoint's own config with what it lacks from the given one, which must have its model type."""
    if recorded.get("model_type") != given.get("model_type"):
        raise MismatchError(
            f"The config in {flag('config')} is for {given.get('model_type')!r}, and the checkpoint's own for "
            f"{recorded.get('model_type')!r}. Give it this model's. If the change is meant, pass {flag('same_config')}."
        )
    if changed := differences(recorded, given, nulls=True, only=lambda key: not key.endswith(("vocab_size", TIE))):
        notice(f"The checkpoint's own settings are kept, where {flag('config')} has others: {changed}.")
    if "transformers_version" in recorded or is_diffusers(recorded):  # what such a config leaves out has its default
        return (
            recorded
            if recorded.get("architectures") or "architectures" not in given
            else {**recorded, "architectures": given["architectures"]}
        )
    stated = {"quantization_config", *(ROTARY if recorded.keys() & ROTARY else ())}
    return {**{key: value for key, value in given.items() if key not in stated}, **recorded}


def with_trained_token_ids(config: Config, edits: Edits) -> Config:
    """Gives a base's config the special tokens that training changed, as the Trainer does to a running model."""
    if model_config(edits.configs.source) or is_diffusers(config):
        return config
    trained = edits.evidence.trained_token_ids()
    changed = {key: number for key, number in trained.items() if number not in _as_list(config.get(key))}
    if changed:
        notice(f"{CONFIG} gets {listed(changed)} from the trained tokenizer.")
    return {**config, **changed}


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def generation_config(config: Config, configs: Configs) -> Config | None:
    """Returns the generation config for the result, with any special tokens that training changed.

    It prefers the first that says more than its model's config does.
    """
    holders = [documents for documents in configs if GENERATION in documents]
    holder = next((documents for documents in holders if _is_stated(documents[GENERATION], documents)), None)
    if (holder := holder or next(iter(holders), None)) is None:
        return None
    before = holder.get(CONFIG, config)
    changed = {key: config[key] for key in TOKEN_IDS if config.get(key) not in (None, before.get(key))}
    if "eos_token_id" in changed:  # the earlier ones still end a text
        ends = [*_as_list(changed["eos_token_id"]), *_as_list(holder[GENERATION].get("eos_token_id"))]
        changed["eos_token_id"] = list(dict.fromkeys(ends))
    return {**holder[GENERATION], **changed}


def _is_stated(generation: Config, documents: Mapping[str, Config]) -> bool:
    """Says whether a generation config has settings of its own, and is not only derived from the model's config."""
    config = documents.get(CONFIG, {})
    keys = (key for key in generation if not key.startswith(("_", "output_", "use_cache", "transformers_version")))
    return not generation.get("_from_model_config") or any(generation[key] != config.get(key) for key in keys)


def with_vocabulary(config: Config, model: Mapping[str, Tensor], edits: Edits) -> Config:
    """Returns the config with the embedding's rows as its `vocab_size`. It shrinks only under `trim_padding`."""
    head, embedding = head_and_embedding(model)
    size, text = vocabulary_size(config), config.get("text_config")
    # Some models have more embeddings than words, and then another table has the vocabulary's size.
    tables = [tensor for name, tensor in model.items() if name in (head, embedding) or EMBEDDINGS.fullmatch(name)]
    if not embedding or size is None or any(tensor.shape[:1] == (size,) for tensor in tables):
        return config
    if (rows := model[embedding].shape[0]) < size and not edits.options.trim_padding:
        raise MismatchError(
            f"{embedding!r} has {rows:,} rows, and {CONFIG} has {size:,} tokens. Check that no rank's file is missing, "
            "and that the config is this model's."
        )
    notice(f"{embedding!r} has {rows:,} rows, so {CONFIG} now has that vocab_size, and not {size}.")
    result = {**config, "text_config": {**text, "vocab_size": rows}} if isinstance(text, dict) else dict(config)
    return result | {"vocab_size": rows} if "vocab_size" in config else result


def with_dtype(config: Config, model: Mapping[str, Tensor]) -> Config:
    """Returns the config with the floating-point dtype that most of the model's elements have."""
    sizes: Counter[str] = Counter()
    for tensor in model.values():
        if tensor.dtype.is_floating and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.box.size
    if not sizes or is_diffusers(config):  # whose keys are the arguments of the model's class
        return config
    dtype = sizes.most_common(1)[0][0]
    result = with_settings(config, dict.fromkeys(("dtype", "torch_dtype"), dtype))
    return result if "torch_dtype" in result else result | {"dtype": dtype}


def with_settings(config: Config, settings: Config) -> dict[str, Any]:
    """Changes these settings where the config or one of its sections has them."""

    def updated(section: Config) -> dict[str, Any]:
        return {key: settings.get(key, value) for key, value in section.items()}

    sections = (key for key, value in config.items() if key.endswith("_config") and isinstance(value, dict))
    return updated(config) | {key: updated(config[key]) for key in sections if key != "quantization_config"}
