"""The strategy. Lightning's sharded strategies bypass plugins, and call these methods on every rank."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from unshard.integrations.lightning import paths, state_dicts
from unshard.integrations.lightning.plugin import SAVED_WITH, UnshardCheckpointIO, topology
from unshard.integrations.lightning.reading import MODEL, OPTIMIZERS, other_entries, pickled_entries
from unshard.integrations.lightning.values import packed
from unshard.live.loading.load import load
from unshard.live.ranks.team import Team
from unshard.live.saving.save import save
from unshard.messages import listed, notice
from unshard.options import PathLike
from unshard.storage import Location, Storage, files_closed
from unshard.storage.local.durable import reporting


class UnshardStrategy(ModelParallelStrategy):
    """A `ModelParallelStrategy` that saves and resumes through unshard, for FSDP2 and tensor parallelism.

        trainer = Trainer(strategy=UnshardStrategy(data_parallel_size=4, tensor_parallel_size=1), devices=4)

    It writes unshard's sharded folders. It reads those, Lightning's folders and files, from any number of devices. Each
    rank reads and writes only its own shards. The Trainer calls its methods.

    Args:
        *args: Those of `ModelParallelStrategy`.
        weights_only: As in `Trainer.fit`, which does not pass it on to sharded strategies.
        replicas: As in `unshard.save`, for buffers that differ between ranks.
        **kwargs: Those of `ModelParallelStrategy`. With `save_distributed_checkpoint=False`, it writes one file.
    """

    def __init__(self, *args: Any, weights_only: bool | None = None, replicas: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weights_only, self._replicas = weights_only, replicas
        self._loaded: dict[str, Any] = {}
        self._mentioned: set[str] = set()

    def connect(self, model: LightningModule) -> None:
        """Attaches the module, and installs `UnshardCheckpointIO` unless the Trainer has another checkpoint plugin."""
        super().connect(model)
        # Not in the constructor, where Lightning would take it for a clash with a plugin that the user passes.
        if self._checkpoint_io is None:
            self.checkpoint_io = UnshardCheckpointIO()  # for removal, and for save_distributed_checkpoint=False

    @property
    def _module(self) -> nn.Module:
        assert self.model is not None
        return self.model

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns views of the module's shards by name, or Lightning's gathered state dict if one file is written."""
        if not self._save_distributed_checkpoint:
            return super().lightning_module_state_dict()
        return state_dicts.model_state(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns this rank's optimizer state by parameter name, or Lightning's own form if one file is written."""
        if not self._save_distributed_checkpoint:
            return super().optimizer_state(optimizer)
        inner = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return state_dicts.optimizer_state(inner, self._module)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        """Writes the checkpoint to rank 0's `filepath`, and replaces any that is there. All ranks must call it."""
        team = Team.assemble("save")
        path = team.broadcast(lambda: str(filepath))
        if not self._save_distributed_checkpoint:
            team.broadcast(lambda: self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options))
            return
        contents = team.run(lambda: self._contents(checkpoint))
        location = Storage(storage_options).locate(path)
        in_place = team.broadcast(lambda: _is_safe_in_place(location))
        hidden = location if in_place else paths.hidden_beside(location)
        if not in_place:
            team.broadcast(lambda: paths.remove(hidden.path))
        options = {"overwrite": True, "replicas": self._replicas, "storage_options": storage_options}
        save(path if in_place else hidden.path, to="sharded", **contents, **options)
        if not in_place:
            team.broadcast(lambda: paths.move_over(hidden, location))
            team.run(lambda: self._move_on_own_disk(hidden, location))
        elif location.is_remote:
            get_filesystem(path).invalidate_cache()  # ModelCheckpoint looks through it

    def _contents(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Turns Lightning's checkpoint dict into the `model`, `optimizer` and `extra` of `unshard.save`."""
        entries: dict[str, Any] = {SAVED_WITH: topology(self)} | checkpoint
        model = state_dicts.SavedModel(entries.pop(MODEL))
        optimizers = [model.optimizer(saved) for saved in entries.pop(OPTIMIZERS, ()) if saved["param_groups"]]
        pickled: list[str] = []
        extra = {key: packed(value, f"checkpoint[{key!r}]", pickled) for key, value in entries.items()}
        if self.is_global_zero and not self._mentioned.issuperset(pickled):
            self._mentioned.update(pickled)
            notice(f"Saved as pickles, whose restoring may need weights_only=False: {listed(pickled)}.")
        return {"model": model, "optimizer": optimizers, "extra": extra}

    def _move_on_own_disk(self, hidden: Location, location: Location) -> None:
        """Renames the hidden folder into place on each further node that has a disk of its own.

        On a shared disk rank 0 has done it. A plain rename then fails, where `move_over` could destroy the checkpoint.
        """
        if self.local_rank == 0 and not self.is_global_zero:
            with reporting("write", location), suppress(FileNotFoundError):
                os.rename(hidden.path, location.path)

    @files_closed()
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        """Restores the module in place, and in `fit` its optimizers too. All ranks must call it.

        It returns the checkpoint's other entries, and views of the restored shards under `"state_dict"`.
        """
        module = self.lightning_module
        assert module is not None
        team = Team.assemble("load")
        path = team.broadcast(lambda: str(checkpoint_path))
        location = Storage().locate(path)
        trust = self._weights_only if weights_only is None else weights_only
        key = team.broadcast(lambda: MODEL if pickled_entries(location) else None)
        fitting = module.trainer.state.fn == TrainerFn.FITTING
        optimizers = [optimizer for optimizer in self.optimizers if fitting and optimizer.param_groups]
        # Lightning restores no random generators, and a run's course should not depend on its strategy.
        report = load(path, self._module, optimizers or None, strict=module.strict_loading, rng=False, key=key)
        entries = team.run(lambda: other_entries(location, report.extra, trust))
        views = state_dicts.model_state(self._module)
        self._loaded = {name: view for name, view in views.items() if name not in report.missing}
        return entries | {MODEL: dict(self._loaded)}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Copies the weights that `on_load_checkpoint` has replaced into the module, which is otherwise restored.

        `strict` is ignored, since `load_checkpoint` has applied the module's `strict_loading`.
        """
        loaded, self._loaded = self._loaded, {}
        state_dicts.apply_changes(checkpoint[MODEL], loaded, self._module)


def _is_safe_in_place(location: Location) -> bool:
    """Says whether `save` can write straight to the location: a URL, or a folder that it replaces atomically.

    Anything else on a disk is built beside it and renamed.
    """
    if location.is_remote:
        return True
    paths.require_replaceable(location)
    return paths.is_real_folder(location) and pickled_entries(location) is None
