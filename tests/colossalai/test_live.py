"""Running Booster jobs, against the plain model in one process."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.colossalai.booster_jobs import language_model, without_cuda
from tests.support.compare import assert_same_tensors
from tests.support.editing import assert_close, plain_gradients
from tests.support.models import Net, batch, loss_of
from tests.support.ranks import run_ranks

# GPT-2's 23 tokens are padded to 32, so that the second shard has both tokens and padding.
TP = {"tp_size": 2, "pp_size": 1, "make_vocab_size_divisible_by": 8, "overlap_communication": False}
# The model, the plugin and its options.
CASES = {
    "ddp": ("net", "TorchDDPPlugin", {}),
    "zero1": ("net", "LowLevelZeroPlugin", {"stage": 1, "precision": "fp32", "overlap_communication": False}),
    "zero2-bf16": ("net", "LowLevelZeroPlugin", {"stage": 2, "precision": "bf16", "overlap_communication": False}),
    "llama-tp": ("llama", "HybridParallelPlugin", TP | {"precision": "fp32"}),
    "llama-tp-bf16": ("llama", "HybridParallelPlugin", TP | {"precision": "bf16"}),
    "gpt2-tp": ("gpt2", "HybridParallelPlugin", TP | {"precision": "fp32"}),
    "gpt2-tp-zero-bf16": ("gpt2", "HybridParallelPlugin", TP | {"precision": "bf16", "zero_stage": 1}),
}


def build(kind, seed=0):
    model = Net(batch_norm=False) if kind == "net" else language_model(kind)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()  # without dropout


def adam(model):
    # A large epsilon keeps rounding noise in a gradient near zero from becoming a whole step.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-4)


def loss_at(model, kind, step):
    tokens, targets = batch(step, size=6)
    if kind == "net":
        return loss_of(model(tokens).float(), targets)
    if kind == "gpt2":  # sharded, it does not compute quite the plain model's loss, so this one skips the forward pass
        return sum(parameter.float().square().sum() for parameter in model.parameters())
    return model(tokens[None], attention_mask=torch.ones_like(tokens)[None], labels=tokens[None]).loss


def clamp(name, grad):
    return grad.clamp(-0.01, 0.01)


class Job:
    def __init__(self, kind, plugin, options, seed=0):
        from colossalai.booster import Booster
        from colossalai.booster import plugin as plugins

        self.kind, self.booster, model = kind, Booster(plugin=getattr(plugins, plugin)(**options)), build(kind, seed)
        self.model, self.optimizer, *_ = self.booster.boost(model, adam(model))
        self.model.eval()
        self.seen = []

    def train(self, steps):
        losses = []
        for step in steps:
            self.optimizer.zero_grad()
            loss = loss_at(self.model, self.kind, step)
            self.booster.backward(loss, self.optimizer)
            with unshard.gradients(self.model) as grads:
                self.seen.append({name: grad.float() for name, grad in grads.items()})
            unshard.map_gradients(self.model, clamp)
            self.optimizer.step()
            losses.append(loss.item())
        return losses


def run_case(case, root):
    job = Job(*CASES[case])
    result = {"initial": unshard.state_dict(job.model)}
    job.train(range(2))
    unshard.save(root / case, job.model, job.optimizer, sync=False)
    fresh = Job(*CASES[case], seed=1)
    unshard.load(root / case, fresh.model, fresh.optimizer)
    return result | {"seen": job.seen[0], "unbroken": job.train(range(2, 4)), "resumed": fresh.train(range(2, 4))}


def run_pipeline():
    """GPT-2 ties its first and last stage."""
    job = Job("gpt2", "HybridParallelPlugin", {"tp_size": 1, "pp_size": 2, "precision": "fp32", "num_microbatches": 2})
    state = unshard.state_dict(job.model)
    for parameter in job.model.parameters():
        parameter.grad = parameter.detach().clone()
    job.model.sync_shared_params()
    calls = []
    unshard.map_gradients(job.model, lambda name, grad: calls.append(name) or -grad)
    return state, calls, plain_gradients(job.model.unwrap())


def run_bare_tensors():
    from colossalai.tensor import ColoParameter
    from colossalai.tensor.d_tensor import api

    plain = build("net")
    model = copy.deepcopy(plain)
    model.gate.weight = ColoParameter(model.gate.weight.detach())
    pair, _ = dist.new_subgroups(2)
    model.embed.weight = api.sharded_tensor_to_param(api.shard_colwise(model.embed.weight.detach(), pair))
    state = unshard.state_dict(model, everywhere=True)
    assert_same_tensors(state, plain.state_dict())
    assert_same_tensors(dict(unshard.stream(model, everywhere=True)), state)
    custom = api.distribute_tensor_with_customization(torch.ones(4), lambda t: t.chunk(4)[dist.get_rank()], print)
    model.norm.bias = api.customized_distributed_tensor_to_param(custom)
    with pytest.raises(
        unshard.UnsupportedError, match=r"'norm.bias' cannot be used: it is sharded by a function of its own"
    ):
        unshard.state_dict(model)


def without_streams():
    """ColossalAI's ZeRO asks for a GPU, but needs only its streams."""
    from colossalai.accelerator import get_accelerator
    from colossalai.zero import LowLevelZeroOptimizer

    accelerator = get_accelerator()
    accelerator.Stream = accelerator.current_stream = accelerator.synchronize = lambda: None
    accelerator.stream = nullcontext
    LowLevelZeroOptimizer._sanity_checks = lambda self: None


def run_all(root):
    without_cuda()
    without_streams()
    run_bare_tensors()
    return {case: run_case(case, root) for case in CASES} | {"pipeline": run_pipeline()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("colossalai-live")
    return root, run_ranks(4, run_all, root, timeout=550)


@pytest.mark.parametrize("case", CASES)
def test_what_is_edited_and_saved_is_what_one_process_trains(job, case):
    root, (results, *_) = job
    kind, in_bf16 = CASES[case][0], "bf16" in case
    plain, first = build(kind), None
    initial = {name: tensor.float() for name, tensor in results[case]["initial"].items()}
    assert_same_tensors(initial, {n: t.bfloat16().float() if in_bf16 else t for n, t in plain.state_dict().items()})
    optimizer = adam(plain)
    for step in range(2):
        optimizer.zero_grad()
        loss_at(plain, kind, step).backward()
        first = first or copy.deepcopy(plain_gradients(plain))
        for name, grad in plain_gradients(plain).items():
            grad.copy_(clamp(name, grad))
        optimizer.step()
    checkpoint = unshard.open(root / case)
    weights = {name: checkpoint.model[name].torch() for name in first}
    moments = {name: checkpoint.optimizer[f"{name}.exp_avg"].torch() for name in first}
    assert sorted(results[case]["seen"]) == sorted(first)
    for name, grad in results[case]["seen"].items():
        assert (grad - first[name]).norm() < (0.25 if in_bf16 else 1e-4) * first[name].norm(), name
    assert max(moment.abs().max() for moment in moments.values()) == pytest.approx(0.0019, rel=0.01)
    if in_bf16:  # the masters, which have more bits than the working copies
        assert all(not torch.equal(weight, weight.bfloat16().float()) for weight in weights.values())
    else:
        assert_close(weights, {name: plain.get_parameter(name).detach() for name in first})
        assert_close(moments, {n: optimizer.state[plain.get_parameter(n)]["exp_avg"] for n in first}, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_losses_after_a_load_are_those_of_an_unbroken_run(job, case):
    for results in job[1]:
        assert results[case]["resumed"] == results[case]["unbroken"]


def test_a_pipeline_with_a_weight_on_both_stages(job):
    state, calls, _ = job[1][0]["pipeline"]
    plain = build("gpt2")
    assert_same_tensors(state, plain.state_dict())
    assert sorted(calls) == sorted(dict(plain.named_parameters()))
    for results in job[1]:
        grads = results["pipeline"][2]
        tied = grads.get("transformer.wte.weight", grads.get("lm_head.weight"))
        assert torch.equal(tied[:23], -2 * plain.lm_head.weight)
