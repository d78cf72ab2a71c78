"""Fused tensors that Megatron saves as separate components, in its own format and in plain DCP alike."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from unshard.catalog import Tensor
from unshard.catalog.operations.moves import concatenated
from unshard.messages import listed, notice

_PART = re.compile(r"(?P<whole>.*[._](weight|bias)[0-9]*)(?P<part>_[a-z]|\.\w+)")
_REPARAMETRIZED = re.compile(r"_[guv]|\.original[0-9]*")  # torch's weight norm and its kin
_ORDERS = (
    ("_w", "_v"),  # a gated MLP
    (".z", ".x", ".B", ".C", ".dt"),  # Mamba
    (".x", ".B", ".C"),
    (".query", ".key", ".value", ".z", ".beta", ".alpha"),  # gated delta net
    (".query", ".key", ".value", ".z", ".f", ".b", ".w"),  # its second version
    (".query", ".key", ".value", ".g", ".gate"),  # Kimi delta attention
    (".query", ".key", ".value"),
)


def is_megatrons(tree: Mapping[Any, Any], names: Collection[str]) -> bool:
    """Says whether Megatron wrote this plain DCP checkpoint, by its entries and the names of its weights."""
    return "checkpoint_version" in tree or any(name.endswith("linear_fc1.weight_w") for name in names)


def join_sections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Concatenates the components of each fused tensor. Those whose order is unknown stay apart, with a notice."""
    components: dict[str, set[str]] = {}
    for match in filter(None, map(_PART.fullmatch, tensors)):
        components.setdefault(match["whole"], set()).add(match["part"])
    result, unknown = dict(tensors), []
    for name, ends in components.items():
        if name in tensors:
            continue
        if order := next((order for order in (*_ORDERS, *_delta_product_orders(ends)) if set(order) == ends), None):
            result[name] = concatenated([result.pop(name + end) for end in order])
        elif not all(map(_REPARAMETRIZED.fullmatch, ends)):
            unknown += sorted(name + end for end in ends)
    if unknown:
        notice(
            f"{listed(unknown)} look like the parts of fused tensors. unshard does not know their order, so they stay "
            "in parts, which the model will not load."
        )
    return result


def _delta_product_orders(section_names: set[str]) -> list[tuple[str, ...]]:
    """Returns the possible orders of a gated delta product's components.

    It has a value, a key and a beta for each Householder reflection.
    """
    count = sum(suffix.startswith(".V") for suffix in section_names)
    values, keys, betas = ([f".{letter}{number}" for number in range(count)] for letter in "VKb")
    return [(".z", *values, *keys, ".Q", *betas, ".a"), (*values, *keys, ".Q")] if count else []
