"""torchtitan's own models start from a Hugging Face folder under FSDP2, train, and export to one."""

import os
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.docs import run_example
from tests.support.files import converted, refused, succeeds
from tests.support.pretrained import TOKENS, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": (
        "LlamaForCausalLM",
        GROUPED
        | {"intermediate_size": 88, "max_position_embeddings": 65536}
        | {"rope_parameters": LLAMA3 | {"rope_theta": 1e4, "original_max_position_embeddings": 8192}},
    ),
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", GROUPED | {"norm_topk_prob": True}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", {"routed_scaling_factor": 2.5}),
}


def build(config):
    from torchtitan.models import deepseek_v3, llama3, qwen3
    from torchtitan.models.moe import MoEArgs

    common = {"dim": 32, "n_layers": 2, "vocab_size": 50, "max_seq_len": 32, "norm_eps": config.rms_norm_eps}
    common |= {"n_heads": config.num_attention_heads, "rope_theta": config.rope_parameters["rope_theta"]}
    routing = {"num_experts": 4, "top_k": 2, "route_norm": True, "score_before_experts": False, "use_grouped_mm": False}
    if config.model_type == "llama":
        return llama3.Transformer(llama3.TransformerModelArgs(n_kv_heads=2, multiple_of=8, **common))
    if config.model_type == "deepseek_v3":
        latent = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
        sizes = {"inter_dim": 40, "moe_inter_dim": 12, "moe_args": MoEArgs(route_scale=2.5, **routing)}
        arguments = deepseek_v3.DeepSeekV3ModelArgs(**common, **latent, **sizes)
        arguments.moe_impl = "standard"  # which its trainer sets
        return deepseek_v3.DeepSeekV3Model(arguments)
    experts = {"moe_inter_dim": 12, "moe_args": MoEArgs(num_shared_experts=0, score_func="softmax", **routing)}
    kind = {"moe_enabled": config.model_type == "qwen3_moe", "enable_weight_tying": config.tie_word_embeddings}
    model = qwen3.Qwen3Model(qwen3.Qwen3ModelArgs(n_kv_heads=2, head_dim=8, hidden_dim=40, **common, **experts, **kind))
    if config.tie_word_embeddings:
        model.output.weight = model.tok_embeddings.weight
    return model


def whole(value):
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def start_train_and_save(root):
    torch.histc = lambda chosen, bins, **_: torch.bincount(chosen, minlength=bins)  # which has no integer CPU kernel
    results, configs = {}, {kind: served(root / kind / "base").config for kind in MODELS}
    # Its models import its trainer's logging and data loading.
    sys.modules.update({name: Mock() for name in ("torch.utils.tensorboard", "datasets", "datasets.distributed")})
    for kind in MODELS:
        os.chdir(root / kind)
        model = build(configs[kind])
        for module in (*model.layers.values(), model):
            fully_shard(module)
        unshard.load("base", model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        (before := model(TOKENS)).square().mean().backward()
        optimizer.step()
        after = model(TOKENS).detach()
        model.reshard()
        flat = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
        dcp.save({**model.state_dict(), "optimizer": flat, "train_state": {"step": 1}}, checkpoint_id="step-1")
        unshard.save("live", model, to="hf", config="base")
        results[kind] = before.detach(), after, {name: whole(t) for name, t in model.state_dict().items()}
        dist.barrier()
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchtitan")
    for kind, (name, settings) in MODELS.items():
        tiny(name, **settings).save_pretrained(root / kind / "base")
    return root, run_ranks(2, start_train_and_save, root)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_there_and_back(job, kind):
    folder, (before, after, state) = job[0] / kind, job[1][kind]
    torch.testing.assert_close(before, outputs(served(folder / "base")), atol=1e-4, rtol=0)
    assert (after - before).abs().max() > 0.1
    assert "torchtitan-0.2" in succeeds("convert", folder / "step-1", "out", "--config", folder / "base").err
    torch.testing.assert_close(outputs(served("out")), after, atol=1e-4, rtol=0)
    assert tensors_of("out").keys() == tensors_of(folder / "base").keys()
    assert_same_tensors(tensors_of(folder / "live"), tensors_of("out"))
    assert_same_tensors(converted("out", "--like", folder / "step-1"), state)
    assert unshard.diff(folder / "step-1", "out").equal


@pytest.mark.parametrize("kind", MODELS)
def test_adams_state_follows_into_a_transformers_model(job, kind):
    """After one step, Adam's first moment is a tenth of the gradient, which transformers computes by itself."""
    folder = job[0] / kind
    start, model = served(folder / "base"), served(folder / "base")
    start(TOKENS).logits.square().mean().backward()
    unshard.load(folder / "step-1", model, optimizer := torch.optim.AdamW(model.parameters()))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(optimizer.state[parameter]["exp_avg"], start.get_parameter(name).grad / 10)


def test_the_docs_command(job):
    shutil.copytree(job[0] / "qwen3/step-1", "titan/step-1000")
    shutil.copytree(job[0] / "qwen3/base", "base-model")
    run_example("torchtitan export")
    torch.testing.assert_close(outputs(served("served")), job[1]["qwen3"][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])
@pytest.mark.parametrize("kind", MODELS)
def test_each_release_round_trips(job, kind, release):
    base = job[0] / kind / "base"
    succeeds("convert", base, "own", "--to", "dcp", "--recipe", f"torchtitan-{release}")
    assert "layers.0.attention.wo.weight" in unshard.open("own").model
    succeeds("convert", "own", "out", "--config", base)
    assert_same_tensors(tensors_of("out"), tensors_of(base))


def test_what_is_refused(job):
    source, base = job[0] / "qwen3_moe/step-1", job[0] / "qwen3_moe/base"
    refused("Pass --config", "convert", source, "out")
    refused("has no place for .*experts", "convert", source, "out", "--config", job[0] / "qwen3/base")
    state = job[1]["qwen3_moe"][2]
    torch.save(state | {"layers.1.moe.expert_bias": torch.tensor([0, 0, 1e-3, 0])}, "balanced.pt")
    with pytest.raises(unshard.UnsupportedError, match=r"'layers\.1\.moe\.expert_bias' is not zero"):
        unshard.convert("balanced.pt", "out", config=base)
    assert not os.path.exists("out/model.safetensors")
    succeeds("convert", source, "raw", "--recipe", "none")
    assert_same_tensors(tensors_of("raw"), state)


def stop_and_go_on(path, resumes):
    sys.modules.update({name: Mock() for name in ("torch.utils.tensorboard", "datasets", "datasets.distributed")})
    from torchtitan.components.lr_scheduler import LRSchedulersContainer
    from torchtitan.components.optimizer import OptimizersContainer
    from torchtitan.models import llama3

    torch.manual_seed(int(resumes))
    model = llama3.Transformer(
        llama3.TransformerModelArgs(dim=32, n_layers=2, n_heads=4, vocab_size=50, max_seq_len=32)
    )
    with torch.no_grad():
        model.init_weights()
    optimizers = OptimizersContainer([fully_shard(model)], torch.optim.AdamW, {"lr": 0.01})
    schedulers = LRSchedulersContainer(optimizers, lambda step: (1 + step) / 10)

    def train(count):
        for _ in range(count):
            loss = torch.nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.roll(1).flatten())
            loss.backward(), optimizers.step(), schedulers.step(), optimizers.zero_grad()
            yield loss.item()

    if resumes:
        unshard.load(path, [model], optimizers, extra={"schedulers": schedulers})
    else:
        list(train(3))
        unshard.save(path, [model], optimizers, extra={"schedulers": schedulers})
    return list(train(5))


def test_its_optimizer_and_scheduler_go_on_with_other_ranks(tmp_path):
    unbroken = run_ranks(2, stop_and_go_on, tmp_path / "step-3", False)[0]
    assert run_ranks(4, stop_and_go_on, tmp_path / "step-3", True)[0] == unbroken
