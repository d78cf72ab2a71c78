"""The names and shapes of each kind of layer's tensors, by a Hugging Face config. Names are relative to the layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unshard.catalog import Shape
from unshard.edits.configs import Config
from unshard.errors import MismatchError

Shapes = dict[str, Shape]
_HEAD_SIZES = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), 256),
    **dict.fromkeys(("qwen3", "nemotron_h"), 128),
    "gpt_oss": 64,
}


def count(config: Config, key: str, default: Any = None) -> int:
    """Returns a size from the config. It may be zero only where that is the default."""
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 0 or (not value and default != 0):
        raise MismatchError(f"The config has {value!r:.40} for {key}, where a positive whole number belongs.")
    return value


class Heads(NamedTuple):
    """The attention heads of a model, from which a recipe gets the row counts for `Split`, `Join` and `Reorder`.

        heads = Heads.of(config)
        Split("qkv", ("q_proj", "k_proj", "v_proj"), heads.rows)

    Attributes:
        queries: The number of query heads.
        keys: The number of key heads, which is also that of value heads.
        size: The number of rows in one head.
    """

    queries: int
    keys: int  # and as many values
    size: int

    @staticmethod
    def of(config: Config) -> "Heads":
        """Reads the heads from a Hugging Face config.

        Args:
            config: The config as a dict, with `num_attention_heads`. Without `num_key_value_heads` there are as many
                keys as queries. Without `head_dim` the size is the model type's default, or else `hidden_size` divided
                among the queries. For a multimodal model, pass its `text_config`.

        Raises:
            MismatchError: A size is absent, or is not a positive whole number.
        """
        queries = count(config, "num_attention_heads")
        default = _HEAD_SIZES.get(str(config.get("model_type"))) or count(config, "hidden_size") // queries
        return Heads(queries, count(config, "num_key_value_heads", queries), count(config, "head_dim", default))

    @property
    def rows(self) -> tuple[int, int, int]:
        """The rows of all queries, of all keys and of all values: the `rows` of a QKV that has them in that order."""
        return self.queries * self.size, self.keys * self.size, self.keys * self.size

    @property
    def group(self) -> tuple[int, int, int]:
        """The rows of queries, key and value for each key head: the `rows` of a QKV with `groups=heads.keys`."""
        return self.queries // self.keys * self.size, self.size, self.size


def delta_net_rows(config: Config) -> dict[str, int]:
    """Returns the rows of each section of a gated delta net's input projection. Its convolution has the first three."""
    keys = count(config, "linear_num_key_heads") * count(config, "linear_key_head_dim")
    heads = count(config, "linear_num_value_heads")
    values = heads * count(config, "linear_value_head_dim")
    return {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}


def mamba_rows(config: Config) -> dict[str, int]:
    """Returns the rows of each section of a Mamba layer's input projection. Its convolution has the middle three."""
    heads, state = count(config, "mamba_num_heads"), count(config, "n_groups") * count(config, "ssm_state_size")
    inner = heads * count(config, "mamba_head_dim")
    return {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}


def under(module: str, shapes: Shapes) -> Shapes:
    """Returns the shapes with a module's name in front of each name."""
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def linear(name: str, rows: int, columns: int, bias: object = False) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def attention(config: Config) -> Shapes:
    (queries, keys, size), width, kind = Heads.of(config), config["hidden_size"], config["model_type"]
    bias = config.get("attention_bias", kind == "gpt_oss") and kind not in ("qwen2", "mistral", "mixtral", "phi3")
    shapes = linear("o_proj", width, queries * size, bias and kind != "glm4_moe")
    if kind == "phi3":
        return shapes | linear("qkv_proj", (queries + 2 * keys) * size, width)
    gates = queries if kind.startswith(("qwen3_next", "qwen3_5")) else 0
    for name, heads in (("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)):
        shapes |= linear(name, heads * size, width, bias or kind == "qwen2")
    if kind in ("olmo2", "olmo3"):
        shapes |= {"q_norm.weight": (queries * size,), "k_norm.weight": (keys * size,)}
    if kind.startswith(("qwen3", "gemma3")) or (kind == "glm4_moe" and config.get("use_qk_norm")):
        shapes |= dict.fromkeys(("q_norm.weight", "k_norm.weight"), (size,))
    return shapes | ({"sinks": (queries,)} if kind == "gpt_oss" else {})


def latent_attention(config: Config) -> Shapes:
    width, heads, rank = config["hidden_size"], count(config, "num_attention_heads"), count(config, "kv_lora_rank")
    plain, rotary, value = (count(config, f"{kind}_head_dim") for kind in ("qk_nope", "qk_rope", "v"))
    bias = config.get("attention_bias")
    shapes = linear("kv_a_proj_with_mqa", rank + rotary, width, bias) | {"kv_a_layernorm.weight": (rank,)}
    shapes |= linear("kv_b_proj", heads * (plain + value), rank) | linear("o_proj", width, heads * value, bias)
    if not (query_rank := count(config, "q_lora_rank", 0)):
        return shapes | linear("q_proj", heads * (plain + rotary), width)
    shapes |= linear("q_a_proj", query_rank, width, bias) | {"q_a_layernorm.weight": (query_rank,)}
    return shapes | linear("q_b_proj", heads * (plain + rotary), query_rank)


def delta_net(config: Config) -> Shapes:
    width, (query, key, value, z, beta, alpha) = config["hidden_size"], delta_net_rows(config).values()
    rows = {"qkv": query + key + value, "z": z, "b": beta, "a": alpha}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": rows["qkv"] + z, "ba": beta + alpha}
    shapes: Shapes = {f"in_proj_{section}.weight": (length, width) for section, length in rows.items()}
    shapes["conv1d.weight"] = (query + key + value, 1, count(config, "linear_conv_kernel_dim"))
    shapes |= {"A_log": (beta,), "dt_bias": (beta,), "norm.weight": (value // beta,)}
    return shapes | linear("out_proj", width, value)


def mamba(config: Config) -> Shapes:
    width, rows, bias = config["hidden_size"], mamba_rows(config), config.get("use_bias")
    channels = rows["x"] + rows["B"] + rows["C"]
    shapes = linear("in_proj", sum(rows.values()), width, bias) | linear("out_proj", width, rows["x"], bias)
    shapes |= {"conv1d.weight": (channels, 1, count(config, "conv_kernel", 4)), "norm.weight": (rows["x"],)}
    shapes |= {"conv1d.bias": (channels,)} if config.get("use_conv_bias", True) else {}
    return shapes | dict.fromkeys(("A_log", "D", "dt_bias"), (rows["dt"],))


def mlp(width: int, inner: int, bias: object = False, ups: tuple[str, ...] = ("gate_proj", "up_proj")) -> Shapes:
    shapes = {name: shape for up in ups for name, shape in linear(up, inner, width, bias).items()}
    return shapes | linear("w2" if "w1" in ups else "down_proj", width, inner, bias)


def numbered(module: str, total: int, shapes_of: Callable[[int], Shapes]) -> Shapes:
    """Returns the tensors of a list of modules."""
    return {f"{module}.{number}.{name}": shape for number in range(total) for name, shape in shapes_of(number).items()}


def experts(width: int, total: int, expert: Shapes) -> Shapes:
    """Returns the shapes of a router and of `total` numbered experts that each have the shapes `expert`."""
    return linear("gate", total, width) | numbered("experts", total, lambda _: expert)


def stacked_experts(config: Config) -> Shapes:
    """Returns the shapes of gpt-oss's router and stacked experts, whose matrices are transposed."""
    width, total, inner = config["hidden_size"], count(config, "num_local_experts"), count(config, "intermediate_size")
    shapes: Shapes = {"gate_up_proj": (total, width, 2 * inner), "down_proj": (total, inner, width)}
    shapes |= {"gate_up_proj_bias": (total, 2 * inner), "down_proj_bias": (total, width)}
    return linear("router", total, width, bias=True) | under("experts", shapes)


def qwen_vision(config: Config) -> Shapes:
    width, inner, patch = (count(config, key) for key in ("hidden_size", "intermediate_size", "patch_size"))
    merged = width * count(config, "spatial_merge_size") ** 2
    block = linear("attn.qkv", 3 * width, width, True) | linear("attn.proj", width, width, True)
    block |= linear("mlp.linear_fc1", inner, width, True) | linear("mlp.linear_fc2", width, inner, True)
    block |= dict.fromkeys(("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"), (width,))
    shapes = numbered("blocks", count(config, "depth"), lambda _: block)
    shapes |= linear("merger.linear_fc1", merged, merged, True)
    shapes |= linear("merger.linear_fc2", count(config, "out_hidden_size"), merged, True)
    shapes |= dict.fromkeys(("merger.norm.weight", "merger.norm.bias", "patch_embed.proj.bias"), (width,))
    kernel = (count(config, "in_channels", 3), count(config, "temporal_patch_size"), patch, patch)
    shapes["patch_embed.proj.weight"] = (width, *kernel)
    return shapes | linear("pos_embed", count(config, "num_position_embeddings"), width)
