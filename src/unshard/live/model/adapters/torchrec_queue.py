"""The batches that a TorchRec train pipeline has drawn from its loader and not yet trained on."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torchrec.distributed.train_pipeline.runtime_forwards import BaseForward
from torchrec.distributed.train_pipeline.train_pipelines import TrainPipeline

from unshard.errors import UnsupportedError
from unshard.live.model.adapters.torchrec_fused import set_lookups
from unshard.live.model.adapters.torchrec_tables import COLLECTIONS, kernels_of

# What `switch` has handed to a pipeline, and the pipeline has not drawn yet. The loader is ahead by these too.
_handed_over: WeakKeyDictionary[Any, list[deque[Any]]] = WeakKeyDictionary()


def is_pipeline(model: Any) -> bool:
    return isinstance(model, TrainPipeline) and hasattr(model, "_model")


def queued(pipeline: Any) -> list[Any]:
    """Returns the batches that a pipeline holds and has not trained on."""
    if hasattr(pipeline, "batches"):
        return [batch for batch in pipeline.batches if batch is not None]
    # TrainPipelinePT2 never connects: its current batch is the one that it has trained on.
    return [pipeline._cur_batch] if getattr(pipeline, "_connected", False) and pipeline._cur_batch is not None else []


def count_in_flight(pipeline: Any) -> int:
    """Counts the batches that the loader is ahead of training: those queued, and those that `switch` handed over."""
    return len(queued(pipeline)) + sum(map(len, _handed_over.get(pipeline, ())))


def is_pipelined(module: Any) -> bool:
    """Says whether calling a module would ignore its input, and use a queued batch."""
    return isinstance(vars(module).get("forward"), BaseForward)


def _is_waiting(module: Any, where: str) -> bool:
    """Says whether a pipelined module has an entry in its context's attribute `where`."""
    return is_pipelined(module) and module.forward.name in getattr(module.forward.get_context(), where, ())


def has_batch_queued(module: Any) -> bool:
    return _is_waiting(module, "module_contexts")


def is_looked_up_ahead(module: Any) -> bool:
    """Says whether a module has already looked up the next batch's embeddings, as under SemiSync."""
    return _is_waiting(module, "embedding_a2a_requests")


def require_replayable(pipeline: Any) -> None:
    """Refuses a pipeline whose batches in flight cannot be run again."""
    if getattr(pipeline, "_batch_loader", None) or getattr(pipeline, "_batch_i", None) is not None:
        reason = f"a {type(pipeline).__name__} keeps some of them out of reach"
    elif getattr(pipeline, "_free_features_storage_early", False) and queued(pipeline):
        reason = "free_features_storage_early=True has freed their features"
    else:
        return
    raise UnsupportedError(
        f"The batches in flight cannot be run again: {reason}. Let the pipeline finish them first, by calling "
        "progress(iter(())) until it stops."
    )


def take(pipeline: Any, model: torch.nn.Module) -> list[Any]:
    """Empties a pipeline and returns its batches, forgetting the work begun on them. `model` is unwrapped."""
    batches = queued(pipeline)
    torch.get_device_module(pipeline._device).synchronize()  # they may still be on their way to the device
    for context in getattr(pipeline, "contexts", ()):
        for name in getattr(context, "embedding_a2a_requests", ()):
            for batched in counting_kernels(model.get_submodule(name)):
                set_lookups(batched, max(int(batched.iter) - 1, 0))
    pipeline.reset()
    return batches


def counting_kernels(model: Any) -> list[Any]:
    """Returns the fused kernels. Each counts its lookups as optimizer steps."""
    kernels = (kernel for module in model.modules() if isinstance(module, COLLECTIONS) for kernel in kernels_of(module))
    return [kernel.emb_module for kernel in kernels if hasattr(getattr(kernel, "emb_module", None), "iter_cpu")]


def put_back(pipeline: Any, batches: list[Any], first_index: int) -> None:
    """Puts batches into an empty pipeline that looks ahead. SemiSync goes by the index of a batch."""
    pipeline._next_index = first_index
    rest = deque(batches)
    source = _drained(rest, ())
    with suppress(StopIteration):  # execute_all_batches=False
        pipeline.fill_pipeline(source)
    while rest:
        pipeline.enqueue_batch(source)
    pipeline._next_index = first_index + len(batches)


def hand_over(old: Any, new: Any, batches: list[Any], rest: Iterable[Any]) -> Iterator[Any]:
    """Returns an iterator over `batches` and then `rest`. Until drawn, `batches` count as in flight for `new`."""
    waiting = deque(batches)
    _handed_over[new] = [waiting, *filter(None, _handed_over.pop(old, ()))]
    return _drained(waiting, rest)


def _drained(first: deque[Any], rest: Iterable[Any]) -> Iterator[Any]:
    """Yields the items of `first`, removing each, and then those of `rest`."""
    while first:
        yield first.popleft()
    for batch in rest:  # noqa: UP028 - `yield from` would close the user's generator along with this one
        yield batch
