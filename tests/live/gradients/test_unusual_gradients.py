"""Gradients that are not simply a shard of their parameter's, and edits that must be refused."""

import copy
import logging
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.editing import assert_close, edit_plain, edit_with_unshard, plain_gradients
from tests.support.layouts import CPU, adam, new_net, pipeline, scheduled, start
from tests.support.models import VOCABULARY, WIDTH, Block, batch, loss_of
from tests.support.old_torch import IS_OLD
from tests.support.ranks import run_ranks

JOBS = {}


def on_two_ranks(function):
    JOBS[function.__name__] = function
    return function


def read(model, **options):
    with unshard.gradients(model, **options) as grads:
        return copy.deepcopy(grads)


def expect(got, want):
    assert_close(got, want if dist.get_rank() == 0 else {})


def after_backward(layout, step=0, **options):
    job = start(layout, **options)
    job.backward(step)
    return job


@on_two_ranks
def partial_gradients():
    """A replicated weight on sharded inputs, as under sequence parallelism."""
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    plain, inputs = nn.Linear(3, 5), torch.randn(6, 3)
    model = distribute_module(copy.deepcopy(plain), mesh)
    plain(inputs).square().sum().backward()
    model(distribute_tensor(inputs, mesh, [Shard(0)])).square().sum().backward()
    assert model.weight.grad.placements == (Partial(),)
    if not IS_OLD:  # whose optimizer could not step on it
        model.bias.grad = DTensor.from_local(model.bias.grad.to_local() * 2, mesh, [Partial("avg")])
    terms = {name: grad.to_local().clone() for name, grad in plain_gradients(model).items()}
    expect(read(model), plain_gradients(plain))
    assert_same_tensors({name: grad.to_local() for name, grad in plain_gradients(model).items()}, terms)

    unshard.map_gradients(model, lambda name, grad: grad.clamp(-1, 1))
    for parameter in plain.parameters():
        parameter.grad.clamp_(-1, 1)
    for net in (plain, model):
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert_close({name: p.full_tensor() for name, p in model.named_parameters()}, dict(plain.named_parameters()))

    model.bias.grad = DTensor.from_local(torch.ones(5), mesh, [Partial("max")])
    with pytest.raises(unshard.UnsupportedError, match=r"gradient of 'bias' cannot be used.*redistribute"):
        read(model)
    model.bias.grad = distribute_tensor(torch.ones(5), mesh, [Replicate()])
    with pytest.raises(unshard.UsageError, match="shared with rank"):
        read(model, alone=True)


@on_two_ranks
def sparse_gradients():
    torch.manual_seed(0)
    plain = nn.Embedding(VOCABULARY, WIDTH, sparse=True)
    model = DistributedDataParallel(copy.deepcopy(plain))
    optimizers = [torch.optim.SparseAdam(list(net.parameters())) for net in (plain, model)]

    def change(name, grad):
        grad[3], grad[20] = 0, 1

    for step in range(2):
        for net, optimizer in zip((plain, model), optimizers, strict=True):
            optimizer.zero_grad()
            net(torch.tensor([3, 5, 3])).square().sum().backward()
        dense, before = plain.weight.grad.to_dense(), model.module.weight.grad
        expect(read(model), {"weight": dense})
        assert model.module.weight.grad is before
        if step:  # row 3 has momentum by now, and moves although its gradient is zero
            unshard.map_gradients(model, change)
            change("weight", dense)
            plain.weight.grad = torch.sparse_coo_tensor([[3, 5, 20]], dense[[3, 5, 20]], dense.shape)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(model.module.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


@on_two_ranks
def bucket_views_with_a_batch_per_rank():
    plain, model = new_net(), DistributedDataParallel(new_net(), gradient_as_bucket_view=True)
    optimizers = [adam(plain.parameters()), adam(model.parameters())]
    for step in range(3):  # DDP rebuilds its buckets after the first
        tokens, targets = batch(step)
        loss_of(plain(tokens), targets).backward()
        loss_of(model(tokens.chunk(2)[dist.get_rank()]), targets.chunk(2)[dist.get_rank()]).backward()
        addresses = [grad.data_ptr() for grad in plain_gradients(model).values()]
        edit_plain(plain)
        edit_with_unshard(model)
        assert addresses == [grad.data_ptr() for grad in plain_gradients(model).values()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_close(model.module.state_dict(), plain.state_dict())


@on_two_ranks
def replicas_that_differ():
    each = [plain_gradients(after_backward("plain", step).model) for step in range(2)]
    mean = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    for choice, want in {"first": each[0], "last": each[1], "mean": mean}.items():
        job = start("ddp")
        with job.model.no_sync():
            job.backward(dist.get_rank())
        with pytest.raises(
            unshard.AmbiguityError, match=r"differs between rank 0 and rank 1, by [\d.]+% .*\. Under no_sync"
        ):
            read(job.model)
        expect(read(job.model, replicas=f"*={choice}"), want)
        assert_close(plain_gradients(job.model.module), want)


@on_two_ranks
def gradients_that_fsdp_has_not_reduced():
    want = {name: 3 * grad for name, grad in plain_gradients(after_backward("plain").model).items()}
    for layout in ("fsdp1", "fsdp1_flat", "fsdp2"):
        job = after_backward(layout)
        if layout == "fsdp2":
            job.model.set_requires_gradient_sync(False)
            job.backward(0)
            job.model.set_requires_gradient_sync(True)
        else:
            with job.model.no_sync():
                job.backward(0)
        with pytest.raises(unshard.UnsupportedError, match="did not reduce"):
            read(job.model)
        job.backward(0)
        expect(read(job.model, exclude="layers.0.fc.bias"), want)


@on_two_ranks
def a_gradient_on_only_one_rank():
    model = after_backward("ddp").model
    if dist.get_rank() == 1:
        model.module.gate.weight.grad = None
    with pytest.raises(unshard.RankError, match=r"'gate.weight' has a gradient on rank 0 and none on rank 1"):
        read(model)
    assert "gate.weight" not in read(model, exclude="gate.*")
    model.module.gate.weight.grad = None
    assert "gate.weight" not in read(model)


def two_stages(modules):
    stage = pipelining.PipelineStage(modules[dist.get_rank()], dist.get_rank(), 2, CPU)
    return scheduled(pipelining.ScheduleGPipe(stage, 2, loss_fn=loss_of), [stage], adam(stage.submod.parameters()))


@on_two_ranks
def stages_numbered_from_zero():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))
    layers = list(copy.deepcopy(plain))
    job = two_stages([nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:])])
    job.backward(0)
    loss_of(plain(batch(0)[0]), batch(0)[1]).backward()
    for tied in ("equal", "sum"):
        with pytest.raises(
            unshard.AmbiguityError, match=r"different weights. If they number their layers from zero, pass like="
        ):
            read(job.model, tied=tied)
    for model in (job.model, job.modules[0]):
        expect(read(model, like=plain), plain_gradients(plain))
    with unshard.gradients(job.model, like=plain, include="3.*") as grads:
        for grad in grads.values():
            grad.zero_()
    assert bool(job.modules[0][1].fc.weight.grad.any()) == (dist.get_rank() == 0)


@on_two_ranks
def a_tie_across_stages_under_two_names():
    like = new_net(tied=True)
    job, plain = pipeline(partial(new_net, tied=True)), start("plain", tied=True)

    def between():
        with pytest.raises(
            unshard.AmbiguityError, match=r"'embed.weight', 'head.weight' is tied across stages.*tied='sum'"
        ):
            read(job.model, like=like)
        assert "head.weight" not in read(job.model, like=like, tied="sum")
        edit_with_unshard(job.model, like=like)  # the copies are equal now

    job.train(range(3), between)
    plain.train(range(3), lambda: edit_plain(plain.model))
    expect(unshard.state_dict(job.model) or {}, plain.model.state_dict())


class Tied(nn.Module):
    def __init__(self, first=True, last=True):
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(0)))
        self.first, self.last = first, last

    def forward(self, x):
        x = self.table[x].tanh() if self.first else x
        return x @ self.table.T if self.last else x


@on_two_ranks
def a_tie_across_stages_under_one_name():
    plain, job = Tied(), two_stages([Tied(last=False), Tied(first=False)])
    job.backward(0)
    loss_of(plain(batch(0)[0]), batch(0)[1]).backward()
    calls = []
    with pytest.raises(unshard.AmbiguityError, match="tied='sum'"):
        unshard.map_gradients(job.model, lambda name, grad: calls.append(name))
    unshard.map_gradients(job.model, lambda name, grad: calls.append(name) or -grad, tied="sum")
    assert calls == ["table"] * (dist.get_rank() == 0)
    torch.testing.assert_close(job.modules[0].table.grad, -plain.table.grad)


@on_two_ranks
def bad_edits_raise_everywhere_and_change_nothing():
    with pytest.raises(unshard.UsageError, match="no gradients yet"):
        read(start("fsdp2").model)
    model = after_backward("fsdp2", tied=True).model
    before = read(model)
    mistakes = {
        r"shape \[1, 10\], and has \[10\]": (0, {"gate.weight": torch.ones(WIDTH)}),
        "'gate.wieght' is not among": (0, {"gate.wieght": torch.ones(1, WIDTH)}),
        "is a NoneType": (0, {"gate.weight": None}),
        "got torch.complex64": (0, {"gate.weight": torch.ones(1, WIDTH) * 1j}),
        "tied to 'embed.weight'": (0, {"head.weight": torch.ones(VOCABULARY, WIDTH)}),
        "frozen": (0, {"layers.0.fc.bias": torch.ones_like(new_net().layers["0"].fc.bias)}),
        "Only rank 0 has": (1, {"gate.weight": torch.ones(1, WIDTH)}),
    }
    for message, (rank, assigned) in mistakes.items():
        kind = unshard.MismatchError if "shape" in message or "complex" in message else unshard.UsageError
        with pytest.raises(kind, match=message), unshard.gradients(model) as grads:
            for grad in grads.values():
                grad.zero_()
            grads.update(assigned if dist.get_rank() == rank else {})
    with pytest.raises(unshard.UsageError, match="removed"), unshard.gradients(model) as grads:
        grads.pop("gate.weight", None)
    with pytest.raises(unshard.UsageError, match="Only rank 0 has"), unshard.gradients(model) as grads:
        grads["gate.weight"].zero_()
    for rank in range(2):
        own = dist.get_rank() == rank
        raised = (
            pytest.raises(ZeroDivisionError)
            if own
            else pytest.raises(unshard.RankError, match=f"On rank {rank}: ZeroDivisionError")
        )
        with raised, unshard.gradients(model) as grads:
            for grad in grads.values():
                grad.zero_()
            _ = 1 / (not own)
    with pytest.raises(unshard.MismatchError, match="must have the shape"):
        unshard.map_gradients(model, lambda name, grad: grad.sum())
    with pytest.raises(unshard.UsageError, match="matches no name"):
        read(model, include="haed.*")
    with pytest.raises(unshard.UsageError, match="takes 'equal' or 'sum'"):
        read(model, tied="mean")
    assert_same_tensors(read(model), before)
    with pytest.raises(unshard.UsageError, match=r"Rank 1 could not.*was cleared"), unshard.gradients(model):
        if dist.get_rank() == 1:
            model.zero_grad()


@on_two_ranks
def ranks_that_an_edit_would_miss():
    for layout in ("ddp", "fsdp1_no_shard"):
        with pytest.raises(unshard.UsageError, match=f"shared with rank {1 - dist.get_rank()}"):
            read(after_backward(layout).model, alone=True)
    own = after_backward("plain", dist.get_rank()).model
    assert_same_tensors(read(own, alone=True), plain_gradients(own))


@on_two_ranks
def an_optimizer_inside_ddp():
    job = start("ddp")
    job.model._register_fused_optim(torch.optim.SGD, 0.1)
    job.backward(0)
    with pytest.raises(unshard.UnsupportedError, match="out of reach"):
        read(job.model)


@pytest.mark.parametrize("job", JOBS)
def test_on_two_ranks(job):
    run_ranks(2, JOBS[job])


def test_gradients_that_were_applied_in_backward_are_named(caplog):
    job = start("plain")
    _apply_optimizer_in_backward(torch.optim.SGD, job.model.head.parameters(), {"lr": 0.1})
    job.backward(0)
    with caplog.at_level(logging.WARNING, "unshard"):
        assert "head.weight" not in read(job.model, exclude="head.*")
        assert not caplog.text
        assert "head.weight" not in read(job.model)
        assert "'head.weight' are out of reach" in caplog.text
    with (
        pytest.raises(unshard.UsageError, match=r"'head.weight' is out of reach"),
        unshard.gradients(job.model) as grads,
    ):
        grads["head.weight"].zero_()
    with pytest.raises(unshard.UnsupportedError, match="out of reach"):
        read(job.model, include="head.*")


def test_odd_parameters():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.scalar, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(0, 3))
            self.half_, self.complex = (nn.Parameter(torch.ones(3, dtype=d)) for d in (torch.bfloat16, torch.cfloat))
            self.strided = nn.Parameter(torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last))
            self.unsaved = nn.Parameter(torch.ones(2))

        def state_dict(self, **options):
            return {name: value for name, value in super().state_dict(**options).items() if name != "unsaved"}

    model = Odd()
    sum((parameter * torch.rand(parameter.shape)).abs().sum() for parameter in model.parameters()).backward()
    before = {name: grad.clone() for name, grad in plain_gradients(model).items()}
    assert_same_tensors(read(model), before)
    unshard.map_gradients(model, lambda name, grad: 2 * grad.to(torch.promote_types(grad.dtype, torch.float64)))
    assert_same_tensors(plain_gradients(model), {name: 2 * grad for name, grad in before.items()})


def test_one_parameter_in_two_stages_of_a_rank_is_not_summed_again():
    first, last = Tied(last=False), Tied(first=False)
    last.table = first.table
    last(first(batch(0)[0])).sum().backward()
    want = first.table.grad.clone()
    assert_same_tensors(read([first, last], tied="sum"), {"table": want})


def test_map_gradients_holds_one_gradient_at_a_time():
    earlier = []

    def watch(name, grad):
        assert all(reference() is None for reference in earlier)
        earlier.append(weakref.ref(grad))

    unshard.map_gradients(after_backward("plain").model, watch)
    assert len(earlier) > 10
