"""The optimizers inside TorchRec's kernels, described as the stock optimizers that do the same.

So a table's state is `sum`, `exp_avg` and `step`, and fits whichever optimizer has the table under another plan or in
the unsharded model. Row-wise state is `[rows, column shards]`, since each column shard keeps its own.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy
import torch
from torchrec.optim import RowWiseAdagrad

from unshard.catalog import Box, Tensor
from unshard.errors import MismatchError, UnshardError
from unshard.live.model.adapters.torchrec_tables import Table
from unshard.live.model.device import assign
from unshard.live.model.local import Local
from unshard.live.model.optimizers import LiveOptimizer
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.walk import Walk
from unshard.messages import listed, notice

_STOCK: dict[str, Any] = {
    "SGD": torch.optim.SGD,
    "EXACT_SGD": torch.optim.SGD,
    "EXACT_ADAGRAD": torch.optim.Adagrad,
    "EXACT_ROWWISE_ADAGRAD": RowWiseAdagrad,
    "ADAM": torch.optim.Adam,
    "PARTIAL_ROWWISE_ADAM": torch.optim.Adam,
    "LAMB": torch.optim.Adam,
    "PARTIAL_ROWWISE_LAMB": torch.optim.Adam,
}


class FusedTables(LiveOptimizer):
    """One collection's fused tables. Each kernel is a parameter group."""

    is_sharded = True

    def __init__(self, tables: list[Table], looked_up_ahead: bool) -> None:
        super().__init__(None)
        self._tables = {table.local: table for table in tables}
        self._ahead = int(looked_up_ahead)  # a kernel counts lookups, not updates
        self._members: dict[Any, list[Local]] = {}
        for table in tables:
            if table.shards:
                self._members.setdefault(table.shards[0].kernel, []).append(table.local)
        self._kernels = list(self._members)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [kernel.fused_optimizer.param_groups[0] for kernel in self._kernels]

    def members(self, walk: Walk) -> list[list[Local]]:
        return list(self._members.values())

    def settings(self, number: int) -> dict[str, Any]:
        batched = self._kernels[number].emb_module
        stock, arguments = _STOCK.get(batched.optimizer.name), batched.optimizer_args
        settings = dict(stock([torch.zeros(1, 1, device="cpu")]).defaults) if stock else {}
        actual = {
            "eps": arguments.eps,
            "weight_decay": arguments.weight_decay,
            "betas": (arguments.beta1, arguments.beta2),
        }
        settings |= {key: value for key, value in actual.items() if key in settings} | super().settings(number)
        # The kernel has rounded the rate to float32: 0.1 is to be 0.1 again.
        if float(rounded := numpy.float32(settings["lr"])) == settings["lr"]:
            settings["lr"] = float(str(rounded))
        return settings

    def state_of(self, parameter: Local) -> dict[str, Any]:
        table = self._tables[parameter]
        state: dict[str, Any] = {kind: _state(table, kind) for kind in _kinds(table)}
        steps = int(table.shards[0].kernel.emb_module.iter)
        return {"step": torch.tensor(float(max(steps - self._ahead, 0)), device="cpu"), **state} if state else {}

    def has_state(self, parameter: Local) -> bool:
        """Says whether any of a table's state is not zero, since a kernel's state exists from the start."""
        table = self._tables[parameter]
        return any(shard.state[kind].any() for shard in table.shards for kind in _kinds(table))

    def restore_settings(self, number: int, saved: Mapping[str, Any], into: RestorePlan) -> None:
        group, batched = self.groups[number], self._kernels[number].emb_module
        rates = {key: into.new_tensor(key, v) if isinstance(v, Tensor) else v for key, v in saved.items()}
        settings = {key: saved[key] for key in ("eps", "weight_decay") if key in saved}
        settings |= dict(zip(("beta1", "beta2"), saved.get("betas", ()), strict=False))

        def commit() -> None:
            group.update({key: float(value) for key, value in rates.items() if key == "lr" or key.endswith("_lr")})
            batched.update_hyper_parameters({"lr": group["lr"], **settings})

        into.commits.append(commit)

    def restore_states(
        self, number: int, saved: list[tuple[str, Local, dict[str, Any], bool]], into: RestorePlan
    ) -> None:
        for name, parameter, values, _ in saved:
            table = self._tables[parameter]
            kinds = _kinds(table)
            values = with_stock_names(values, kinds[0] if kinds else "momentum1")
            kept = [kind for kind, value in values.items() if kind not in ("step", "iter") and value is not None]
            if values and set(kept) != set(kinds):
                raise MismatchError(
                    f"The saved optimizer state of {name!r} is {listed(kept) or 'empty'}, and its fused optimizer has "
                    f"{listed(kinds) or 'none'}. Use the same kind of optimizer, or load without it."
                )
            for kind in kinds:
                _restore(f"{name}.{kind}", values.get(kind), table, kind, into)
            if kinds:
                _restore_step(name, values, table, into)

    def restored(self) -> None:
        pass


def with_stock_names(values: dict[str, Any], first: str) -> dict[str, Any]:
    """Renames a table's state as torch's optimizers name it.

    TorchRec's own checkpoints have `<table>.<kind>`, with `momentum1` for whichever kind comes `first`.
    """
    kinds = {key.rpartition(".")[2]: value for key, value in values.items()}
    return {first if kind == "momentum1" else kind: value for kind, value in kinds.items()}


def _kinds(table: Table) -> list[str]:
    """Names the kinds of state that a table's fused optimizer keeps, such as `exp_avg`."""
    return [kind for kind in table.shards[0].state if kind != "iter"]


def _is_row_wise(table: Table, kind: str) -> bool:
    return table.shards[0].state[kind].dim() == 1


def _state(table: Table, kind: str) -> Local:
    """Describes this rank's share of one kind of a table's state."""
    shape, regions = table.local.shape, [(shard.box, shard.state[kind]) for shard in table.shards]
    if _is_row_wise(table, kind):
        shape = (shape[0], len(table.columns))
        regions = [
            (Box((box.offset[0], table.columns.index(box.offset[1])), (len(rows), 1)), rows.unsqueeze(1))
            for box, rows in regions
        ]
    return _local(shape, regions)


def _local(shape: tuple[int, ...], regions: list[tuple[Box, torch.Tensor]]) -> Local:
    return Local(shape, regions, regions[0][1], lambda _: None)


def _restore(label: str, saved: Tensor | None, table: Table, kind: str, into: RestorePlan) -> None:
    """Plans to fill one kind of a table's state, or to zero it if none was saved."""
    target = _state(table, kind)
    if saved is None:
        into.commits.append(partial(_clear, target))
    elif _is_row_wise(table, kind) and saved.shape != table.local.shape:
        restore_row_wise(label, saved, target, into)
    elif saved.shape == target.shape:
        into.fills.append((label, saved, target))
    else:
        raise _other_kind(label, saved, target)


def _clear(state: Local) -> None:
    for _, view in state.regions:
        view.zero_()


def restore_row_wise(label: str, saved: Tensor, target: Local, into: RestorePlan) -> None:
    """Plans to fill row-wise state, as a mean where the number of column shards has changed.

    `saved` is `[rows, column shards]`, or as TorchRec writes it: one column shard's rows after another's.
    """
    rows, count = target.shape
    flat = len(saved.shape) == 1
    if not saved.shape or len(saved.shape) > 2 or (saved.shape[0] % rows if flat else saved.shape[0] != rows):
        raise _other_kind(label, saved, target)
    saved_count = saved.shape[0] // rows if flat else saved.shape[1]
    if saved_count != count:
        notice(
            f"{label!r} was kept for each of {saved_count} column shards, and the table now has {count}. Each gets the "
            "mean of those that it overlaps, so training goes on close to, but not exactly, as it would have."
        )
    for box, view in target.regions:
        (first, column), length = box.offset, box.shape[0]
        # Cut the table into saved_count * count equal strips: these are the saved shards of this shard's strips.
        sources = [strip // count for strip in range(column * saved_count, (column + 1) * saved_count)]
        buffers = {source: torch.empty(length, 1, dtype=view.dtype, device="cpu") for source in sources}
        regions = [
            (Box((source * rows + first,), (length,)), buffer[:, 0])
            if flat
            else (Box((first, source), (length, 1)), buffer)
            for source, buffer in buffers.items()
        ]
        into.fills.append((label, saved, _local(saved.shape, regions)))
        shares = [(buffer, sources.count(source) / len(sources)) for source, buffer in buffers.items()]
        into.commits.append(partial(_set_to_mean, view, shares))


def _set_to_mean(view: torch.Tensor, shares: list[tuple[torch.Tensor, float]]) -> None:
    assign(view, torch.stack([values * share for values, share in shares]).sum(0))


def _other_kind(label: str, saved: Tensor, target: Local) -> UnshardError:
    return MismatchError(
        f"{label!r} is {list(saved.shape)} in the checkpoint and {list(target.shape)} in the optimizer: only one of "
        "them keeps its state by row. Use the same kind of optimizer, or load without it."
    )


def _restore_step(name: str, values: dict[str, Any], table: Table, into: RestorePlan) -> None:
    saved = values.get("step", values.get("iter", 0))
    if "exp_avg" in values and "step" not in values:
        notice(f"The checkpoint has no step count for {name!r}, so its bias correction starts again.")
    step = into.new_tensor(f"{name}.step", saved) if isinstance(saved, Tensor) else torch.tensor(saved)

    def commit() -> None:
        for shard in table.shards:
            set_lookups(shard.kernel.emb_module, int(step.max()))

    into.commits.append(commit)


def set_lookups(batched: Any, count: int) -> None:
    """Sets the count of lookups that a fused kernel takes for its step.

    `set_optimizer_step` would leave the copy on the CPU, which is the one that counts once it is not zero.
    """
    batched.iter.fill_(count)
    batched.iter_cpu.fill_(count)
