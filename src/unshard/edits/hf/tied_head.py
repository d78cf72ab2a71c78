"""What the config.json of a transformers model says about its weights."""

import re
from collections.abc import Mapping

from unshard.catalog import Tensor
from unshard.edits.configs import Config

TIE = "tie_word_embeddings"
_HEAD = re.compile(r"(.*\.)?(lm_head(\.decoder)?|embed_out|output_projection|proj_out|predictions\.decoder)\.weight")
EMBEDDINGS = re.compile(r"(.*\.)?(shared|embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|embeddings)\.weight")
_HEAD_BESIDE = {
    "gpt_neox.embed_in.weight": "embed_out.weight",
    "language_model.model.embed_tokens.weight": "language_model.lm_head.weight",
}
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")
_LIKE_T5 = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "udop", "pop2piano")


def head_and_embedding(model: Mapping[str, Tensor]) -> tuple[str | None, str | None]:
    """Returns the names of the two weights that `tie_word_embeddings` is about."""
    head = next((name for name in model if _HEAD.fullmatch(name)), None)
    embeddings = [name for name, tensor in model.items() if EMBEDDINGS.fullmatch(name) and len(tensor.shape) == 2]
    return head, max(embeddings, key=lambda name: model[name].shape[0], default=None)


def is_table(name: str) -> bool:
    """Says whether the weight has a row for each token."""
    return bool(_HEAD.fullmatch(name) or EMBEDDINGS.fullmatch(name))


def needs_head(config: Config) -> bool:
    """Says whether the config names a language model, which has an output head."""
    return any(str(name).endswith(_LANGUAGE_MODELS) for name in config.get("architectures") or ())


def omitted_ties(model: Mapping[str, Tensor], config: Config | None) -> dict[str, str]:
    """Returns the tied names that `save_pretrained` left out, each with the name that it kept."""
    head, embedding = head_and_embedding(model)
    if not embedding or config is None:
        return {}
    ties = {}
    if embedding.endswith("shared.weight"):  # an encoder and a decoder share it, whatever the config says of the head
        stacks = [embedding.removesuffix("shared.weight") + stack for stack in ("encoder.", "decoder.")]
        ties = {f"{stack}embed_tokens.weight": embedding for stack in stacks if any(n.startswith(stack) for n in model)}
    if not head and says_tied(config):
        generates = any(str(name).endswith("ForConditionalGeneration") for name in config.get("architectures") or ())
        if masked := next((stem for stem in ("cls.predictions", "lm_head") if _is_masked_head(stem, model)), None):
            ties |= {f"{masked}.decoder.weight": embedding, f"{masked}.decoder.bias": f"{masked}.bias"}
        elif needs_head(config) or (generates and (ties or "vision_config" in config)):
            ties[_HEAD_BESIDE.get(embedding, "lm_head.weight")] = embedding
    return {name: first for name, first in ties.items() if name not in model}


def _is_masked_head(stem: str, model: Mapping[str, Tensor]) -> bool:
    """Says whether `stem` is a head like BERT's or RoBERTa's: a dense layer and a bias, around a tied `decoder`."""
    return f"{stem}.bias" in model and any(f"{stem}.{dense}.weight" in model for dense in ("dense", "transform.dense"))


def says_tied(config: Config) -> bool:
    """Says whether the config ties the head to the embedding. transformers 4 left the setting out where it was true."""
    text = config.get("text_config")
    return bool(config.get(TIE, text.get(TIE, True) if isinstance(text, dict) else True))


def is_scaled_by_tie(config: Config) -> bool:
    """Says whether `tie_word_embeddings` also decides the scale of the logits, as in T5.

    transformers 5 gives most of those types a setting of their own for it, and no longer scales mT5's.
    """
    kind, is_of_release_4 = config.get("model_type"), str(config.get("transformers_version", "4.")).startswith("4.")
    return kind in _LIKE_T5 and "scale_decoder_outputs" not in config and (kind != "mt5" or is_of_release_4)
