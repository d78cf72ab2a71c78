"""Plain names, and the order and patterns that apply to them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# Children that only a wrapper has, so they go at any depth.
WRAPPER_CHILDREN = frozenset(
    ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_dmp_wrapped_module", "_forward_module")
)
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Tables that a model computes when it is built, and that some releases of its class have saved all the same.
_DERIVED = (
    *("inv_freq", "freqs_cis", "rope.freqs", "cos_cached", "sin_cached", "position_ids", "token_type_ids"),
    *("causal_mask", "masked_bias", ".attn.bias", ".attention.bias", "._extra_state"),
)


def is_derived(name: str) -> bool:
    """Says whether a name is that of a table which a model computes when it is built, such as `inv_freq`."""
    return name.endswith(_DERIVED)


def without_wrappers(name: str) -> str:
    """Returns a name without the components that wrappers add, such as `_orig_mod`."""
    if WRAPPER_CHILDREN.isdisjoint(words := name.split(".")):
        return name
    return ".".join(word for word in words if word not in WRAPPER_CHILDREN)


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in _RUNNING_STATISTICS


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Returns a sort key that compares the numbers in a name by value, so that `rank2` comes before `rank10`."""
    runs = re.split(r"([0-9]+)", name)
    return [(len(run.lstrip("0")), run.lstrip("0")) if n % 2 else (0, run) for n, run in enumerate(runs)]
