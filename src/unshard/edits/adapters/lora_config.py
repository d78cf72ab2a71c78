"""What a merge needs of PEFT's adapter_config.json."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unshard.edits.configs import ADAPTER
from unshard.errors import DamageError, MismatchError, UnsupportedError, parsing
from unshard.messages import listed
from unshard.options import flag
from unshard.schema import decode_with, expect

_NEUTRAL_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# PEFT switches on each of its variants with a setting named like these. One that is not known here may be new.
_VARIANT = re.compile(r"use_.*|.*_config|alora_.*|layer_replication")
_NOT_A_VARIANT = re.compile(r"use_rslora|use_dora|(runtime|eva|corda|loftq|lora_ga|astra)_config")


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilised: bool
    fan_in_fan_out: bool
    changes_base: bool  # its initialisation rewrote the base weights
    parameters: Sequence[str]  # those that are adapted by themselves, and not as a layer's weight
    tokens: Mapping[str, Sequence[int]]  # the rows that are trained in full, by the end of the module's name

    @staticmethod
    def parse(config: Any, where: object) -> "LoraConfig":
        """Reads an adapter_config.json, and refuses variants other than LoRA, rsLoRA and DoRA.

        `where` is for messages.
        """
        with parsing(where):
            expect(config, {"peft_type": object})
            start = str(config.get("init_lora_weights", True)).lower()
            unknown = [key for key in config if config[key] and _VARIANT.fullmatch(key)]
            unknown = [key for key in unknown if not _NOT_A_VARIANT.fullmatch(key)]
            unknown += [] if start.startswith(_NEUTRAL_STARTS + _STARTS_THAT_CHANGE_THE_BASE) else [start]
            if unknown := (unknown if config["peft_type"] == "LORA" else [config["peft_type"]]):
                raise UnsupportedError(
                    f"{where} describes an adapter with {listed(unknown)}, and {flag('merge_lora')} knows only "
                    "LoRA, rsLoRA and DoRA. Merge it with PEFT's merge_and_unload.",
                    path=where,
                )
            expect(config, {"r": object, "lora_alpha": object})
            ranks, alphas = expect([config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}], [dict])
            tokens = config.get("trainable_token_indices") or []
            return LoraConfig(
                decode_with(int, config["r"]),
                decode_with(float, config["lora_alpha"]),
                {pattern: decode_with(int, rank) for pattern, rank in ranks.items()},
                {pattern: decode_with(float, alpha) for pattern, alpha in alphas.items()},
                bool(config.get("use_rslora")),
                bool(config.get("fan_in_fan_out")),
                start.startswith(_STARTS_THAT_CHANGE_THE_BASE),
                expect(config.get("target_parameters") or [], [str]),
                expect(tokens if isinstance(tokens, dict) else {"": tokens}, {str: [int]}),
            )

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.parameters)

    def scale(self, path: str, rank: int) -> float:
        """Returns the factor of `B @ A` for a module or parameter.

        It raises if `rank`, which its factors have, is not the config's, since the config is then another adapter's.
        """
        expected = _setting(self.rank_pattern, path, self.rank)
        if rank != expected or not rank:
            raise MismatchError(
                f"The adapter of {path!r} has rank {rank}, and {ADAPTER} says {expected}. Put the config of this "
                "adapter beside it."
            )
        return _setting(self.alpha_pattern, path, self.alpha) / (rank**0.5 if self.rank_stabilised else rank)


def _setting(patterns: Mapping[str, float], path: str, default: float) -> float:
    """Returns the value of the first pattern that matches the end of the path, or else `default`."""
    try:
        return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path)), default)
    except re.error as error:
        raise DamageError(f"A pattern in {ADAPTER} is not a regular expression: {error}. Correct it.") from None
