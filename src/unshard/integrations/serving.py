"""A running model as an inference engine takes it."""

from typing import Any

from unshard.edits.configs import ADAPTER
from unshard.live.model.inventory import Inventory
from unshard.live.model.reference import configs_of


def serving_options(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `stream`: a Hugging Face folder's names, LoRA merged, on the model's own device."""
    defaults: dict[str, Any] = {"to": "hf", "device": next(iter(Inventory(model).devices), "cpu")}
    return defaults | ({"merge_lora": True} if ADAPTER in configs_of(model).source else {}) | options
