"""Megatron-Core's GPT model, under the names of its checkpoints, with layers and experts numbered."""

from collections.abc import Collection

from unshard.edits.configs import Config
from unshard.edits.recipes.architectures import Heads
from unshard.edits.recipes.recipe import has_any
from unshard.edits.recipes.steps import Drop, Rename, Reorder, Split, Step, Trim, renames

MODEL_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

_NAMES = {
    "^embedding.word_embeddings": "^model.embed_tokens",
    "^decoder.layers": "^model.layers",
    "^decoder.final_layernorm": "^model.norm",
    "^output_layer": "^lm_head",
    "linear_proj": "o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "self_attention": "self_attn",
    "linear_fc2": "down_proj",
    "experts.local_experts": "experts",
    "mlp.router": "mlp.gate",
}
# Transformer Engine fuses a norm into the layer after it. Checkpoints have its names, however the model was built.
_ATTENTION_NORM = "self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"
_MLP_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "mlp": "block_sparse_moe"}


def recognises(names: Collection[str]) -> bool:
    return has_any(names, "decoder.layers.*.self_attention.linear_proj")


def respell_norms(source: Collection[str], target: Collection[str]) -> dict[str, str]:
    """Maps the source's norms to the target's, where only one of the two has Transformer Engine's names."""
    pairs = [way for pair in (_ATTENTION_NORM, _MLP_NORM) for way in (pair, pair[::-1])]
    others = {name: name.removesuffix(a) + b for name in source for a, b in pairs if name.endswith(f".{a}")}
    return {name: other for name, other in others.items() if name not in target and other in target}


def steps(config: Config, settings: Config) -> list[Step]:
    heads = Heads.of(config)
    # A config that is older than some added tokens must not cut them off.
    rows = max(config.get("vocab_size") or 0, settings.get("tokens") or 0)
    reorder = [Reorder(name, heads.size) for name in ("q_proj", "k_proj", "q_layernorm", "k_layernorm")]
    return [
        Drop("_extra_state"),
        Trim((EMBEDDING, HEAD), rows),
        Rename(_ATTENTION_NORM[0], "input_layernorm.weight", also=_ATTENTION_NORM[1]),
        Rename(_MLP_NORM[0], "post_attention_layernorm.weight", also=_MLP_NORM[1]),
        Split("linear_qkv", ("q_proj", "k_proj", "v_proj"), heads.group, heads.keys),
        Split("linear_fc1", ("gate_proj", "up_proj")),
        *(reorder if settings.get("rotary_interleaved") else []),
        *renames(_NAMES | (_MIXTRAL if config["model_type"] == "mixtral" else {})),
    ]
