"""What this rank has of a running model, under plain names."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from unshard.catalog.names import without_wrappers
from unshard.errors import UnshardError
from unshard.live.model import adapters
from unshard.live.model.adapters import modules
from unshard.live.model.adapters.base import Adapter, Stage
from unshard.live.model.local import Local, whole
from unshard.messages import numbered

if TYPE_CHECKING:
    from unshard.live.model.optimizers import LiveOptimizer

# Attributes that mark a plain-looking tensor as a part of a larger one.
_SHARD_MARKS = {
    "ds_id": "a ZeRO-3 placeholder; pass the DeepSpeed engine",
    "dist_layout": "a ColossalAI shard; pass the boosted model",
    "_is_flat_param": "an FSDP flat parameter; pass the FullyShardedDataParallel wrapper",
    "_fsdp_flattened": "a part of an FSDP flat parameter; pass the FullyShardedDataParallel wrapper",
    "quant_state": "quantized",
}


@dataclass
class ExtraState:
    """A module's entry in the state dict that is not one of its tensors."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


@dataclass
class StageContents:
    stage: Stage
    tensors: dict[str, Local] = field(default_factory=dict)
    values: dict[str, ExtraState] = field(default_factory=dict)
    transient: dict[str, torch.Tensor] = field(default_factory=dict)  # buffers that are not persistent


class Inventory:
    """Adapters add to the public attributes while the modules are walked."""

    def __init__(self, model: Any, *, alone: bool = False) -> None:
        self.model = model
        self._adapters = adapters.active()
        self.claimed: dict[int, dict[str, Local]] = {}  # by id of a module: tensors that an adapter describes
        self.hidden: set[int] = set()  # ids of tensors, or of modules with all below them, that are not to be listed
        self.broadcast_buffers: set[int] = set()  # ids of buffers for which rank 0's values count
        self.fused: set[int] = set()  # ids of parameters whose gradients are applied during the backward pass
        self.optimizers: list[LiveOptimizer] = []  # those inside the model, which go along with the one that is passed
        self.after_load: list[Callable[[], None]] = []
        self.mesh: dict[str, int] = {}
        self.device_type: str | None = None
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

    def note_mesh(self, mesh: dict[str, int], device_type: str) -> None:
        if not self.mesh or prod(mesh.values()) > prod(self.mesh.values()):
            self.mesh, self.device_type = mesh, device_type

    def local(self, name: str, tensor: torch.Tensor) -> Local:
        """The same `Local` for the same tensor, so that ties show."""
        if id(tensor) not in self._locals:
            self._locals[id(tensor)] = local_of(name, tensor, self._adapters)
        return self._locals[id(tensor)]

    def _walk(self, module: nn.Module, prefix: str, contents: StageContents) -> None:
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
            self._ask(module, prefix, contents)

    def _ask(self, module: nn.Module, prefix: str, contents: StageContents) -> None:
        """Lists what the module's own `state_dict` gives, in place of what was found inside it."""
        state = module.state_dict(keep_vars=True)
        shells = [
            path for path, inside in module.named_modules() if "module" in inside._modules and self._is_shell(inside)
        ]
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
        return any(adapter.inner(module) is not None for adapter in self._adapters)

    def _require_whole(self, *, modules_only: bool) -> None:
        stages = [contents.stage for contents in self.stages]
        if modules_only:
            inside = (module for stage in stages for module in stage.module.modules())
            sharded = any(adapter.is_sharded(module) for module in inside for adapter in self._adapters)
        else:
            sharded = len(stages) < stages[0].total or not all(local.is_whole for _, local in self)
        if sharded:
            raise UnshardError(
                "alone=True is refused: the model is sharded, so this rank has only a part of it. Make the call on "
                "all ranks, without alone=True."
            )


def local_of(name: str, tensor: torch.Tensor, among: list[Adapter] | None = None) -> Local:
    try:
        return _first(among or adapters.active(), lambda adapter: adapter.local(tensor)) or whole(_checked(tensor))
    except UnshardError as error:
        raise UnshardError(f"{name!r} cannot be used: {error.args[0]}.") from None


def _load_stand_ins(module: nn.Module, state: dict[str, Any]) -> None:
    """Extra state has been set by then, so it is asked for again."""
    current = {key: value for key, value in module.state_dict().items() if key.endswith("_extra_state")}
    module.load_state_dict(state | current, strict=False)


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that no adapter knows must be whole and ordinary."""
    if nn.parameter.is_lazy(tensor):
        raise UnshardError("it belongs to a lazy module; run a forward pass first")
    for mark, meaning in _SHARD_MARKS.items():
        if (value := getattr(tensor, mark, None)) is not None and value is not False:
            raise UnshardError(f"it is {meaning}")
    if tensor.layout != torch.strided or tensor.is_quantized or not modules.uses_storage(tensor):
        kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
        raise UnshardError(f"it is a {kind} of {tensor.dtype}, which unshard does not know how to read")
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        raise UnshardError("it is a placeholder whose memory has been freed; pass the wrapper that manages it")
    return tensor


def _first(among: list[Adapter], ask: Callable[[Adapter], Any]) -> Any:
    return next((answer for adapter in among if (answer := ask(adapter)) is not None), None)


def stages_of(model: Any) -> list[Stage]:
    if isinstance(model, list | tuple) and model:
        return [stage for item in model for stage in stages_of(item)]
    if stages := _first(adapters.active(), lambda adapter: adapter.stages(model)):
        return stages
    if isinstance(model, nn.Module):
        return [Stage(model)]
    raise UnshardError(
        "Expected a module, a pipeline stage, a list of those or a schedule, and got an object of type "
        f"{type(model).__name__}."
    )


def require_all_stages(numbers: Collection[int | None], total: int) -> None:
    """`numbers` are those of all ranks' stages."""
    if None not in numbers and (missing := [number for number in range(total) if number not in numbers]):
        raise UnshardError(
            f"No rank passed {numbered('stage', missing)}. Pass the schedule, or a list of all its stages."
        )


def unwrap(model: Any) -> nn.Module:
    """The module inside DDP, torch.compile, a pipeline stage and other shells. Its tensors are as sharded as before."""
    stages = stages_of(model)
    if len(stages) > 1:
        raise UnshardError(f"This rank has {len(stages)} stages, so no one module. Unwrap each, or use unshard.gather.")
    module, active = stages[0].module, adapters.active()
    while (inner := _first(active, lambda adapter: adapter.inner(module))) is not None:  # noqa: B023
        module = inner
    return module
