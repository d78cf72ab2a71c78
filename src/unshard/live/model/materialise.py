"""Giving memory to a model that was built on the meta device, without leaving any of it uninitialised."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from unshard.errors import UsageError
from unshard.live.model import adapters
from unshard.live.model.device import as_bytes, as_read, assign, usable_device
from unshard.live.model.inventory import Inventory, StageContents, local_of, unwrap
from unshard.messages import listed, notice

# Memory is filled with this before `init` runs, to see what it leaves untouched. As floats it is NaN.
_POISON = 0xFF


def unfilled(inventory: Inventory, loaded: Sequence[Collection[str]]) -> list[str]:
    """Lists the meta tensors that the checkpoint will not fill. `loaded` are the names that it will, by stage."""
    return [name for name, tensor in _not_loaded(inventory, loaded) if tensor.is_meta]


def require_init(inventory: Inventory, loaded: Sequence[Collection[str]], init: Any) -> None:
    """Refuses a load that would leave meta tensors with nothing to initialise them."""
    if init is None and (names := unfilled(inventory, loaded)) and not _initialisers(inventory):
        raise UsageError(
            f"{listed(names)} would stay uninitialised: on the meta device, and not in the checkpoint. Build that "
            "part on a real device, or pass load an init= function that takes the model and fills them."
        )


def _initialisers(inventory: Inventory) -> list[Callable[[Collection[torch.Tensor]], None]]:
    """Returns the frameworks' functions that give chosen tensors the values that they have in a new model."""
    functions = (
        adapter.initialiser(contents.stage.module) for contents in inventory.stages for adapter in adapters.active()
    )
    return list(filter(None, functions))


def _computed(contents: StageContents) -> dict[str, torch.Tensor]:
    """Returns the tensors that no state dict has: buffers that are not persistent, and plain attributes."""
    tensors = dict(contents.transient)
    for path, module in contents.stage.module.named_modules():
        for name, value in vars(module).items():
            if type(value) is torch.Tensor and not value.requires_grad:
                tensors[f"{path}.{name}".lstrip(".")] = value
    return tensors


def materialise(
    inventory: Inventory, loaded: Sequence[Collection[str]], device: Any, init: Callable[[nn.Module], object] | None
) -> Inventory:
    """Gives memory to the model's meta tensors, runs `init`, and returns the inventory as it is then.

    Parameters stay the same objects, so ties and optimizers stay valid. `init` runs before anything is loaded.
    """
    everything = {id(tensor): (name, tensor) for name, tensor in _not_loaded(inventory, [()] * len(loaded))}
    on_meta = [(name, tensor) for name, tensor in everything.values() if tensor.is_meta]
    if device is not None and not on_meta:
        kind = usable_device(device).type
        if any(tensor.device.type != kind for _, tensor in everything.values() if isinstance(tensor, nn.Parameter)):
            notice(f"device={device!r} is only for tensors on the meta device. The model stays where it is.")
    if not on_meta and init is None:
        return inventory
    require_init(inventory, loaded, init)
    waiting = set(unfilled(inventory, loaded))
    device = usable_device(device or inventory.device_type or "cpu")
    stages = [contents.stage.module for contents in inventory.stages]
    for name, tensor in on_meta:
        _give_memory(tensor, "cpu" if id(tensor) in inventory.offloaded else device)
        for view in _views(name, tensor) if name in waiting else ():
            assign(view, torch.full((view.element_size(),), _POISON, dtype=torch.uint8).view(view.dtype)[0])
    with torch.no_grad():
        for fill in _initialisers(inventory) if init is None and waiting else ():
            fill([tensor for name, tensor in on_meta if name in waiting])
        if init is not None:
            for module in stages:
                init(unwrap(module))
    inventory = Inventory(inventory.model)
    left = [name for name, tensor in _not_loaded(inventory, loaded) if name in waiting and _is_untouched(name, tensor)]
    if left:
        whose = "init=" if init else "The model's own initialisation"
        raise UsageError(f"{whose} left {listed(left)} uninitialised. Fill them in init=, and load into a new model.")
    return inventory


def _not_loaded(inventory: Inventory, loaded: Sequence[Collection[str]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the model's tensors that none of the names in `loaded` fills."""
    for contents, names in zip(inventory.stages, loaded, strict=True):
        filled = {local for name, local in contents.tensors.items() if name in names}
        yield from ((name, local.owner) for name, local in contents.tensors.items() if local not in filled)
        yield from _computed(contents).items()


def _give_memory(tensor: torch.Tensor, device: Any) -> None:
    """Turns a meta tensor, in place, into one of zeros on the device."""
    # Zeros, so that a load that fails halfway leaves no stray memory in the model.
    replacement = torch.empty_like(tensor.detach(), device=device)  # unlike zeros_like, it keeps torchao's wrapper
    replacement.zero_()
    if isinstance(tensor, nn.Parameter):
        replacement = nn.Parameter(replacement, tensor.requires_grad)
    vars(replacement).update(vars(tensor) | vars(replacement))  # a wrapper keeps its new memory among these
    torch.utils.swap_tensors(tensor, replacement)


def _views(name: str, tensor: torch.Tensor) -> list[torch.Tensor]:
    return [view for _, view in local_of(name, tensor).regions]


def _is_untouched(name: str, tensor: torch.Tensor) -> bool:
    """Says whether a tensor is still on the meta device, or still holds the poison."""
    if tensor.is_meta:
        return True
    for view in _views(name, tensor):
        poisoned = (as_bytes(as_read(view)).view(-1, view.element_size()) == _POISON).all(dim=1)
        # An integer of all ones is -1, which may well be meant, so only a whole tensor of them counts.
        if poisoned.any() if view.is_floating_point() else poisoned.all():
            return True
    return False
