"""The documents that say what a model computes, and whose they are."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from unshard.catalog import Catalog, Skeleton

CONFIG, GENERATION, ADAPTER, META = "config.json", "generation_config.json", "adapter_config.json", "params.json"
MEGATRON = "megatron"  # its settings, which are in no one file
LITGPT = "model_config.yaml"
HEADER = "header"  # the metadata of a safetensors file
CODE = "code"  # the text of each file of a custom model's code
SELECTION = "selection"  # in a save that holds only some of the model's tensors
QUANTIZERS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")  # ModelOpt's, GPTQ's and AWQ's
ROTARY = frozenset(("rope_parameters", "rope_scaling", "rope_theta"))  # two spellings, which must not be mixed
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("transformers_version", "dtype", "torch_dtype", "use_cache", "architectures", "quantization_config")
# Settings that change nothing in what given weights compute, or that the shapes have already proven.
_IDLE_SETTING = re.compile(
    r"(.*\.)?(.*token_ids?|id2label|label2id|num_labels|problem_type|vocab_size|tie_.*|initializer_.*|init_.*|output_.*"
    r"|return_dict|torchscript|use_bfloat16|.*_implementation|gradient_checkpointing|chunk_size_feed_forward|auto_map"
    r"|task_specific_params|max_length|min_length|do_sample|temperature|top_[kp]|num_beams|.*_penalty|pretraining_tp"
    r"|base_model_name_or_path|revision|inference_mode|task_type|auto_mapping|peft_version|.*_parallel.*"
    r"|target_(modules|parameters)|exclude_modules|modules_to_save)"
)
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_TRAINING_SETTING = re.compile(r".*(drop|aux_loss|jitter|mask_).*")

Config = Mapping[str, Any]
Documents = Mapping[str, Config]  # by the names above. Those in files are read when they are asked for.


class Running(NamedTuple):
    """A transformers model that is saved or loaded."""

    model_class: type
    config: Config
    conversions: tuple[Any, ...] | None  # those that `from_pretrained` applied, if it made the model


@dataclass(frozen=True, eq=False)
class Configs:
    """The documents of the source and of what the options point to, by whose they are.

    The source's own win, and the others supply what it lacks. Iterating gives them in that order.
    """

    given: Documents = field(default_factory=dict)  # in `config`
    source: Documents = field(default_factory=dict)  # the source's
    reference: Documents = field(default_factory=dict)  # of `like`, or of the model that is loaded
    base: Documents = field(default_factory=dict)
    running: Running | None = None
    given_wins: bool = False  # the user has asked for that

    def __iter__(self) -> Iterator[Documents]:
        first = (self.given, self.source) if self.given_wins else (self.source, self.given)
        return iter((*first, self.reference, self.base))

    def find(self, name: str) -> Config | None:
        """Returns the document of this name from the first that has one."""
        return next((documents[name] for documents in self if name in documents), None)

    def holder(self) -> Documents | None:
        """Returns the first documents that have a model's config. A training script's config.json does not count."""
        return next((documents for documents in self if model_config(documents)), None)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the folders around a source show about its model, apart from their documents."""

    is_pretrained: bool = False  # the source is the weights that `from_pretrained` would read in its folder
    is_reference_a_checkpoint: bool = False  # `like` is in files that `from_pretrained` would not read
    is_with_config: bool = False  # the weights and their config were written in one go
    is_selection: bool = False  # the source is known to hold only some of the model's tensors
    # Gives each model that lies beside one of the configs, with that config. It reads their headers.
    models_beside: Callable[[], Sequence[tuple[Config, Skeleton]]] = tuple
    added_tokens: int = 0  # the size of the source's tokenizer, where that has more tokens than the reference's
    # Gives the ids of the special tokens that the source's tokenizer has changed, by their keys in a config.
    trained_token_ids: Callable[[], Mapping[str, int]] = dict
    base_name: str = ""  # of the folder in `fill_from`, which in a diffusers pipeline says which component it is


def without_header_entries(catalog: Catalog, *words: str) -> Catalog:
    header = {word: text for word, text in catalog.configs.get(HEADER, {}).items() if word not in words}
    configs = {name: document for name, document in catalog.configs.items() if name != HEADER}
    return replace(catalog, configs=configs | ({HEADER: header} if header else {}))


def model_config(documents: Documents) -> Config | None:
    """Returns the config.json among the documents, if it is that of a transformers or diffusers model."""
    config = documents.get(CONFIG, {})
    return config if isinstance(config.get("model_type"), str) or is_diffusers(config) else None


def is_diffusers(config: Config) -> bool:
    return "_diffusers_version" in config or ("_class_name" in config and "model_type" not in config)


def text_settings(config: Config) -> Config:
    """Returns a multimodal config's `text_config`, or else the config itself."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def vocabulary_size(config: Config) -> int | None:
    size = text_settings(config).get("vocab_size")
    return size if isinstance(size, int) else None


def differences(first: Config, second: Config, *, nulls: bool = False, only: Callable[[str], bool] = bool) -> str:
    """Lists the settings that both have and that differ, as in `rope_theta (10000.0, not 500000.0)`.

    A null counts as not having the setting, unless `nulls` is true.
    """
    first_values, second_values = (
        {k: v for k, v in _settings(config) if nulls or v is not None} for config in (first, second)
    )
    keys = [
        key
        for key, value in first_values.items()
        if key in second_values and not _are_same(value, second_values[key]) and only(key)
    ]
    shown = [f"{key} ({first_values[key]!r:.90}, not {second_values[key]!r:.90})" for key in keys[:8]]
    return ", ".join(shown + ["..."] * (len(keys) > 8))


def computed_differences(first: Config, second: Config, *, in_training: bool = False, nulls: bool = False) -> str:
    """Lists those of the `differences` with which the same weights compute something else."""

    def matters(key: str) -> bool:
        return not _IDLE_SETTING.fullmatch(key) and (in_training or not _TRAINING_SETTING.fullmatch(key))

    return differences(first, second, nulls=nulls, only=matters)


def _are_same(first: Any, second: Any) -> bool:
    return bool(first == second or repr(first) == repr(second))  # a NaN equals nothing


def _settings(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config's settings under dotted keys, without its bookkeeping and in a form that can be compared.

    Releases of transformers spell the rotary embedding's settings in two ways, which become one.
    """
    flat = dict(config)
    rope = flat.pop("rope_parameters", None) or flat.get("rope_scaling") or {}
    if isinstance(rope, dict) and "full_attention" in rope:  # each kind of layer has its own
        flat["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"] or {}
    if isinstance(rope, dict) and (rope or "rope_theta" in flat):
        scaling = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
        scaling = {key: value for key, value in scaling.items() if value != _YARN_DEFAULTS.get(key)}
        flat["rope_theta"] = scaling.pop("rope_theta", flat.get("rope_theta"))
        flat |= {key: scaling.pop(key) for key in scaling.keys() & {"partial_rotary_factor"}}
        flat["rope_scaling"] = "none" if scaling.get("rope_type", "default") == "default" else scaling
    for key, value in flat.items():
        if key.endswith("_config") and key not in _BOOKKEEPING and isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif key not in _BOOKKEEPING and not key.startswith("_"):
            yield prefix + key, value
