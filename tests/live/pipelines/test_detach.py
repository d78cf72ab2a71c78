"""Evaluating in the middle of training changes nothing, in any layout, and gives what the plain model gives."""

import copy
import random
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.device import device
from tests.support.layouts import LAYOUTS, adam, new_net, pipeline, scheduled
from tests.support.models import Block, Net, batch, loss_of, train
from tests.support.old_torch import IS_OLD
from tests.support.ranks import run_ranks


def v_shaped(build):
    indices = (dist.get_rank(), 3 - dist.get_rank())
    stages = [pipelining.PipelineStage(build().as_stage(index, 4), index, 4, device()) for index in indices]
    optimizers = [adam(stage.submod.parameters()) for stage in stages]
    return scheduled(pipelining.ScheduleZBVZeroBubble(stages, 2, loss_fn=loss_of), stages, optimizers)


MAKERS = {name: make for name, (_, make) in LAYOUTS.items()} | {
    "1f1b": partial(pipeline, schedule=pipelining.Schedule1F1B),
    "v": v_shaped,
}
ON_TWO = ["gpipe", "1f1b", "interleaved", "v", "traced", "ddp", "fsdp1", "fsdp1_no_shard", "fsdp2", "tp"]
ON_FOUR = ["pipeline_ddp", "pipeline_fsdp2"]


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


def evaluate(job):
    plain = unshard.detach(job.model, into=new_net).eval()
    with unshard.detached(job.model) as model:
        assert not torch.is_grad_enabled() and not any(m.training for module in job.modules for m in module.modules())
        for size in (1, 7):
            tokens = batch(50, size)[0]
            torch.testing.assert_close(model(tokens), plain(tokens))
    assert all(module.training for module in job.modules)


def fail_halfway(job):
    blocks = [m for module in job.modules for m in module.modules() if isinstance(m, Block)]
    hooks = [block.register_forward_hook(boom, prepend=True) for block in blocks[-1:]]
    with pytest.raises((Boom, unshard.RankError)), unshard.detached(job.model) as model:
        model(batch(50)[0])
        raise Boom
    for hook in hooks:
        hook.remove()


def interrupted(layout):
    undisturbed, job = MAKERS[layout](new_net), MAKERS[layout](new_net)
    expected = undisturbed.train(range(4))
    evaluate(job)
    losses = job.train([0])
    unshard.detach(job.model)
    with torch.no_grad():
        unshard.detach(job.model)(batch(50)[0])
    unshard.attach(job.model)
    unshard.attach(job.model)
    losses += job.train([1], between=lambda: evaluate(job))
    fail_halfway(job)
    losses += job.train([2, 3])
    evaluate(job)
    assert losses == expected, layout
    assert_same_tensors(*(unshard.state_dict(one.model, everywhere=True) for one in (job, undisturbed)))

    other = new_net(seed=5)
    unshard.attach(job.model, other)
    weights = unshard.state_dict(job.model, everywhere=True)
    assert_same_tensors(weights, {name: other.state_dict()[name] for name in weights})
    job.train([4])
    trained = unshard.state_dict(job.model, everywhere=True)["head.weight"]
    assert not torch.equal(trained, other.head.weight.cpu()), layout


def each_interrupted(layouts):
    for layout in [name for name in layouts if not (IS_OLD and name == "v")]:  # there a rank cannot send to itself
        try:
            interrupted(layout)
        except Exception as error:
            error.add_note(f"in the layout {layout}")
            raise


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layouts"), [(2, ON_TWO), (4, ON_FOUR)])
def test_training_is_not_disturbed(ranks, layouts):
    run_ranks(ranks, each_interrupted, layouts)


def test_without_a_process_group():
    interrupted("plain")


class Restless(nn.Module):
    """Changes its buffers in eval mode too."""

    def __init__(self):
        super().__init__()
        self.frozen, self.norm = nn.BatchNorm1d(2).eval(), nn.BatchNorm1d(2)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.arange(2), persistent=False)
        self.cached = 2

    def forward(self, x):
        self.calls += 1
        if len(x) > self.cached:
            self.cache, self.cached = torch.arange(len(x)), len(x)
        return self.norm(self.frozen(x)) * self.cache[: len(x), None]


def draws():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def test_modes_buffers_and_generators_come_back_after_an_exception():
    def seed():
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)

    model = Restless()
    pending = model(torch.randn(2, 2)).sum()
    before = copy.deepcopy(dict(model.named_buffers()))
    seed()
    expected = draws()
    seed()
    with pytest.raises(Boom), unshard.detached(model) as inside:
        inside(torch.randn(5, 2))
        draws()
        raise Boom
    assert draws() == expected
    assert_same_tensors(dict(model.named_buffers()), before)
    assert (model.cached, model.training, model.norm.training, model.frozen.training) == (2, True, True, False)
    pending.backward()


def replicas_with_batch_norm():
    def run(evaluates):
        model = nn.parallel.DistributedDataParallel(Net(tied=False))
        optimizer, rank = adam(model.parameters()), dist.get_rank()
        train(model, optimizer, [rank])
        if evaluates:
            plain = unshard.detach(model, into=partial(Net, tied=False)).eval()
            with unshard.detached(model) as inside:
                for step in range(1 + 2 * rank):
                    assert torch.equal(inside(batch(step)[0]), plain(batch(step)[0]))
            if rank == 1:
                with unshard.detached(model, alone=True) as inside:
                    inside(batch(0)[0])
        train(model, optimizer, [2 + rank])
        return model.state_dict()

    assert_same_tensors(run(True), run(False))


def test_replicas_evaluate_unevenly_with_the_buffers_of_rank_0():
    run_ranks(2, replicas_with_batch_norm)


def switching():
    def run(switches):
        job = pipeline(partial(new_net, batch_norm=True))
        stage = job.model._stage
        job.train([0])
        for module in stage.submod.modules():  # the first schedule has run them on uninitialised memory too
            if isinstance(module, nn.BatchNorm1d):
                module.reset_running_stats()
        steps = iter(range(1, 5))
        losses = job.train([next(steps)])
        if switches:
            new = pipelining.Schedule1F1B(stage, 2, loss_fn=loss_of)
            steps, job.model = unshard.switch(job.model, new, steps), new
        return job, losses + job.train(steps)

    (job, losses), (undisturbed, expected) = run(True), run(False)
    assert losses == expected
    assert_same_tensors(job.modules[0].state_dict(), undisturbed.modules[0].state_dict())
    with pytest.raises(unshard.UsageError, match="same modules"):
        unshard.switch(job.model, undisturbed.model)


def test_switching_schedules_keeps_losses_and_batch_norm():
    run_ranks(2, switching)
