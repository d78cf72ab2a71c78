"""What a call knows about a model apart from its weights: the plain model in `like=`, and the configs."""

import os
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch

from unshard.api.references import Reference, models_beside, places_beside, read_config, read_reference
from unshard.catalog import Skeleton
from unshard.edits.configs import Configs, Evidence
from unshard.edits.settings import Edits
from unshard.formats.base import Beside
from unshard.live.model import adapters
from unshard.live.model.inventory import Inventory, stages_of, unwrap
from unshard.live.model.rng import kept_rng
from unshard.options import Options
from unshard.storage import Storage


def reference_from(like: Any, storage: Storage) -> Reference:
    """Returns the reference for `like`: a checkpoint, a module, a state dict, or a function that builds a module."""
    if like is None:
        return Reference()
    if isinstance(like, str | os.PathLike):
        return read_reference(like, storage)
    if isinstance(like, Mapping):
        return Reference(_of_state_dict({name: value for name, value in like.items() if torch.is_tensor(value)}))
    module = build_module(like)
    configs = configs_of(module)
    return Reference(Skeleton.of(dict(Inventory(module)), ordered=True), configs.source, running=configs.running)


def configs_of(model: Any) -> Configs:
    """Returns the configs that a running model's framework keeps, such as transformers' config.json."""
    module = unwrap(stages_of(model)[0].module)
    return next((configs for adapter in adapters.active() if (configs := adapter.configs(module))), Configs())


def has_added_tokens(model: Any) -> bool:
    module = unwrap(stages_of(model)[0].module)
    return any(adapter.has_added_tokens(module) for adapter in adapters.active())


def edits_of_job(model: Any, options: Options, storage: Storage, like: Any = None) -> tuple[Edits, list[Beside]]:
    """Returns the edits for taking a running model, and the folders where its tokenizer may be."""
    return edits_with(configs_of(model), options, storage, like)


def edits_with(
    model_configs: Configs, options: Options, storage: Storage, like: Any = None
) -> tuple[Edits, list[Beside]]:
    """Returns what `edits_of_job` does, from the model's configs in place of the model."""
    given = read_config(options.check().config, storage)
    reference = reference_from(options.like if like is None else like, storage)
    running, given_wins = model_configs.running or reference.running, not options.same_config
    configs = Configs(
        given.documents, model_configs.source, reference.documents, running=running, given_wins=given_wins
    )
    evidence = Evidence(
        is_reference_a_checkpoint=reference.is_a_checkpoint,
        models_beside=cache(partial(models_beside, [given, reference])),
    )
    edits = Edits(options, reference.skeleton, configs=configs, evidence=evidence)
    return edits, places_beside(given, [], [reference])


def _of_state_dict(tensors: dict[str, torch.Tensor]) -> Skeleton:
    """Returns a state dict's names, shapes and ties.

    Tied entries are different objects with the same memory. On the meta device they still share a storage.
    """
    first: dict[object, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
            view = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            if first.setdefault(view, name) != name:
                ties[name] = first[view]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return Skeleton(shapes, ties, ordered=list(shapes) != sorted(shapes))


def build_module(module_or_function: Any) -> Any:
    """Calls a function that builds a module, and returns anything else as it is."""
    if isinstance(module_or_function, torch.nn.Module) or not callable(module_or_function):
        return module_or_function
    with kept_rng():  # initialising it must not change what training draws next
        return module_or_function()
