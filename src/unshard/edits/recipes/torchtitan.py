"""torchtitan's Llama, Qwen3 and DeepSeek-V3. Release 0.2 has Meta's own names, and the others lead to it."""

from collections.abc import Collection

from unshard.edits.configs import Config
from unshard.edits.recipes.architectures import Heads
from unshard.edits.recipes.recipe import has_any
from unshard.edits.recipes.steps import Drop, OneWay, Rename, Reorder, Split, Step, Unstack, Zero, renames
from unshard.errors import UnsupportedError

RELEASES = ("torchtitan-0.1", "torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4")
MODEL_TYPES = ("llama", "mistral", "qwen3", "qwen3_moe", "deepseek_v3")
DERIVED = ("freqs_cis", "rope.freqs")

_NAMES = {
    "^tok_embeddings": "^model.embed_tokens",
    "^layers": "^model.layers",
    "^norm": "^model.norm",
    "^output": "^lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "attention": "self_attn",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
_LATENT_ATTENTION = {
    "wq_a": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
}
_EXPERT_AXES = {"w1": "EFD", "w2": "EDF", "w3": "EFD"}


def release_of(names: Collection[str]) -> str | None:
    if not has_any(names, "layers.*.attention_norm") or not has_any(names, "layers.*.attention.wo"):
        return None
    if has_any(names, "w13"):
        return "torchtitan-0.4"
    if has_any(names, "qkv_linear", "inner_experts", "lm_head"):
        return "torchtitan-0.3"
    return "torchtitan-0.1" if has_any(names, "freqs_cis") else "torchtitan-0.2"


def steps(release: str, config: Config, own: Collection[str]) -> list[Step]:
    """`own` are the names on torchtitan's side, where they are known."""
    kind = config["model_type"]
    if kind == "deepseek_v3" and not config.get("rope_interleave", True):
        raise UnsupportedError(
            "torchtitan's DeepSeek-V3 pairs neighbouring rows, and the config has no rope_interleave."
        )
    result: list[Step] = [Drop(f"^{name}") for name in DERIVED]
    if release >= "torchtitan-0.3":
        result += [Rename("^lm_head", "^output"), *_attention(release, config, own)]
    result += _feed_forward(release, config, own)
    if kind in ("llama", "mistral"):  # Qwen3 has the same names, and is in transformers' order already
        result += [Reorder(name, Heads.of(config).size) for name in ("wq", "wk")]
    return result + renames((_LATENT_ATTENTION if kind == "deepseek_v3" else {}) | _NAMES)


def _attention(release: str, config: Config, own: Collection[str]) -> list[Step]:
    if config["model_type"] == "deepseek_v3":
        return []
    heads, parts = Heads.of(config), ("qkv_linear.wq", "qkv_linear.wk", "qkv_linear.wv")
    split = Split("qkv_linear.wqkv", parts, heads.group, heads.keys)
    is_fused = has_any(own, "wqkv") if own else release == "torchtitan-0.4"  # 0.3 saves only its optimizer so
    return [split if is_fused else OneWay(split), *renames({part: part.partition(".")[2] for part in parts})]


def _feed_forward(release: str, config: Config, own: Collection[str]) -> list[Step]:
    """Leads to `mlp`, with a `w1`, `w2` and `w3` for each expert."""
    moe = "feed_forward" if release == "torchtitan-0.4" else "moe"
    bias = {"torchtitan-0.3": "expert_bias_E", "torchtitan-0.4": "router.expert_bias_E"}.get(release, "expert_bias")
    bias = next((one for one in ("router.expert_bias_E", "expert_bias_E", "expert_bias") if has_any(own, one)), bias)
    result: list[Step] = []
    has_bias = has_any(own, bias) if own else release != "torchtitan-0.4"
    if has_bias and config["model_type"] != "deepseek_v3":
        result.append(Zero(f"{moe}.{bias}", f"{moe}.router.gate.weight"))
    result += renames({f"{moe}.router.gate": "mlp.gate", f"{moe}.shared_experts": "mlp.shared_experts"})
    result.append(Rename(f"{moe}.{bias}", "mlp.gate.e_score_correction_bias"))
    if release == "torchtitan-0.4":
        result += [Unstack(f"{moe}.routed_experts.{w}", f"mlp.experts.*.{w}") for w in ("w13", "w2")]
        result.append(Unstack("w13", ("w1", "w3")))
    for w, axes in _EXPERT_AXES.items() if release < "torchtitan-0.4" else ():
        stack = f"routed_experts.inner_experts.{w}_{axes}" if release == "torchtitan-0.3" else f"experts.{w}"
        result.append(Unstack(f"moe.{stack}", f"mlp.experts.*.{w}.weight"))
    return result + renames({f"feed_forward.{w}": f"mlp.{w}" for w in _EXPERT_AXES})
