"""The layouts that transformers models have in memory and in a `state_dict()`, after loading has fused and renamed.

These tables need no torch. For any other model type, `installed` asks transformers itself.
"""

from collections.abc import Collection
from typing import NamedTuple

from unshard.edits.configs import Config
from unshard.edits.recipes.steps import OldName, Rename, Split, Step, Unstack, renames
from unshard.edits.recipes.steps.weights import has_any


class Table(NamedTuple):
    """The steps from one model type's layout in memory to its folder's, and what it keeps in float32."""

    steps: list[Step]
    marks: tuple[str, ...] = ()  # words that only the names in memory have
    class_ending: str | tuple[str, ...] = ""  # where the steps hold for only some of the type's classes
    float32: tuple[str, ...] = ()  # globs for what the model keeps in float32, whatever its dtype
    overflows: tuple[str, ...] = ()  # globs for what it also keeps in float32 when its dtype is float16

    def recognises(self, names: Collection[str]) -> bool:
        return has_any(names, *self.marks)

    def kept_in_float32(self, dtype: str) -> tuple[str, ...]:
        """Returns globs for the tensors that the model does not cast to `dtype`."""
        return self.float32 + (self.overflows if dtype == "float16" else ())


def _experts(gate: str, up: str, down: str) -> list[Step]:
    """Returns the steps from stacked, fused experts to one module for each, whose matrices get these names."""
    return [
        Unstack("experts.gate_up_proj", "experts.*.gate_up_proj.weight"),
        Split("experts.*.gate_up_proj", (f"experts.*.{gate}", f"experts.*.{up}")),
        Unstack("experts.down_proj", f"experts.*.{down}.weight"),
    ]


_FUSED = ("experts.gate_up_proj", "experts.down_proj")
_EXPERTS = Table(_experts("gate_proj", "up_proj", "down_proj"), _FUSED)
_PRECISE_ROUTER = _EXPERTS._replace(float32=("*.e_score_correction_bias", "*.gate.weight"))
_MIXTRAL = [*_experts("w1", "w3", "w2"), Rename("mlp", "block_sparse_moe")]
_NEMOTRON: list[Step] = [Unstack(f"experts.{name}", f"experts.*.{name}.weight") for name in ("up_proj", "down_proj")]
_NEMOTRON += [Rename("^model", "^backbone"), OldName("^backbone.embedding", "^backbone.embeddings")]
_GRANITE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
_LLAVA = Table(
    [
        *renames({"^lm_head": "^language_model.lm_head", "^model.language_model": "^language_model.model"}),
        *renames({"^model.vision_tower": "^vision_tower", "^model.multi_modal_projector": "^multi_modal_projector"}),
        OldName("^vision_tower.vision_model", "^vision_tower"),
    ],
    ("model.language_model", "model.vision_tower", "model.multi_modal_projector", "^lm_head"),
    "ForConditionalGeneration",
)
_QWEN_VL = Table(
    renames({"^model.visual": "^visual", "^model.language_model": "^model"}),
    ("model.language_model", "model.visual"),
    "ForConditionalGeneration",
)
_VIT = {
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
    "attention.o_proj": "attention.output.dense",
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "layers": "encoder.layer",
}
_TABLES = {
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "olmoe"), _EXPERTS),
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe"), _PRECISE_ROUTER),
    "nemotron_h": Table(_NEMOTRON, ("^model",), "ForCausalLM", _PRECISE_ROUTER.float32),
    "mixtral": Table(_MIXTRAL, ("mlp",)),
    "phimoe": Table([Rename("mlp.router", "mlp.gate"), *_MIXTRAL], ("mlp",)),
    "granitemoe": Table(renames(_GRANITE), tuple(_GRANITE)),
    **dict.fromkeys(("llava", "gemma3", "mistral3", "paligemma"), _LLAVA),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN_VL),
    "gpt_oss": Table([], overflows=("*norm*",)),
    "gpt_neox": Table([Rename("^lm_head", "^embed_out")], ("lm_head",)),
    "vit": Table(renames(_VIT), ("q_proj", "k_proj", "v_proj", "o_proj", "mlp"), ("ViTModel", "ImageClassification")),
}
# These are saved as they are in memory. Knowing that spares the common models an import of transformers.
_UNCHANGED = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "olmo2", "granite"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_vl_vision", "qwen2_5_vl_vision"),
    *("olmo3", "qwen3_5", "qwen3_5_text", "qwen3_5_vision", "qwen3_5_moe_vision"),
    *("clip_vision_model", "siglip_vision_model", "pixtral"),
)


def table_for(config: Config) -> Table | None:
    """Returns the table for a config's model type, or None if none covers its classes and its inner models."""
    kind = config.get("model_type")
    inner = {value.get("model_type") for value in config.values() if isinstance(value, dict)} - {None, kind}
    inner -= {f"{kind}_text"}
    table = Table([]) if kind in _UNCHANGED else _TABLES.get(str(kind))
    if table is None or not inner.issubset(_UNCHANGED):
        return None
    return table if all(name.endswith(table.class_ending) for name in config.get("architectures") or ()) else None
