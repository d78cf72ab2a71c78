"""The plugin. Lightning calls its save and remove on rank 0 only, so it uses no collective."""

import os
import sys
import traceback
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch.distributed.tensor import DTensor

from unshard.catalog.values import leaves
from unshard.errors import UnshardError, UsageError
from unshard.integrations.lightning import paths
from unshard.integrations.lightning.reading import read_whole
from unshard.live.ranks.team import is_distributed
from unshard.options import PathLike
from unshard.storage import Location, Storage

SAVED_WITH = "saved_with"


class UnshardCheckpointIO(TorchCheckpointIO):
    """A checkpoint plugin for single-device and DDP training. For a sharded model, use `UnshardStrategy`.

        trainer = Trainer(plugins=UnshardCheckpointIO())

    It writes Lightning's own kind of file, streamed and atomic. It reads files by mapping them, so that the workers of
    a node share one copy, and it also reads the folders of sharded strategies. The Trainer calls its methods.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        """Writes the checkpoint as one file, with the world size and the number of nodes under `"saved_with"`.

        Sharded tensors are refused. For a URL or with `storage_options`, Lightning's own plugin does the writing.
        """
        for name, tensor in leaves(checkpoint, DTensor):
            if tensor.device_mesh.size() > 1:
                raise UsageError(f"{name!r} is sharded, and a plugin sees only rank 0's part. Use UnshardStrategy.")
        checkpoint = {SAVED_WITH: topology(_calling_strategy())} | checkpoint
        location = Storage().locate(path)
        if location.is_remote or storage_options is not None:
            super().save_checkpoint(checkpoint, str(path), storage_options)
        elif paths.is_real_folder(location):
            paths.require_replaceable(location)
            paths.remove((hidden := paths.hidden_beside(location)).path)
            _write(checkpoint, hidden)
            paths.move_over(hidden, location)
        else:
            _write(checkpoint, location)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Returns the checkpoint dict of a file or a sharded folder, with whole tensors on the CPU.

        `map_location` is refused, and `weights_only` is as in `torch.load`.
        """
        if map_location is not None:
            raise UsageError("The plugin keeps tensors on the CPU, where workers share them. Leave map_location out.")
        return read_whole(path, weights_only)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes the checkpoint at `path`, whether it is a file, a folder or a link."""
        paths.remove(path)


def topology(strategy: Strategy | None) -> dict[str, int | None]:
    """Returns the job's world size and number of nodes.

    Without a strategy, the number of nodes is what the launcher has said, if anything.
    """
    world_size = dist.get_world_size() if is_distributed() else 1
    if strategy is not None or world_size == 1:
        return {"world_size": world_size, "nodes": getattr(strategy, "num_nodes", 1)}
    said = os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES")
    return {"world_size": world_size, "nodes": int(said) if said else None}


def _calling_strategy() -> Strategy | None:
    """Finds the strategy among the callers on the stack.

    Only the strategy knows the number of nodes, and Lightning gives a plugin no reference to it.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((caller for caller in callers if isinstance(caller, Strategy)), None)


class _Stream:
    """What `torch.save` needs of a file. torch would hide an error from `write` behind its own, so it is kept."""

    def __init__(self, location: Location) -> None:
        self.sink = location.create(0, sync=True)
        self.failure: UnshardError | None = None
        self._at = 0

    def write(self, data: bytes | memoryview) -> None:
        try:
            self.sink.write(self._at, data)
        except UnshardError as error:
            self.failure = self.failure or error
        self._at += len(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.sink.discard()


def _write(checkpoint: dict[str, Any], location: Location) -> None:
    with closing(_Stream(location)) as stream:
        torch.save(checkpoint, stream)  # type: ignore[arg-type]
        if stream.failure:
            raise stream.failure
        stream.sink.commit()
