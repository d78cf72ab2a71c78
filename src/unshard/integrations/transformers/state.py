"""Saving and loading what a Trainer trains, under any of its backends."""

import glob
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from unshard.edits.adapters.peft import plain_name
from unshard.edits.configs import ADAPTER
from unshard.edits.hf.tied_head import is_table
from unshard.errors import MismatchError
from unshard.formats.sharded.reader import MANIFEST
from unshard.integrations.transformers.attributes import changed
from unshard.live.loading.load import load
from unshard.live.model.adapters.modules import peft_adapter_names
from unshard.live.model.inventory import Inventory, unwrap
from unshard.live.model.reference import configs_of
from unshard.live.saving.gather import state_dict
from unshard.live.saving.save import save
from unshard.messages import listed

_SCHEDULER = "scheduler"


class _Schedule:
    """Wraps a scheduler so that it takes state from another backend. ZeRO drops the groups that have no parameters."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        live, saved = self.state_dict(), dict(saved)
        for key in live.keys() & saved.keys():
            if isinstance(values := saved[key], list) and values and values.count(values[0]) == len(values):
                saved[key] = values[:1] * len(live[key])
        lengths = [
            key for key in live.keys() & saved.keys() if type(live[key]) is list and len(live[key]) != len(saved[key])
        ]
        if (
            unfit := [key for key in live.keys() ^ saved.keys() if not key.startswith("_") and key != "verbose"]
            + lengths
        ):
            raise MismatchError(
                f"The checkpoint has no state that fits this {type(self._scheduler).__name__}, by its "
                f"{listed(sorted(unfit))}. Resume with the scheduler and the parameter groups that it was saved with."
            )
        self._scheduler.load_state_dict(saved)


class TrainedState:
    """Saves, loads and exports a Trainer's model, optimizer and scheduler.

    Make a new one for each use, since the Trainer wraps its model and builds its optimizer only in `train`.
    """

    def __init__(self, trainer: Any) -> None:
        is_replaced = unwrap(trainer.model_wrapped) is not unwrap(trainer.model)  # as by `merge_and_unload`
        self._trainer, self.model = trainer, trainer.model if is_replaced else trainer.model_wrapped
        # Like the Trainer, a checkpoint of a PEFT model leaves out the frozen base.
        self._scope: dict[str, Any] = {"trainable_only": ADAPTER in configs_of(self.model).source}

    @property
    def _optimizer(self) -> Any:
        optimizer = self._trainer.optimizer
        if self._trainer.is_deepspeed_enabled:
            return self.model
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    @property
    def _scheduler(self) -> Any:
        return getattr(self._trainer.lr_scheduler, "scheduler", self._trainer.lr_scheduler)  # Accelerate may wrap it

    def save_checkpoint(self, folder: Path, options: dict[str, Any]) -> Future[None] | None:
        has_state = not self._trainer.args.save_only_model
        extra = {"step": self._trainer.state.global_step} | ({_SCHEDULER: self._scheduler} if has_state else {})
        optimizer = self._optimizer if has_state else None
        return save(folder, self.model, optimizer, extra=extra, to="sharded", overwrite=True, **self._scope, **options)

    def resume(self, folder: Path) -> None:
        """Restores the model, the optimizer and the scheduler. The Trainer restores the generators and loss scale."""
        schedule, is_ours = _Schedule(self._scheduler), (folder / MANIFEST).exists()
        # Only one backend may keep the scheduler in its engine, so it is restored here for all of them.
        with changed(self.model, lr_scheduler=None) if self._trainer.is_deepspeed_enabled else nullcontext():
            extra = {_SCHEDULER: schedule} if is_ours else None
            report = load(folder, self.model, self._optimizer, extra=extra, rng=False, **self._scope)
        if is_ours:
            return
        if (file := folder / SCHEDULER_NAME).exists():
            schedule.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        else:
            schedule.load_state_dict(report.extra.get("lr_scheduler") or {})

    def load_weights(self, folder: str | Path) -> None:
        load(folder, self.model, **self._scope)

    def export(self, folder: Path, options: dict[str, Any]) -> None:
        """Writes a Hugging Face folder. Unless the model is sharded, only the rank that saves needs to call it."""
        trainer, inventory = self._trainer, Inventory(self.model)
        is_sharded = trainer.is_fsdp_enabled or not all(local.is_whole for _, local in inventory)
        if not (is_sharded or trainer.args.should_save):
            return
        options = {**options, "alone": not is_sharded}
        if working := {local.owner.dtype for _, local in inventory if local.master is not None}:
            options.setdefault("dtype", working.pop())  # and not that of the masters
        if peft_adapter_names(unwrap(self.model)):
            self._export_adapters(folder, inventory, options)
        elif (folder / MANIFEST).exists():
            self._export_beside_checkpoint(folder, options)
        else:
            self._export_model(folder, options)

    def _export_adapters(self, folder: Path, inventory: Inventory, options: dict[str, Any]) -> None:
        """Has PEFT write its own folder, whatever its method, from the tensors that it may want."""
        (stage,) = inventory.stages
        wanted = [*stage.trained(), *(name for name in stage.tensors if is_table(plain_name(name) or ""))]
        is_inside_own_module = not hasattr(unwrap(self.model), "peft_config")  # which the Trainer saves whole
        include = () if is_inside_own_module else list(map(glob.escape, wanted))
        # PEFT asks its modules for their state, and FSDP1 answers only if every rank asks.
        is_collective = isinstance(self.model, FullyShardedDataParallel) and not is_inside_own_module
        everywhere = is_collective or self._trainer.args.save_on_each_node
        tensors = state_dict(self.model, include=include, everywhere=everywhere, **options)
        if self._trainer.args.should_save:
            self._trainer._save(str(folder), state_dict=tensors)
        elif is_collective:
            with TemporaryDirectory() as unused:
                self.model.save_pretrained(unused, state_dict=tensors, is_main_process=False)

    def _export_beside_checkpoint(self, folder: Path, options: dict[str, Any]) -> None:
        """Adds a Hugging Face folder's files to a checkpoint, which an overwrite would remove."""
        self._export_model(aside := folder / ".export", options)
        if self._trainer.args.should_save:
            for path in aside.iterdir():
                path.replace(folder / path.name)
            aside.rmdir()

    def _export_model(self, folder: Path, options: dict[str, Any]) -> None:
        has_own_tokenizer = any((folder / f"{kind}_config.json").exists() for kind in ("tokenizer", "preprocessor"))
        if has_own_tokenizer and self._processor is None:
            options.setdefault("config", folder)  # an overwrite would otherwise remove it
        save(folder, self.model, to="hf", overwrite=True, **options)
        self.save_side_files(folder)

    @property
    def _processor(self) -> Any:
        trainer = self._trainer
        processor = trainer.processing_class
        return getattr(trainer.data_collator, "tokenizer", None) if processor is None else processor

    def save_side_files(self, folder: Path) -> None:
        """Writes the tokenizer or processor and the training arguments, on the rank that saves."""
        if self._trainer.args.should_save:
            if self._processor is not None:
                self._processor.save_pretrained(folder)
            torch.save(self._trainer.args, folder / TRAINING_ARGS_NAME)
