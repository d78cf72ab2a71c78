"""A load continues the saved run, or is refused before anything changes."""

import copy
import os
from collections import defaultdict, deque
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from pytorch_optimizer import Lookahead
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage
from torch.optim.lr_scheduler import LambdaLR

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny


def net(names="abcd", seed=0):
    layers = {}
    for name in names:
        torch.manual_seed(seed + ord(name))
        layers[name] = nn.Linear(4, 4, bias=False)
    return nn.ModuleDict(layers)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = sum(ord(name[-8]) * (weight - 1).square().mean() for name, weight in model.named_parameters())
        loss.backward(), optimizer.step(), losses.append(loss.item())
    return losses


class WarmingUp(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 1e-4 * self.count
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


class Pair:
    """Two optimizers as one, without a base class."""

    def __init__(self, parameters):
        self.both = [torch.optim.Adam(parameters[:2]), torch.optim.SGD(parameters[2:], 1e-3, momentum=0.9)]

    def step(self):
        [one.step() for one in self.both]

    def zero_grad(self):
        [one.zero_grad() for one in self.both]

    def state_dict(self):
        return {"both": [one.state_dict() for one in self.both]}

    def load_state_dict(self, state):
        [one.load_state_dict(own) for one, own in zip(self.both, state["both"], strict=True)]


WRAPPERS = {
    "subclass": lambda parameters: WarmingUp(parameters, momentum=0.9),
    "lookahead": lambda parameters: Lookahead(torch.optim.Adam(parameters), k=4),
    "pair": Pair,
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_an_optimizers_own_state_dict_goes_through_every_file(kind):
    def build(seed):
        return (model := net(seed=seed)), WRAPPERS[kind](list(model.parameters()))

    train(*(job := build(0)), 3)
    unshard.save("ours", *job)
    unshard.convert("ours", "converted.pt", part="all")
    torch.save({"model": job[0].state_dict(), "optimizer": job[1].state_dict()}, "theirs.pt")
    unbroken = train(*job, 5)
    for path in ("ours", "converted.pt", *(["theirs.pt"] if kind != "pair" else [])):
        unshard.load(path, *(job := build(1)))
        assert train(*job, 5) == unbroken, path
    stock, job = torch.load("converted.pt"), build(1)
    job[0].load_state_dict(stock["model_state_dict"]), job[1].load_state_dict(stock["optimizer_state_dict"])
    assert train(*job, 5) == unbroken


def test_state_that_is_missing_or_goes_by_other_positions():
    unshard.save("plain", model := net(), torch.optim.SGD(model.parameters(), momentum=0.9))
    with pytest.raises(unshard.MismatchError, match="keeps 'count'"):
        unshard.load("plain", model, WarmingUp(model.parameters(), momentum=0.9))
    assert (
        "'count'" in unshard.load("plain", model, WarmingUp(model.parameters(), momentum=0.9), strict=False).inexact[0]
    )
    unshard.save("slow", model, WRAPPERS["lookahead"](list(model.parameters())))
    with pytest.raises(unshard.MismatchError, match="by the position of each parameter"):
        unshard.load("slow", model, WRAPPERS["lookahead"](list(model.parameters())[::-1]))


def test_values_in_a_group_keep_their_types():
    values = {
        "dtype": torch.bfloat16,
        "device": torch.device("cpu"),
        "pair": (1, 2.0),
        "nested": {"a": [torch.float16]},
    }
    unshard.save("saved", model := net(), torch.optim.SGD([{"params": model.parameters(), "rule": abs, **values}]))
    unshard.load("saved", model, optimizer := torch.optim.SGD([{"params": model.parameters(), "rule": max}]))
    assert {key: optimizer.param_groups[0][key] for key in (*values, "rule")} == values | {"rule": max}


class Owned(torch.optim.Optimizer):
    """As in distributed Muon, one rank keeps each parameter's momentum, and sends the others the result."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            if (owner := number % dist.get_world_size()) == dist.get_rank():
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter -= 1e-3 * momentum.mul_(0.9).add_(parameter.grad)
            dist.broadcast(parameter.data, owner)


def owned_job(folder, first, steps):
    optimizer = Owned((model := net()).parameters())
    if first:
        assert not unshard.load(folder / f"step-{first}", model, optimizer, rng=False).inexact
    kept, losses = len(optimizer.state), train(model, optimizer, steps)
    unshard.save(folder / f"step-{first + steps}", model, optimizer)
    return kept, losses


def test_state_that_one_rank_keeps_goes_back_to_its_owner(tmp_path):
    unbroken, resumed = run_ranks(2, owned_job, tmp_path / "whole", 0, 8)[0][1], []
    for ranks, first, kept in ((2, 0, [0, 0]), (2, 2, [2, 2]), (3, 4, [4, 4, 4]), (3, 6, [2, 1, 1])):
        results = run_ranks(ranks, owned_job, tmp_path, first, 2)
        assert [count for count, _ in results] == kept
        resumed += results[0][1]
    assert resumed == unbroken


def test_parameters_without_state_in_another_tools_file_are_named():
    train(model := net(), optimizer := torch.optim.Adam(model.parameters()), 1)
    del optimizer.state[model["b"].weight]
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "half.pt")
    assert "'b.weight' is empty" in unshard.load("half.pt", model, torch.optim.Adam(model.parameters())).inexact[0]


def test_state_by_position_needs_the_files_order():
    train(model := net("qkv"), optimizer := torch.optim.Adam(model.parameters()), 1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "theirs.pt")
    with pytest.raises(unshard.MismatchError, match=r"the file has 'q\.weight' where this model has 'k\.weight'"):
        unshard.load("theirs.pt", other := net("kqv"), torch.optim.Adam(other.parameters()))
    unshard.load("theirs.pt", same := net("qkv"), torch.optim.Adam(same.parameters()))


def test_a_stock_optimizer_takes_stages_state_only_in_a_known_order():
    os.mkdir("stages")
    for number, names in enumerate(("ac", "bd")):
        train(stage := net(names), optimizer := torch.optim.Adam(stage.named_parameters()), 1)
        torch.save({"model": stage.state_dict(), "optimizer": optimizer.state_dict()}, f"stages/stage{number}.pt")
    unshard.convert("stages", "joined.pt", part="all")
    with pytest.raises(ValueError, match="number of parameter groups"):
        torch.optim.Adam(net().parameters()).load_state_dict(torch.load("joined.pt")["optimizer_state_dict"])


def test_a_schedulers_values_stay_with_their_groups():
    def build(rates):
        model = net("ab")
        optimizer = torch.optim.SGD([{"params": model[name].parameters(), "lr": lr} for name, lr in rates.items()])
        return model, optimizer, {"scheduler": LambdaLR(optimizer, lambda step: 1.0)}

    *job, extra = build({"a": 0.1, "b": 0.2})
    unshard.save("saved", *job, extra=extra)
    *job, extra = build({"b": 0.2, "a": 0.1})
    with pytest.raises(unshard.MismatchError, match="saved for other parameters"):
        unshard.load("saved", *job, extra=extra)


def stages_with_rates(folder, rates):
    rank = dist.get_rank()
    optimizer = torch.optim.AdamW((model := net("ab"[rank])).parameters(), lr=rates[rank])
    stage, extra = PipelineStage(model, rank, 2, torch.device("cpu")), {"scheduler": LambdaLR(optimizer, lambda _: 1.0)}
    train(model, optimizer, 1)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp"
    )
    unshard.save(folder / "ours", stage, optimizer, extra=extra)
    refusals = []
    for name, objects in (("dcp", None), ("ours", extra)):
        try:
            unshard.load(folder / name, stage, optimizer, extra=objects)
        except unshard.MismatchError:
            refusals.append(name)
    assert optimizer.param_groups[0]["lr"] == rates[rank]
    return refusals


@pytest.mark.parametrize(("rates", "refused"), [((0.1, 0.1), []), ((0.1, 0.2), ["dcp", "ours"])])
def test_one_stages_learning_rate_never_goes_to_another(tmp_path, rates, refused):
    assert run_ranks(2, stages_with_rates, tmp_path, rates) == [refused] * 2


def test_an_optimizer_goes_with_the_trained_weights_and_not_their_average():
    train(model := net(), optimizer := torch.optim.Adam(model.parameters()), 2)
    entries = {"current_model_state": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    torch.save({"state_dict": net(seed=5).state_dict(), **entries}, "last.ckpt")
    unshard.load("last.ckpt", fresh := net(seed=1))
    assert_same_tensors(fresh.state_dict(), net(seed=5).state_dict())
    unshard.load("last.ckpt", fresh, other := torch.optim.Adam(fresh.parameters()))
    assert train(fresh, other, 5) == train(model, optimizer, 5)


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, True),
        ({"rms_norm_eps": 0.1}, True),
        ({"hidden_act": "gelu"}, True),
        ({"pad_token_id": 3, "use_cache": False, "attention_dropout": 0.1}, False),
    ],
)
def test_a_config_that_computes_something_else(change, is_refused):
    unshard.save("saved", tiny("LlamaForCausalLM"))
    model = tiny("LlamaForCausalLM", **change)
    if is_refused:
        with pytest.raises(unshard.MismatchError, match="same_config=False"):
            unshard.load("saved", model)
    unshard.load("saved", model, same_config=not is_refused)


@pytest.mark.parametrize("start", [True, "gaussian", False])
def test_lora_on_the_meta_device_starts_without_effect_or_is_refused(start):
    (base := tiny("LlamaForCausalLM").eval()).save_pretrained("base")
    with torch.device("meta"):
        empty = type(base)(base.config)
    model = get_peft_model(empty, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=start)).eval()
    if start is False:
        with pytest.raises(unshard.UsageError, match=r"lora_A.*uninitialised"):
            unshard.load("base", model, device="cpu")
        return
    unshard.load("base", model, device="cpu")
    assert torch.equal(model(tokens := torch.arange(6)[None]).logits, base(tokens).logits)
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_A" in name)


def test_trainable_only_keeps_the_buffers_that_training_may_change():
    base = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Identity())
    (
        base[2].register_buffer("packed", torch.zeros(4, 4, dtype=torch.int32)),
        base[2].register_buffer("scales", torch.ones(4)),
    )
    (model := copy.deepcopy(base))(torch.randn(8, 4))
    unshard.save("saved", model, trainable_only=True)
    assert {name[0] for name in unshard.open("saved").model} == {"1"}
    unshard.load("saved", base, trainable_only=True)
    assert_same_tensors(base.state_dict(), model.state_dict())


def accumulate_tied():
    rank, weight = dist.get_rank(), (model := net("t" + "ab"[dist.get_rank()]))["t"].weight
    stage, optimizer = PipelineStage(model, rank, 2, torch.device("cpu")), torch.optim.SGD([weight], 0.1)

    def backward_and_sum():
        (weight.sum() * (rank + 1)).backward()
        unshard.map_gradients(stage, lambda *_: None, tied="sum")
        return weight.grad[0, 0].item()

    sums = [backward_and_sum(), optimizer.step(), optimizer.zero_grad(set_to_none=False), backward_and_sum()]
    with pytest.raises(unshard.UsageError, match="count a part twice"):
        backward_and_sum()
    return sums[::3]


def test_tied_gradients_are_summed_once_for_a_step():
    assert run_ranks(2, accumulate_tied) == [[3, 3]] * 2


@pytest.mark.parametrize("layout", ["nested", "flattened"])
def test_a_dcp_folder_resumes_in_unshard_and_after_a_conversion_in_its_own_job(layout):
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")

    def build(seed):
        optimizer = torch.optim.AdamW((model := net(seed=seed)).parameters())
        return model, optimizer, LambdaLR(optimizer, partial(pow, 0.5))

    def state_of(model, optimizer, scheduler):
        weights, moments = get_state_dict(model, optimizer, options=options)
        if layout == "nested":
            return {"app": {"net": weights, "optim": moments, "step": 2}, "scheduler": scheduler}
        return {**weights, "optimizer": moments, "scheduler": scheduler}

    train(*(job := build(0))[:2], 2), job[2].step()
    dcp.save(state_of(*job), checkpoint_id="theirs", no_dist=True)
    unbroken = train(*job[:2], 5)
    unshard.load("theirs", *(job := build(1))[:2], extra={"scheduler": job[2]})
    assert train(*job[:2], 5) == unbroken and job[2].last_epoch == 1
    unshard.convert("theirs", "converted", to="dcp", part="all")
    dcp.load(state := state_of(*(job := build(1))), checkpoint_id="converted", no_dist=True)
    moments = state["app"]["optim"] if layout == "nested" else state["optimizer"]
    set_state_dict(*job[:2], model_state_dict=job[0].state_dict(), optim_state_dict=moments, options=options)
    assert train(*job[:2], 5) == unbroken


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_long_values_come_back_with_their_types_and_stay_out_of_the_manifest(name):
    numbers = list(range(-50_000, 50_000))
    values = {"list": numbers, "tuple": tuple(map(float, numbers)), "bytes": bytes(100_000)}
    values |= {"mixed": [1, 2.0, True, None, float("inf")] * 40, "huge": [2**70] * 5000, "nested": [{"order": numbers}]}
    array = numpy.arange(100_000, dtype="i2").reshape(100, -1).T
    unshard.save(name, net(), extra=values | {"array": array}, per_rank={"order": numbers})
    report = unshard.load(name, net())
    assert (report.extra.pop("array") == array).all() and repr(report.extra) == repr(values)
    assert report.per_rank == {"order": numbers} and unshard.open(name).extra["list"] == numbers
    assert unshard.verify(name).ok and (name != "saved" or os.path.getsize("saved/unshard.json") < 150_000)


def test_a_tied_weight_is_not_resumed_as_two():
    tied, apart = (tiny("LlamaForCausalLM", tie_word_embeddings=ties) for ties in (True, False))
    unshard.save("step", tied, torch.optim.AdamW(tied.parameters()))
    with pytest.raises(unshard.MismatchError, match="trained as one tied weight"):
        unshard.load("step", apart, torch.optim.AdamW(apart.parameters()))
    unshard.load("step", apart, torch.optim.AdamW(apart.parameters()), strict=False)
    assert torch.equal(apart.lm_head.weight, tied.lm_head.weight)


class Tallying(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 1e-4)
        self.tally = defaultdict(int)

    def step(self):
        self.tally[len(self.tally)] += 1
        self.param_groups[0]["momentum"] = len(self.tally) / 10
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "tally": self.tally}

    def load_state_dict(self, state):
        self.tally = state["tally"]
        super().load_state_dict(state)


class Wavy(torch.optim.lr_scheduler.LRScheduler):
    """Its state has another scheduler, a function, a deque and a defaultdict."""

    def __init__(self, optimizer):
        self.inner, self.wave = torch.optim.lr_scheduler.StepLR(optimizer, 2), numpy.cos
        self.recent, self.seen = deque(maxlen=2), defaultdict(list)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 1
        self.recent.append(self.inner.last_epoch), self.seen[self.last_epoch].append(1)
        return [1e-4 * float(2 + self.wave(sum(self.recent) + len(self.seen)))]


@pytest.mark.parametrize("name", ["step", "step.pt"])
def test_state_dicts_get_back_their_containers_and_what_they_hold(name):
    def start():
        optimizer = Tallying((model := net()).parameters())
        return model, optimizer, Wavy(optimizer)

    def go_on(model, optimizer, scheduler, steps):
        return [(train(model, optimizer, 1), scheduler.step()) for _ in range(steps)]

    go_on(*(first := start()), 3)
    unshard.save(name, *first[:2], extra={"scheduler": first[2]})
    unshard.load(name, *(second := start())[:2], extra={"scheduler": second[2]})
    assert go_on(*second, 5) == go_on(*first, 5)
    (third := start())[2].inner = None
    with pytest.raises(unshard.MismatchError, match="lacks a scheduler"):
        unshard.load(name, *third[:2], extra={"scheduler": third[2]})


class WithMasters:
    def __init__(self, parameters):
        self.working = list(parameters)
        self.masters = [one.detach().double().requires_grad_() for one in self.working]
        self.inner = torch.optim.Adam(self.masters)

    def zero_grad(self):
        for one in self.working:
            one.grad = None

    def step(self):
        for master, one in zip(self.masters, self.working, strict=True):
            master.grad = one.grad.double()
        self.inner.step()
        for master, one in zip(self.masters, self.working, strict=True):
            one.data.copy_(master)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "masters": self.masters}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        for master, saved in zip(self.masters, state["masters"], strict=True):
            master.data.copy_(saved)


def test_a_wrapper_that_steps_its_own_copies_resumes_as_its_refusal_advises():
    first, second = ((model, WithMasters(model.parameters())) for model in (net(), net(seed=1)))
    train(*first, 3)
    with pytest.raises(unshard.UsageError, match="pass it in per_rank="):
        unshard.save("step", *first)
    unshard.save("step", first[0], per_rank={"optimizer": first[1]})
    unshard.load("step", second[0], per_rank={"optimizer": second[1]})
    assert train(*second, 5) == train(*first, 5)
