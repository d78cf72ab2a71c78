"""Running transformers' conversions on meta tensors, and doing to the catalog's tensors whatever they do to those."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unshard.catalog import Tensor
from unshard.catalog.operations.moves import concatenated, window
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.catalog.operations.zeros import zeros
from unshard.edits.recipes.steps.weights import Weight
from unshard.errors import UnsupportedError
from unshard.messages import listed

_KEEPS = ("contiguous", "clone", "detach", "to")  # a cast is left to whoever takes the result
_RESHAPES = ("view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten")
_CUTS = {"chunk": 2, "split": 2, "unbind": 1}  # each with the place of its `dim`


class Tracer(TorchFunctionMode):
    """Repeats on the catalog's tensors each torch function that is called on their meta stand-ins."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, Weight]] = {}  # which keeps each stand-in alive, and so its id

    def stand_in(self, weight: Weight) -> torch.Tensor:
        """Returns a meta tensor that stands for a weight."""
        meta = torch.empty(weight.tensor.shape, device="meta")
        self._known[id(meta)] = meta, weight
        return meta

    def weight(self, meta: torch.Tensor) -> Weight:
        """Returns the weight that a stand-in, or a result of torch functions on stand-ins, stands for."""
        return self._known[id(meta)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        results = _tensors_in([result])
        operands = [self.weight(meta) for meta in _tensors_in(args) if id(meta) in self._known]
        if results and operands:
            origins = tuple(dict.fromkeys(origin for operand in operands for origin in operand.origins))
            shapes = [tuple(meta.shape) for meta in results]
            moved = _move(func.__name__, [operand.tensor for operand in operands], args, kwargs or {}, shapes)
            if [tensor.shape for tensor in moved] != shapes:
                raise UnsupportedError(
                    f"transformers converts {listed(origins, 2)} with {func.__name__}, which unshard cannot stream. "
                    "Load it with from_pretrained, and save it with save_pretrained."
                )
            self._known |= {id(meta): (meta, Weight(new, origins)) for meta, new in zip(results, moved, strict=True)}
        return result


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    items = (item for value in values for item in (value if type(value) in (list, tuple) else [value]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def _move(
    name: str, tensors: list[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], shapes: list[tuple[int, ...]]
) -> list[Tensor]:
    """Returns the results of the torch function `name` on catalog tensors, or [] if it does more than move elements."""
    first = tensors[0]

    def dim(place: int, keyword: str = "dim", dims: int = len(first.shape)) -> int:
        return int(args[place] if len(args) > place else kwargs.get(keyword, 0)) % dims

    if name in _KEEPS:
        return [first]
    if name in _RESHAPES:
        return [reshaped(first, shapes[0])]
    if name in _CUTS:
        along = dim(_CUTS[name])
        lengths = [1 if name == "unbind" else shape[along] for shape in shapes]
        cuts = zip(accumulate(lengths, initial=0), lengths, shapes, strict=False)
        return [reshaped(window(first, first.box.along(along, start, n)), shape) for start, n, shape in cuts]
    if name == "transpose":
        return [transposed(first, dim(1, "dim0"), dim(2, "dim1"))]
    if name == "cat":
        return [concatenated(tensors, dim(1))]
    if name == "stack":
        return [stacked(tensors, dim(1, dims=len(first.shape) + 1))]
    if name == "new_zeros":
        return [zeros(shapes[0], first.dtype)]
    return _index(first, args[1]) if name == "__getitem__" else []


def _index(tensor: Tensor, index: Any) -> list[Tensor]:
    """Returns `[tensor[index]]` for an index of lists and slices without a stride, or [] for any other."""
    for dim, item in enumerate(index if isinstance(index, tuple) else [index]):
        if isinstance(item, list):
            tensor = concatenated([window(tensor, tensor.box.along(dim, number, 1)) for number in item], dim)
        elif isinstance(item, slice) and item.step is None:
            kept = range(tensor.shape[dim])[item]
            tensor = window(tensor, tensor.box.along(dim, kept.start, len(kept)))
        else:
            return []
    return [tensor]
