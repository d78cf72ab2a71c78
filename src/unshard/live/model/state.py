"""The user's other state, between live values and a catalog's."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from unshard.catalog import DType, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.values import TorchDevice, is_long_and_plain, leaves, map_leaves
from unshard.containers.arrays import packed
from unshard.containers.document import encode
from unshard.errors import UsageError
from unshard.live.model.local import Local, torch_dtype
from unshard.live.model.restore_plan import RestorePlan


def checked_entries(argument: str, entries: Any) -> Mapping[Any, Any]:
    """Returns the dict that was passed as `extra` or `per_rank`, or an empty one for None."""
    if entries is not None and not isinstance(entries, Mapping):
        raise UsageError(f'{argument}= takes a dict, as in {argument}={{"scheduler": scheduler}}.')
    return entries or {}


def describe(
    label: str, tree: Any, describe_tensor: Callable[[str, torch.Tensor | Local], Tensor], *, packs_arrays: bool = False
) -> Any:
    """Returns a copy of live values with a catalog's tensors in it, and refuses types that cannot be saved.

    Later changes do not reach the copy, except through the tensors' memory.
    """

    def change(value: Any) -> Any:
        if isinstance(value, torch.Tensor | Local):
            return describe_tensor(label, value)
        if isinstance(value, torch.dtype):
            return dtype_named(value)
        if isinstance(value, torch.device):
            return TorchDevice(value.type, value.index)
        if isinstance(value, torch.Size):
            return tuple(value)
        if isinstance(value, torch.torch_version.TorchVersion):
            return str(value)
        return copy.copy(value) if isinstance(value, set | bytearray | numpy.ndarray) else value

    try:
        tree = _without_defaultdicts(tree)
        result = map_leaves(packed(tree, torch.from_numpy) if packs_arrays else tree, change)
    except RecursionError:
        raise UsageError(f"{label} contains itself, so it cannot be saved.") from None
    encode(result, lambda _: 0, label)
    return result


def _without_defaultdicts(tree: Any) -> Any:
    """Turns defaultdicts into plain dicts. An optimizer's state is one, and loads from a plain dict."""
    if type(tree) in (dict, defaultdict):
        return {key: _without_defaultdicts(value) for key, value in tree.items()}
    if type(tree) is list and not is_long_and_plain(tree):
        return list(map(_without_defaultdicts, tree))
    return tree


def restore(
    label: str, tree: Any, into: RestorePlan, template: Any = None, root: str | None = None, device: Any = "cpu"
) -> Any:
    """Turns saved values into live ones, whose tensors `into` will fill.

    They are sharded as in `template`, and on its accelerator. Otherwise they go where `into.devices` has the paths
    below `root`, and else to `device`.
    """
    present = dict(leaves(template, torch.Tensor))
    made: dict[Tensor, torch.Tensor] = {}
    for path, saved in leaves(tree, Tensor):
        name = f"{label}.{path}".rstrip(".")
        if saved in made:
            continue
        if type(present.get(path)).__name__ == "DTensor" and tuple(present[path].shape) == saved.shape:
            made[saved] = torch.empty_like(present[path], dtype=torch_dtype(saved.dtype))
            into.fill_tensor(name, saved, made[saved])
        else:
            place = into.devices.get(f"{root}.{path}" if path else str(root), device)
            if path in present and present[path].device.type not in ("cpu", "meta"):
                place = present[path].device
            made[saved] = into.new_tensor(name, saved, place)

    def change(value: Any) -> Any:
        if isinstance(value, TorchDevice):
            return torch.device(value.type) if value.index is None else torch.device(value.type, value.index)
        return made[value] if isinstance(value, Tensor) else torch_dtype(value) if isinstance(value, DType) else value

    return map_leaves(tree, change)
