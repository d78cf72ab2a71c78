"""The user's other state, between live values and a catalog's."""

import copy
import random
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
from unshard.errors import UnshardError
from unshard.live.model.inventory import local_of
from unshard.live.model.local import Local, torch_dtype
from unshard.live.model.restore_plan import Restoration
from unshard.messages import listed


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def checked_entries(argument: str, entries: Any) -> Mapping[Any, Any]:
    if entries is not None and not isinstance(entries, Mapping):
        raise UnshardError(f'{argument}= takes a dict, as in {argument}={{"scheduler": scheduler}}.')
    return entries or {}


def require_same_scheduler(label: str, live: Any, saved: Any) -> None:
    """A scheduler takes any dict into its attributes, and would go on with a mixture of two schedules."""
    if isinstance(live, torch.optim.lr_scheduler.LRScheduler) and isinstance(saved := fully_read(saved), dict):
        # Private attributes and `verbose` come and go with torch's releases, and DCP drops an empty dict.
        own = live.state_dict()
        optional = {"verbose", *(key for key, value in own.items() if isinstance(value, dict) and not value)}
        differing = [key for key in (own.keys() ^ saved.keys()) - optional if not str(key).startswith("_")]
        if differing:
            raise UnshardError(
                f"{label} was saved by another kind of scheduler than this {type(live).__name__}: only one of them has "
                f"{listed(sorted(map(str, differing)))}. Use the same kind, leave it out, or pass strict=False."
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


def described(label: str, tree: Any, describe: Callable[[str, torch.Tensor | Local], Tensor]) -> Any:
    """A copy that later changes do not reach, but for the tensors' memory. Refuses any type that would not survive."""

    def change(value: Any) -> Any:
        if isinstance(value, torch.Tensor | Local):
            return describe(label, value)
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
        raise UnshardError(f"{label} contains itself, so it cannot be saved.") from None
    encode(result, lambda _: 0, label)
    return result


def _without_defaultdicts(tree: Any) -> Any:
    """An optimizer's state is one, and comes back from a plain dict."""
    if type(tree) in (dict, defaultdict):
        return {key: _without_defaultdicts(value) for key, value in tree.items()}
    return tree


def restored(label: str, tree: Any, into: Restoration, template: Any = None) -> Any:
    """Live values, whose tensors `into` will fill. A tensor that is sharded in `template` is sharded the same way."""
    present = dict(leaves(template, torch.Tensor))
    made: dict[Tensor, torch.Tensor] = {}
    for path, saved in leaves(tree, Tensor):
        name = f"{label}.{path}".rstrip(".")
        if saved in made:
            continue
        if type(present.get(path)).__name__ == "DTensor" and tuple(present[path].shape) == saved.shape:
            made[saved] = torch.empty_like(present[path], dtype=torch_dtype(saved.dtype))
            into.fills.append((name, saved, local_of(name, made[saved])))
        else:
            made[saved] = into.new_tensor(name, saved)

    def change(value: Any) -> Any:
        if isinstance(value, TorchDevice):
            return torch.device(value.type) if value.index is None else torch.device(value.type, value.index)
        return made[value] if isinstance(value, Tensor) else torch_dtype(value) if isinstance(value, DType) else value

    return map_leaves(tree, change)


def _accelerator() -> tuple[str, Any] | None:
    """Its name and its module, if this process has used one."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return (device.type, module) if device and getattr(module, "is_initialized", lambda: True)() else None


def rng_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    generator, keys, *rest = numpy.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (generator, torch.from_numpy(numpy.asarray(keys, "int64")), *rest),
    }
    if accelerator := _accelerator():
        state[accelerator[0]] = accelerator[1].get_rng_state()
    return state


def set_rng_state(state: dict[str, Any]) -> list[str]:
    """Returns the devices whose generators are in only one of the checkpoint and this process."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    generator, keys, *rest = state["numpy"]
    numpy.random.set_state((generator, keys.numpy().astype("uint32"), *rest))
    torch.set_rng_state(state["torch"])
    saved = set(state) - {"python", "numpy", "torch"}
    accelerator = _accelerator()
    if accelerator and accelerator[0] in saved:
        accelerator[1].set_rng_state(state[accelerator[0]])
    return sorted(saved ^ ({accelerator[0]} if accelerator else set()))
