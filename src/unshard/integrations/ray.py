"""Ray Train: `report` and `restore`, called by every worker."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray.train
import torch

from unshard.errors import UsageError
from unshard.formats.sharded.reader import MANIFEST
from unshard.live.loading.load import load
from unshard.live.saving.save import save
from unshard.messages import listed
from unshard.results import LoadReport

__all__ = ["report", "restore"]


def report(
    metrics: Mapping[str, Any],
    model: Any,
    optimizer: Any = None,
    *,
    checkpoint_dir_name: str | None = None,
    **options: Any,
) -> None:
    """Saves a sharded checkpoint and reports it with `metrics`, in place of `ray.train.report`. Every worker calls it.

    Each worker writes its share to a temporary folder of its own, and Ray merges them as it uploads.

    Args:
        metrics: As in `ray.train.report`.
        model: The plain model or the prepared one, as `unshard.save` takes it.
        optimizer: An optimizer or a list of them, as `unshard.save` takes it.
        checkpoint_dir_name: As in `ray.train.report`.
        **options: Those of `unshard.save`, such as `extra` and `per_rank`. `to`, `keep`, `background` and `alone` are
            refused.
    """
    if unfit := sorted(options.keys() & {"to", "keep", "background", "alone"}):
        raise UsageError(
            f"report does not take {listed(unfit)}: all workers write one sharded folder, which Ray looks after. "
            "Use Ray's CheckpointConfig, or unshard.save."
        )
    with tempfile.TemporaryDirectory(prefix="unshard-") as scratch:
        folder = Path(scratch, "checkpoint")
        save(folder, model, optimizer, sync=options.pop("sync", False), **options)  # only the upload has to last
        if ray.train.get_context().get_world_rank() != 0:
            (folder / MANIFEST).unlink(missing_ok=True)  # several uploads of one file would race
        checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(dict(metrics), checkpoint=checkpoint, checkpoint_dir_name=checkpoint_dir_name)


def restore(
    model: Any, optimizer: Any = None, *, checkpoint: "ray.train.Checkpoint | None" = None, **options: Any
) -> LoadReport | None:
    """Loads the run's latest checkpoint in place, whatever number of workers saved it. Every worker calls it.

    If the model moves to another device afterwards, the optimizer's state follows at its first step.

    Args:
        model: The plain model or the prepared one, as `unshard.load` takes it.
        optimizer: An optimizer or a list of them, as `unshard.load` takes it.
        checkpoint: A checkpoint to load in place of the latest. With it, this also works outside a run.
        **options: Those of `unshard.load`.

    Returns:
        The report of `unshard.load`, or None if the run has no checkpoint, as on a first launch.
    """
    checkpoint = checkpoint or ray.train.get_checkpoint()
    if checkpoint is None:
        return None
    with checkpoint.as_directory() as folder:
        loaded = load(folder, model, optimizer, **options)
    for candidate in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if isinstance(candidate, torch.optim.Optimizer):
            _follow_parameters(candidate)
    return loaded


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Makes the optimizer move its state to its parameters' devices before its first step.

    `prepare_model` may yet move the parameters to a GPU, and would leave the restored state behind.
    """

    def places() -> list[tuple[torch.device, torch.dtype]]:
        return [
            (parameter.device, parameter.dtype) for group in optimizer.param_groups for parameter in group["params"]
        ]

    at_restore = places()

    def before_first_step(*_: Any) -> None:
        if at_restore and places()[: len(at_restore)] != at_restore:
            optimizer.load_state_dict(optimizer.state_dict())  # which puts state where its parameter is
        at_restore.clear()

    optimizer.register_step_pre_hook(before_first_step)
