"""A model in any layout as a source for vLLM's weight transfer engines."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from vllm.distributed.weight_transfer import base

from unshard.errors import UnsupportedError, UsageError
from unshard.integrations.serving import serving_options
from unshard.live.streaming.stream import stream


class WeightSource(base.WeightSource):
    """Gives vLLM the tensors of a Hugging Face folder, with LoRA merged. All ranks of the trainer must make one.

        engine = WeightTransferTrainerFactory.trainer_init(init_info, client=client, source=WeightSource(model))

    Args:
        model: A running model, as `unshard.stream` takes it.
        everywhere: With False, only rank 0 gets the tensors. That is enough for vLLM's NCCL transport, and not for IPC.
        **options: Those of `unshard.stream`, such as `dtype`.
    """

    def __init__(self, model: Any, *, everywhere: bool = True, **options: Any) -> None:
        if not hasattr(base.WeightSource, "iter_full"):
            raise UnsupportedError(f"vLLM {version('vllm')} has another WeightSource than unshard knows. Use 0.36.")
        self._model, self._options = model, serving_options(model, {**options, "everywhere": everywhere})
        with closing(stream(model, **self._options)) as weights:
            self._specs = weights.specs

    @cached_property
    def metadata(self) -> list[Any]:
        """vLLM's description of each tensor: its name, dtype and shape, and the ranks that get it."""
        owners = None if self._options["everywhere"] else (0,)
        return [base.ParamMeta(name, dtype, shape, owners=owners) for name, shape, dtype in self._specs]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each name with its whole tensor, from the model's current weights. vLLM calls it on all ranks."""
        with closing(stream(self._model, **self._options)) as weights:
            if weights.specs != self._specs:
                raise UsageError("The model's tensors are no longer those that vLLM was told of. Make a new source.")
            yield from weights
