"""State that only some replicas keep, as in distributed Muon, where each parameter has an owner that steps it.

On another number of ranks nothing tells who the owners are, so every rank gets all state. The copies that no rank has
stepped since are stale by the next save, and are told by their not having changed.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from unshard.catalog.values import leaves

_Versions = list[tuple[int, int]]
_as_loaded: WeakKeyDictionary[Any, dict[int, _Versions]] = WeakKeyDictionary()


def note_as_loaded(optimizer: Any) -> None:
    """Records the version of each state tensor after a load, for `is_as_loaded`."""
    if isinstance(state := getattr(optimizer, "state", None), dict):
        _as_loaded[optimizer] = {id(parameter): _versions(values) for parameter, values in state.items()}


def is_as_loaded(optimizer: Any, parameter: torch.Tensor) -> bool:
    """Says whether a parameter's optimizer state is unchanged since it was loaded."""
    versions = _as_loaded.get(optimizer, {}).get(id(parameter))
    return bool(versions) and versions == _versions(optimizer.state.get(parameter))


def _versions(state: Any) -> _Versions:
    """Returns each tensor's id, and torch's count of the changes to it."""
    # A ShardedTensor answers neither question.
    tensors = (tensor for _, tensor in leaves(state, torch.Tensor) if type(tensor).__name__ != "ShardedTensor")
    return [(id(tensor), tensor._version) for tensor in tensors if not tensor.is_inference()]
