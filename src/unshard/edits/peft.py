"""PEFT's names and its adapter_config.json.

A `PeftModel` puts `base_model.model.` in front of every name, moves an adapted layer's weights to `base_layer`, and
keeps a fully trained module twice, as `original_module` and `modules_to_save.<adapter>`. An adapter folder has the same
names without the adapter's own, and only what was trained.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from unshard.errors import UnshardError, parsing
from unshard.messages import listed

CONFIG = "adapter_config.json"
FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<kind>weight|bias))?"
)
_SHELL = re.compile(r"(?<![^.])base_model\.model\.")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")

_NEUTRAL_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# PEFT switches on each of its variants with a setting named like these. One that is not known here may be new.
_VARIANT = re.compile(r"use_.*|.*_config|alora_.*|layer_replication|target_parameters|trainable_token_indices")
_NOT_A_VARIANT = re.compile(r"use_rslora|(runtime|eva|corda|loftq|lora_ga|astra)_config")


def has_adapters(names: Collection[str]) -> bool:
    return any(".lora_" in name and FACTOR.fullmatch(name) for name in names)


def plain_name(name: str) -> str | None:
    """None for the untrained original of a module that was trained in full."""
    if ".original_module." in name:
        return None
    return _TRAINED_COPY.sub("", _SHELL.sub("", name, count=1)).replace(".base_layer.", ".")


def in_peft_names(base: Collection[str], source: Collection[str]) -> dict[str, str]:
    """For each name of the plain model, what the PEFT model in `source` calls that weight."""
    prefix = next((name[: shell.end()] for name in source if (shell := _SHELL.search(name))), "")
    homes = {factor["module"]: "base_layer" for name in source if (factor := FACTOR.fullmatch(name))}
    homes |= {name[: copy.start()]: "original_module" for name in source if (copy := _TRAINED_COPY.search(name))}

    def spelled(name: str) -> str:
        for dot in re.finditer(r"\.", name):
            if home := homes.get(name[: dot.start()]):
                return f"{name[: dot.start()]}.{home}{name[dot.start() :]}"
        return name

    return {name: spelled(prefix + name) for name in base}


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilised: bool
    fan_in_fan_out: bool
    changes_base: bool  # its initialisation rewrote the base weights

    @staticmethod
    def parse(config: Any, where: object) -> "LoraConfig":
        with parsing(where):
            start = str(config.get("init_lora_weights", True)).lower()
            unknown = [key for key in config if config[key] and _VARIANT.fullmatch(key)]
            unknown = [key for key in unknown if not _NOT_A_VARIANT.fullmatch(key)]
            unknown += [] if start.startswith(_NEUTRAL_STARTS + _STARTS_THAT_CHANGE_THE_BASE) else [start]
            if unknown := (unknown if config["peft_type"] == "LORA" else [config["peft_type"]]):
                raise UnshardError(
                    f"{where} describes an adapter with {listed(unknown)}, and --merge-lora knows only plain LoRA and "
                    "rsLoRA. Merge it with PEFT's merge_and_unload."
                )
            ranks, alphas = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
            return LoraConfig(
                int(config["r"]),
                float(config["lora_alpha"]),
                {pattern: int(rank) for pattern, rank in ranks.items()},
                {pattern: float(alpha) for pattern, alpha in alphas.items()},
                bool(config.get("use_rslora")),
                bool(config.get("fan_in_fan_out")),
                start.startswith(_STARTS_THAT_CHANGE_THE_BASE),
            )

    def scale(self, module: str, rank: int) -> float:
        """`rank` is that of the module's factors, which shows whether this config is theirs."""
        path = _SHELL.split(module, maxsplit=1)[-1]
        expected = _setting(self.rank_pattern, path, self.rank)
        if rank != expected or not rank:
            raise UnshardError(
                f"The adapter of {path!r} has rank {rank}, and {CONFIG} says {expected}. Put the config of this "
                "adapter beside it."
            )
        return _setting(self.alpha_pattern, path, self.alpha) / (rank**0.5 if self.rank_stabilised else rank)


def _setting(patterns: Mapping[str, float], path: str, default: float) -> float:
    """The first pattern that matches the end of the path counts."""
    try:
        return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path)), default)
    except re.error as error:
        raise UnshardError(f"A pattern in {CONFIG} is not a regular expression: {error}. Correct it.") from None
