"""Sixteen threads, with small blocks, through every kind of source and sink."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.threads import many_threads


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, 2 * width) for width in (300, 10, 200, 10, 400)))


@many_threads()
def in_a_job(folder):
    want = net().state_dict()
    for cut in (0, 1):
        model, other = (
            fully_shard(net(seed), shard_placement_fn=lambda p, cut=cut: Shard(cut % p.dim())) for seed in (0, 1)
        )
        dcp.save(model.state_dict(), checkpoint_id=folder / f"dcp{cut}")
        for name in (f"sharded{cut}", f"{cut}.pt", f"{cut}.safetensors"):
            unshard.save(folder / name, model, sync=False, background=True).result()
            unshard.load(folder / name, other)
            assert_same_tensors(unshard.state_dict(other, everywhere=True), want)
        cast = dict(unshard.stream(model, everywhere=True, dtype="bfloat16"))
        assert_same_tensors(cast, net().bfloat16().state_dict())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    unshard.map_gradients(model, lambda name, gradient: 2 * gradient)
    assert all(p.grad.to_local().equal(2 * p.to_local()) for p in model.parameters())


@many_threads()
def test_every_source_into_every_sink(tmp_path):
    run_ranks(2, in_a_job, tmp_path)
    sources, want = sorted(tmp_path.iterdir()), net().state_dict()
    for number, source in enumerate(sources):
        for to in ("safetensors", "torch", "dcp", "sharded", "hf"):
            unshard.convert(source, out := tmp_path / f"out{number}-{to}", to=to, sync=False)
            assert unshard.verify(out) and unshard.diff(out, source).equal
            assert_same_tensors(dict(unshard.stream(out)), want)
    unshard.average(sources, tmp_path / "mean.pt", dtype="bfloat16")
    assert_same_tensors(torch.load(tmp_path / "mean.pt"), net().bfloat16().state_dict())
