"""Detaching from TorchRec's train pipelines, swapping their model, and switching between them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel

from unshard.errors import UsageError
from unshard.live.model.adapters import torchrec_queue as queue
from unshard.live.model.adapters.torchrec_fused import set_lookups
from unshard.live.model.inventory import unwrap
from unshard.live.pipelines.adapters.torchrec_swap import prepare_swap
from unshard.live.pipelines.pipeline import Pipeline, refuse_optimizer
from unshard.live.pipelines.weights import prepare_copy
from unshard.live.ranks.team import Team
from unshard.messages import notice

_swaps: WeakKeyDictionary[Any, list[Callable[[Any], None]]] = WeakKeyDictionary()  # how to undo each, in order
_guarded: WeakSet[nn.Module] = WeakSet()


def pipeline_of(held: Any) -> Pipeline:
    return _TrainPipeline(held) if queue.is_pipeline(held) else _Model(held)


@contextmanager
def without_progress(held: Any) -> Iterator[None]:
    """Makes a pipeline's `progress` raise inside the block, if it has batches queued.

    It would train on those first, whatever iterator it is given.
    """
    if not queue.is_pipeline(held) or not (count := len(queue.queued(held))):
        yield
        return

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(
            f"progress() inside detached would use up the training batches in the pipeline's queue ({count}). Call the "
            "model that detached gives on each validation batch instead."
        )

    overridden = vars(held).get("progress")
    held.progress = refuse
    try:
        yield
    finally:
        del held.progress
        if overridden is not None:
            held.progress = overridden


class _Model(Pipeline):
    """Any model, which may have TorchRec's tables in it."""

    def detach(self, team: Team, everywhere: bool, timeout: float) -> nn.Module:
        return team.run(lambda: _ready_to_evaluate(self.only_module()))


def _ready_to_evaluate(model: nn.Module) -> nn.Module:
    """Returns the model, with its fused kernels set not to count an evaluation. It refuses an attached one."""
    if any(map(queue.is_pipelined, model.modules())):
        raise UsageError(
            "The model is attached to a train pipeline, and would compute with the embeddings of a queued batch. "
            "Detach that pipeline."
        )
    for batched in queue.counting_kernels(model):
        if batched not in _guarded:
            _guarded.add(batched)
            _count_only_training(batched)
    return model


def _count_only_training(batched: Any) -> None:
    """Makes a fused kernel leave lookups without gradients out of its step count.

    It would count every lookup as a step, so evaluating would change Adam's bias correction.
    """
    before = [0]

    def note(*_: Any) -> None:
        if not torch.is_grad_enabled():
            before[0] = int(batched.iter_cpu) or int(batched.iter)

    def undo(*_: Any) -> None:
        if not torch.is_grad_enabled():
            set_lookups(batched, before[0])

    batched.register_forward_pre_hook(note)
    batched.register_forward_hook(undo)


class _TrainPipeline(Pipeline):
    """One of TorchRec's train pipelines.

    TrainPipelineBase leaves its model alone. The others rewrite it, and have their own detach and attach.
    """

    @property
    def is_attached(self) -> bool:  # type: ignore[override]
        return getattr(self.held, "_model_attached", True)

    def detach(self, team: Team, everywhere: bool, timeout: float) -> nn.Module:
        team.run(self._let_go)
        return team.run(lambda: _ready_to_evaluate(self.held._model))

    def _let_go(self) -> None:
        """Calls the pipeline's own `detach`, if it has one and is attached."""
        if hasattr(self.held, "detach") and self.is_attached:
            self.held.detach()

    def reattach(self) -> None:
        # Attaching twice would take the rewritten forward for the original.
        if not self.is_attached:
            # The queued batches have been distributed. Only a batch that guides the tracer has to be shown again.
            guides = any(hasattr(b, "to_proxy") or hasattr(b, "to_proxy_tuple") for b in queue.queued(self.held))
            self.held.attach(sparse_dist=guides)

    def keep_model(self) -> None:
        _swaps.pop(self.held, None)

    def attach(self, team: Team, model: nn.Module | None, optimizer: Any) -> None:
        pipeline = self.held
        change: Callable[[], None] | None = None
        if model is not None and team.reduce(lambda: isinstance(model, DistributedModelParallel), all):
            swap = team.run(lambda: prepare_swap(pipeline, model, optimizer))

            def change() -> None:
                _swaps.setdefault(pipeline, []).append(swap())
        else:
            team.run(lambda: refuse_optimizer(optimizer))
            if model is not None:
                change = prepare_copy(team, model, pipeline)
            elif pipeline in _swaps:
                change = self._undo_swaps
        if change is None:
            team.run(self.reattach)
            return
        team.run(lambda: queue.require_replayable(pipeline))
        team.run(lambda: self._with_queue_redone(change))

    def _undo_swaps(self) -> None:
        for undo in reversed(_swaps.pop(self.held)):
            undo(self.held)

    def _with_queue_redone(self, change: Callable[[], None]) -> None:
        """Takes the queued batches out, runs `change`, and queues them again.

        What has been distributed and looked up for the queued batches belongs to the model as it was.
        """
        pipeline = self.held
        if not hasattr(pipeline, "contexts"):
            change()
            return
        first_index = pipeline.contexts[0].index if pipeline.contexts else pipeline._next_index
        self._let_go()
        batches = queue.take(pipeline, unwrap(pipeline))
        change()
        self.reattach()
        queue.put_back(pipeline, batches, first_index)

    def check_switch(self, new: Pipeline, batches: Iterable[Any] | None) -> None:
        if not isinstance(new, _TrainPipeline) or new.held._model is not self.held._model:
            raise UsageError(
                "The new pipeline must be a TorchRec pipeline on the same model, or training would go on from other "
                "weights. To change the model, use attach."
            )
        if new.held is not self.held and queue.queued(new.held):
            raise UsageError("The new pipeline has batches of its own in flight. Switch to one that is fresh.")
        if queue.queued(self.held) and not isinstance(batches, Iterator | None):
            raise UsageError(
                f"switch got a {type(batches).__name__}, which would start from its first batch again. Pass the "
                "iterator that the old pipeline has been drawing from."
            )
        queue.require_replayable(self.held)

    def switch(self, new: "_TrainPipeline", batches: Iterable[Any]) -> Iterator[Any]:
        if getattr(self.held, "_gradients", None):
            notice("The dense gradients that stash_gradients=True held back for the next step are not applied.")
            self.held._gradients.clear()
        self._let_go()
        new._let_go()
        in_flight = queue.take(self.held, unwrap(self.held))
        new.held.reset()
        new.reattach()
        # SemiSync clears gradients after its step and the others before theirs, so the last ones would count twice.
        new.held._optimizer.zero_grad()
        return queue.hand_over(self.held, new.held, in_flight, batches)
