"""The `checkpoint-N` folders of a Trainer's run, whether unshard or the Trainer wrote them."""

import os
import re
import shutil
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from unshard.formats.hf.documents import PRETRAINED
from unshard.formats.sharded.reader import MANIFEST
from unshard.live.loading.latest import latest
from unshard.live.ranks.team import Team
from unshard.storage.local.durable import sync_folder

_NAME = re.compile(r"checkpoint-([0-9]+)")
_OF_A_BACKEND = ("global_step", "pytorch_model_fsdp")


def step_of(folder: Path) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(folder.name)) else None


def _in_run(run: Path) -> dict[Path, int]:
    """Returns the step of each `checkpoint-N` folder in a run."""
    folders = (folder for folder in run.glob("checkpoint-*") if folder.is_dir())
    return {folder: step for folder in folders if (step := step_of(folder)) is not None}


def is_finished(folder: Path) -> bool:
    """Says whether a checkpoint folder has both its weights and the Trainer's state.

    The Trainer writes its state after its weights, and unshard its manifest after that state.
    """
    names = os.listdir(folder)
    has_weights = any(
        name == MANIFEST or PRETRAINED.fullmatch(name) or name.startswith(_OF_A_BACKEND) for name in names
    )
    return has_weights and TRAINER_STATE_NAME in names


def to_resume(run: Path, given: Path | None) -> Path | None:
    """Returns the folder to resume from, or None if there is none. All ranks must call it.

    That is `given`, unless it is None or is its run's last and unfinished. Otherwise it is the latest finished one.
    """
    team = Team.assemble("resume")

    def stands(folder: Path) -> bool:
        steps = _in_run(folder.parent)
        return folder not in steps or steps[folder] < max(steps.values()) or is_finished(folder)

    if given and team.broadcast(lambda: stands(given)):
        return given
    run = given.parent if given else run
    path = latest(run)

    def choose() -> Path | None:
        steps, newest = _in_run(run), path and run / next(iter(Path(path).relative_to(run).parts), "")
        earlier = (folder for folder in steps if newest in steps and steps[folder] <= steps[newest])
        return max(filter(is_finished, earlier), key=steps.__getitem__, default=None)

    return Team.assemble("resume").broadcast(choose)


def make_durable(folder: Path) -> None:
    """Syncs the small files that the Trainer has written, which must be there once the manifest is."""
    for path in folder.iterdir():
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".safetensors":
            with path.open("rb") as file:
                os.fsync(file.fileno())
    sync_folder(str(folder))


def rotate(newest: Path, best: str | None, limit: int) -> None:
    """Removes all but `limit` finished checkpoints, never the newest or the best. Unfinished earlier ones go too."""
    steps = _in_run(newest.parent)
    finished = sorted(
        filter(is_finished, steps), key=lambda path: ((path / TRAINER_STATE_NAME).stat().st_mtime_ns, steps[path])
    )
    kept = {newest} | {folder for folder in finished if best and folder.resolve() == Path(best).resolve()}
    others = [folder for folder in reversed(finished) if folder not in kept]
    unfinished = [folder for folder in steps.keys() - set(finished) if steps[folder] < steps[newest]]
    for folder in others[max(limit - len(kept), 0) :] + unfinished:
        (folder / MANIFEST).unlink(missing_ok=True)  # so that a removal that is cut short leaves nothing to resume
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
