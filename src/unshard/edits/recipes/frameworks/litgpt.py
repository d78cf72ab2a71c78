"""litgpt's GPT model, with the settings in its model_config.yaml."""

from typing import Any

from unshard.edits.configs import LITGPT, Config
from unshard.edits.recipes.architectures import causal_config, llama3_scaling
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.layers import Heads
from unshard.edits.recipes.steps import Join, Split, Step, Trim, renames
from unshard.edits.recipes.steps.weights import has_any
from unshard.errors import UnsupportedError

_EMBEDDING = "transformer.wte.weight"
_NAMES = {
    "^transformer.wte": "^model.embed_tokens",
    "^transformer.h": "^model.layers",
    "^transformer.ln_f": "^model.norm",
    "attn.proj": "attn.o_proj",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
    "attn": "self_attn",
    "norm_1": "input_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
_TWO_NORMS = {"norm_2": "post_attention_layernorm"}
_FOUR_NORMS = {"post_attention_norm": "post_attention_layernorm", "norm_2": "pre_feedforward_layernorm"}
_MLP = {"fc_1": "gate_proj", "fc_2": "up_proj", "proj": "down_proj"}
_MIXTRAL = {"fc_1": "w1", "fc_2": "w3", "proj": "w2", "mlp": "block_sparse_moe"}
# Settings that change what the model computes, with the one value that these model types have.
_FIXED = {"norm_class_name": "RMSNorm", "parallel_residual": False, "rope_interleave": False, "latent_attention": None}


def _steps(config: Config, side: Side) -> list[Step]:
    kind, heads, qkv = config["model_type"], Heads.of(config), ("attn.q_proj", "attn.k_proj", "attn.v_proj")
    is_grouped = has_any(side.shapes, "attn.attn")  # as earlier releases saved it
    fused: list[Step] = [Join(qkv, "attn.qkv_proj", heads.rows), Join(("fc_1", "fc_2"), "gate_up_proj")]
    return [
        Trim((_EMBEDDING, "lm_head.weight"), None),
        Split("attn.attn", qkv, heads.group, heads.keys) if is_grouped else Split("attn.qkv", qkv, heads.rows),
        *(fused if kind == "phi3" else []),
        *renames(_NAMES | (_FOUR_NORMS if kind in ("gemma2", "gemma3_text", "olmo2") else _TWO_NORMS)),
        *renames(_MIXTRAL if kind == "mixtral" else _MLP),
    ]


def _recorded(side: Side) -> Config | None:
    """Returns the Hugging Face config that model_config.yaml stands for, or None without that file."""
    if LITGPT not in side.documents:
        return None
    settings = side.documents[LITGPT]
    if odd := [f"{key}={settings[key]!r}" for key, value in _FIXED.items() if settings.get(key, value) != value]:
        raise UnsupportedError(f"{LITGPT} has {', '.join(odd)}, for which unshard has no recipe.")
    common = {
        "hidden_size": settings["n_embd"],
        "num_hidden_layers": settings["n_layer"],
        "num_attention_heads": settings["n_head"],
        "num_key_value_heads": settings["n_query_groups"],
        "head_dim": settings["head_size"],
        "intermediate_size": settings["intermediate_size"],
        "rms_norm_eps": settings["norm_eps"],
        "rope_theta": float(settings["rope_base"]),
        "rope_scaling": _rope_scaling(settings),
    }
    if local := settings.get("rope_local_base_freq"):
        common["rope_local_base_freq"] = float(local)
    # Gemma's norms depend on the model's name, so its config must come from elsewhere.
    if settings["mlp_class_name"] not in ("LLaMAMLP", "LLaMAMoE") or settings["rotary_percentage"] != 1:
        return common
    kind, entries = _architecture(settings)
    sizes = {"vocab_size": settings["padded_vocab_size"], "max_position_embeddings": settings["block_size"]}
    return causal_config(kind, **common, **sizes, **entries)


def _architecture(settings: Config) -> tuple[str, dict[str, Any]]:
    """Returns the model type that the settings describe, and the config entries that are particular to it."""
    window, has_norms = settings.get("sliding_window_size"), settings.get("norm_qk")
    changes = ("scale_embeddings", "attention_scores_scalar", "attention_logit_softcapping", "final_logit_softcapping")
    odd = [key for key in (*changes, "n_shared_expert", "n_expert_groups") if settings.get(key)]
    if window and (has_norms or settings.get("attn_bias") or not all(settings.get("sliding_window_indices") or ())):
        odd.append("sliding_window_size")
    if odd:
        raise UnsupportedError(f"{LITGPT} sets {', '.join(odd)}, which a Hugging Face Llama or Qwen cannot express.")
    if experts := settings.get("n_expert"):
        top = {"num_experts_per_tok": settings["n_expert_per_token"]}
        if has_norms:
            sizes = {"num_experts": experts, "moe_intermediate_size": settings["moe_intermediate_size"]}
            return "qwen3_moe", {**sizes, **top, "norm_topk_prob": True}
        return "mixtral", {"num_local_experts": experts, **top, "sliding_window": window}
    if has_norms:
        return "olmo2" if settings.get("norm_qk_type") == "olmo2" else "qwen3", {}
    if settings.get("attn_bias"):
        return "qwen2", {}
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), bool(settings.get("bias")))
    return ("mistral", {"sliding_window": window}) if window else ("llama", biases)


def _rope_scaling(settings: Config) -> dict[str, Any] | None:
    changes, ratio = settings.get("rope_adjustments") or {}, settings.get("rope_condense_ratio", 1)
    if changes.keys() <= {"factor"}:
        factor = changes.get("factor", 1) * ratio
        return {"rope_type": "linear", "factor": float(factor)} if factor != 1 else None
    keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len")
    if changes.keys() != set(keys) or ratio != 1:
        raise UnsupportedError(f"{LITGPT} has rope_adjustments={changes!r}, which transformers computes otherwise.")
    return llama3_scaling(*(changes[key] for key in keys))


FRAMEWORK = Framework(
    name="litgpt",
    recognises=lambda side: has_any(side.shapes, "^transformer.h.*.attn.proj") and has_any(side.shapes, "fc_2"),
    model_types=(
        *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
        *("gemma", "gemma2", "gemma3_text", "olmo2", "phi3"),
    ),
    steps=_steps,
    recorded=_recorded,
    document=LITGPT,
)
