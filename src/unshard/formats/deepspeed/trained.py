"""What a ZeRO optimizer holds for each parameter, and how that becomes the state of a stock optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unshard.catalog import OptimizerState, Shape, Tensor
from unshard.catalog.operations.constant import constant
from unshard.catalog.values import Placeholder, map_leaves
from unshard.containers.unpickle import Instance
from unshard.engine import Budget, Reader
from unshard.errors import UnshardError
from unshard.formats.deepspeed.flat import shaped


class Parameter(NamedTuple):
    """One parameter's fp32 master and optimizer state."""

    master: Tensor  # may be flat
    shape: Shape | None  # None where only the module knows it
    state: dict[str, Any]  # tensors that are like `master`, and scalars
    group: int


@dataclass
class Trained:
    """The parameters of one model-parallel rank, in the optimizer's order."""

    ranks: int
    stage: int | None = None
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)  # as the optimizer saved them
    problem: UnshardError | None = None  # why the state cannot be used


def scalar(value: Any) -> Any:
    """Returns a step count or the like, read if it is a tensor, so that ranks can be compared and none is shared."""
    return Reader(Budget.of()).read_whole("step", value) if isinstance(value, Tensor) else value


def stock_optimizer(trained: Trained, names: Mapping[str, str], model: Mapping[str, Tensor]) -> OptimizerState:
    """Returns ZeRO's state as a stock optimizer would hold it. `names` gives each parameter's name in `model`."""
    groups = [{**_settings(group), "params": []} for group in trained.groups]
    state: dict[Any, dict[str, Any]] = {}
    for listed_name, parameter in trained.parameters.items():
        name = names[listed_name]
        values = dict(parameter.state)
        if groups:
            groups[parameter.group]["params"].append(name)
            if values and "step" in trained.groups[parameter.group]:  # where fused optimizers count
                values.setdefault("step", scalar(trained.groups[parameter.group]["step"]))
        if values:
            state[name] = {kind: _own(name, value, model[name].shape) for kind, value in values.items()}
    # Round-robin partitioning and ZeRO-3's split by dtype shuffle a group, so only the model's own order is believed.
    position = {name: number for number, name in enumerate(model)}
    ordered = all(group["params"] == sorted(group["params"], key=position.__getitem__) for group in groups)
    return OptimizerState(state, groups, ordered and bool(groups))


def _own(name: str, value: Any, shape: Shape) -> Any:
    """Returns a value of a parameter's state: a tensor in the parameter's shape, or a scalar that no other shares."""
    if isinstance(value, Tensor):
        return shaped(name, value, shape)
    # A step count that parameters shared would be advanced once for each of them.
    return value if isinstance(value, int | float | None) else constant(value)


def _settings(group: dict[str, Any]) -> Any:
    """Returns a group's hyperparameters, with placeholders for DeepSpeed's objects."""
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names", "step")}
    return map_leaves(settings, lambda value: Placeholder(str(value.maker)) if isinstance(value, Instance) else value)
