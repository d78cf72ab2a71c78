"""How a detached schedule is called, and what it refuses."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.folders import ROOT
from tests.support.layouts import CPU, new_net, start
from tests.support.models import batch
from tests.support.old_torch import trains_by_itself
from tests.support.ranks import run_ranks


def calls_and_refusals():
    job, rank, tokens = start("gpipe"), dist.get_rank(), batch(0, 5)[0]
    expected = new_net()(tokens)
    last_only = unshard.detach(job.model, everywhere=False)(tokens)
    assert last_only is None if rank == 0 else torch.equal(last_only, expected)
    model = unshard.detach(job.model)
    assert torch.equal(model(x=tokens), expected)
    assert model(tokens[:0]).shape == expected[:0].shape
    with pytest.raises(unshard.RankError, match="'x' differs between ranks 0, 1"):
        model(batch(rank)[0])
    with pytest.raises(unshard.UsageError, match="No stage takes the argument 'mask'"):
        model(tokens, mask=None)
    with pytest.raises(unshard.RankError if rank else IndexError, match="index out of range"):
        model(tokens + 100)
    with pytest.raises(unshard.UsageError, match="alone=True is refused"):
        unshard.detach(job.model, alone=True)
    with pytest.raises(unshard.UsageError, match="Pass into= too"):
        unshard.detach(job.model, dtype="bfloat16")

    before = unshard.state_dict(job.model, everywhere=True)
    with torch.device("meta"):
        empty = new_net()
    for kind, pattern, misfit in (
        (unshard.MismatchError, r"only the model has 'layers\.4", new_net(1, layers=5)),
        (unshard.MismatchError, r"only the pipeline has 'layers\.3", new_net(1, layers=3)),
        (unshard.MismatchError, r"is \[7, 10\] in the model", new_net(1, hidden=7)),
        (unshard.RankError, "different models", new_net(rank)),
        (unshard.UsageError, "meta device", empty),
        (unshard.UsageError, "takes a module", before),
        (unshard.RankError, "ranks disagree", None if rank else new_net(1)),
    ):
        with pytest.raises(kind, match=pattern):
            unshard.attach(job.model, misfit)
    unshard.attach(job.model, model)
    assert_same_tensors(unshard.state_dict(job.model, everywhere=True), before)


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x) * (1 if mask is None else mask)


class Last(Masked):
    def forward(self, x, mask=None):
        y = super().forward(x, mask)
        return {"y": y, "best": y.argmax(1).to(torch.int16), "rows": len(y)}


def several_inputs_and_outputs():
    torch.manual_seed(0)
    modules, x, mask = [Masked(3, 3), Last(3, 3)], torch.randn(5, 3), torch.randn(5, 1)
    model = unshard.detach(pipelining.PipelineStage(modules[dist.get_rank()], dist.get_rank(), 2, CPU))
    expected = modules[1](modules[0](x, mask), mask)
    torch.testing.assert_close(model(x, mask), expected)
    torch.testing.assert_close(model(x, mask=mask), expected)


def renumbered_stages():
    def build(seed=0):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))

    rank = dist.get_rank()
    stage = pipelining.PipelineStage(nn.Sequential(*list(build())[2 * rank : 2 * rank + 2]), rank, 2, CPU)
    unshard.attach(stage, build(1))
    assert torch.equal(unshard.detach(stage)(torch.ones(2, 3)), build(1)(torch.ones(2, 3)))
    assert_same_tensors(unshard.detach(stage, into=build, like=build).state_dict(), build(1).state_dict())


class Skipping(nn.Module):
    def __init__(self, middle, finish=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.finish = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), middle), finish

    def forward(self, x):
        h = self.first(x)
        return self.finish(self.second(h.relu()) + h), h


def traced(net):
    pipe = pipelining.pipeline(net, (torch.ones(4, 3),), split_spec={"second": pipelining.SplitPoint.BEGINNING})
    return pipe.build_stage(dist.get_rank(), CPU)


def traced_stages():
    x = torch.arange(24.0).view(8, 3)
    for name, middle in {"dropout": nn.Dropout(), "batch_norm": nn.BatchNorm1d(3)}.items():
        net = Skipping(middle)
        stage = traced(net)
        with pytest.raises(unshard.UnsupportedError, match=f"training mode.*'{name}'.*into="), unshard.detached(stage):
            pass
        with unshard.detached(stage, into=Skipping(type(middle)(3) if name == "batch_norm" else middle)) as plain:
            torch.testing.assert_close(plain(x), net.eval()(x))

    net = Skipping(nn.Dropout(), lambda y: y.view(-1, 1)).eval()
    model = unshard.detach(traced(net))
    torch.testing.assert_close(model(x), net(x))
    with pytest.raises(unshard.UsageError, match=r"fixed the shape \[4, 3\].*into="):
        model(x[None])

    # At another batch size, these would run without an error and give something else.
    for finish in (lambda y: y.view(len(y), -1), lambda y: y.sum() / len(y), lambda y: sum(row for row in y)):
        net = Skipping(nn.Identity(), finish)
        model = unshard.detach(traced(net))
        torch.testing.assert_close(model(x[:4]), net(x[:4]))
        with pytest.raises(unshard.UsageError, match=r"fixed the shape \[4, 3\] in .*into="):
            model(x)


@pytest.mark.parametrize("job", [calls_and_refusals, several_inputs_and_outputs, renumbered_stages, traced_stages])
def test_on_two_ranks(job):
    run_ranks(2, job)


@pytest.mark.slow
@trains_by_itself
def test_the_example():
    script = ROOT / "examples/evaluate_mid_training.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if "validation loss" in line]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
