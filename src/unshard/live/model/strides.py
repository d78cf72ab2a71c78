"""The order of dimensions in memory, for optimizer state. A product rounds differently if a matrix is transposed."""

from collections.abc import Mapping
from typing import Any

import torch

from unshard.catalog.values import leaves


def unusual_orders(name: str, state: Any, parameter: torch.Tensor) -> dict[str, list[int]]:
    """Returns, by path, the orders of the state's tensors that are laid out neither by rows nor like the weight."""
    tensors = leaves(state, torch.Tensor, name)
    unusual = (
        (p, t) for p, t in tensors if type(t) is torch.Tensor and t.layout == torch.strided and not t.is_contiguous()
    )
    return {path: list(tensor.dim_order()) for path, tensor in unusual if tensor.stride() != parameter.stride()}


def restore_orders(
    name: str, states: Mapping[Any, Any], parameter: torch.Tensor, orders: Mapping[str, list[int]]
) -> None:
    """Gives a parameter's state tensors the orders in memory that `unusual_orders` recorded."""
    for path, tensor in leaves(states.get(parameter), torch.Tensor, name):
        if type(tensor) is torch.Tensor and sorted(order := orders.get(path, [-1])) == list(range(tensor.ndim)):
            tensor.data = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(
                tensor
            )
