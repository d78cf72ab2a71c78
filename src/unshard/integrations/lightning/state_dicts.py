"""The state dicts that Lightning's hooks see under a sharded strategy, and what becomes of the hooks' changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from unshard.catalog.names import without_wrappers
from unshard.errors import UsageError
from unshard.live.model.device import assign
from unshard.live.model.inventory import local_of
from unshard.messages import listed


def model_state(model: nn.Module) -> dict[str, Any]:
    """Returns views of the model's live shards, under plain names. Tied names get one object."""
    return _detached(_variables(model))


def optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    """Returns an optimizer's state dict, keyed by parameter name and without copying a tensor.

    torch's helper for this would take a step on an optimizer that has taken none.
    """
    names = {id(value): name for name, value in reversed(_variables(model).items())}
    groups = []
    for group in optimizer.param_groups:
        if any(id(parameter) not in names for parameter in group["params"]):
            raise UsageError(
                "The optimizer has parameters that the module's state_dict() lacks. To leave frozen weights out of "
                "checkpoints, keep them out of the optimizer, or drop them in on_save_checkpoint."
            )
        groups.append({**group, "params": [names[id(parameter)] for parameter in group["params"]]})
    state = {names[id(key)]: dict(values) for key, values in optimizer.state.items() if values and id(key) in names}
    return {"state": state, "param_groups": groups}


class SavedModel(nn.Module):
    """Stands in for the model in `unshard.save`, so that what is saved is what the hooks have left."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__()
        self.entries = _detached(entries)
        # The mesh is recorded from a module's parameters.
        self.shards = nn.ParameterList(
            nn.Parameter(value, requires_grad=False) for value in self.entries.values() if isinstance(value, DTensor)
        )

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        return self.entries

    def optimizer(self, saved: Mapping[str, Any]) -> torch.optim.Optimizer:
        """Makes a stand-in for an optimizer. Frozen weights that a hook has dropped leave their groups."""
        if orphans := [name for name, values in saved["state"].items() if not self._can_carry(name, values)]:
            raise UsageError(
                f"A hook has removed, renamed or gathered {listed(orphans)} in checkpoint['state_dict'], but not in "
                "checkpoint['optimizer_states']. Change both alike."
            )
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [self.entries[name] for name in group["params"] if name in self.entries]}
            for group in saved["param_groups"]
        ]
        optimizer = torch.optim.Optimizer(groups, {})
        optimizer.state.update({self.entries[name]: values for name, values in saved["state"].items()})
        return optimizer

    def _can_carry(self, name: str, values: Mapping[str, Any]) -> bool:
        """Says whether a parameter's optimizer state can be saved: its weight is there, and sharded if the state is."""
        sharded = any(isinstance(value, DTensor) for value in values.values())
        return name in self.entries and (isinstance(self.entries[name], DTensor) or not sharded)


def apply_changes(entries: Mapping[str, Any], loaded: Mapping[str, Any], model: nn.Module) -> None:
    """Copies the weights that `on_load_checkpoint` has replaced into the model.

    `entries` is what `on_load_checkpoint` made of `loaded`, the views of the weights that were restored.
    """
    live = model_state(model)
    changed = {name: value for name, value in entries.items() if name not in loaded or value is not loaded[name]}
    if unfit := [name for name in loaded if name not in entries] + [
        name for name, value in changed.items() if not _same_shape(live.get(name), value)
    ]:
        raise UsageError(
            f"on_load_checkpoint has removed, renamed or reshaped {listed(unfit)}. Sharded weights are restored before "
            "the hook, which can only give them other values. Load a part of a checkpoint with unshard.load."
        )
    for name, value in changed.items():
        if isinstance(value, DTensor):
            live[name].copy_(value)
        else:
            for box, view in local_of(name, live[name]).regions:
                assign(view, value[box.slices])


def _same_shape(live: Any, value: Any) -> bool:
    return isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and live.shape == value.shape


def _variables(model: nn.Module) -> dict[str, Any]:
    """Returns the model's state dict under plain names, with the parameters themselves as values."""
    return {without_wrappers(name): value for name, value in model.state_dict(keep_vars=True).items()}


def _detached(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries with their tensors detached. Names that shared a tensor still do."""
    views = {id(value): value.detach() for value in entries.values() if isinstance(value, torch.Tensor)}
    return {name: views.get(id(value), value) for name, value in entries.items()}
