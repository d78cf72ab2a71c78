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
    """Works like `ray.train.report`, with a sharded checkpoint of the model. `options` are those of `unshard.save`.

    Each worker writes its share to a disk of its own, and Ray merges them as it uploads.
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
    """Loads `checkpoint`, by default the run's latest. None if the run has none, as on a first launch.

    `options` are those of `unshard.load`. With `checkpoint` it also works outside a run.
    """
    checkpoint = checkpoint or ray.train.get_checkpoint()
    if checkpoint is None:
        return None
    with checkpoint.as_directory() as folder:
        loaded = load(folder, model, optimizer, **options)
    for one in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if isinstance(one, torch.optim.Optimizer):
            _follow_parameters(one)
    return loaded


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """`prepare_model` may yet move the parameters to a GPU, and would leave the restored state behind."""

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
