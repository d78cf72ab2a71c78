"""`enable`, and the class that it puts between a trainer's own and the Trainer.

The Trainer runs its own checkpoint routine, so it and its subclasses write their small files as before. The
weights and the optimizer's state follow, and unshard's manifest commits the folder. Whatever takes a checkpoint for
complete is held back until then: the push to the Hub, the removal of older ones, and the callbacks' `on_save`.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from unshard.api.convert import convert
from unshard.errors import UsageError
from unshard.integrations.transformers import folders
from unshard.integrations.transformers.attributes import changed
from unshard.integrations.transformers.callbacks import has_own_on_save, watched
from unshard.integrations.transformers.release import require_known_trainer
from unshard.integrations.transformers.state import TrainedState
from unshard.live.ranks.team import is_distributed
from unshard.messages import notice

T = TypeVar("T")


def enable(trainer: T, *, background: bool = False, replicas: Any = None, timeout: float | None = None) -> T:
    """Makes a Trainer save and resume through unshard, alone and under DDP, FSDP and ZeRO. Call it on all ranks.

        enable(trainer, background=True)
        trainer.train(resume_from_checkpoint=True)

    Args:
        trainer: A `transformers.Trainer`, or one of any subclass, such as TRL's.
        background: Write each checkpoint while the next training steps run.
        replicas: As in `unshard.save`, for tensors that differ between ranks.
        timeout: As in `unshard.save`.

    Returns:
        The same trainer.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"enable takes a transformers Trainer, and got a {type(trainer).__name__}.")
    require_known_trainer()
    if not isinstance(trainer, _Checkpointing):
        original = type(trainer)
        bases = (_Checkpointing,) if original is Trainer else (original, _Checkpointing)
        trainer.__class__ = type(original.__name__, bases, {"__module__": original.__module__})
    options = {name: value for name, value in {"replicas": replicas, "timeout": timeout}.items() if value is not None}
    trainer._unshard = _Saving(options, background)  # type: ignore[attr-defined]
    return trainer


@dataclass
class _Pending:
    """A checkpoint that the Trainer has not been told is complete."""

    folder: Path
    step: int
    epoch: float | None
    future: Future[None]


@dataclass
class _Saving:
    """The settings of `enable`, and the progress of the current save."""

    options: dict[str, Any]
    background: bool
    pending: _Pending | None = None
    is_preparing: bool = False  # the Trainer is running its own checkpoint routine
    is_model_read: bool | None = None  # by a callback's `on_save`; None until one has been watched
    on_read: Callable[[], None] | None = None  # while one is watched


class _Checkpointing(Trainer):
    """Overrides the Trainer's methods that save and load, so that they go through unshard."""

    _unshard: _Saving

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint:
            given = None if resume_from_checkpoint is True else Path(resume_from_checkpoint)
            if (folder := folders.to_resume(Path(str(self.args.output_dir)), given)) is None:
                raise ValueError(f"No finished checkpoint is in {given.parent if given else self.args.output_dir}.")
            if given and folder != given and self.is_world_process_zero():
                notice(f"{given} is unfinished, so training resumes from {folder}.")
            resume_from_checkpoint = str(folder)
        self._unshard.pending = None  # left by a run that raised
        return super().train(resume_from_checkpoint, *arguments, **options)

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self.is_in_train:  # where the weights are loaded with the optimizer, once that is built
            TrainedState(self).load_weights(resume_from_checkpoint)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._load_scaler(resume_from_checkpoint)
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            TrainedState(self).resume(Path(checkpoint))

    def _load_best_model(self) -> None:
        TrainedState(self).load_weights(str(self.state.best_model_checkpoint))

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(str(output_dir or self.args.output_dir))
        if self._unshard.is_preparing:
            folder.mkdir(parents=True, exist_ok=True)
            return
        if self._unshard.on_read:
            self._unshard.on_read()
        if (pending := self._unshard.pending) and pending.folder.resolve() == folder.resolve():
            pending.future.result()  # so that its manifest is seen
        TrainedState(self).export(folder, self._unshard.options)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._unshard.is_preparing:
            super()._save_optimizer_and_scheduler(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Converts a checkpoint into `output_dir`, where the Trainer looks for weights, and has that pushed."""
        args, earlier = self.args, self.push_in_progress
        if self._unshard.is_preparing or not self.is_world_process_zero() or args.hub_strategy == HubStrategy.END:
            return
        if args.hub_always_push or earlier is None or earlier.is_done():
            convert(checkpoint_folder, str(args.output_dir), to="hf", overwrite=True)
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        saving, state = self._unshard, TrainedState(self)
        self._finish_checkpoint()
        with changed(saving, is_preparing=True), changed(self.args, save_total_limit=None):
            super()._save_checkpoint(model, trial)
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        state.save_side_files(folder)
        folders.make_durable(folder)
        may_be_late = saving.is_model_read is False or not has_own_on_save(self.callback_handler.callbacks)
        background = saving.background and may_be_late and "overlap"
        future = state.save_checkpoint(folder, saving.options | {"background": background})
        if future:
            saving.pending = _Pending(folder, self.state.global_step, self.state.epoch, future)
        else:
            self._after_commit(folder)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        saving, on_save = self._unshard, self.callback_handler.on_save
        # Callbacks may use collectives or stop the run, so all ranks must call them at the same step.
        if saving.pending and not self._on_any_rank(not saving.pending.future.done()):
            self._finish_checkpoint()

        def unless_pending(args: Any, state: Any, control: Any) -> Any:
            if saving.pending:
                control.should_save = False
                return control
            reads: list[None] = []
            with self._watching_callbacks(lambda: reads.append(None)) as is_watched:
                control = on_save(args, state, control)
            if is_watched and not saving.is_model_read:
                saving.is_model_read = self._on_any_rank(bool(reads))
                if saving.is_model_read and self.is_world_process_zero():
                    notice("A callback's on_save reads the model, so training waits for each checkpoint.")
            return control

        with changed(self.callback_handler, on_save=unless_pending):
            super()._maybe_log_save_evaluate(*arguments, **options)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._finish_checkpoint()
        return super()._finalize_training(*arguments, **options)

    def _on_any_rank(self, holds: bool) -> bool:
        count = torch.tensor([int(holds)], device=self.args.device)
        if is_distributed():
            dist.all_reduce(count)
        return bool(count.item())

    @contextmanager
    def _watching_callbacks(self, on_read: Callable[[], None]) -> Iterator[bool]:
        """Calls `on_read` if the block reads the model. It yields False where no callback needs watching."""
        if not (self._unshard.background and has_own_on_save(self.callback_handler.callbacks)):
            yield False
            return
        with watched(self.model_wrapped, on_read), changed(self._unshard, on_read=on_read):
            yield True

    def _finish_checkpoint(self) -> None:
        """Waits for a background save, and then does what was held back, as of the step that it saved."""
        if (pending := self._unshard.pending) is None:
            return
        self._unshard.pending = None
        pending.future.result()
        should_save = self.control.should_save  # which `on_save` clears
        steps_late = self.state.global_step - pending.step

        def refuse_later_weights() -> None:
            if steps_late:
                raise UsageError(
                    f"A callback's on_save for {pending.folder.name} reads the model, which has trained on since. The "
                    "checkpoint is complete. Call enable without background=True."
                )

        with changed(self.state, global_step=pending.step, epoch=pending.epoch):
            self._after_commit(pending.folder)
            with self._watching_callbacks(refuse_later_weights):
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self.control.should_save |= should_save

    def _after_commit(self, folder: Path) -> None:
        """Pushes a committed checkpoint to the Hub and removes older ones, as far as the arguments ask for that."""
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if self.args.should_save and (limit := self.args.save_total_limit or 0) > 0:
            folders.rotate(folder, self.state.best_model_checkpoint, limit)
