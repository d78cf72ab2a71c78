"""The documents that say what a model computes, and whose they are. The first of `Configs` that has one wins."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CONFIG, GENERATION, ADAPTER, META = "config.json", "generation_config.json", "adapter_config.json", "params.json"
MEGATRON = "megatron"  # its settings, which are in no one file
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("transformers_version", "dtype", "torch_dtype", "use_cache", "architectures", "quantization_config")

Config = Mapping[str, Any]
Documents = Mapping[str, Config]  # by the names above. Those in files are read when they are asked for.


class Running(NamedTuple):
    """A transformers model that is saved or loaded."""

    model_class: type
    config: Config
    conversions: tuple[Any, ...] | None  # those that `from_pretrained` applied, if it made the model


@dataclass(frozen=True, eq=False)
class Configs:
    given: Documents = field(default_factory=dict)  # in `config`
    own: Documents = field(default_factory=dict)  # the source's
    reference: Documents = field(default_factory=dict)  # of `like`, or of the model that is loaded
    base: Documents = field(default_factory=dict)
    running: Running | None = None

    def __iter__(self) -> Iterator[Documents]:
        return iter((self.given, self.own, self.reference, self.base))

    def find(self, name: str) -> Config | None:
        return next((documents[name] for documents in self if name in documents), None)

    def holder(self) -> Documents | None:
        """Returns the documents with the model's config. A training script may call its own settings the same."""
        return next((documents for documents in self if model_config(documents)), None)


def model_config(documents: Documents) -> Config | None:
    config = documents.get(CONFIG, {})
    return config if isinstance(config.get("model_type"), str) or is_diffusers(config) else None


def is_diffusers(config: Config) -> bool:
    return "_diffusers_version" in config or ("_class_name" in config and "model_type" not in config)


def vocabulary_size(config: Config) -> int | None:
    text = config.get("text_config")
    size = (text if isinstance(text, dict) else config).get("vocab_size")
    return size if isinstance(size, int) else None


def differences(first: Config, second: Config, *, nulls: bool = False, only: Callable[[str], bool] = bool) -> str:
    """Lists the settings that both have and that differ, as in `rope_theta (10000.0, not 500000.0)`.

    A null counts as not having the setting, unless `nulls` is true.
    """
    ours, theirs = ({k: v for k, v in _settings(one) if nulls or v is not None} for one in (first, second))
    keys = [key for key, value in ours.items() if theirs.get(key, value) != value and only(key)]
    return ", ".join(f"{key} ({ours[key]!r:.90}, not {theirs[key]!r:.90})" for key in keys[:8]) + ", ..." * (
        len(keys) > 8
    )


def _settings(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Releases of transformers spell the rotary embedding's settings in two ways."""
    flat = dict(config)
    rope = flat.pop("rope_parameters", None) or flat.get("rope_scaling") or {}
    if isinstance(rope, dict) and (rope or "rope_theta" in flat):
        scaling = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
        flat["rope_theta"] = scaling.pop("rope_theta", flat.get("rope_theta"))
        flat["rope_scaling"] = "none" if scaling.get("rope_type", "default") == "default" else scaling
    for key, value in flat.items():
        if key.endswith("_config") and key not in _BOOKKEEPING and isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif key not in _BOOKKEEPING and not key.startswith("_"):
            yield prefix + key, value
