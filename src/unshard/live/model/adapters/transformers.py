"""transformers and PEFT models: their configs, and their own initialisation."""

import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from unshard.edits.configs import ADAPTER as ADAPTER_CONFIG
from unshard.edits.configs import CODE, CONFIG, GENERATION, Config, Configs, Running, vocabulary_size
from unshard.formats.hf.side_files import code_for, named_code
from unshard.live.model.adapters.base import Adapter
from unshard.live.model.adapters.modules import own_class, peft_config
from unshard.storage import Storage

_WRAPPED = ("base_layer", "original_module")  # the model's own, inside a layer of PEFT


def _pretrained(module: Any) -> Any:
    """Returns the transformers model that a module is, or that PEFT has wrapped in it, and otherwise None."""
    inner = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    return inner if isinstance(inner, transformers.PreTrainedModel) else None


def _initialise(module: Any, owner: Any, wanted: set[int], starts: Mapping[str, Any]) -> bool:
    """Runs the model's own initialisation on the modules that contain a wanted tensor. Says whether this one does."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    if _is_foreign(module, owner):
        _initialise_adapters(module, wanted, starts)
        inside = [child for name, child in module.named_children() if name in _WRAPPED or owner is None]
        return sum(_initialise(child, owner, wanted, starts) for child in inside) > 0
    below = [_initialise(child, owner, wanted, starts) for child in module.children()]
    attributes = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
    is_wanted = any(below) or any(id(value) in wanted for value in attributes)
    if is_wanted and owner is not None:
        owner._init_weights(module)
    return is_wanted


def _is_foreign(module: nn.Module, owner: Any) -> bool:
    """Says whether a module is of a class that the model's own initialisation cannot know."""
    known = {kind.__module__ for kind in type(owner).__mro__}
    package = next((kind.__module__ for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")), "")
    return package not in known and not package.startswith("transformers") and package != "builtins"


def _initialise_adapters(layer: Any, wanted: set[int], starts: Mapping[str, Any]) -> None:
    """Starts LoRA as PEFT does, with no effect. Adapters that start from the weights' values stay unfilled."""
    if not hasattr(layer, "reset_lora_parameters") or getattr(layer, "lora_variant", None):
        return
    for name in {*layer.lora_A, *layer.lora_embedding_A}:
        parameters = (parameter for path, parameter in layer.named_parameters() if name in path.split("."))
        if any(id(parameter) in wanted for parameter in parameters) and (how := starts.get(name)) in (True, "gaussian"):
            layer.reset_lora_parameters(name, how)


def _fill(module: nn.Module, tensors: Collection[torch.Tensor]) -> None:
    """Gives these tensors the values that they have in a new model, and leaves the module's others alone."""
    wanted = set(map(id, tensors))
    unwanted: list[Any] = [tensor for tensor in (*module.parameters(), *module.buffers()) if id(tensor) not in wanted]
    unmarked = [tensor for tensor in unwanted if not hasattr(tensor, "_is_hf_initialized")]
    for tensor in unmarked:
        tensor._is_hf_initialized = True  # which transformers' functions leave alone
    try:
        configs = {k: v for inner in module.modules() for k, v in (getattr(inner, "peft_config", None) or {}).items()}
        _initialise(
            module, None, wanted, {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
        )
    finally:
        for tensor in unmarked:
            del tensor._is_hf_initialized


def _registered_classes(*classes: Any) -> dict[str, str]:
    """Returns the entries of `auto_map` that `register_for_auto_class` asks for."""
    registered = (kind for kind in classes if kind._auto_class and not kind.__module__.startswith("transformers."))
    return {kind._auto_class: f"{_file_of(kind).stem}.{kind.__name__}" for kind in registered}


def _file_of(kind: type) -> Path:
    return Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or kind.__module__)


def _custom_code(config: Config, *classes: type) -> dict[str, str]:
    """Returns the text of the files that a config names, from beside the classes that are running."""
    modules = [sys.modules.get(kind.__module__) for kind in classes if not kind.__module__.startswith("transformers.")]
    folders = [Path(file).parent for module in modules if (file := getattr(module, "__file__", None))]
    code: dict[str, str] = {}
    for folder in folders if named_code(config) else ():
        code |= _code_in(folder, json.dumps(config["auto_map"]))
    return code


@cache  # the code that runs is what was imported, whatever becomes of its files
def _code_in(folder: Path, auto_map: str) -> dict[str, str]:
    """Returns the text of the files in a folder that `auto_map` needs, by name."""
    with closing(Storage(None)) as storage:
        location = storage.locate(folder)
        names = code_for({"auto_map": json.loads(auto_map)}, location, list(location.children()))
    return {name: (folder / name).read_text("utf-8-sig") for name in names}


class _Transformers(Adapter):
    def configs(self, module: nn.Module) -> Configs | None:
        documents, model = {}, _pretrained(module)
        if adapter := peft_config(module):
            documents[ADAPTER_CONFIG] = adapter
        if model is None:
            return Configs(source=documents) if documents else None
        model_class = own_class(model)
        documents[CONFIG] = config = json.loads(model.config.to_json_string()) | {
            "architectures": [model_class.__name__]
        }
        if registered := _registered_classes(model_class, type(model.config)):
            config["auto_map"] = (config.get("auto_map") or {}) | registered
        if hasattr(getattr(model, "generation_config", None), "to_json_string"):
            documents[GENERATION] = json.loads(model.generation_config.to_json_string())
        if code := _custom_code(config, model_class, type(model.config)):
            documents[CODE] = code
        elif named_code(config) and model_class.__module__.startswith("transformers."):  # the library's own class ran
            del config["auto_map"]
        applied = None if getattr(model, "hf_quantizer", None) else getattr(model, "_weight_conversions", None)
        return Configs(
            source=documents, running=Running(model_class, config, None if applied is None else tuple(applied))
        )

    def has_added_tokens(self, module: nn.Module) -> bool:
        """Says whether the vocabulary has grown since the model was loaded.

        Resizing leaves no mark, so the config that `from_pretrained` read is read again, without the network.
        """
        if (model := _pretrained(module)) is None or not model.name_or_path:
            return False
        try:
            first = type(model.config).get_config_dict(model.name_or_path, local_files_only=True)[0]
        except (OSError, ValueError):
            return False
        before, size = vocabulary_size(first), vocabulary_size(model.config.to_dict())
        return bool(before and size and size > before)

    def initialiser(self, module: nn.Module) -> Callable[[Collection[torch.Tensor]], None] | None:
        """Returns a function that runs transformers' own initialisation.

        There is none before release 5: until then, transformers computed its buffers only in its constructors.
        """
        has_model = any(isinstance(inside, transformers.PreTrainedModel) for inside in module.modules())
        return partial(_fill, module) if has_model and "transformers.initialization" in sys.modules else None


ADAPTER = _Transformers()
