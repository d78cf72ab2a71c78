"""A snapshot that is taken beside the next forward and backward pass, which change no weight and no optimizer state.

The next step of any optimizer waits for it. torch counts the changes to each tensor, which shows most others.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from unshard.errors import UsageError
from unshard.live.job.description import Contents
from unshard.live.model.optimizers import LiveOptimizer, is_stock
from unshard.messages import listed

_ORDINARY = ("Parameter", "DTensor", "FlatParameter")  # other kinds are moved or changed by their framework
_LEAST_WATCH_SECONDS = 0.1

Named = list[tuple[str, torch.Tensor]]


def changed_only_by_steps(models: Iterable[Contents]) -> Named:
    """Returns the tensors whose copy can wait until the next optimizer step, with the views of their memory."""
    models, tensors = list(models), list[tuple[str, torch.Tensor]]()
    if not all(_announces_its_steps(optimizer) for model in models for optimizer in model.optimizers):
        return tensors
    for model in models:
        for name, local in model.inventory:
            owner = local.owner
            is_ordinary = local.is_parameter and type(owner).__name__ in _ORDINARY and not hasattr(owner, "ds_id")
            if model.trainable_only and not owner.requires_grad:
                continue
            if not is_ordinary or local.master is not None or id(owner) in model.inventory.fused:
                continue
            states = [
                optimizer.state.get(owner, {}) for optimizer in model.optimizers if type(optimizer) is LiveOptimizer
            ]
            kept = [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]
            tensors += [(name, tensor) for tensor in (owner, *kept, *(view for _, view in local.regions))]
    return [(name, tensor) for name, tensor in tensors if not tensor.is_inference()]


def _announces_its_steps(optimizer: LiveOptimizer) -> bool:
    """Says whether torch's step hook runs before every change that this optimizer makes.

    A step in a CUDA graph runs no hook, and another library's optimizer may change weights outside its step.
    """
    return is_stock(optimizer.optimizer) and not any(group.get("capturable") for group in optimizer.groups)


class Overlap:
    """The rest of a snapshot, which `copy` takes while training goes on. Make it on the training thread."""

    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]], copy: Callable[[], None]) -> None:
        self._versions = [(name, tensor, tensor._version) for name, tensor in tensors]
        self._copy: Callable[[], None] | None = copy
        self._copied, self._checked, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._changed: list[str] = []

    def run(self) -> None:
        """Takes the rest of the snapshot, on the thread that saves, and raises if a tensor has changed meanwhile."""
        started = time.monotonic()
        try:
            if self._copy:
                self._copy()
        finally:
            self.give_up()
        # A change is counted only once it is complete, and one that has begun takes about as long as the copy did.
        self._checked.wait(max(2 * (time.monotonic() - started), _LEAST_WATCH_SECONDS))
        self.wait()
        if self._changed:
            raise UsageError(
                f"{listed(self._changed, 3)} changed while the snapshot was taken, and not in an optimizer's step, so "
                "nothing is saved. Pass background=True, which returns only once it has the snapshot."
            )

    def give_up(self) -> None:
        """Lets go of the tensors, and of any step that waits for their copy."""
        self._copy = None
        self._copied.set()

    def wait(self) -> None:
        """Waits until the tensors are copied, and notes any that have changed. After that they may change."""
        self._copied.wait()
        with self._lock:
            if not self._checked.is_set():
                changed = (name for name, tensor, version in self._versions if tensor._version != version)
                self._changed, self._versions = list(dict.fromkeys(changed)), []
                self._checked.set()


def before_every_step(action: Callable[[], None]) -> None:
    """Registers an action to run before each step of any optimizer.

    The hook stays, since removing it from another thread would disturb a step that is running its hooks.
    """

    def hook(*_: Any) -> None:
        action()

    register_optimizer_step_pre_hook(hook)
