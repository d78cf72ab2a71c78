"""Building a module from a checkpoint, without a Trainer."""

from typing import Any, TypeVar, cast

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.core.saving import _load_state, load_hparams_from_tags_csv, load_hparams_from_yaml
from lightning.pytorch.utilities.migration.utils import migrate_checkpoint, pl_legacy_patch

from unshard.integrations.lightning.reading import read_whole
from unshard.options import PathLike

M = TypeVar("M", bound=LightningModule | LightningDataModule)


def load_from_checkpoint(
    cls: type[M],
    path: PathLike,
    /,
    *,
    map_location: Any = None,
    hparams_file: PathLike | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **hparams: Any,
) -> M:
    """Builds a module from a checkpoint file or a sharded folder. It needs no process group.

    Use it in place of `cls.load_from_checkpoint(path)`, which bypasses plugins and reads no folder.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: The path or URL of a checkpoint that a Lightning Trainer saved, with or without unshard.
        map_location: The device to move the module to. By default it stays on the CPU.
        hparams_file: A YAML or CSV file whose hyperparameters replace the saved ones.
        strict: Whether the checkpoint's names must be exactly the module's, as in Lightning's method.
        weights_only: As in `torch.load`. With False any class is unpickled, so the checkpoint must be trusted.
        **hparams: Values that replace single hyperparameters.

    Returns:
        An instance of `cls`, with the checkpoint's state.
    """
    with pl_legacy_patch():
        checkpoint, _ = migrate_checkpoint(read_whole(path, weights_only, with_optimizers=False))
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY
    if hparams_file is not None:
        read = load_hparams_from_tags_csv if str(hparams_file).lower().endswith(".csv") else load_hparams_from_yaml
        checkpoint[key] = read(str(hparams_file))
    checkpoint.setdefault(key, {}).update(hparams)
    made = _load_state(cast(Any, cls), checkpoint, strict=strict, **hparams)
    if map_location is not None and isinstance(made, LightningModule):
        made = made.to(map_location)
    return cast(M, made)
