"""The tensors that a config stands for, in the common architectures. These tables need no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unshard.catalog import Shape, Skeleton, Tensor
from unshard.edits.configs import Config
from unshard.edits.hf.tied_head import EMBEDDINGS
from unshard.errors import MismatchError
from unshard.messages import listed

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "granite": "GraniteForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
_NORMS = {
    **dict.fromkeys(("gemma2", "gemma3_text"), ("input", "post_attention", "pre_feedforward", "post_feedforward")),
    "olmo2": ("post_attention", "post_feedforward"),
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Shapes = dict[str, Shape]


class Heads(NamedTuple):
    queries: int
    keys: int  # and as many values
    size: int

    @staticmethod
    def of(config: Config) -> "Heads":
        queries = _count(config, "num_attention_heads")
        kind = str(config.get("model_type"))
        default = {"qwen3": 128, "gemma": 256, "gemma2": 256, "gemma3_text": 256}.get(kind)
        default = default or _count(config, "hidden_size") // queries
        return Heads(queries, _count(config, "num_key_value_heads", queries), _count(config, "head_dim", default))

    @property
    def group(self) -> tuple[int, int, int]:
        """The rows of queries, key and value that a grouped projection has for each key."""
        return self.queries // self.keys * self.size, self.size, self.size


def _count(config: Config, key: str, default: Any = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 0 or (not value and default != 0):
        raise MismatchError(f"The config has {value!r:.40} for {key}, where a positive whole number belongs.")
    return value


def causal_skeleton(config: Config) -> Skeleton:
    """Returns what `save_pretrained` writes for the causal language model, and a tied head."""
    if (kind := config["model_type"]) == "gpt2":
        return _gpt2(config)
    width, rows = _count(config, "hidden_size"), _count(config, "vocab_size")
    shapes: Shapes = {EMBEDDING: (rows, width), "model.norm.weight": (width,), HEAD: (rows, width)}
    attention = _latent_attention(config) if kind == "deepseek_v3" else _attention(config)
    norms = {f"{place}_layernorm.weight": (width,) for place in _NORMS.get(kind, ("input", "post_attention"))}
    for layer in range(_count(config, "num_hidden_layers")):
        shapes |= _under(f"model.layers.{layer}", _under("self_attn", attention) | _feed_forward(config, layer) | norms)
    return Skeleton(shapes, {HEAD: EMBEDDING} if config.get("tie_word_embeddings", "gemma" in kind) else {})


def _gpt2(config: Config) -> Skeleton:
    if config.get("add_cross_attention"):
        raise MismatchError("There is no table for GPT-2 with cross-attention.")
    width, rows, embedding = _count(config, "n_embd"), _count(config, "vocab_size"), "transformer.wte.weight"
    inner = _count(config, "n_inner", 4 * width)
    sizes = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width), "ln_2": (width,)}
    sizes |= {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
    layers = {f"h.{n}.{name}": shape for n in range(_count(config, "n_layer")) for name, shape in sizes.items()}
    shapes: Shapes = {"wte.weight": (rows, width), "wpe.weight": (_count(config, "n_positions"), width)}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    ties = {HEAD: embedding} if config.get("tie_word_embeddings", True) else {}
    return Skeleton(_under("transformer", shapes) | {HEAD: (rows, width)}, ties)


def _under(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, rows: int, columns: int, bias: object = False) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def _attention(config: Config) -> Shapes:
    (queries, keys, size), width, kind = Heads.of(config), config["hidden_size"], config["model_type"]
    bias = config.get("attention_bias") and kind not in ("qwen2", "mistral", "mixtral", "phi3")
    shapes = _linear("o_proj", width, queries * size, bias)
    if kind == "phi3":
        return shapes | _linear("qkv_proj", (queries + 2 * keys) * size, width)
    if kind == "olmo2":
        shapes |= {"q_norm.weight": (queries * size,), "k_norm.weight": (keys * size,)}
    for name, heads in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
        shapes |= _linear(name, heads * size, width, bias or kind == "qwen2")
    return shapes | (
        dict.fromkeys(("q_norm.weight", "k_norm.weight"), (size,)) if kind.startswith(("qwen3", "gemma3")) else {}
    )


def _latent_attention(config: Config) -> Shapes:
    width, heads, rank = config["hidden_size"], _count(config, "num_attention_heads"), _count(config, "kv_lora_rank")
    plain, rotary, value = (_count(config, f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    bias = config.get("attention_bias")
    shapes = _linear("kv_a_proj_with_mqa", rank + rotary, width, bias) | {"kv_a_layernorm.weight": (rank,)}
    shapes |= _linear("kv_b_proj", heads * (plain + value), rank) | _linear("o_proj", width, heads * value, bias)
    if not (query_rank := _count(config, "q_lora_rank", 0)):
        return shapes | _linear("q_proj", heads * (plain + rotary), width)
    shapes |= _linear("q_a_proj", query_rank, width, bias) | {"q_a_layernorm.weight": (query_rank,)}
    return shapes | _linear("q_b_proj", heads * (plain + rotary), query_rank)


def _feed_forward(config: Config, layer: int) -> Shapes:
    width, kind = config["hidden_size"], config["model_type"]

    def gated(module: str, inner: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Shapes:
        (gate, up, down), bias = names, kind in ("llama", "granite") and config.get("mlp_bias")
        shapes = _linear(gate, inner, width, bias) | _linear(up, inner, width, bias) | _linear(down, width, inner, bias)
        return _under(module, shapes)

    def experts(count: int, inner: int, *names: tuple[str, ...]) -> Shapes:
        each = (gated(f"experts.{number}", inner, *names) for number in range(count))
        return _linear("gate", count, width) | {name: shape for own in each for name, shape in own.items()}

    if kind == "phi3":
        inner = _count(config, "intermediate_size")
        return _under("mlp", _linear("gate_up_proj", 2 * inner, width) | _linear("down_proj", width, inner))
    if kind == "mixtral":
        count, inner = _count(config, "num_local_experts"), _count(config, "intermediate_size")
        return _under("block_sparse_moe", experts(count, inner, ("w1", "w3", "w2")))
    if kind == "deepseek_v3" and layer >= _count(config, "first_k_dense_replace", 0):
        count, inner = _count(config, "n_routed_experts"), _count(config, "moe_intermediate_size")
        shared = gated("shared_experts", inner * _count(config, "n_shared_experts", 0))
        return _under("mlp", experts(count, inner) | shared | {"gate.e_score_correction_bias": (count,)})
    is_listed = layer in (config.get("mlp_only_layers") or ())
    if kind == "qwen3_moe" and not is_listed and not (layer + 1) % _count(config, "decoder_sparse_step", 1):
        count = _count(config, "num_experts", config.get("num_local_experts"))
        return _under("mlp", experts(count, _count(config, "moe_intermediate_size")))
    return gated("mlp", _count(config, "intermediate_size"))


def causal_config(model_type: str, **settings: Any) -> dict[str, Any]:
    """The settings are spelled as every release of transformers reads them. No framework records its token ids."""
    common = {"hidden_act": "silu", "bos_token_id": None, "eos_token_id": None}
    return {"architectures": [CLASSES[model_type]], "model_type": model_type, **common, **settings}


def llama3_scaling(factor: float, low: float = 1.0, high: float = 4.0, context: int = 8192) -> dict[str, Any]:
    frequencies = {"factor": float(factor), "low_freq_factor": float(low), "high_freq_factor": float(high)}
    return {"rope_type": "llama3", **frequencies, "original_max_position_embeddings": context}


def require_shapes(model: Mapping[str, Tensor], expected: Skeleton) -> None:
    """Refuses a tensor that the config has no place for. The vocabulary may have any size."""
    rows = max((shape[0] for name, shape in expected.shapes.items() if EMBEDDINGS.fullmatch(name)), default=None)
    for name, tensor in model.items():
        shape = expected.shapes.get(name, tensor.shape)
        if tensor.shape != shape and (shape[:1] != (rows,) or tensor.shape[1:] != shape[1:]):
            raise MismatchError(
                f"The config is not this model's: it makes {name!r} {list(shape)}, and that is {list(tensor.shape)}."
            )
    if unknown := [name for name in model if name not in expected]:
        raise MismatchError(
            f"The model of the config has no place for {listed(unknown)}. Check that the config is this model's.",
            unexpected=unknown,
        )
