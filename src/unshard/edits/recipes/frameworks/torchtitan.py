"""torchtitan's models. Release 0.2 has Meta's own names, and the steps for the others lead to those first."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from unshard.edits.configs import CONFIG, Config, differences, text_settings
from unshard.edits.recipes.architectures import DEEPSEEK, QWEN3_5, body_of
from unshard.edits.recipes.frameworks import torchtitan_families as families
from unshard.edits.recipes.frameworks.base import DERIVED, Framework, Side, further_layers, shared_copies
from unshard.edits.recipes.layers import Heads
from unshard.edits.recipes.steps import (
    Drop,
    OneWay,
    Rename,
    Renumber,
    Reorder,
    Split,
    Step,
    Unstack,
    Within,
    Zero,
    renames,
)
from unshard.edits.recipes.steps.weights import has_any
from unshard.errors import UnsupportedError

_TYPES = ("llama", "mistral", "qwen3", "qwen3_moe", *DEEPSEEK)
_LATEST_TYPES = (*_TYPES, "gpt_oss", *QWEN3_5, "deepseek_v4", "muse_glimmer", "muse_spark")


class Release(NamedTuple):
    """How one release of torchtitan names and fuses its tensors."""

    name: str
    marks: tuple[str, ...]  # words that no earlier release has in a name
    head: str = "output"
    qkv: str | None = None  # the module that has the three projections, where they share one
    fuses: bool = False  # queries with keys and values, and gate with up
    moe: str = "moe"
    experts: str = "experts.{w}"
    bias: str = "expert_bias"
    scales_llama: bool = True  # its rotary embedding, by default
    model_types: Collection[str] = _TYPES


_SECOND = Release("torchtitan-0.2", ("attention_norm",))
_THIRD = Release(
    "torchtitan-0.3",
    ("qkv_linear", "inner_experts", "lm_head"),
    head="lm_head",
    qkv="qkv_linear",
    experts="routed_experts.inner_experts.{w}_{axes}",
    bias="expert_bias_E",
)
_SPELLINGS = (
    _THIRD._replace(name="torchtitan-0.4", marks=("w13",), fuses=True, moe="feed_forward", model_types=_LATEST_TYPES),
    _THIRD,
    Release("torchtitan-0.1", ("freqs_cis",), scales_llama=False),
    _SECOND,
)

_NAMES = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "attention": "self_attn",
}
_MLP = {"w1.weight": "gate_proj.weight", "w3.weight": "up_proj.weight", "w2.weight": "down_proj.weight"}
_LATENT_ATTENTION = {
    "wq_a": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
    "mtp_norm": "shared_head.norm",
}
_EXPERT_AXES = {"w1": "EFD", "w2": "EDF", "w3": "EFD"}


def _steps(release: Release, config: Config, side: Side) -> list[Step]:
    kind, text, body, shapes = config["model_type"], text_settings(config), body_of(config), side.shapes
    if kind == "deepseek_v4":
        return families.deepseek_v4(config, shapes)
    if kind in DEEPSEEK and not config.get("rope_interleave", True):
        raise UnsupportedError(
            "torchtitan's DeepSeek-V3 pairs neighbouring rows, and the config has no rope_interleave."
        )
    further = further_layers(config, shapes, "mtp_layers") if kind in DEEPSEEK else {}
    embedding = "tok_embeddings.embedding" if kind.startswith("muse") else "tok_embeddings"
    layer = [
        *_attention(release, text, shapes),
        *families.layer(kind, text),
        *_feed_forward(release, kind, shapes),
        # Qwen3 has the same names as Llama, and is in transformers' order already.
        *(Reorder(name, Heads.of(text).size) for name in ("wq", "wk") if kind.startswith(("llama", "mistral", "muse"))),
        Within("mlp", renames(_MLP)),
        *renames(_LATENT_ATTENTION if kind in DEEPSEEK else {}),
        *renames({old: new for old, new in _NAMES.items() if not (kind.startswith("muse") and old == "ffn_norm")}),
    ]
    return [
        *(Drop(f"^{name}") for name in DERIVED),
        Renumber("^mtp_layers.*", "^layers.*", further),
        Within("^layers", layer),
        *renames({f"^{embedding}": f"^{body}.embed_tokens", "^layers": f"^{body}.layers", "^norm": f"^{body}.norm"}),
        Rename(f"^{release.head}", "^lm_head"),
        *(families.qwen_vision(config["vision_config"]) if kind in QWEN3_5 and "vision_config" in config else []),
        *shared_copies(further, shapes, "mtp_layers"),
    ]


def _attention(release: Release, config: Config, source_names: Collection[str]) -> list[Step]:
    """Returns the steps that lead from a release's attention to a `wq`, a `wk` and a `wv`."""
    if config["model_type"] in DEEPSEEK:
        return [Rename("inner_attention.wkv_b", "wkv_b")] if release.fuses else []
    if not release.qkv or config["model_type"] in QWEN3_5:
        return []
    heads, projections = Heads.of(config), {f"{release.qkv}.{name}": name for name in ("wq", "wk", "wv")}
    split = Split(f"{release.qkv}.wqkv", list(projections), heads.group, heads.keys)
    is_fused = has_any(source_names, "wqkv") if source_names else release.fuses  # 0.3 saves only its optimizer so
    return [split if is_fused else OneWay(split), *renames(projections)]


def _feed_forward(release: Release, kind: str, source_names: Collection[str]) -> list[Step]:
    """Returns the steps that lead from a release's MLP to `mlp`, with a `w1`, `w2` and `w3` for each expert."""
    moe, bias = release.moe, f"{release.moe}.{release.bias}"
    result: list[Step] = [Rename(f"{moe}.router.gate", "mlp.router" if kind == "gpt_oss" else "mlp.gate")]
    if kind in (*DEEPSEEK, "muse_spark"):
        result.append(Rename(bias, "mlp.gate.e_score_correction_bias"))
    elif has_any(source_names, bias) if source_names else not release.fuses:
        result.insert(0, Zero(bias, f"{moe}.router.gate.weight"))
    dense = renames({f"feed_forward.{w}": f"mlp.{w}" for w in _EXPERT_AXES})
    if kind == "gpt_oss":
        return result
    if kind == "muse_spark":  # whose experts stay stacked
        return [*result, Unstack("feed_forward.w13", ("feed_forward.w1", "feed_forward.w3")), *dense]
    result.append(Rename(f"{moe}.shared_experts", "mlp.shared_expert" if kind in QWEN3_5 else "mlp.shared_experts"))
    if release.fuses:
        result += [Unstack(f"{moe}.routed_experts.{w}", f"mlp.experts.*.{w}") for w in ("w13", "w2")]
        result.append(Unstack("w13", ("w1", "w3")))
    for w, axes in () if release.fuses else _EXPERT_AXES.items():
        result.append(Unstack(f"{moe}.{release.experts.format(w=w, axes=axes)}", f"mlp.experts.*.{w}.weight"))
    return result + dense


def _recognises(release: Release, side: Side) -> bool:
    """Says whether a side's names are torchtitan's, and of this release."""
    names = side.shapes
    has_layers = has_any(names, "layers.*.attention_norm") and has_any(names, "attention.wo", "attention.wo_a")
    return has_layers and release is next(candidate for candidate in _SPELLINGS if has_any(names, *candidate.marks))


def _assumption(release: Release, config: Config, side: Side) -> str | None:
    """Returns the notice that nothing checks the config, unless the checkpoint has its own."""
    if CONFIG in side.documents:
        return None
    text = "torchtitan records no settings, so nothing checks the config's heads, rotary embedding and epsilon."
    is_scaled = differences({"rope_scaling": "none"}, {"rope_theta": 0, **config})
    if config["model_type"] == "llama" and release.scales_llama and not is_scaled:
        text += " From 0.2 on, its Llama scales the rotary embedding by default, and this config does not."
    return text


def _framework(release: Release) -> Framework:
    return Framework(
        name=release.name,
        recognises=partial(_recognises, release),
        model_types=release.model_types,
        steps=partial(_steps, release),
        assumption=partial(_assumption, release),
        same_as=None if release.qkv else _SECOND.name,
    )


RELEASES = [_framework(release) for release in sorted(_SPELLINGS)]
LIKE_META = _framework(_SECOND)
