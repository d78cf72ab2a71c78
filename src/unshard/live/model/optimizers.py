"""An optimizer's state by parameter name: reading it from a running optimizer, and putting saved state into one."""

from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch

from unshard.catalog import Tensor
from unshard.catalog.values import Placeholder, leaves, map_tensors
from unshard.errors import MismatchError, UnsupportedError, UsageError
from unshard.live.model.adapters.modules import storage_kind
from unshard.live.model.device import assign
from unshard.live.model.local import Local, torch_dtype
from unshard.live.model.objects import as_objects
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.model.state import restore
from unshard.live.model.walk import Walk
from unshard.messages import counted

# State with one value per parameter, even where the parameter has no dimensions either.
_SCALARS = ("step", "mu_product", "eta", "mu")
# A group's members, and how its step is computed on this hardware, are the running job's choice.
NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "is_expert_parallel")
_KEEPING_NOTHING_ELSE = ("torch", "apex", "transformer_engine", "deepspeed", "colossalai")


def _is_scalar(kind: str, value: Any) -> bool:
    return kind in _SCALARS and tuple(getattr(value, "shape", ())) in ((), (1,))


def require_rebuilt(label: str, saved: Any) -> None:
    """Refuses saved state that holds a pickled object which could not be rebuilt."""
    for _, lost in leaves(saved, Placeholder):
        raise UnsupportedError(
            f"{label} holds a pickled {lost.name}, whose code unshard does not run. Resume once with torch.load, and "
            "save with unshard.save."
        )


def require_nothing_hidden(optimizer: Any) -> None:
    """Refuses an optimizer inside a sharding one if it may keep more than its groups and its parameters' state."""
    method = getattr(type(optimizer), "state_dict", torch.optim.Optimizer.state_dict)
    if method.__module__.partition(".")[0] not in _KEEPING_NOTHING_ELSE:
        with suppress(KeyError):  # ZeRO-3 lists no parameters between steps
            if optimizer.state_dict().keys() == {"state", "param_groups"}:
                return
        raise UnsupportedError(
            f"{type(optimizer).__name__} has a state dict of its own, which unshard cannot carry from inside an "
            "optimizer that shards it. Save it with that framework's own functions."
        )


def is_stock(optimizer: Any) -> bool:
    """Says whether an optimizer is one of those in `torch.optim`, or a subclass of one."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not torch.optim.Optimizer)
    return any(kind.__module__.startswith("torch.optim.") for kind in kinds)


class LiveOptimizer:
    """Reads and restores the state of a running optimizer of torch's kind. Adapters override what differs."""

    is_sharded = False  # whether this rank has the state of only some parameters
    at: tuple[Any, ...] | None = ()  # the keys that lead to the dict in torch's form, inside its state dict
    companions: Mapping[str, Any] = MappingProxyType({})  # as in `Walk`

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Any, Any]:
        return getattr(self.optimizer, "state", {})

    def rest(self) -> Any:
        """Returns what its state dict has beside the groups and each parameter's state."""
        shared = {key: value for key, value in self.state.items() if isinstance(key, str)}
        return {"state": shared} if shared else {}

    def takes_rest(self, values: Any) -> bool:
        """Says whether `set_rest` can take these saved values."""
        return not values or (isinstance(values, dict) and values.keys() == {"state"})

    def set_rest(self, values: Any) -> None:
        """Restores what `rest` returned."""
        self.state.update(values["state"])

    def holds(self, parameter: torch.Tensor) -> bool:
        """Says whether this rank keeps a parameter's state."""
        return True

    def members(self, walk: Walk) -> list[list[Local]]:
        """Returns each group's parameters, in the order that an optimizer of the plain model would have them."""
        by_owner: dict[int, dict[Local, None]] = {}
        for _, local in walk:
            by_owner.setdefault(id(local.owner), {})[local] = None
        members = []
        for group in self.groups:
            if strangers := sum(id(parameter) not in by_owner for parameter in group["params"]):
                raise UsageError(
                    f"The optimizer has {counted(strangers, 'parameter')} that the model lacks. Build it after "
                    "wrapping the model, and pass a model that holds all of them, such as an nn.ModuleDict. If it "
                    "steps copies of its own, as a wrapper with master weights does, pass it in per_rank= instead."
                )
            members.append([local for parameter in group["params"] for local in by_owner[id(parameter)]])
        if any(local.is_flat for group in members for local in group):
            order = {local: index for index, (_, local) in reversed(list(enumerate(walk)))}
            members = [sorted(group, key=order.__getitem__) for group in members]
        return members

    def settings(self, number: int) -> dict[str, Any]:
        """Returns a group's hyperparameters, without any functions: those belong to the program."""
        names = ("params", "param_names", "is_expert_parallel")
        return {key: value for key, value in self.groups[number].items() if key not in names and not callable(value)}

    def state_of(self, parameter: Local) -> dict[str, Any]:
        """Returns a parameter's state. Tensors that are sharded like the parameter come as `Local`s."""
        state = self.state.get(parameter.owner, {})
        self._require_readable(state)
        return {
            kind: (isinstance(value, torch.Tensor) and not _is_scalar(kind, value) and parameter.alike(value)) or value
            for kind, value in state.items()
        }

    def states_in(self, number: int) -> list[dict[str, Any]]:
        """Returns the states that this rank keeps for a group, as the optimizer's own dicts."""
        return [state for owner in self.groups[number]["params"] if (state := self.state.get(owner))]

    def has_state(self, parameter: Local) -> bool:
        return bool(self.state.get(parameter.owner))

    def _require_readable(self, state: Mapping[str, Any]) -> None:
        for kind, value in state.items():
            if isinstance(value, torch.Tensor) and (name := storage_kind(value)):
                raise UnsupportedError(
                    f"{type(self.optimizer).__name__} keeps {kind!r} in the class {name}, whose values only its own "
                    "code can compute, as with quantized state. Nothing was changed. Pass the model without the "
                    "optimizer, and keep that with torch.distributed.checkpoint."
                )

    def restore_settings(self, number: int, saved: Mapping[str, Any], into: RestorePlan) -> None:
        """Plans to give a group its saved hyperparameters."""
        group = self.groups[number]
        settings = {
            key: as_objects(restore("param_groups", value, into, root=f"optimizer.{key}"), self.optimizer)
            for key, value in saved.items()
            if key not in NOT_RESTORED and not any(leaves(value, Placeholder)) and not callable(group.get(key))
        }

        def commit() -> None:
            for key, value in settings.items():
                if isinstance(group.get(key), torch.Tensor):  # a compiled step holds on to it
                    assign(group[key], torch.as_tensor(value))
                else:
                    group[key] = tuple(value) if type(group.get(key)) is tuple and type(value) is list else value

        into.commits.append(commit)

    def translated(
        self, number: int, name: str, parameter: Local, values: dict[str, Any], into: RestorePlan
    ) -> dict[str, Any]:
        """Returns a parameter's saved state in this optimizer's own terms."""
        return values

    def restore_states(
        self, number: int, saved: list[tuple[str, Local, dict[str, Any], bool]], into: RestorePlan
    ) -> None:
        """Plans to give a group's parameters their saved state.

        `saved` has each parameter's name, its `Local`, its saved state, and whether its dtype is as saved.
        """
        group = self.groups[number]
        states: dict[torch.Tensor, dict[str, Any]] = {}
        for name, parameter, values, same_dtype in saved:
            # FSDP1 never steps a parameter of which this rank has nothing, so a step count here would fall behind.
            if not self.holds(parameter.owner) or (not parameter.owner.numel() and 0 not in parameter.shape):
                continue
            if parameter.owner in states and states[parameter.owner].keys() != values.keys():
                raise MismatchError(
                    f"{name!r} shares an FSDP flat parameter with others whose saved optimizer state is of another "
                    "kind, or absent. Wrap the model with use_orig_params=True."
                )
            self._require_readable(self.state.get(parameter.owner, {}))
            state = states.setdefault(parameter.owner, {})
            device = parameter.owner.device
            for kind, value in values.items():
                label = f"{name}.{kind}"
                if isinstance(value, Tensor) and not _is_scalar(kind, value) and value.shape == parameter.shape:
                    if kind not in state:
                        state[kind] = self._elementwise(parameter, kind, value, same_dtype)
                    target = parameter.alike(state[kind])
                    assert target is not None
                    into.fills.append((label, value, target))
                elif kind not in state:
                    on_cpu = _is_scalar(kind, value) and not self._has_scalars_on_device(group, kind, into)
                    state[kind] = self._other(label, parameter, kind, value, "cpu" if on_cpu else device, into)

        def commit() -> None:
            for owner, state in states.items():
                self.state.pop(owner, None)
                if state:
                    self.state[owner] = state

        into.commits.append(commit)

    def _has_scalars_on_device(self, group: Mapping[str, Any], kind: str, into: RestorePlan) -> bool:
        """Says whether scalar state, such as a step count, belongs on the parameter's device.

        torch's optimizers go by their settings, which may not be the saved ones. Any other's go where they were.
        """
        if group.get("fused") or group.get("capturable") or isinstance(self.optimizer, torch.optim.ASGD):
            return True
        return not is_stock(self.optimizer) and f"optimizer.{kind}" in into.devices

    def _elementwise(self, parameter: Local, kind: str, saved: Tensor, same_dtype: bool) -> torch.Tensor:
        """Returns the tensor to fill with state that has the parameter's shape.

        It reuses the memory of the present state. New state follows the parameter where that has changed its dtype.
        """
        present = self.state.get(parameter.owner, {}).get(kind)
        if isinstance(present, torch.Tensor) and parameter.alike(present):
            return present
        return parameter.zeros(
            torch_dtype(saved.dtype) if same_dtype or not saved.dtype.is_floating else parameter.torch_dtype
        )

    def _other(self, label: str, parameter: Local, kind: str, saved: Any, device: Any, into: RestorePlan) -> Any:
        """Plans to restore any state that is not elementwise, and returns its live value."""
        present = self.state.get(parameter.owner, {}).get(kind)
        if isinstance(saved, Tensor) and isinstance(present, torch.Tensor) and tuple(present.shape) == saved.shape:
            into.fill_tensor(label, saved, present)
            return present
        if type(parameter.owner) is not torch.nn.Parameter or not parameter.is_whole:

            def sharded(tensor: Tensor) -> Any:
                if tensor.shape and (
                    tensor.shape != parameter.shape or parameter.is_flat or parameter.master is not None
                ):
                    raise UnsupportedError(
                        f"{label!r} is {tensor} and its parameter is {list(parameter.shape)}, so how to shard it is "
                        "not known. Take one optimizer step before loading, which makes the state."
                    )
                if not tensor.shape or (target := parameter.alike(parameter.zeros(torch_dtype(tensor.dtype)))) is None:
                    return tensor
                into.fills.append((label, tensor, target))
                return target.owner

            saved = map_tensors(saved, sharded)
        require_rebuilt(f"The optimizer state {label!r}", saved)
        return as_objects(restore(label, saved, into, device=device), self.optimizer)

    def restored(self) -> None:
        """Lets the optimizer bring older state up to date after a load, as its `load_state_dict` does."""
        self.optimizer.__setstate__({"state": self.optimizer.state, "param_groups": self.optimizer.param_groups})
