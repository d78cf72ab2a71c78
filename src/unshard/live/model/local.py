"""What one rank has of a tensor, and of its gradient."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from unshard.catalog import Box, DType, Shape
from unshard.catalog.dtypes import dtype_named
from unshard.errors import UnsupportedError
from unshard.live.model.adapters.modules import storage_kind, unwrapped

Regions = list[tuple[Box, torch.Tensor]]


class Gradient(NamedTuple):
    """What one rank has of the gradient that the next step will use."""

    regions: Regions
    dtype: torch.dtype
    scale: float = 1.0  # the values are this many times too large, as under loss scaling
    # Where the gradient is a sum that ranks have yet to form: which of its terms this is, and of how many.
    term: int = 0
    terms: int = 1
    store: Callable[[], None] | None = None  # where `regions` are a copy: makes their values the gradient


@dataclass(eq=False)
class Local:
    """What one rank has of a tensor. Identity matters, as for `Tensor`: two names with one `Local` are tied."""

    shape: Shape  # of the whole
    regions: list[tuple[Box, torch.Tensor]]  # views of the live memory, and their places in the whole
    # The object that the module or the optimizer holds. Several tensors may share one, as under FSDP1.
    owner: torch.Tensor
    # The same regions of a tensor that is sharded like `owner`, such as its gradient; None if it is not.
    regions_of: Callable[[torch.Tensor], list[tuple[Box, torch.Tensor]] | None]
    # Makes such a tensor, filled with zeros. By default `zeros_like(owner)`.
    make_zeros: Callable[[torch.dtype], torch.Tensor] | None = None
    # Where `owner` is only a working copy: the tensor that the optimizer steps. `regions` and `regions_of` are its own.
    master: torch.Tensor | None = None
    working: "Local | None" = None  # what this rank has of `owner` itself, where a load has to fill that too
    # For a gradient that `regions_of(owner.grad)` does not describe.
    find_gradient: Callable[[], Gradient | None] | None = None
    is_flat: bool = False  # `owner` is an FSDP flat parameter, which holds other tensors too
    tie: Hashable = None  # equal on the stages whose copies the framework trains as one weight

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.regions:
            return self.regions[0][1].dtype
        return (self.owner if self.master is None else self.master).dtype

    @property
    def dtype(self) -> DType:
        return dtype_named(self.torch_dtype)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.owner, torch.nn.Parameter)

    @property
    def is_whole(self) -> bool:
        return sum(box.size for box, _ in self.regions) == Box.whole(self.shape).size

    def alike(self, tensor: torch.Tensor) -> "Local | None":
        """Returns the `Local` of a tensor that is sharded like `owner`, or None if it is not."""
        regions = self.regions_of(tensor)
        return None if regions is None else Local(self.shape, regions, tensor, self.regions_of, self.make_zeros)

    def zeros(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor of zeros that is sharded like `owner`."""
        return self.make_zeros(dtype) if self.make_zeros else torch.zeros_like(self.owner, dtype=dtype)


def whole(tensor: torch.Tensor) -> Local:
    """Returns the `Local` of a tensor that this rank has all of."""
    shape = tuple(tensor.shape)

    def regions_of(other: torch.Tensor) -> list[tuple[Box, torch.Tensor]] | None:
        if tuple(other.shape) != shape or other.layout != torch.strided:
            return None
        return [(Box.whole(shape), plain(other))] if other.numel() else []

    return Local(shape, regions_of(tensor) or [], tensor, regions_of)


def gradient_of(local: Local) -> Gradient | None:
    return local.find_gradient() if local.find_gradient else attached_gradient(local)


def attached_gradient(local: Local) -> Gradient | None:
    """Describes `owner.grad`, which is sharded like its parameter. A sparse one is copied to a dense one."""
    if not local.is_parameter or (grad := local.owner.grad) is None:
        return None
    dense = grad.detach().to_dense() if grad.is_sparse else grad
    if (regions := local.regions_of(dense)) is None:
        raise UnsupportedError(f"it is a {grad.layout} tensor of shape {list(grad.shape)}, unlike its parameter")
    return Gradient(regions, grad.dtype, store=partial(_store_sparse, local.owner, dense) if grad.is_sparse else None)


def _store_sparse(parameter: torch.Tensor, dense: torch.Tensor) -> None:
    """Sets a parameter's sparse gradient to the values of `dense`.

    Rows that were there stay, even as zeros: a sparse optimizer moves exactly the rows that it is given.
    """
    assert parameter.grad is not None
    before = parameter.grad.coalesce()
    present = dense.reshape(*dense.shape[: before.sparse_dim()], -1).ne(0).any(-1)
    present[tuple(before.indices())] = True
    parameter.grad = torch.sparse_coo_tensor(
        present.nonzero().T, dense[present], dense.shape, is_coalesced=True, check_invariants=False
    )


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same memory, outside autograd and without a subclass's behaviour."""
    if kind := storage_kind(tensor):  # what stands in for its memory would be a copy, which no write reaches through
        raise UnsupportedError(f"it is a {kind}, whose values only its own code can compute, as with FP8 parameters")
    tensor = unwrapped(tensor).detach()
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)
