"""The config of a Llama in Meta's own layout, from its params.json. The tensors are laid out as torchtitan 0.2's."""

from unshard.edits.configs import META, ROTARY, Config
from unshard.edits.recipes.architectures import causal_config, llama3_scaling
from unshard.edits.recipes.frameworks.base import Framework, Side
from unshard.edits.recipes.frameworks.torchtitan import LIKE_META
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import listed

_KNOWN = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size", "norm_eps"),
    *("multiple_of", "ffn_dim_multiplier", "hidden_dim"),  # which the shapes show
    *("rope_theta", "use_scaled_rope", "rope_scaling_factor", "max_seq_len", "max_batch_size"),
}
# params.json has no context length. These are those of Llama 2, Llama 3 and Code Llama, by their theta.
_CONTEXTS = {1e4: 4096, 5e5: 8192, 1e6: 16384}
_LLAMA_3_2 = {(2048, 16), (3072, 28)}  # the width and depth of the two models that scale by 32


def _recorded(side: Side) -> Config | None:
    """Returns the Hugging Face config that params.json and the shapes stand for, or None without that file."""
    if META not in side.documents:
        return None
    params, shapes = side.documents[META], side.shapes
    if unknown := [key for key, value in params.items() if key not in _KNOWN and value not in (None, False, -1)]:
        raise UnsupportedError(f"params.json sets {listed(unknown)}, which a Hugging Face Llama cannot express.")
    if lacking := [name for name in ("tok_embeddings.weight", "layers.0.feed_forward.w1.weight") if name not in shapes]:
        raise MismatchError(f"The config needs the shapes of {listed(lacking)}, which the checkpoint lacks.")
    theta, is_scaled = float(params.get("rope_theta", 1e4)), params.get("use_scaled_rope")
    factor = params.get("rope_scaling_factor") or (32 if (params["dim"], params["n_layers"]) in _LLAMA_3_2 else 8)
    return causal_config(
        "llama",
        vocab_size=shapes["tok_embeddings.weight"][0],
        hidden_size=params["dim"],
        intermediate_size=shapes["layers.0.feed_forward.w1.weight"][0],
        num_hidden_layers=params["n_layers"],
        num_attention_heads=params["n_heads"],
        num_key_value_heads=params.get("n_kv_heads") or params["n_heads"],
        head_dim=params.get("head_dim") or params["dim"] // params["n_heads"],
        rms_norm_eps=params.get("norm_eps", 1e-5),
        rope_theta=theta,
        rope_scaling=llama3_scaling(factor) if is_scaled else None,
        max_position_embeddings=params.get("max_seq_len") or (131072 if is_scaled else _CONTEXTS.get(theta, 4096)),
        tie_word_embeddings=False,
    )


FRAMEWORK = Framework(
    name="meta",
    recognises=lambda side: LIKE_META.recognises(side) and META in side.documents,
    model_types=LIKE_META.model_types,
    steps=LIKE_META.steps,
    recorded=_recorded,
    guessed=(*ROTARY, "tie_word_embeddings"),
    document=META,
    same_as=LIKE_META.name,
)
