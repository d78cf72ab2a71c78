"""A checkpoint manager for torchtitan 0.4.

It extends torchtitan's own, which goes on choosing the step to load, removing old ones, and reading what it wrote.
"""

import json
import os
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torchtitan.components import checkpointer
from torchtitan.components.checkpointer.base import DATALOADER, EMA, MODEL, OPTIMIZER

from unshard.edits.configs import CONFIG
from unshard.edits.recipes.frameworks import frameworks
from unshard.errors import MismatchError, UnsupportedError, UsageError
from unshard.formats.sharded.reader import MANIFEST, read_save_record
from unshard.live.loading.load import load
from unshard.live.ranks.team import Team
from unshard.live.saving import background
from unshard.live.saving.save import save
from unshard.live.streaming.stream import stream
from unshard.storage import Storage, files_closed

_MODEL_TYPES = frameworks()["torchtitan-0.4"].model_types or ()


class CheckpointManager(checkpointer.CheckpointManager):
    """A torchtitan checkpoint manager that saves unshard's sharded folders, and can export a Hugging Face folder.

    A job's config chooses it, and torchtitan then builds and calls it:

        config.checkpointer = CheckpointManager.Config(interval=500, keep_latest_k=3, last_save_in_hf=True)

    It also resumes from torchtitan's own DCP folders. An EMA under pipeline parallelism is refused.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        """The settings of torchtitan's own manager, and `background`, which replaces its `async_mode`.

        Attributes:
            background: Take each snapshot beside the next step, and write it while training goes on. With False, each
                save waits for its commit.
        """

        background: bool = True

    save_future: Future[None] | None

    def __init__(self, config: Config, *, model_parts: list[Any], **others: Any) -> None:
        if config.async_mode != "disabled":
            raise UsageError("async_mode is for torchtitan's own manager. Leave it out, and use background.")
        super().__init__(config, model_parts=model_parts, **others)
        self._parts, self._background = model_parts, config.background
        if EMA in self.states:
            _require_same_entries(self.states[EMA])
        if self.last_save_in_hf and not self.load_only:  # what cannot be exported is refused before any training
            _require_same_rotation(model_parts, self._assets)
            stream(model_parts, to="hf", config=self._assets).close()

    @property
    def _assets(self) -> str:
        return self.sd_adapter.hf_assets_path

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        self.maybe_wait_for_saving()
        self._purge_stale_checkpoints(saving_step=curr_step)
        path = self._create_checkpoint_id(curr_step)
        if last_step and self.last_save_in_hf:
            save(path, self._parts, to="hf", config=self._assets, dtype=self.export_dtype, overwrite=True)
        elif last_step and self.last_save_model_only:
            save(path, self._parts, dtype=self.export_dtype, overwrite=True)
        else:
            self.save_future = save(
                path,
                self._parts,
                self.states[OPTIMIZER],
                extra={"step": curr_step, **_shared(self.states)},
                per_rank={key: state for key, state in self.states.items() if key == DATALOADER},
                background="overlap" if self._background and not last_step else False,
                overwrite=True,
            )
        return True

    def _maybe_wait_for_staging(self) -> None:
        background.wait_for_snapshot()

    def _wait_for_saving(self) -> None:
        future, self.save_future = self.save_future, None
        if future:
            future.result()

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if self._is_ours(checkpoint_id):
            self._load_ours(states, checkpoint_id)
        elif from_hf and not from_quantized and _config_in(checkpoint_id).get("model_type") in _MODEL_TYPES:
            _require_same_rotation(self._parts, checkpoint_id)
            load(checkpoint_id, self._parts)
        else:
            super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized)

    def _load_ours(self, states: dict[str, Any], path: str) -> None:
        """Loads one of unshard's sharded folders into torchtitan's `states`.

        A data loader keys its state by its data-parallel rank, so it gets that of all ranks and finds its own there.
        """
        report = load(path, self._parts, states.get(OPTIMIZER), extra=_shared(states), if_resized="all")
        if DATALOADER in states:
            saved = {key: value for of_rank in report.all_ranks for key, value in of_rank.get(DATALOADER, {}).items()}
            states[DATALOADER].load_state_dict(saved)

    def _is_ours(self, path: str) -> bool:
        return self._storage.isfile(f"{path}/{MANIFEST}")

    @files_closed()
    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        if not self._is_ours(checkpoint_dir):
            return super()._is_resumable_checkpoint(checkpoint_dir)
        record = read_save_record(Storage().locate(checkpoint_dir))
        return checkpoint_dir.endswith("/step-0") or not record or record.has_optimizer is not False  # 0 is a seed

    def _is_valid_checkpoint(self, checkpoint_dir: str) -> bool:
        is_export = self._storage.isfile(f"{checkpoint_dir}/model.safetensors")
        return is_export or self._is_ours(checkpoint_dir) or super()._is_valid_checkpoint(checkpoint_dir)


def _shared(states: dict[str, Any]) -> dict[str, Any]:
    """Returns the states that go into `extra`: all but the model, the optimizer and the data loader."""
    shared = {key: state for key, state in states.items() if key not in (MODEL, OPTIMIZER, DATALOADER)}
    return shared | {EMA: _Averages(states[EMA])} if EMA in states else shared


@dataclass
class _Averages:
    """torchtitan's EMA as plain state. It poses as an optimizer, which `extra` refuses, but all ranks have its keys."""

    ema: Any

    def state_dict(self) -> dict[str, Any]:
        return self.ema.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ema.load_state_dict(state)


def _require_same_entries(ema: Any) -> None:
    """Refuses an EMA whose entries differ between ranks, as under pipeline parallelism. All ranks must call it."""
    if Team.assemble("checkpointer").reduce(lambda: frozenset(ema.state_dict()), lambda keys: len(set(keys)) > 1):
        raise UnsupportedError("unshard's manager cannot save an EMA under pipeline parallelism. Use torchtitan's own.")


def _config_in(folder: str) -> dict[str, Any]:
    """Returns a folder's Hugging Face config, or an empty dict if it has none."""
    if not os.path.isfile(path := os.path.join(folder, CONFIG)):
        return {}
    with open(path, encoding="utf-8-sig") as file:
        return json.load(file)


def _require_same_rotation(parts: list[Any], folder: str) -> None:
    """Refuses a model whose rotary base is not that of the folder's Hugging Face config. No shape would show it."""
    config = _config_in(folder)
    wanted = (config.get("rope_parameters") or config).get("rope_theta")
    bases = (getattr(getattr(module, "config", None), "theta", None) for stage in parts for module in stage.modules())
    if wanted and (used := next((base for base in bases if base not in (None, wanted)), None)):
        raise MismatchError(
            f"The model's rotary base is {used:g}, and that in {folder}/{CONFIG} is {wanted:g}. Give torchtitan the "
            "Hugging Face assets of this model."
        )
