"""The recipe for torchtitan 0.4 against that release's own `to_hf`, on the tensors of its debug models."""

import traceback
from importlib import import_module
from inspect import signature

import pytest
import torch
import transformers

import unshard
from tests.latest.titan_jobs import import_torchtitan
from tests.support.compare import assert_same_tensors
from tests.support.pretrained import tensors_of
from tests.support.ranks import run_ranks

COMMON = {"hidden_size": 256, "vocab_size": 2048, "tie_word_embeddings": False}
MUSE = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, **COMMON}
QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, **MUSE}
VISION = {"hidden_size": 256, "intermediate_size": 512, "num_heads": 4, "out_hidden_size": 256}
VISION |= {"num_position_embeddings": 1024}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
# Each has torchtitan's package and flavor, and transformers' class with its settings.
MODELS = {
    "deepseek_v3": (
        *("deepseek_v3", "debugmodel", "DeepseekV3ForCausalLM"),
        COMMON
        | {"num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
        | {"intermediate_size": 1024, "moe_intermediate_size": 256, "n_shared_experts": 2, "n_routed_experts": 8}
        | {"first_k_dense_replace": 1},
    ),
    "gpt_oss": (
        *("gpt_oss", "debugmodel", "GptOssForCausalLM"),
        COMMON | {"num_hidden_layers": 4, "num_local_experts": 8, "intermediate_size": 256},
    ),
    "qwen3_5": (
        *("qwen3_5", "debugmodel", "Qwen3_5ForConditionalGeneration"),
        {
            "text_config": QWEN | {"num_hidden_layers": 8, "intermediate_size": 512},
            "vision_config": VISION | {"depth": 4},
        },
    ),
    "qwen3_5_moe": (
        *("qwen3_5", "debugmodel_moe", "Qwen3_5MoeForConditionalGeneration"),
        {"text_config": QWEN | EXPERTS | {"num_hidden_layers": 4}, "vision_config": VISION | {"depth": 2}},
    ),
    "deepseek_v4": (
        *("deepseek_v4", "debugmodel", "DeepseekV4ForCausalLM"),
        COMMON
        | {"num_hidden_layers": 4, "num_attention_heads": 16, "head_dim": 256, "q_lora_rank": 128, "o_lora_rank": 128}
        | {"o_groups": 2, "compress_ratios": [0, 0, 4, 128], "index_n_heads": 8, "index_head_dim": 64}
        | {"n_routed_experts": 4, "moe_intermediate_size": 256, "num_experts_per_tok": 3, "num_hash_layers": 2},
    ),
    "muse_glimmer": (
        *("muse_glimmer", "debugmodel", "MuseGlimmerForConditionalGeneration"),
        {"text_config": MUSE | {"num_hidden_layers": 8, "intermediate_size": 768}},
    ),
    "muse_spark": (
        *("muse_spark", "debugmodel", "MuseSparkForConditionalGeneration"),
        {
            "text_config": MUSE
            | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
            | {"num_hidden_layers": 8, "num_local_experts": 8, "moe_intermediate_size": 256, "moe_hidden_size": 128},
            "audio_config": {"out_hidden_size": 256},
        },
    ),
}
ENCODERS = ["*vision_*", "*audio_*"]  # Muse's, which have no recipe
SMALLER = {248320: 2048, 2880: 256}  # a vocabulary, and the size of gpt-oss's experts


def own_and_theirs(kind):
    from torchtitan.config.parallelism import ParallelismConfig

    package, flavor = MODELS[kind][:2]
    build = import_module(f"torchtitan.models.{package}.flavors").MODEL_FLAVORS[flavor][0]
    options = {"attn_backend": "flex", "moe_comm_backend": "standard", "num_mtp_layers": 1, "n_mtp_layers": 1}
    options = {key: value for key, value in options.items() if key in signature(build).parameters}
    config = build(seq_len=16, parallelism=ParallelismConfig(), **options)
    with torch.device("meta"):
        tensors = config.build().state_dict()
    own = {name: torch.randn([SMALLER.get(n, n) for n in t.shape]).to(t.dtype) for name, t in tensors.items()}
    for name in (name.replace("router.tid2eid", "expert_bias_E") for name in tensors if "tid2eid" in name):
        own[name].zero_()
    module = import_module(f"torchtitan.models.{package}.state_dict_adapter")
    adapter = next(
        one
        for one in vars(module).values()
        if isinstance(one, type) and one.__module__ == module.__name__ and hasattr(one, "to_hf")
    )
    return own, adapter(config, None).to_hf(own)


def save_all(root):
    import_torchtitan()
    failures = {}
    for kind in MODELS:
        try:
            for side, tensors in zip(("own", "theirs"), own_and_theirs(kind), strict=True):
                torch.save(tensors, root / f"{kind}-{side}.pt")
        except Exception:  # which fails only that model's test
            failures[kind] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return root, run_ranks(1, save_all, root)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_there_and_back(job, kind):
    assert kind not in job[1], job[1][kind]
    own, theirs = (job[0] / f"{kind}-{side}.pt" for side in ("own", "theirs"))
    name, settings = MODELS[kind][2:]
    getattr(transformers, name).config_class(**settings, architectures=[name]).save_pretrained("config")
    chosen = {"exclude": ENCODERS} if kind.startswith("muse") else {}
    if kind == "muse_spark":  # only its debug model has weights in this norm
        chosen["exclude"] = [*ENCODERS, "*.post_attention_norm.*", "*.post_attention_layernorm.*"]
    if kind == "deepseek_v4":  # its first layers have a bias that nothing uses
        chosen = {"exclude": ["layers.[01].ffn.gate.bias"]}
    unshard.convert(own, "out", config="config", **chosen)
    # Its adapter leaves Qwen3.5's experts stacked, and makes floats of DeepSeek-V4's table of tokens.
    unshard.convert(theirs, "theirs", config="config", recipe=None if kind == "qwen3_5_moe" else "none", **chosen)
    assert_same_tensors({name: tensor.float() for name, tensor in tensors_of("out").items()}, tensors_of("theirs"))
    want = {name: tensor.torch() for name, tensor in unshard.open(own, **chosen).model.items()}
    for options in ({"recipe": "torchtitan-0.4"}, {"like": own}):
        unshard.convert("out", "back.pt", overwrite=True, **options, **chosen)
        assert_same_tensors(torch.load("back.pt"), want)
