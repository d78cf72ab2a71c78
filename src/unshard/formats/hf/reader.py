"""What the config.json of a transformers model says about its weights."""

import re
from collections.abc import Mapping
from typing import Any

from unshard.catalog import Tensor
from unshard.formats.files import read_json
from unshard.storage import Location

CONFIG = "config.json"
_HEAD = re.compile(r"(.*\.)?(lm_head(\.decoder)?|embed_out|output_projection|proj_out|predictions\.decoder)\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(shared|embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings)\.weight")
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")


def head_and_embedding(model: Mapping[str, Tensor]) -> tuple[str | None, str | None]:
    """The names of the two weights that `tie_word_embeddings` is about."""
    head = next((name for name in model if _HEAD.fullmatch(name)), None)
    embeddings = [name for name, tensor in model.items() if _EMBEDDING.fullmatch(name) and len(tensor.shape) == 2]
    return head, max(embeddings, key=lambda name: model[name].shape[0], default=None)


def needs_head(config: Mapping[str, Any]) -> bool:
    return any(str(name).endswith(_LANGUAGE_MODELS) for name in config.get("architectures") or ())


def with_omitted_head(model: dict[str, Tensor], folder: Location) -> dict[str, Tensor]:
    """`save_pretrained` leaves out a head that is tied to the embedding."""
    head, embedding = head_and_embedding(model)
    if head or not embedding or not (folder / CONFIG).is_file():
        return model
    config = read_json(folder / CONFIG)
    tied = isinstance(config, dict) and needs_head(config) and config.get("tie_word_embeddings", True)
    return model | {"lm_head.weight": model[embedding]} if tied else model
