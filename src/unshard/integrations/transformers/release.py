"""The private methods of the Trainer that `enable` leans on, and the check that a release has them."""

import inspect

import transformers
from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from unshard.errors import UnsupportedError

# For each method: its parameters, and the names that it must use.
_METHODS = {
    "train": ("resume_from_checkpoint trial ignore_keys_for_eval", "_load_from_checkpoint"),
    "save_model": ("output_dir _internal_call", "push_to_hub"),
    "_save": ("output_dir state_dict", "save_pretrained"),
    "_prepare_for_training": ("max_steps train_dataloader resume_from_checkpoint", "_load_optimizer_and_scheduler"),
    "_maybe_log_save_evaluate": (None, "_save_checkpoint on_save"),
    "_save_checkpoint": (
        "model trial",
        "save_model _save_optimizer_and_scheduler _push_from_checkpoint save_total_limit",
    ),
    "_save_optimizer_and_scheduler": ("output_dir", ""),
    "_push_from_checkpoint": ("checkpoint_folder", "hub_always_push"),
    "_finalize_training": (None, "_load_best_model"),
    "_load_from_checkpoint": ("resume_from_checkpoint model", ""),
    "_load_optimizer_and_scheduler": ("checkpoint", ""),
    "_load_scaler": ("checkpoint", ""),
    "_load_best_model": ("", "best_model_checkpoint"),
    "_get_output_dir": ("trial", ""),
}


def require_known_trainer() -> None:
    """Refuses XLA, SageMaker's model parallelism, and a Trainer whose private methods are not the expected ones."""
    if is_torch_xla_available() or is_sagemaker_mp_enabled():
        raise UnsupportedError("unshard cannot save a model on XLA or under SageMaker's model parallelism.")
    for name, (parameters, uses) in _METHODS.items():
        if not _fits(getattr(Trainer, name, None), parameters, uses):
            raise UnsupportedError(
                f"The Trainer of transformers {transformers.__version__} has another {name} than unshard knows, which "
                "is that of 5.27. Install that release, or a later unshard."
            )


def _fits(method: object, parameters: str | None, uses: str) -> bool:
    """Says whether a method has these parameters, unless they are None, and its code uses all of these names."""
    if not callable(method):
        return False
    function = inspect.unwrap(method)
    has_parameters = parameters is None or list(inspect.signature(function).parameters)[1:] == parameters.split()
    return has_parameters and set(uses.split()) <= set(function.__code__.co_names)
