"""Carrying the count of steps between optimizers that keep it in different places.

torch's keep it in each parameter's state, and the FusedAdam of Apex and of Transformer Engine in the group. Where a
fresh optimizer of another library keeps it cannot be seen, so it gets both. Only one of them then advances, which makes
the larger the true one.
"""

from collections.abc import Mapping
from typing import Any

import torch

from unshard.errors import MismatchError
from unshard.live.model.device import assign
from unshard.live.model.optimizers import NOT_RESTORED, LiveOptimizer, is_stock
from unshard.messages import listed

# torch's optimizers that cannot step with state that has no count. A subclass may keep its own elsewhere.
_COUNTING = frozenset(
    ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
)


def require_step_counts(live: LiveOptimizer, states: Mapping[str, Mapping[str, Any]], saved: Mapping[str, Any]) -> None:
    """Refuses saved state without a step count for an optimizer that needs one, before anything changes.

    `states` are those of the group `saved`, by parameter name.
    """
    kind = type(live.optimizer)
    if kind.__name__ not in _COUNTING or not kind.__module__.startswith("torch.optim") or "step" in saved:
        return
    if lacking := [name for name, state in states.items() if state and "step" not in state]:
        raise MismatchError(
            f"{kind.__name__} needs a count of steps, and the saved state of {listed(lacking)} has only "
            f"{listed(states[lacking[0]])}. Use the kind of optimizer that saved it, or load without the optimizer."
        )


def carry_step_count(live: LiveOptimizer, number: int, saved: Mapping[str, Any]) -> None:
    """Puts a restored group's step count where this optimizer keeps it.

    Call it once the group and its state are restored. `saved` is the group that its settings came from.
    """
    if not isinstance(optimizer := live.optimizer, torch.optim.Optimizer):
        return
    group, is_torchs = live.groups[number], is_stock(optimizer)
    is_foreign = _is_foreign(saved, getattr(optimizer, "defaults", {}))
    if not is_foreign and (is_torchs or "step" not in group):
        return
    states = live.states_in(number)
    in_states = max((int(state["step"]) for state in states if "step" in state), default=0)
    in_group = int(group["step"]) if "step" in saved else 0
    if is_foreign and in_group > in_states:
        for state in states:
            state["step"] = in_group  # torch's optimizers make it a tensor, as for their own older checkpoints
    count = max(in_group, in_states)
    if is_torchs:
        group.pop("step", None)
    elif isinstance(group.get("step"), torch.Tensor):
        assign(group["step"], torch.full_like(group["step"], count, device="cpu"))
    elif "step" in group or count:
        group["step"] = count


def _is_foreign(saved: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """Says whether another library's optimizer saved the group.

    Only torch's have `maximize`, and only Apex's kind `bias_correction`.
    """
    marks = {"maximize", "bias_correction"}
    return bool(defaults.keys() - saved.keys() - set(NOT_RESTORED)) or bool(marks & (saved.keys() - defaults.keys()))
