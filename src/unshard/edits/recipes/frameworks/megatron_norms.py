"""The names of Megatron's norms, which depend on the layer spec."""

# Transformer Engine fuses a norm into the layer after it. These are each norm's own name, and those that it has then.
FUSED_NORMS = {
    "input_layernorm.weight": (
        "self_attention.linear_qkv.layer_norm_weight",
        "self_attention.in_proj.layer_norm_weight",
    ),
    "pre_mlp_layernorm.weight": ("mlp.linear_fc1.layer_norm_weight",),
    "q_layernorm.weight": ("linear_q_up_proj.layer_norm_weight",),
    "kv_layernorm.weight": ("linear_kv_up_proj.layer_norm_weight",),
    "norm.weight": ("mixer.in_proj.layer_norm_weight",),
}


def other_spellings(name: str) -> list[str]:
    """Returns the names that a norm has under other layer specs."""
    for unfused, fused in FUSED_NORMS.items():
        for spelling in (*fused, unfused):
            if name.endswith(f".{spelling}") and not name.endswith(".mixer.norm.weight"):
                return [
                    name.removesuffix(spelling) + alternative
                    for alternative in (unfused, *fused)
                    if alternative != spelling
                ]
    return []
