"""Models in other libraries' wrappers, older names, and optimizers that keep their state in other ways than torch's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import adam, new_net, start
from tests.support.models import Net, batch, loss_of, train
from tests.support.ranks import run_ranks


def averaged(*seeds, wrap=lambda model: model):
    average = AveragedModel(wrap(new_net(9)))
    for seed in seeds:
        average.update_parameters(wrap(new_net(seed)))
    return average


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_an_averaged_model_comes_out_plain(wrap):
    average = averaged(0, 1, wrap=wrap)
    wanted = averaged(0, 1).module.state_dict()
    assert_same_tensors(unshard.state_dict(average), wanted)
    assert_same_tensors(unshard.gather(average, into=new_net).state_dict(), wanted)
    torch.save(average.state_dict(), "swa.pt")
    assert "AveragedModel" in unshard.convert("swa.pt", "plain.pt").notices[0]
    unshard.save("live.pt", average)
    for path in ("plain.pt", "live.pt"):
        assert_same_tensors(torch.load(path), wanted)
    unshard.load("swa.pt", plain := new_net(3))
    assert_same_tensors(plain.state_dict(), wanted)


def test_an_average_resumes_with_its_count():
    torch.save(averaged(0, 1).state_dict(), "stock.pt")
    unshard.save("folder", averaged(0, 1))
    unshard.save("named.pt", averaged(0, 1), keep_names=True)
    for path in ("stock.pt", "folder", "named.pt"):
        unshard.load(path, resumed := averaged())
        resumed.update_parameters(new_net(2))
        assert_same_tensors(resumed.state_dict(), averaged(0, 1, 2).state_dict())
    unshard.save("weights.safetensors", averaged(0, 1))
    assert "start again from zero" in unshard.load("weights.safetensors", averaged()).notices[0]


def private(seed):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    torch.manual_seed(seed)
    model = GradSampleModule(plain := nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    return (
        plain,
        model,
        DPOptimizer(adam(model.parameters()), noise_multiplier=0, max_grad_norm=1, expected_batch_size=2),
    )


def test_opacus():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(3)[:2]).sum().backward()
        with pytest.raises(unshard.UnsupportedError, match="attach_step_hook"):
            unshard.map_gradients(model, lambda name, grad: None)
        optimizer.step()

    plain, model, optimizer = private(0)
    step(model, optimizer)
    assert_same_tensors(unshard.state_dict(model), plain.state_dict())
    torch.save({"module_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}, "stock.pt")
    unshard.convert("stock.pt", "plain.pt")
    assert_same_tensors(torch.load("plain.pt"), plain.state_dict())
    unshard.save("folder", model, optimizer)
    step(model, optimizer)
    for path in ("stock.pt", "folder"):
        resumed, *job = private(1)
        unshard.load(path, *job)
        step(*job)
        assert_same_tensors(resumed.state_dict(), plain.state_dict())

    optimizer.attach_step_hook(lambda _: unshard.map_gradients(model, lambda name, grad: grad.zero_()))
    step(model, optimizer)
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_child_of_the_users_that_has_opacus_name_still_round_trips():
    torch.save(nn.ModuleDict({"_module": Net()}).state_dict(), "stock.pt")
    unshard.save("folder", nn.ModuleDict({"_module": Net()}))
    for path in ("stock.pt", "folder"):
        unshard.load(path, model := nn.ModuleDict({"_module": Net(1)}))
        assert_same_tensors(model["_module"].state_dict(), Net().state_dict())


def test_older_names_load_as_they_do_in_torch():
    def build(norm):
        return nn.Sequential(norm(nn.Conv1d(2, 3, 3)), nn.BatchNorm1d(3))

    state = dict(build(nn.utils.weight_norm).state_dict())
    del state["1.num_batches_tracked"]
    torch.save(state, "old.pt")
    stock, ours = (build(nn.utils.parametrizations.weight_norm) for _ in range(2))
    stock.load_state_dict(state)
    assert "num_batches_tracked" in unshard.load("old.pt", ours).notices[0]
    assert_same_tensors(ours.state_dict(), stock.state_dict())
    torch.save(stock.state_dict(), "like.pt")
    unshard.convert("old.pt", "new.pt", like="like.pt")
    assert_same_tensors(torch.load("new.pt"), stock.state_dict())
    torch.save({name: value for name, value in state.items() if name != "1.running_mean"}, "lacking.pt")
    with pytest.raises(unshard.MismatchError, match="running_mean"):
        unshard.load("lacking.pt", ours)


@pytest.mark.parametrize("kind, is_reported", [(torch.optim.AdamW, True), (torch.optim.SGD, False)])
def test_empty_optimizer_state_is_reported(kind, is_reported):
    model = new_net()
    torch.save({"model": model.state_dict(), "optimizer": kind(model.parameters()).state_dict()}, "empty.pt")
    report = unshard.load("empty.pt", model, kind(model.parameters()), rng=False)
    assert ["is empty" in line for line in report.inexact] == [True] * is_reported
    assert ["is empty" in line for line in unshard.convert("empty.pt", "b.pt", part="all").notices] == [
        True
    ] * is_reported


class CountsInGroup(torch.optim.Optimizer):
    """Adam with the settings and the step count of Apex's FusedAdam."""

    def __init__(self, parameters):
        settings = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        count, (first, second) = group.get("step", 0) + 1, group["betas"]
        group["step"] = count
        for p in (p for p in group["params"] if p.grad is not None):
            mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p)).lerp_(p.grad, 1 - first)
            square = self.state[p].setdefault("exp_avg_sq", torch.zeros_like(p)).lerp_(p.grad**2, 1 - second)
            p -= group["lr"] * mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])


@pytest.mark.parametrize("first", [0, 1])
def test_the_step_count_carries_between_the_group_and_the_state(first):
    model, wanted = new_net(), new_net()
    train(wanted, torch.optim.Adam(wanted.parameters()), range(10))
    for turn, kind in enumerate((0, 1, 1, 0, 1)):
        optimizer = (torch.optim.Adam, CountsInGroup)[kind ^ first](model.parameters())
        if turn:
            unshard.load("run", model, optimizer)
        train(model, optimizer, range(2 * turn, 2 * turn + 2))
        unshard.save("run", model, optimizer, overwrite=True, sync=False)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())


class OptimState8bit(torch.Tensor):
    """Like torchao's, it has no storage of its own, and only its own code knows its values."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        raise NotImplementedError(operation)


def test_quantized_state_is_refused_before_anything_changes(tmp_path):
    model = nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    unshard.save("stock.pt", model, optimizer)
    optimizer.step()
    optimizer.state[model.weight]["exp_avg"] = OptimState8bit(torch.zeros(4, 4, dtype=torch.uint8))
    before = copy.deepcopy(model.state_dict())
    for verb, path in ((unshard.save, "out"), (unshard.load, "stock.pt")):
        with pytest.raises(unshard.UnsupportedError, match="AdamW keeps 'exp_avg' in the class OptimState8bit"):
            verb(path, model, optimizer)
    assert_same_tensors(model.state_dict(), before)
    assert not (tmp_path / "out").exists()


def optimizer_on_one_rank(folder):
    for layout in ("gpipe", "zero"):
        job = start(layout)
        with pytest.raises(unshard.RankError, match="and rank 1 none") as refusal:
            unshard.save(folder / "out", job.model, None if dist.get_rank() else job.optimizer)
        assert refusal.value.ranks == [1] and not (folder / "out").exists()
    job = start("gpipe")
    job.modules[0].requires_grad_(dist.get_rank() == 1)
    unshard.save(folder / "frozen", job.model, job.optimizer if dist.get_rank() else None)


def test_an_optimizer_must_come_from_every_rank_that_trains(tmp_path):
    run_ranks(2, optimizer_on_one_rank, tmp_path)


def around_fsdp1():
    tokens, targets = batch(0)
    for layout in ("fsdp1", "fsdp1_flat"):
        job = start(layout)
        with unshard.detached(job.model) as model:
            with pytest.raises(unshard.UsageError, match="into="):
                model.module(tokens)  # as generate() does
            assert torch.equal(model(tokens), new_net()(tokens))
        assert job.train(range(1)) == [loss_of(new_net()(tokens), targets).item()]


def test_a_call_around_fsdp1s_wrapper_is_refused():
    run_ranks(2, around_fsdp1)
