"""Refusing calls that go around FSDP1's wrapper, as `generate` does. They would compute with a flat shard."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from unshard.errors import UsageError
from unshard.live.model.adapters.wrapper_state import instances, is_gathered


@contextmanager
def only_through_wrappers(models: list[nn.Module]) -> Iterator[None]:
    """Refuses, while the block runs, any call of a module whose FSDP1 unit has not gathered its weights."""
    handles = [wrapper._handle for wrapper in instances(models, FullyShardedDataParallel)]
    with ExitStack() as hooks:
        for handle in (handle for handle in handles if handle is not None and handle.uses_sharded_strategy):
            flat = handle.flat_param
            for owner in {info.module for info in (*flat._param_infos, *flat._shared_param_infos)}:
                hooks.enter_context(owner.register_forward_pre_hook(partial(_require_gathered, handle)))
        yield


def _require_gathered(handle: Any, module: nn.Module, inputs: Any) -> None:
    if handle._training_state.name != "IDLE":
        return
    if not is_gathered(handle):
        raise UsageError(
            f"A {type(module).__name__} was called without the FullyShardedDataParallel around it, as by generate(), "
            "so its weights are not gathered. Call the model itself, or take a plain copy with into=."
        )
