"""Making a config.json say what the weights beside it are: their dtype, and whether the head is tied."""

from collections import Counter
from typing import Any

from unshard.catalog import Held, Tensor
from unshard.engine import Budget, Reader
from unshard.errors import UnshardError
from unshard.formats.hf.reader import head_and_embedding, needs_head
from unshard.notices import notice

_TIE = "tie_word_embeddings"


def matching_config(config: dict[str, Any], model: dict[str, Tensor]) -> dict[str, Any]:
    inner = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    text = inner.get("text_config", {})
    dtype, tie = _main_dtype(model), _tie_setting(text | config, model)
    settings = tie | (dict.fromkeys(("dtype", "torch_dtype"), dtype) if dtype else {})
    _mention_other_vocabulary(text | config, model)

    def updated(section: dict[str, Any]) -> dict[str, Any]:
        return {key: settings.get(key, value) for key, value in section.items()}

    config = updated(config) | {key: updated(section) for key, section in inner.items()} | tie
    return config | {"dtype": dtype} if dtype and "torch_dtype" not in config else config


def _main_dtype(model: dict[str, Tensor]) -> str | None:
    sizes: Counter[str] = Counter()
    for tensor in model.values():
        if tensor.dtype.is_floating and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.box.size
    return sizes.most_common(1)[0][0] if sizes else None


def _tie_setting(config: dict[str, Any], model: dict[str, Tensor]) -> dict[str, bool]:
    """Empty where the config is right as it is."""
    head, embedding = head_and_embedding(model)
    says_tied = config.get(_TIE, True)
    if not head or not embedding:
        if embedding and not says_tied and needs_head(config):
            notice("There is no lm_head.weight, and config.json ties none: from_pretrained will make a random one.")
        return {}
    also_scales = "t5" in str(config.get("model_type"))  # there the setting changes the logits too
    if not says_tied:
        return {_TIE: True} if model[head] is model[embedding] and not also_scales else {}
    if _are_equal(model[head], model[embedding], head):
        return {}
    if also_scales:
        raise UnshardError(
            f"{head!r} differs from {embedding!r}, but config.json ties them, and untying a T5 also changes the scale "
            "of its logits. Write a safetensors file, or pass --like with the right config."
        )
    if _TIE in config:
        notice(f"{head!r} differs from {embedding!r}, so config.json now has {_TIE} false.")
    return {_TIE: False}


def _are_equal(head: Tensor, embedding: Tensor, name: str) -> bool:
    """Most formats store no ties, so the values decide. A running model shows its ties, and is not read."""
    if head is embedding:
        return True
    sources = [*head.sources(), *embedding.sources()]
    if str(head) != str(embedding) or not sources or any(isinstance(source, Held) for source in sources):
        return False
    reader = Reader(Budget.of(remote=head.is_remote))
    reader.prove([(name, head), (name, embedding)])
    blocks = head.box.blocks(reader.block_elements(head))
    return all((reader.read(head, box) == reader.read(embedding, box)).all() for box in blocks)


def _mention_other_vocabulary(config: dict[str, Any], model: dict[str, Tensor]) -> None:
    _, embedding = head_and_embedding(model)
    if embedding and (rows := model[embedding].shape[0]) != (size := config.get("vocab_size", rows)):
        notice(
            f"{embedding!r} has {rows:,} rows and config.json has vocab_size {size}, which from_pretrained will "
            "refuse. Cut padding with --trim-padding and --like; if tokens were added, correct vocab_size."
        )
