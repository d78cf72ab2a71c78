"""Updating the weights of an SGLang engine from a model in any layout."""

from contextlib import closing
from itertools import islice
from math import prod
from typing import Any

from unshard.engine.plan import batched
from unshard.errors import UsageError
from unshard.integrations.serving import serving_options
from unshard.live.ranks.team import Team
from unshard.live.streaming.stream import stream
from unshard.live.streaming.weights import Stream
from unshard.options import Options, StreamOptions


def update_weights(engine: Any, model: Any, *, batch_bytes: int = 512 << 20, **options: Any) -> None:
    """Hands an engine the tensors of a Hugging Face folder, with LoRA merged. All ranks of the trainer must call it.

        update_weights(engine if rank == 0 else None, model, dtype="bfloat16")

    Args:
        engine: An `sglang.Engine` on rank 0, and None on the others.
        model: A running model, as `unshard.stream` takes it.
        batch_bytes: The most that is handed over at a time. A larger tensor goes alone.
        **options: Those of `unshard.stream`.
    """
    options, failure = serving_options(model, options), list[BaseException]()
    with closing(stream(model, **options)) as weights:
        try:
            if engine is not None:
                _send(engine, weights, batch_bytes)
        except Exception as error:
            failure.append(error)

    def conclude() -> None:
        if failure:
            raise failure[0]
        if (engine is None) != (team.rank > 0):
            raise UsageError("Pass the engine on rank 0, and None on the other ranks.")

    shared = {name: options[name] for name in options.keys() & {"group", "timeout", "alone"}}
    (team := Team.assemble("update_weights", Options(StreamOptions, shared))).run(conclude)


def _send(engine: Any, weights: Stream, batch_bytes: int) -> None:
    """Hands the streamed tensors to the engine in batches of at most `batch_bytes`, as one weight update."""
    batches = list(batched(weights.specs, lambda spec: prod(spec.shape) * spec.dtype.itemsize, batch_bytes))
    for number, specs in enumerate(batches, 1):
        if not (tensors := list(islice(weights, len(specs)))):
            return
        if number == 1:
            _require(engine.begin_weight_update())
        _require(engine.update_weights_from_tensor(tensors, flush_cache=number == len(batches)))
        del tensors  # before the next are made
    _require(engine.end_weight_update())


def _require(answer: Any) -> None:
    """Raises if SGLang's answer reports a failure, which it returns rather than raises."""
    succeeded, message = answer
    if not succeeded:
        raise UsageError(f"SGLang refused the update, and may have only a part of it: {message}")
