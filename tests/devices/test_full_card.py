"""What jobs on a real card do: mixed precision, CUDA graphs, a busy stream and full memory.

The stand-in runs each test as far as it can, which is without the graph, the delay and the count of memory.
"""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.devices.test_accelerator import mesh, stack
from tests.support.compare import assert_same_tensors
from tests.support.device import KIND, device
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(KIND == "cpu", reason="TEST_DEVICE names no accelerator")
IS_CUDA = KIND == "cuda"
FUSED = {"fused": True} if IS_CUDA else {"foreach": False}


def step(model, optimizer, batch, scaler=None):
    optimizer.zero_grad(set_to_none=False)
    loss = model(batch).float().square().mean()
    (scaler.scale(loss) if scaler else loss).backward()
    (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
    return loss.detach()


def with_a_scaler():
    return DistributedDataParallel(stack(64)), torch.amp.GradScaler(KIND, growth_interval=2, enabled=IS_CUDA)


def in_mixed_precision():
    return fully_shard(stack(64), mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)), None


def compiled():
    return torch.compile(stack(64), mode="reduce-overhead", disable=not IS_CUDA), None


def resumed(folder, build):
    def job():
        model, scaler = build()
        return model, torch.optim.AdamW(model.parameters(), **FUSED), {"scaler": scaler} if scaler else {}

    def train(model, optimizer, extra):
        batches = (torch.empty(4, 64, device=device()).normal_() for _ in range(3))
        return [step(model, optimizer, batch, extra.get("scaler")).item() for batch in batches]

    train(*(first := job()))
    saving = unshard.save(folder, *first[:2], extra=first[2], background="overlap")
    want = train(*first)
    saving.result()
    unshard.load(folder, *(second := job())[:2], extra=second[2])
    assert train(*second) == want


@pytest.mark.parametrize("build", [with_a_scaler, in_mixed_precision, compiled])
def test_a_resume_repeats_the_run(tmp_path, build):
    run_ranks(2, resumed, tmp_path / "step", build)


def rolled_back(folder):
    """A graph keeps the addresses of the optimizer's state and of its learning rate."""
    model, batch, rate = stack(64), torch.ones(4, 64, device=device()), torch.tensor(1e-3, device=device())
    optimizer = torch.optim.Adam(model.parameters(), rate, capturable=IS_CUDA, foreach=False)
    module = torch.get_device_module(KIND)
    torch.accelerator.synchronize()
    with module.stream(module.Stream()):
        for _ in range(3):
            step(model, optimizer, batch)
    torch.accelerator.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()) if IS_CUDA else nullcontext():
        loss = step(model, optimizer, batch)

    def losses():
        return [(graph.replay() or loss if IS_CUDA else step(model, optimizer, batch)).item() for _ in range(3)]

    def addresses():
        states = (value for state in optimizer.state.values() for value in state.values())
        return [tensor.data_ptr() for tensor in (*states, optimizer.param_groups[0]["lr"])]

    saving = unshard.save(folder, model, optimizer, background="overlap")
    want, before = losses(), addresses()
    saving.result()
    unshard.load(folder, model, optimizer)
    assert (addresses(), losses()) == (before, want)


def test_a_load_writes_where_a_captured_step_reads(tmp_path):
    run_ranks(1, rolled_back, tmp_path / "step")


def capturing_beside_a_save(folder):
    small, batch = stack(64), torch.ones(4, 64, device=device())
    small(batch)
    saving = unshard.save(folder, model := stack(2048), background=True)
    while not saving.done():
        with torch.no_grad(), torch.cuda.graph(torch.cuda.CUDAGraph()) if IS_CUDA else nullcontext():
            small(batch)
    saving.result()
    assert_same_tensors(dict(unshard.stream(folder)), model.cpu().state_dict())


def test_a_background_write_leaves_the_device_alone(tmp_path):
    run_ranks(1, capturing_beside_a_save, tmp_path / "step")


def consumed_late():
    model = fully_shard(stack(2048, layers=10), mesh=mesh())
    engine = stack(2048, layers=10).requires_grad_(False).state_dict()
    for name, tensor in unshard.stream(model, everywhere=True, device=device()):
        if IS_CUDA:
            torch.cuda._sleep(50_000_000)
        engine[name].sub_(tensor)
    assert not any(tensor.any() for tensor in engine.values())


def test_a_dropped_tensor_is_not_refilled_before_its_kernels_have_run():
    run_ranks(2, consumed_late)


def added_on_the_card(folder):
    model = DistributedDataParallel(stack(4096 if IS_CUDA else 64, layers=6))
    step(
        model,
        optimizer := torch.optim.AdamW(model.parameters()),
        torch.ones(2, model.module[0].in_features, device=device()),
    )
    calls = {
        "save": (lambda: unshard.save(folder, model, optimizer), 128),
        "load": (lambda: unshard.load(folder, model, optimizer), 128),
        "stream": (lambda: all(name for name, _ in unshard.stream(model, everywhere=True, device=device())), 320),
    }
    for verb, (call, mebibytes) in calls.items():
        before = torch.cuda.reset_peak_memory_stats() or torch.cuda.memory_allocated() if IS_CUDA else 0
        call()
        assert not IS_CUDA or torch.cuda.max_memory_allocated() - before <= mebibytes << 20, verb
    dist.barrier()
    assert unshard.verify(folder)


def test_a_verb_adds_little_on_the_card(tmp_path):
    run_ranks(2, added_on_the_card, tmp_path / "step")


def with_channels_last(folder):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Conv2d(8, 64, 3).to(device(), memory_format=torch.channels_last)

    want = {name: tensor.cpu() for name, tensor in build(0).state_dict().items()}
    unshard.save(folder, build(0))
    unshard.load(folder, loaded := build(1))
    for module in (loaded, unshard.gather(build(0), into=build(2))):
        assert_same_tensors({name: tensor.cpu() for name, tensor in module.state_dict().items()}, want)


def test_tensors_that_are_not_contiguous(tmp_path):
    run_ranks(1, with_channels_last, tmp_path / "step")
