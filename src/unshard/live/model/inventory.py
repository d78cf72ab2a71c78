"""What this rank has of a running model, under plain names."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from unshard.catalog import Skeleton
from unshard.catalog.names import without_wrappers
from unshard.edits.fit import Outline
from unshard.errors import UnshardError, UnsupportedError, UsageError, reworded
from unshard.live.model import adapters
from unshard.live.model.adapters import graphs, modules
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.local import Local, whole
from unshard.live.model.optimizers import LiveOptimizer
from unshard.live.model.own_state_dict import OwnStateDict, groups_of, has_own_state_dict
from unshard.live.model.stateful import is_stateful
from unshard.live.model.walk import Stage, StandIn, Walk
from unshard.messages import numbered

COMPANION = "unshard: "


@dataclass
class ExtraState:
    """A module's entry in the state dict that is not one of its tensors."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


@dataclass
class StageContents:
    """The tensors and the extra state of one stage on this rank, by plain name."""

    stage: Stage
    tensors: dict[str, Local] = field(default_factory=dict)
    values: dict[str, ExtraState] = field(default_factory=dict)
    transient: dict[str, torch.Tensor] = field(default_factory=dict)  # buffers that are not persistent

    def outline(self) -> Outline:
        """Returns the stage's names, shapes and ties, as a checkpoint is matched against them."""
        return Outline(
            Skeleton.of(self.tensors),
            self.stage.number,
            frozenset(name for name, local in self.tensors.items() if not local.owner.requires_grad),
            frozenset(name for name, local in self.tensors.items() if self.stage.traced and not local.is_parameter),
            frozenset((*self.values, *self.transient)),
            self.stage.traced,
            frozenset(name for name in self.trained() if not self.tensors[name].owner.requires_grad),
        )

    def trained(self) -> list[str]:
        """Names what a base model cannot supply: parameters with gradients, buffers, and a PEFT adapter's tensors.

        A quantized layer's buffers are the base's. An adapter counts even if frozen, since it starts at random.
        """
        adapter_names = modules.peft_adapter_names(self.stage.module)
        matrices = (
            name for name, local in self.tensors.items() if len(local.shape) > 1 and _is_quantized(local.torch_dtype)
        )
        quantized = {name.rpartition(".")[0] for name in matrices}
        return [
            name
            for name, local in self.tensors.items()
            if local.owner.requires_grad
            or not (local.is_parameter or name.rpartition(".")[0] in quantized)
            or not adapter_names.isdisjoint(name.split("."))
        ]

    def unread_parameters(self) -> frozenset[str]:
        """Names the parameters that no graph reads, which are the tracer's copies of tied weights."""
        return graphs.unread_parameters(unwrap(self.stage.module)) if self.stage.traced else frozenset()

    def targets(self, names: Mapping[str, str]) -> dict[str, Local]:
        """Returns the tensors to fill, by the source's names. `names` leads from this stage's own to those."""
        unread = self.unread_parameters()
        read = {self.tensors[stage_name] for stage_name in names if stage_name not in unread} if unread else set()
        # A further name that the tracer left on a tensor belongs to another stage's copy, which may differ by now.
        return {
            name: self.tensors[stage_name]
            for stage_name, name in names.items()
            if stage_name not in unread or self.tensors[stage_name] not in read
        }


class Inventory(Walk):
    """What this rank has of a running model, stage by stage.

    Making one walks the model. That runs no collective, and none of a wrapper's hooks.
    """

    def __init__(self, model: Any, *, alone: bool = False) -> None:
        super().__init__()
        self.model = model
        self._adapters = adapters.active()
        self._locals: dict[object, Local] = {}
        self.stages = [StageContents(stage) for stage in stages_of(model)]
        if alone:
            self._require_whole(modules_only=True)
        for contents in self.stages:
            self._walk(contents.stage.module, "", contents)
            self.after_load += filter(None, [contents.stage.after_load])
        if alone:
            self._require_whole(modules_only=False)
        if (ranks := self.stages[0].stage.ranks) > 1:
            self.mesh = {"pp": ranks, **self.mesh}

    def __iter__(self) -> Iterator[tuple[str, Local]]:
        for contents in self.stages:
            yield from contents.tensors.items()

    @property
    def devices(self) -> list[torch.device]:
        """The accelerators that this rank computes on, in order."""
        devices = {view.device for _, local in self for _, view in local.regions}
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if not devices and self.device_type not in (None, "cpu"):  # the weights are offloaded
            devices = {torch.empty(0, device=self.device_type).device}
        return sorted(devices, key=lambda device: device.index or 0)

    def local(self, name: str, tensor: torch.Tensor) -> Local:
        if id(tensor) not in self._locals:
            self._locals[id(tensor)] = local_of(name, tensor, self._adapters)
        return self._locals[id(tensor)]

    def _walk(self, module: nn.Module, prefix: str, contents: StageContents) -> None:
        """Adds the tensors and the extra state of a module and all below it to `contents`."""
        for adapter in self._adapters:
            adapter.prepare(module, self)
        if (inner := _first(self._adapters, lambda adapter: adapter.inner(module))) is not None:
            self._walk(inner, prefix, contents)
            return
        claimed = self.claimed.get(id(module), {})
        contents.tensors |= {prefix + name: local for name, local in claimed.items()}
        if id(module) in self.hidden:
            return
        for name, tensor, persistent in modules.own_tensors(module):
            if not persistent:
                contents.transient[prefix + name] = tensor
            elif name not in claimed and id(tensor) not in self.hidden:
                contents.tensors[prefix + name] = self.local(prefix + name, tensor)
        if modules.has_extra_state(module):
            contents.values[f"{prefix}_extra_state"] = ExtraState(module.get_extra_state, module.set_extra_state)
        for name, child in modules.children(module):
            self._walk(child, f"{prefix}{name}.", contents)
        if modules.has_own_state_dict(module) and not any(id(inside) in self.claimed for inside in module.modules()):
            self._list_own_state_dict(module, prefix, contents)

    def _list_own_state_dict(self, module: nn.Module, prefix: str, contents: StageContents) -> None:
        """Lists what the module's own `state_dict` gives, in place of what was found inside it."""
        state = module.state_dict(keep_vars=True)
        shells = [path for path, inside in module.named_modules() if self._is_shell(inside)]
        real = {id(local.owner) for name, local in contents.tensors.items() if name.startswith(prefix)}
        contents.tensors = {name: local for name, local in contents.tensors.items() if not name.startswith(prefix)}
        stands_in = False
        for key, value in state.items():
            name = key
            for path in reversed(shells):
                name = name.replace(f"{path}.module.", f"{path}.", 1) if name.startswith(f"{path}.module.") else name
            name = prefix + without_wrappers(name)
            if name in contents.values and key.endswith("_extra_state"):
                continue
            stands_in = stands_in or id(value) not in real
            if isinstance(value, torch.Tensor):
                contents.tensors[name] = self.local(name, value)
            else:
                contents.values[name] = ExtraState(partial(state.get, key), partial(state.__setitem__, key))
        if stands_in:
            self.after_load.append(lambda: _load_stand_ins(module, state))

    def _is_shell(self, module: nn.Module) -> bool:
        """Says whether a module is a wrapper that puts "module." into the names of a state dict."""
        has_child = "module" in dict(modules.children(module))
        return has_child and any(adapter.inner(module) is not None for adapter in self._adapters)

    def _require_whole(self, *, modules_only: bool) -> None:
        """Refuses `alone=True` for a sharded model. With `modules_only` it asks the wrappers, and reads no tensor."""
        stages = [contents.stage for contents in self.stages]
        if modules_only:
            inside = (module for stage in stages for module in stage.module.modules())
            sharded = any(adapter.is_sharded(module) for module in inside for adapter in self._adapters)
        else:
            sharded = len(stages) < stages[0].total or not all(local.is_whole for _, local in self)
        if sharded:
            raise UsageError(
                "alone=True is refused: the model is sharded, so this rank has only a part of it. Make the call on "
                "all ranks, without alone=True."
            )


def _is_quantized(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point or dtype.itemsize == 1


def local_of(name: str, tensor: torch.Tensor, among: list[Adapter] | None = None) -> Local:
    """Returns what this rank has of a tensor, as the first adapter that knows it says, or else as a whole."""
    try:
        return _first(among or adapters.active(), lambda adapter: adapter.local(tensor)) or whole(_checked(tensor))
    except UnshardError as error:
        raise reworded(error, f"{name!r} cannot be used: {error.message}.") from None


def _load_stand_ins(module: nn.Module, state: dict[str, Any]) -> None:
    """Loads a module from the filled copies that its own `state_dict` gave in place of its tensors.

    Extra state has been set by then, so it is asked for again.
    """
    current = {key: value for key, value in module.state_dict().items() if key.endswith("_extra_state")}
    module.load_state_dict(state | current, strict=False)


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that no adapter knows, and refuses it unless it is whole and ordinary."""
    if nn.parameter.is_lazy(tensor):
        raise UsageError("it belongs to a lazy module; run a forward pass first")
    for mark, meaning in modules.SHARD_MARKS.items():
        if (value := getattr(tensor, mark, None)) is not None and value is not False:
            raise UnsupportedError(f"it is {meaning}")
    values = modules.unwrapped(tensor)
    if tensor.layout != torch.strided or tensor.is_quantized or not modules.uses_storage(values):
        kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
        raise UnsupportedError(f"it is a {kind} of {tensor.dtype}, which unshard does not know how to read")
    if tensor.numel() and not tensor.is_meta and not values.untyped_storage().nbytes():
        raise UsageError("it is a placeholder whose memory has been freed; pass the wrapper that manages it")
    return tensor


def _first(among: list[Adapter], ask: Callable[[Adapter], Any]) -> Any:
    """Returns the first answer of an adapter that is not None."""
    return next((answer for adapter in among if (answer := ask(adapter)) is not None), None)


def stages_of(model: Any) -> list[Stage]:
    """Returns this rank's stages of anything that a verb takes as a model."""
    model = model.stands_for if isinstance(model, StandIn) else model
    if isinstance(model, list | tuple) and model:
        return [stage for item in model for stage in stages_of(item)]
    if stages := _first(adapters.active(), lambda adapter: adapter.stages(model)):
        return stages
    if isinstance(model, nn.Module):
        return [Stage(model)]
    raise UsageError(
        "Expected a module, a pipeline stage, a list of those or a schedule, and got an object of type "
        f"{type(model).__name__}."
    )


def require_all_stages(numbers: Collection[int | None], total: int) -> None:
    """Refuses a pipeline unless `numbers`, which are those of all ranks' stages, include every stage."""
    if None not in numbers and (missing := [number for number in range(total) if number not in numbers]):
        raise UsageError(
            f"No rank passed {numbered('stage', missing)}. Pass the schedule, or a list of all its stages."
        )


def unwrap(model: Any) -> nn.Module:
    """Takes DDP, torch.compile, a pipeline stage and other shells off a model. It involves no other rank.

        unshard.unwrap(model).generate(tokens)

    Args:
        model: A module in any nesting of wrappers, or a pipeline of which this rank has one stage.

    Returns:
        The module itself, not a copy. Its tensors are as sharded as before.
    """
    stages = stages_of(model)
    if len(stages) > 1:
        raise UsageError(f"This rank has {len(stages)} stages, so no one module. Unwrap each, or use unshard.gather.")
    module, active = stages[0].module, adapters.active()
    while (inner := _first(active, lambda adapter: adapter.inner(module))) is not None:  # noqa: B023
        module = inner
    return module


def unwrap_optimizers(optimizer: Any) -> list[LiveOptimizer]:
    """Returns a `LiveOptimizer` for each optimizer in a list or a wrapper, at any depth."""
    if optimizer is None:
        return []
    if isinstance(optimizer, LiveOptimizer):
        return [optimizer]
    if isinstance(optimizer, list | tuple):
        return [live for item in optimizer for live in unwrap_optimizers(item)]
    for adapter in adapters.active():
        if (inner := adapter.optimizers(optimizer)) is not None:
            return unwrap_optimizers(inner)
    if (
        is_stateful(optimizer)
        and not isinstance(optimizer, nn.Module | LRScheduler)
        and has_own_state_dict(optimizer)
        and groups_of(optimizer)
    ):
        return [OwnStateDict(optimizer)]
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"Expected an optimizer or a list of them, and got a {type(optimizer).__name__}.")
    return [LiveOptimizer(optimizer)]


def optimizers_of(optimizer: Any, inventory: Inventory) -> list[LiveOptimizer]:
    """Returns the optimizers that the user passed and, if there are any, also those inside the model."""
    return [] if optimizer is None else unwrap_optimizers([optimizer, *inventory.optimizers])


def companions_of(optimizers: list[LiveOptimizer], inventory: Inventory) -> dict[str, Any]:
    """Returns the objects whose state goes along with these optimizers, by their keys in a checkpoint's `extra`."""
    named = [inventory.companions, *(optimizer.companions for optimizer in optimizers)] if optimizers else []
    return {f"{COMPANION}{name}": companion for by_name in reversed(named) for name, companion in by_name.items()}
