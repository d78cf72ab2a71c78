"""The user's other state, between live values and a catalog's."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from unshard.catalog import DType, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.values import TorchDevice, fully_read, leaves, map_leaves
from unshard.containers.document import encode
from unshard.errors import MismatchError, UsageError
from unshard.live.model.local import Local, torch_dtype
from unshard.live.model.restore_plan import RestorePlan
from unshard.messages import listed


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def checked_entries(argument: str, entries: Any) -> Mapping[Any, Any]:
    if entries is not None and not isinstance(entries, Mapping):
        raise UsageError(f'{argument}= takes a dict, as in {argument}={{"scheduler": scheduler}}.')
    return entries or {}


def require_same_scheduler(label: str, live: Any, saved: Any) -> None:
    """A scheduler takes any dict into its attributes, and would go on with a mixture of two schedules."""
    if isinstance(live, torch.optim.lr_scheduler.LRScheduler) and isinstance(saved := fully_read(saved), dict):
        # Private attributes and `verbose` come and go with torch's releases, and DCP drops an empty dict.
        own = live.state_dict()
        optional = {"verbose", *(key for key, value in own.items() if isinstance(value, dict) and not value)}
        differing = [key for key in (own.keys() ^ saved.keys()) - optional if not str(key).startswith("_")]
        if differing:
            raise MismatchError(
                f"{label} was saved by another kind of scheduler than this {type(live).__name__}: only one of them has "
                f"{listed(sorted(map(str, differing)))}. Use the same kind, or leave it out."
            )


def with_keys_of(owner: Any, saved: Any) -> Any:
    """DCP turns keys into text, and a scheduler with the milestone "30" would never reach it."""

    def has_numerals(tree: Any) -> bool:
        dicts = (found for _, found in leaves(tree, dict))
        return any(any(map(_is_numeral, found)) or has_numerals(list(found.values())) for found in dicts)

    def mended(tree: Any, template: Any) -> Any:
        if type(tree) is list and isinstance(template, list) and len(tree) == len(template):
            return list(map(mended, tree, template))
        if not isinstance(tree, dict) or not isinstance(template, dict):
            return tree
        spelled: dict[Any, Any] = {str(key): key for key in template}
        numbered = bool(template) and all(type(key) is int for key in template)
        result = Counter[Any]() if type(template) is Counter else type(tree)()
        for key, value in tree.items():
            own = int(key) if numbered and _is_numeral(key) and "." not in key else key
            own = spelled.get(own, own) if _is_numeral(own) and own not in template else own
            result[own] = mended(value, template.get(own))
        return result

    return mended(saved, owner.state_dict()) if has_numerals(saved) else saved


def _is_numeral(key: Any) -> bool:
    return isinstance(key, str) and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) is not None


def describe(label: str, tree: Any, describe_tensor: Callable[[str, torch.Tensor | Local], Tensor]) -> Any:
    """Returns a copy that later changes do not reach, but for the tensors' memory. It refuses types that are lost."""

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
        result = map_leaves(_without_defaultdicts(tree), change)
    except RecursionError:
        raise UsageError(f"{label} contains itself, so it cannot be saved.") from None
    encode(result, lambda _: 0, label)
    return result


def _without_defaultdicts(tree: Any) -> Any:
    """An optimizer's state is one, and comes back from a plain dict."""
    if type(tree) in (dict, defaultdict):
        return {key: _without_defaultdicts(value) for key, value in tree.items()}
    return tree


def restore(label: str, tree: Any, into: RestorePlan, template: Any = None, root: str | None = None) -> Any:
    """Returns live values, whose tensors `into` will fill.

    They are sharded as in `template`, and on its accelerator. Otherwise they go where `into.devices` has the paths
    below `root`, and else to the CPU.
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
            device = into.devices.get(f"{root}.{path}" if path else str(root), "cpu")
            if path in present and present[path].device.type not in ("cpu", "meta"):
                device = present[path].device
            made[saved] = into.new_tensor(name, saved, device)

    def change(value: Any) -> Any:
        if isinstance(value, TorchDevice):
            return torch.device(value.type) if value.index is None else torch.device(value.type, value.index)
        return made[value] if isinstance(value, Tensor) else torch_dtype(value) if isinstance(value, DType) else value

    return map_leaves(tree, change)
