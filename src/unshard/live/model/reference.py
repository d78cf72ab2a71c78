"""The plain model's names, shapes and ties, from whatever the user passes as `like=`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from unshard.api.source import read_reference
from unshard.catalog import Reference, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import Local
from unshard.storage import Storage


def reference_from(like: Any, storage: Storage) -> Reference | None:
    """`like` is a checkpoint, a module, a state dict, or a function that builds a module."""
    if like is None:
        return None
    if isinstance(like, str | os.PathLike):
        return read_reference(storage.locate(like))[0]
    if isinstance(like, Mapping):
        return {
            name: Tensor(tuple(t.shape), dtype_named(t.dtype), []) for name, t in like.items() if torch.is_tensor(t)
        }
    if not isinstance(like, torch.nn.Module) and callable(like):
        with torch.random.fork_rng(devices=[]):
            like = like()
    return skeleton(dict(Inventory(like)))


def skeleton(tensors: Mapping[str, Local]) -> Reference:
    """Names, shapes and ties."""
    made = {local: Tensor(local.shape, local.dtype, []) for local in tensors.values()}
    return {name: made[local] for name, local in tensors.items()}
