"""Tensors in the containers that torch knows, such as tuples, dicts and transformers' outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

leaves_of = _pytree.tree_leaves


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[Any], torch.Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, tree)
