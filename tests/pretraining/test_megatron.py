"""Megatron-Core's GPT model starts from a Hugging Face folder under parallelism, and exports to one.

The independent answer is an unsplit Megatron model, which Megatron's own loader fills from the checkpoint.
"""

import os
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml

import unshard
from tests.frameworks.megatron_jobs import restored, save, without_cuda
from tests.support.compare import assert_same_tensors
from tests.support.docs import run_example
from tests.support.files import converted, refused, succeeds
from tests.support.folders import files_of
from tests.support.pretrained import TOKENS, config_of, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2}
GROUPS = {"n_group": 2, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0}
SIGMOID = EXPERTS | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SIGMOID |= {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk_scaling_factor": 2.5}
SIGMOID |= {"moe_ffn_hidden_size": 12, "moe_shared_expert_intermediate_size": 12, "moe_layer_freq": [0, 1]}
YARN = {"original_max_position_embeddings": 8, "mscale": 0.7, "mscale_all_dim": 0.9}
LATENT_SIZES = {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}
LATENT_SIZES["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, **YARN}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "num_query_groups": 4, "layernorm_epsilon": 1e-6}
LATENT |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 16}
LATENT |= {"rotary_scaling_factor": 4.0, **YARN}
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
    "mistral": ("MistralForCausalLM", {"sliding_window": 5}, {"window_size": (4, 0)}, (2, 1, 1)),
    "glm4_moe": ("Glm4MoeForCausalLM", GROUPS | {"attention_bias": True}, SIGMOID | {"add_qkv_bias": True}, (1, 2, 2)),
    "deepseek_v3": ("DeepseekV3ForCausalLM", GROUPS | LATENT_SIZES, SIGMOID | LATENT, (1, 2, 2)),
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
    return Namespace(**settings_of(kind), **own, rotary_percent=config.rope_parameters.get("partial_rotary_factor", 1))


def build(kind, config, tp=1, pp=1, ep=1):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    own = (MLATransformerConfig if kind == "deepseek_v3" else TransformerConfig)(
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
        rotary_percent=config.rope_parameters.get("partial_rotary_factor", 1),
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def start_and_save(root):
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # which is otherwise undefined without Transformer Engine
    multi_latent_attention.TELinear = type("Absent", (), {})
    start = DotProductAttention.__init__

    def with_own_value_size(self, *arguments, k_channels=None, v_channels=None, **options):  # as that one's has
        start(self, *arguments, **options)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_own_value_size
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
            if kind == "interleaved" and not dist.get_rank():  # only a checkpoint of the job shows that setting
                unshard.convert("base", "start", to="megatron", like="saved", overwrite=True)
            dist.barrier()
            started = restored(build(kind, config, *sizes), "start")  # by Megatron's own loader
            assert_same_tensors(dict(started.named_parameters()), dict(model.named_parameters()))
            plain = restored(build(kind, config), "saved").eval()
            logits[kind] = plain(TOKENS, torch.arange(16)[None], None if kind == "mistral" else future)[..., :50]
            dist.barrier()
    return logits


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    for kind, (name, settings, *_) in MODELS.items():
        tiny(name, **SIZES | settings).save_pretrained(root / kind / "base")
        unshard.convert(root / kind / "base", root / kind / "start", to="megatron")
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


def test_the_docs_commands(job):
    folder = job[0] / "qwen3"
    shutil.copytree(folder / "saved", "megatron/iter_0001000")
    shutil.copytree(folder / "base", "base-model")
    run_example("Megatron")
    torch.testing.assert_close(outputs(served("served")), job[1]["qwen3"], atol=1e-4, rtol=0)
    assert files_of(Path("start/release")) == files_of(folder / "start")  # which Megatron's own loader took
    assert unshard.latest("start") == "start/release"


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
        ({"spec": ["mine.specs", "bidirectional"]}, "spec=mine.specs.bidirectional, which unshard does not know"),
        ({"attention_temperature": 0.5}, "attention_temperature=0.5"),
    ],
)
def test_settings_that_are_refused(job, changes, message):
    refused(message, "convert", with_args(job[0] / "llama/saved", **changes), "out")


def test_what_changes_nothing_is_passed_over_and_the_rest_can_be_vouched_for(job):
    base = job[0] / "llama/base"
    source = with_args(job[0] / "llama/saved", rotary_seq_len_interpolation_factor=4, rollout_size=8, spec=["local"])
    succeeds("convert", source, "out")
    torch.testing.assert_close(outputs(served("out")), job[1]["llama"], atol=1e-4, rtol=0)
    shutil.rmtree(source)
    succeeds("convert", with_args(job[0] / "llama/saved", spec=["mine"]), "mine", "--config", base, "--no-same-config")
    assert_same_tensors(tensors_of("mine"), tensors_of(base))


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
