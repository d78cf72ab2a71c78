"""Megatron-Core's GPT model starts from a Hugging Face folder under parallelism, and exports to one.

The independent answer is an unsplit Megatron model, which Megatron's own loader fills from the checkpoint.
"""

import os
import shutil
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
import yaml

import unshard
from tests.files.helpers import converted, refused, succeeds
from tests.frameworks.megatron_jobs import restored, save, without_cuda
from tests.support.compare import assert_same_tensors
from tests.support.pretrained import TOKENS, config_of, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2}
# Each has its class, that one's settings, Megatron's, and the sizes of tensor, pipeline and expert parallelism.
MODELS = {
    "llama": ("LlamaForCausalLM", {}, {}, (2, 2, 1)),
    "interleaved": ("LlamaForCausalLM", {}, {"rotary_interleaved": True}, (2, 1, 1)),
    "qwen2": ("Qwen2ForCausalLM", {}, {"add_qkv_bias": True}, (2, 2, 1)),
    "qwen3": ("Qwen3ForCausalLM", {"tie_word_embeddings": True}, {"qk_layernorm": True}, (2, 2, 1)),
    "mixtral": ("MixtralForCausalLM", {}, EXPERTS, (1, 2, 2)),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {"mlp_only_layers": [0]},
        EXPERTS | {"qk_layernorm": True, "moe_ffn_hidden_size": 12, "moe_layer_freq": [0, 1]},
        (1, 1, 4),
    ),
}


def settings_of(kind):
    common = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 8}
    common |= {"ffn_hidden_size": 40, "normalization": "RMSNorm", "layernorm_epsilon": 1e-3, "add_bias_linear": False}
    return common | {"moe_router_pre_softmax": kind == "qwen3_moe"} | MODELS[kind][2]


def args_of(kind, config):
    """What Megatron-LM's training script would record."""
    own = {"swiglu": True, "group_query_attention": True, "position_embedding_type": "rope"}
    own |= {"rotary_base": config.rope_parameters["rope_theta"], "vocab_size": 50, "padded_vocab_size": 64}
    own |= {"make_vocab_size_divisible_by": 32, "untie_embeddings_and_output_weights": not config.tie_word_embeddings}
    return Namespace(**settings_of(kind), **own)


def build(kind, config, tp=1, pp=1, ep=1):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    own = TransformerConfig(
        **settings_of(kind),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
    )
    return GPTModel(
        own,
        get_gpt_decoder_block_spec(own, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=64,
        max_sequence_length=32,
        position_embedding_type="rope",
        rotary_base=config.rope_parameters["rope_theta"],
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def start_and_save(root):
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # which is otherwise undefined without Transformer Engine
    logits, future = {}, torch.ones(16, 16, dtype=torch.bool).triu(1)[None, None]
    configs = {kind: served(root / kind / "base").config for kind in MODELS}
    with without_cuda(), torch.no_grad():
        for kind, (*_, sizes) in MODELS.items():
            os.chdir(root / kind)
            config = configs[kind]
            model = build(kind, config, *sizes)
            unshard.load("base", model)
            save({"model": model.sharded_state_dict(), "args": args_of(kind, config)}, root / kind / "saved")
            unshard.save("live", model, to="hf", config="base")
            unshard.save("own", model)
            unshard.load("saved", again := build(kind, config, *sizes))
            assert_same_tensors(dict(again.named_parameters()), dict(model.named_parameters()))
            plain = restored(build(kind, config), "saved").eval()
            logits[kind] = plain(TOKENS, torch.arange(16)[None], future)[..., :50]
            dist.barrier()
    return logits


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    for kind, (name, settings, *_) in MODELS.items():
        tiny(name, **SIZES, **settings).save_pretrained(root / kind / "base")
    return root, run_ranks(4, start_and_save, root, timeout=500)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_there_and_back(job, kind):
    folder, logits = job[0] / kind, job[1][kind]
    torch.testing.assert_close(logits, outputs(served(folder / "base")), atol=1e-4, rtol=0)
    assert "Cut to the vocabulary's 50 rows" in succeeds("convert", folder / "saved", "out").err
    assert config_of("out")["architectures"] == [MODELS[kind][0]]
    torch.testing.assert_close(outputs(served("out")), logits, atol=1e-4, rtol=0)
    for result in ("out", folder / "live"):
        assert_same_tensors(tensors_of(result), tensors_of(folder / "base"))
    assert_same_tensors(converted("out", "--like", folder / "saved"), converted(folder / "saved"))
    succeeds("convert", folder / "own", "later")
    torch.testing.assert_close(outputs(served("later"))[..., :50], logits, atol=1e-4, rtol=0)


def with_args(source, **changes):
    shutil.copytree(source, "copy")
    common = torch.load("copy/common.pt", weights_only=False)
    vars(common["args"]).update(changes)
    torch.save(common, "copy/common.pt")
    return "copy"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"apply_layernorm_1p": True}, "layernorm_zero_centered_gamma"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"swiglu": False}, "no swiglu"),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0}, "Pass --config"),
        ({"num_query_groups": 4}, "this model's"),
    ],
)
def test_settings_that_are_refused(job, changes, message):
    refused(message, "convert", with_args(job[0] / "llama/saved", **changes), "out")


def test_the_settings_of_megatron_bridge(job):
    shutil.copytree(job[0] / "qwen2/saved", "copy")
    torch.save({}, "copy/common.pt")
    refused("Pass --config", "convert", "copy", "out")
    model = settings_of("qwen2") | {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"}
    model |= {"activation_func": {"_target_": "torch.nn.functional.silu"}, "gated_linear_unit": True}
    model |= {"position_embedding_type": "rope", "rotary_base": 10000, "vocab_size": 50}
    with open("copy/run_config.yaml", "w") as file:
        yaml.safe_dump({"model": model}, file)
    succeeds("convert", "copy", "out")
    torch.testing.assert_close(outputs(served("out")), job[1]["qwen2"], atol=1e-4, rtol=0)
