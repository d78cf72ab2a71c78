"""Megatron-Core's GPT and hybrid models, under the names of their checkpoints, with layers and experts numbered."""

from collections.abc import Collection

from unshard.edits.configs import MEGATRON, Config, text_settings
from unshard.edits.recipes.architectures import DEEPSEEK, QWEN3_5, block_pattern, body_of, embedding_of
from unshard.edits.recipes.frameworks.base import Framework, Side, further_layers, shared_copies
from unshard.edits.recipes.frameworks.megatron_configs import recorded, require_expressible
from unshard.edits.recipes.frameworks.megatron_norms import FUSED_NORMS, other_spellings
from unshard.edits.recipes.frameworks.megatron_settings import EMBEDDING, HEAD
from unshard.edits.recipes.layers import Heads, count, delta_net_rows
from unshard.edits.recipes.steps import (
    AddOne,
    Drop,
    Interleave,
    Join,
    Rename,
    Renumber,
    Reorder,
    Split,
    Stack,
    Step,
    Transpose,
    Trim,
    Within,
    renames,
)
from unshard.edits.recipes.steps.weights import has_any
from unshard.errors import UnsupportedError

_INNER_LAYERS = ("transformer_layer", "mtp_model_layer")  # of a head for multi-token prediction: saved, and in memory
_LAYER = {
    "linear_proj": "o_proj",
    "self_attention": "self_attn",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc2": "down_proj",
    "experts.local_experts": "experts",
    "mlp.router": "mlp.gate",
    "expert_bias": "e_score_correction_bias",
}
_LATENT_ATTENTION = {
    "linear_q_proj": "q_proj",
    "linear_q_down_proj": "q_a_proj",
    "q_layernorm": "q_a_layernorm",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "kv_layernorm": "kv_a_layernorm",
    "linear_kv_up_proj": "kv_b_proj",
}
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "mlp": "block_sparse_moe"}
_GEMMA = {
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "self_attn.o_proj.post_layernorm": "post_attention_layernorm",
    "mlp.down_proj.post_layernorm": "post_feedforward_layernorm",
}
_QWEN_HEAD = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "final_layernorm": "norm",
}


def _steps(config: Config, side: Side) -> list[Step]:
    kind, text, shapes, body = config["model_type"], text_settings(config), side.shapes, body_of(config)
    require_expressible(settings := side.documents.get(MEGATRON, {}), kind)
    is_hybrid = kind == "nemotron_h" or (kind in QWEN3_5 and (not shapes or _has_half_layers(shapes)))
    inner = next((name for name in _INNER_LAYERS if has_any(shapes, name)), _INNER_LAYERS[is_hybrid])
    final_norms = ("^decoder.final_layernorm", "^decoder.final_norm")
    final_norm = next((name for name in final_norms if has_any(shapes, name)), final_norms[is_hybrid])
    # A config that is older than some added tokens must not cut them off.
    rows = max(text.get("vocab_size") or 0, settings.get("tokens") or 0)
    result: list[Step] = [Drop("_extra_state"), Trim((EMBEDDING, HEAD), rows)]
    result += [Rename(name, name, fused) for name, fused in FUSED_NORMS.items() if name != "norm.weight"]
    further = further_layers(config, shapes, "mtp.layers") if kind in (*DEEPSEEK, "glm4_moe") else {}
    if kind == "nemotron_h":
        result += _nemotron(config, shapes, inner)
    else:
        result += _whole_layers(count(text, "num_hidden_layers"), inner) if is_hybrid else []
        result += _qwen_head(inner) if kind in ("qwen3_next", *QWEN3_5) else _deepseek_heads(further, inner)
        layer = _attention(kind, text, settings) + _feed_forward(kind)
        result += [Within("^decoder.layers", layer), Within("^mtp.layers", layer)]
    names = {f"^{EMBEDDING}": f"^{embedding_of(config)}", "^output_layer": "^lm_head"}
    names |= {"^decoder.layers": f"^{body}.layers", final_norm: f"^{body}.{'norm_f' if body == 'backbone' else 'norm'}"}
    return result + renames(names) + shared_copies(further, shapes, "mtp.layers")


def _attention(kind: str, config: Config, settings: Config) -> list[Step]:
    if kind in DEEPSEEK:
        if not config.get("rope_interleave", True):
            raise UnsupportedError("Megatron's latent attention pairs neighbouring rows, and the config does not.")
        return renames(_LATENT_ATTENTION)
    heads, norms = Heads.of(config), renames({"q_layernorm": "q_norm", "k_layernorm": "k_norm"})
    if kind in ("qwen3_next", *QWEN3_5):
        queries, key, value = heads.group
        return [
            Split("linear_qkv", ("queries", "gates", "k_proj", "v_proj"), (queries, queries, key, value), heads.keys),
            Join(("queries", "gates"), "q_proj", groups=heads.queries),
            *norms,
            *_delta_net(config, is_grouped=kind == "qwen3_next"),
        ]
    rotated = ("q_proj", "k_proj", "q_layernorm", "k_layernorm") if settings.get("rotary_interleaved") else ()
    return [
        Split("linear_qkv", ("q_proj", "k_proj", "v_proj"), heads.group, heads.keys),
        *(Reorder(name, heads.size) for name in rotated),
        *norms,
        Rename("core_attention.softmax_offset", "sinks"),
    ]


def _delta_net(config: Config, *, is_grouped: bool) -> list[Step]:
    """Returns the steps for a gated delta net.

    Qwen3-Next groups its projections' rows by key head; Qwen3.5 does not.
    """
    kept = ("in_proj", "conv1d", "A_log", "dt_bias", "out_proj")
    steps: list[Step] = [AddOne("out_norm"), Rename("self_attention.out_norm", "linear_attn.norm")]
    steps += renames({f"self_attention.{name}": f"linear_attn.{name}" for name in kept})
    projections, rows = [f"in_proj_{letter}" for letter in "qkvzba"], list(delta_net_rows(config).values())
    steps.append(Split("in_proj", projections, rows))
    if not is_grouped:
        return [*steps, Join(projections[:3], "in_proj_qkv", rows[:3])]
    groups = count(config, "linear_num_key_heads")
    shares = [length // groups for length in rows]
    return [
        *steps,
        Join(projections[:4], "in_proj_qkvz", shares[:4], groups),
        Join(projections[4:], "in_proj_ba", (), groups),
    ]


def _feed_forward(kind: str) -> list[Step]:
    if kind == "gpt_oss":
        names = {"linear_fc1.weight": "gate_up_proj", "linear_fc1.bias": "gate_up_proj_bias"}
        names |= {"linear_fc2.weight": "down_proj", "linear_fc2.bias": "down_proj_bias"}
        return [
            Interleave("linear_fc1"),
            *(Transpose(name) for name in ("linear_fc1", "linear_fc2")),
            *(Stack(f"experts.local_experts.*.{megatron}", f"experts.{hf}") for megatron, hf in names.items()),
            *renames(
                {megatron: _LAYER[megatron] for megatron in ("linear_proj", "self_attention", "pre_mlp_layernorm")}
            ),
        ]
    result = [Split("linear_fc1", ("gate_proj", "up_proj")), *renames(_LAYER)]
    if kind in ("qwen3_next", *QWEN3_5):
        result += renames(
            {"shared_experts.gate_weight": "shared_expert_gate.weight", "shared_experts": "shared_expert"}
        )
    return result + renames({"mixtral": _MIXTRAL, "gemma3_text": _GEMMA}.get(kind, {}))


def _deepseek_heads(numbers: dict[int, int], inner: str) -> list[Step]:
    """Returns the steps that turn each head for multi-token prediction into a further layer."""
    names = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "final_layernorm": "shared_head.norm"}
    return [
        Renumber(f"^mtp.layers.*.{inner}", "^decoder.layers.*", numbers),
        *(Renumber(f"^mtp.layers.*.{megatron}", f"^decoder.layers.*.{hf}", numbers) for megatron, hf in names.items()),
    ]


def _qwen_head(inner: str) -> list[Step]:
    """Returns the steps for Qwen's one head for multi-token prediction."""
    names = {f"^mtp.layers.0.{megatron}": f"^mtp.{hf}" for megatron, hf in _QWEN_HEAD.items()}
    return renames(names | {f"^mtp.layers.0.{inner}": "^mtp.layers.0"})


def _has_half_layers(names: Collection[str]) -> bool:
    """Says whether attention and MLP are numbered as separate layers, as in a hybrid model."""
    return has_any(names, "^decoder.layers.1.mlp") and not has_any(names, "^decoder.layers.1.self_attention")


def _whole_layers(layers: int, inner: str) -> list[Step]:
    """Returns the steps that make one layer of each attention and its MLP, which a hybrid model counts as two."""
    halves = {"self_attention": 0, "input_layernorm": 0, "mlp": 1, "pre_mlp_layernorm": 1}
    result: list[Step] = []
    for module, half in halves.items():
        words = f"^decoder.layers.*.{module}"
        result.append(Renumber(words, words, {2 * number + half: number for number in range(layers)}))
        result.append(Rename(f"{inner}.layers.{half}.{module}", f"{inner}.{module}"))
    return result


def _nemotron(config: Config, source_names: Collection[str], inner: str) -> list[Step]:
    """Returns the steps for Nemotron-H, in which each layer has one `norm` and one `mixer`, whatever its kind.

    The layers of all heads for multi-token prediction go into one list.
    """
    heads, pattern = Heads.of(config), block_pattern(config, "mtp_")
    further, size = (
        range(len(further_layers({**config, "num_hidden_layers": 0}, source_names, "mtp.layers"))),
        len(pattern),
    )
    ends = {"enorm": 0, "hnorm": 0, "eh_proj": 0, "final_layernorm": size - 1}
    in_memory = {
        f"conv1d_{leaf}": f"conv1d.{leaf}" for leaf in ("weight", "bias") if has_any(source_names, f"conv1d_{leaf}")
    }
    layer = [
        Split("linear_qkv", ("q_proj", "k_proj", "v_proj"), heads.group, heads.keys),
        *renames({"linear_fc1": "up_proj", **in_memory}),
        *renames({old: _LAYER[old] for old in ("linear_proj", "linear_fc2", "experts.local_experts", "expert_bias")}),
        Rename("router", "gate"),
    ]
    result: list[Step] = [Within("^decoder.layers", layer), Within("^mtp.layers", layer)]
    for head in further:
        places = {number: head * size + number for number in range(size)}
        result.append(Renumber(f"^mtp.layers.{head}.{inner}.layers.*", "^flat.layers.*", places))
    for name, place in ends.items():
        result.append(
            Renumber(f"^mtp.layers.*.{name}", f"^flat.layers.*.{name}", {n: n * size + place for n in further})
        )
    mamba_norm = "norm.weight" if has_any(source_names, "^decoder.layers.*.norm") else FUSED_NORMS["norm.weight"][0]
    kinds = {"*": ("self_attention", "input_layernorm.weight"), "M": ("mixer", mamba_norm)}
    kinds |= dict.fromkeys("E-", ("mlp", "pre_mlp_layernorm.weight"))
    for stack, letters in (("^decoder.layers.*", block_pattern(config)), ("^flat.layers.*", pattern * len(further))):
        for letter, (module, norm) in kinds.items():
            layers = {number: number for number, kind in enumerate(letters) if kind == letter}
            result.append(Renumber(f"{stack}.{norm}", f"{stack}.norm.weight", layers))
            result.append(Renumber(f"{stack}.{module}", f"{stack}.mixer", layers))
    return result + renames({"^flat": "^mtp"} if further else {})


def _respell(source: Collection[str], target: Collection[str]) -> dict[str, str]:
    """Maps the source's names that the target lacks to the target's spellings of the same tensors."""
    saved, in_memory = (f".{name}." for name in _INNER_LAYERS)
    result: dict[str, str] = {}
    for name in source:
        if name not in target:
            spellings = [name, *other_spellings(name)]
            spellings += [
                spelling.replace(*pair) for spelling in spellings for pair in ((saved, in_memory), (in_memory, saved))
            ]
            result |= [(name, candidate) for candidate in spellings if candidate in target]
    return result


def _assumption(config: Config, side: Side) -> str | None:
    """Returns the notice that the config is trusted, unless the checkpoint has Megatron's settings."""
    if MEGATRON in side.documents:
        return None
    return "The checkpoint has none of Megatron's settings, so the config is trusted, and rotary_interleaved is off."


FRAMEWORK = Framework(
    name="megatron",
    recognises=lambda side: has_any(
        side.shapes, "decoder.layers.*.self_attention.linear_proj", "decoder.layers.*.mixer.in_proj"
    ),
    model_types=(
        *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", *QWEN3_5, *DEEPSEEK),
        *("glm4_moe", "gpt_oss", "gemma3_text", "nemotron_h"),
    ),
    steps=_steps,
    recorded=recorded,
    document=MEGATRON,
    assumption=_assumption,
    has_head=lambda is_tied, side: HEAD in side.shapes if side.shapes else not is_tied,
    respell=_respell,
)
