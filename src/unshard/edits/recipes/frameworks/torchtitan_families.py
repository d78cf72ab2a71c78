"""What the newer families of torchtitan 0.4 have beyond a Llama's tensors."""

from collections.abc import Collection

from unshard.edits.configs import Config
from unshard.edits.recipes.architectures import QWEN3_5
from unshard.edits.recipes.frameworks.base import further_layers
from unshard.edits.recipes.layers import count, delta_net_rows
from unshard.edits.recipes.steps import (
    Drop,
    Join,
    OldName,
    Rename,
    Renumber,
    Reshape,
    Step,
    Transpose,
    Unstack,
    Within,
    Zero,
    renames,
)

_EXPERTS = "feed_forward.routed_experts"
_MUSE = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_MUSE_SPARK = {
    "attention.output_gate": "attention.gate_proj",
    "attention_residual": "post_attention_residual_gate",
    "ffn_residual": "post_feedforward_residual_gate",
    "feed_forward.pooler": "mlp.pre_expert_proj",
    "feed_forward.unpooler": "mlp.post_expert_proj",
    "feed_forward.pre_expert_norm": "mlp.pre_expert_norm",
    f"{_EXPERTS}.output_postprocess": "mlp.experts.post_expert_norm",
}


def layer(kind: str, config: Config) -> list[Step]:
    """Returns the steps that give a family's own tensors in a layer their names in transformers.

    `attention` is renamed to `self_attn` later.
    """
    if kind == "gpt_oss":
        return _gpt_oss(count(config, "num_local_experts"), count(config, "intermediate_size"))
    if kind in QWEN3_5:
        return _delta_net(config)
    if kind == "muse_glimmer":
        return renames(_MUSE | {"attention.o_gate": "attention.gate_proj"})
    if kind == "muse_spark":
        experts, inner = count(config, "num_local_experts"), count(config, "moe_intermediate_size")
        return [
            Reshape(f"{_EXPERTS}.w13", (experts, 2, inner, -1), (experts, 2 * inner, -1)),
            Rename(f"{_EXPERTS}.w13.weight", "mlp.experts.gate_up_proj"),
            Rename(f"{_EXPERTS}.w2.weight", "mlp.experts.down_proj"),
            *renames(_MUSE | _MUSE_SPARK),
        ]
    return []


def _gpt_oss(experts: int, inner: int) -> list[Step]:
    names = {"w13.weight": "gate_up_proj", "w13.bias": "gate_up_proj_bias"}
    names |= {"w2.weight": "down_proj", "w2.bias": "down_proj_bias"}
    return [
        Transpose(f"{_EXPERTS}.w13", (1, 2)),
        Reshape(f"{_EXPERTS}.w13.weight", (experts, inner, 2, -1), (experts, 2 * inner, -1)),
        Reshape(f"{_EXPERTS}.w13.bias", (experts, inner, 2), (experts, 2 * inner)),
        *(Transpose(f"{_EXPERTS}.{w}.weight") for w in ("w13", "w2")),
        *renames({f"{_EXPERTS}.{titan}": f"mlp.experts.{hf}" for titan, hf in names.items()}),
    ]


def _delta_net(config: Config) -> list[Step]:
    rows = list(delta_net_rows(config).values())[:3]
    kept = ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias", "norm", "out_proj")
    return [
        Join([f"attention.in_proj_{letter}" for letter in "qkv"], "linear_attn.in_proj_qkv", rows),
        Join([f"attention.conv_{letter}" for letter in "qkv"], "linear_attn.conv1d", rows),
        *renames({f"attention.{name}": f"linear_attn.{name}" for name in kept}),
        Rename("feed_forward.shared_experts.gate", "mlp.shared_expert_gate"),
    ]


def qwen_vision(config: Config) -> list[Step]:
    patch = count(config, "patch_size")
    kernel = (count(config, "in_channels", 3), count(config, "temporal_patch_size"), patch, patch)
    steps: list[Step] = [
        Reshape("patch_embed.weight", (count(config, "hidden_size"), -1), (-1, *kernel)),
        Join(("attn.wq", "attn.wk", "attn.wv"), "attn.qkv"),
        *renames({"patch_embed": "patch_embed.proj", "pos_embed": "pos_embed.weight", "layers": "blocks"}),
    ]
    return [Within("^vision_encoder", steps), Rename("^vision_encoder", "^model.visual")]


def deepseek_v4(config: Config, source_names: Collection[str]) -> list[Step]:
    """Returns the steps to the names of DeepSeek-V4's published folders. `save_pretrained` spells a few otherwise."""
    further = further_layers(config, source_names, "mtp_layers")
    heavy = {n: n for n, kind in enumerate(config.get("layer_types") or ()) if kind == "heavily_compressed_attention"}
    heavy |= {n: n for n, ratio in enumerate(config.get("compress_ratios") or ()) if ratio > 4}
    mixers = {"hc_attn_pre": "hc_attn", "hc_ffn_pre": "hc_ffn", "hc_head": "hc_head"}
    names = {f"{old}.hc_{leaf}": f"{new}_{leaf}" for old, new in mixers.items() for leaf in ("base", "fn", "scale")}
    # A layer that routes by a table of tokens has a bias too, which it never uses.
    hashed = config.get("num_hash_layers") or list(config.get("mlp_layer_types") or ()).count("hash_moe")
    routers = [f"^layers.{number}.feed_forward" for number in range(hashed)]
    return [
        *(Drop(f"{router}.expert_bias_E") for router in routers),
        *(Zero(f"{router}.expert_bias_E", f"{router}.router.gate.weight") for router in routers),
        Renumber("^layers.*.attention.compressor_128", "^layers.*.attention.compressor", heavy),
        Reshape("attn_sink", (-1, 1), (-1,)),
        *(Unstack(f"{_EXPERTS}.{w}", f"feed_forward.experts.*.{w}") for w in ("w13", "w2")),
        Unstack("w13", ("w1", "w3")),
        *renames({"router.gate": "gate", "expert_bias_E": "gate.bias", "router.tid2eid": "gate.tid2eid"}),
        *renames({"attention.attn_sink.weight": "attention.attn_sink", "attention_norm": "attn_norm", **names}),
        *renames({"attention": "attn", "feed_forward": "ffn", "^tok_embeddings": "^embed", "^lm_head": "^head"}),
        Renumber("^mtp_layers.*.mtp_norm", "^mtp_layers.*.norm", {number: number for number in further}),
        Rename("^mtp_layers", "^mtp"),
        *(OldName(f"^hc_head.hc_{leaf}", f"^hc_head_{leaf}") for leaf in ("base", "fn", "scale")),
        *(OldName(f"^model.{name}", f"^{name}") for name in ("layers", "norm", "hc_head")),
        OldName("^model.embed_tokens", "^embed"),
        OldName("attn.norm", "attn.kv_norm"),
    ]
