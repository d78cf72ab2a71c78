"""A diffusers model on the meta device, and what it says about its folder."""

import re
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from diffusers.utils import logging

from unshard.catalog import Skeleton, Tensor
from unshard.edits.configs import Config


class InstalledDiffusers:
    def __init__(self, config: Config, model_class: Any = None) -> None:
        model_class = model_class or getattr(diffusers, config["_class_name"])
        level = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):  # training must draw what it would have
                self._model = model_class.from_config(dict(config))
        finally:
            logging.set_verbosity(level)
        self.saved = Skeleton({name: tuple(value.shape) for name, value in self._model.state_dict().items()})
        self._buffers = {name for name, _ in self._model.named_buffers()}

    def may_lack(self, name: str) -> bool:
        """Says whether `from_pretrained` does without this tensor, which it never does."""
        return False

    def computes(self, name: str) -> bool:
        """Says whether `from_pretrained` passes over this tensor on purpose."""
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return name in self._buffers or any(re.search(pattern, name) for pattern in patterns)

    def as_loaded(self, model: Mapping[str, Tensor]) -> tuple[Mapping[str, Tensor], Skeleton]:
        """Returns the tensors with older folders' attention names replaced as on loading, and the model's skeleton."""
        renamed = dict(model)
        self._model._fix_state_dict_keys_on_load(renamed)
        return renamed, self.saved
