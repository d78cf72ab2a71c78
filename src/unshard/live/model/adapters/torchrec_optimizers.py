"""TorchRec's optimizers are shells around stock ones, and handles on the fused ones that the model holds."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper, RowWiseAdagrad, WarmupOptimizer
from torchrec.optim.fused import FusedOptimizer

from unshard.catalog import Tensor
from unshard.errors import MismatchError
from unshard.live.model.adapters.torchrec_fused import restore_row_wise, with_stock_names
from unshard.live.model.local import Local, whole
from unshard.live.model.optimizers import LiveOptimizer
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.walk import Walk
from unshard.messages import notice


def unpacked(optimizer: Any) -> list[Any] | None:
    """Returns the optimizers that a TorchRec or stock one stands for, or None for any other kind."""
    if isinstance(optimizer, FusedOptimizer):
        return []  # the inventory has it
    if inner := _inside(optimizer):
        return inner + ([_Warmup(optimizer)] if isinstance(optimizer, WarmupOptimizer) else [])
    if isinstance(optimizer, CombinedOptimizer):
        return []
    is_stock = type(optimizer).__module__.startswith(("torch.optim.", "torchrec.optim."))
    return [_Stock(optimizer)] if is_stock and isinstance(optimizer, torch.optim.Optimizer) else None


def _inside(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, CombinedOptimizer):
        return [inner for _, inner in optimizer.optimizers]
    return [optimizer._optimizer] if isinstance(optimizer, KeyedOptimizerWrapper | OptimizerWrapper) else []


def nested(optimizer: Any) -> Iterator[Any]:
    """Yields the optimizer and all inside it."""
    yield optimizer
    for inner in _inside(optimizer):
        yield from nested(inner)


def in_backward(parameter: torch.Tensor) -> list[Any]:
    """Returns the optimizers that step a parameter during the backward pass."""
    return getattr(parameter, "_in_backward_optimizers", [])


def add_dense_in_backward(model: nn.Module, walk: Walk) -> None:
    """Adds to the walk the stock optimizers that `apply_optimizer_in_backward` gives each dense parameter."""
    for parameter in model.parameters():
        if dense := [optimizer for optimizer in in_backward(parameter) if not isinstance(optimizer, FusedOptimizer)]:
            walk.optimizers += dense
            walk.fused.add(id(parameter))


class _Stock(LiveOptimizer):
    """A stock optimizer, which may list TorchRec's placeholders, or be given the state of a table that was fused."""

    def members(self, walk: Walk) -> list[list[Local]]:
        listed = {id(local.owner) for _, local in walk}
        fused = walk.hidden - listed
        groups = [{"params": [p for p in group["params"] if id(p) not in fused]} for group in self.groups]
        return LiveOptimizer(SimpleNamespace(param_groups=groups)).members(walk)

    def state_of(self, parameter: Local) -> dict[str, Any]:
        return super().state_of(parameter) if parameter.regions or 0 in parameter.shape else {}

    def translated(
        self, number: int, name: str, parameter: Local, values: dict[str, Any], into: RestorePlan
    ) -> dict[str, Any]:
        group = self.groups[number]
        if any(key.endswith(".momentum1") for key in values):
            if not {"lr_decay", "betas"} & group.keys():
                raise MismatchError(
                    f"The saved state of {name!r} is that of a fused Adagrad or Adam. Give the table the same kind of "
                    "optimizer, or load without it."
                )
            if "betas" in group:
                notice(f"The checkpoint has no step count for {name!r}, so its bias correction starts again.")
            values = {"step": torch.zeros(()), **with_stock_names(values, "exp_avg" if "betas" in group else "sum")}
        total, by_row = values.get("sum"), isinstance(self.optimizer, RowWiseAdagrad)
        if not isinstance(total, Tensor) or len(parameter.shape) != 2:
            return values
        if by_row and total.shape != parameter.shape and parameter.is_whole:
            rows = torch.empty(len(parameter.owner), 1, dtype=parameter.torch_dtype, device=parameter.owner.device)
            restore_row_wise(f"{name}.sum", total, whole(rows), into)
            return values | {"sum": rows}
        if parameter.shape[1] > 1 and by_row == (total.shape == parameter.shape):
            raise MismatchError(
                f"'{name}.sum' is {list(total.shape)} in the checkpoint: only one of the two optimizers keeps its "
                "state by row. Use the same kind of optimizer, or load without it."
            )
        return values


class _Warmup(LiveOptimizer):
    """How far a `WarmupOptimizer` has come, as the settings of a group without parameters."""

    def members(self, walk: Walk) -> list[list[Local]]:
        return [[]]

    def settings(self, number: int) -> dict[str, Any]:
        return {"warmup": list(self.optimizer._get_warmup_state())}

    def restore_settings(self, number: int, saved: Mapping[str, Any], into: RestorePlan) -> None:
        if "warmup" not in saved:
            notice("The checkpoint does not say how far the WarmupOptimizer had come, so its schedule stays as it is.")
            return

        def commit() -> None:
            self.optimizer.state[self.optimizer._warmup_param] = {"warmup": torch.tensor(saved["warmup"])}
            self.optimizer.post_load_state_dict()

        into.commits.append(commit)

    def restore_states(
        self, number: int, saved: list[tuple[str, Local, dict[str, Any], bool]], into: RestorePlan
    ) -> None:
        pass

    def restored(self) -> None:
        pass
