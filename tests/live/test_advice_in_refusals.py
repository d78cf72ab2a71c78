"""Following a refusal's advice on a running model gives the trained model or another refusal, and never a third thing.

Each option that a message names is added to the call, whatever conditions the message sets on it.
"""

import os
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import unshard
from tests.support.editing import plain_gradients
from tests.support.layouts import CPU, new_net, start
from tests.support.models import Block, batch, loss_of
from tests.support.ranks import run_ranks

OPTION = re.compile(
    r"\b(like|replicas|strict|trim_padding|fill_from|exclude|tied|rename|trainable_only)=('[^']*'|\{.*?\}|True|False)?"
)


def outcomes(call, answers, given=None):
    """Follows every piece of advice, to any depth. `answers` are the values for options that come without one."""
    given = given or {}
    try:
        return [call(**given)]
    except unshard.UnshardError as error:
        advised = OPTION.findall(str(error))
        assert "differ" not in str(error) or re.search(r"by \S+% of their size|shape of|by a prefix", str(error)), error
    results = []
    for name, text in advised:
        value = eval(text) if text else answers.get(name)
        if name == "replicas":
            assert value not in given.get(name, ())
            value = [*given.get(name, ()), value]
        else:
            assert name not in given, f"{name}= was passed already"
        if value is not None:
            results += outcomes(call, answers, given | {name: value})
    return results


def follow(call, wanted, *, must_succeed, **answers):
    results = outcomes(call, {"fill_from": "base.pt", "exclude": "head.*"} | answers)
    assert bool(results) == must_succeed
    for result in results:
        torch.testing.assert_close(dict(result), dict(wanted))


def stack(seed=0, layers=4):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(layers)))


def taking(model):
    return partial(unshard.state_dict, model, everywhere=True)


def loading(state, build):
    def load(**options):
        unshard.load("source.pt", model := build(), **options)
        return unshard.state_dict(model, everywhere=True)

    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(state, "source.pt")
    dist.barrier()
    return load


def copies_that_differ():
    rank = dist.get_rank()
    own = nn.Sequential(*list(stack())[2 * rank : 2 * rank + 2])
    for model in (own, pipelining.PipelineStage(own, rank, 2, CPU)):
        follow(taking(model), stack().state_dict(), must_succeed=True, like=stack)
        follow(taking(model), {}, must_succeed=False, like=partial(stack, layers=2))

    # Slices of a norm's weight are all near one, and still are not copies.
    whole = {"weight": 1 + torch.randn(16, generator=torch.Generator().manual_seed(0)) / 1000}
    half = nn.ParameterDict({"weight": whole["weight"].chunk(2)[rank].clone()})
    follow(taking(half), whole, must_succeed=True, like=whole)
    follow(taking(half), whole, must_succeed=False, like=half.state_dict())

    for error in (2e-7, 1e-4):
        model = stack()
        model[0].fc.weight.data *= 1 + rank * error
        follow(taking(model), stack().state_dict(), must_succeed=True, like=stack)

    job = start("gpipe", tied=True)
    job.train(range(1))
    follow(partial(unshard.gather, job.model, into=new_net(tied=True)), {}, must_succeed=False, like=new_net(tied=True))


def checkpoints_that_do_not_fit():
    state = new_net().state_dict()
    if dist.get_rank() == 0:
        torch.save(new_net(5).state_dict(), "base.pt")
    for layout in ("fsdp2", "gpipe"):
        build = lambda layout=layout: start(layout, seed=1).model  # noqa: E731
        check = partial(follow, like=new_net())
        lacking = {name: value for name, value in state.items() if not name.startswith("layers.3")}
        check(loading(lacking, build), state, must_succeed=False)
        check(loading(new_net(layers=6).state_dict(), build), state, must_succeed=False)
        check(loading({f"model.{name}": value for name, value in state.items()}, build), state, must_succeed=True)
        for rows, is_padding in ((26, False), (32, True)):
            longer = {n: torch.cat([state[n], torch.zeros(rows - 23, 10)]) for n in ("embed.weight", "head.weight")}
            check(loading(state | longer, build), state, must_succeed=is_padding)

    tied = new_net(tied=True).state_dict()
    once = {name: value for name, value in tied.items() if name != "head.weight"}
    follow(loading(once, lambda: start("gpipe", seed=1).model), tied, must_succeed=True, like=new_net(tied=True))
    follow(loading(state, partial(new_net, 1, tied=True)), {}, must_succeed=False, like=new_net(tied=True))
    deeper = loading(new_net(layers=6).state_dict(), lambda: start("traced").model)
    follow(partial(deeper, like=new_net()), {}, must_succeed=False)
    job = start("fsdp2", layers=2)
    follow(partial(taking(job.model), like=new_net()), {}, must_succeed=False)
    follow(partial(unshard.gather, job.model, into=new_net), {}, must_succeed=False, like=new_net())


def gradients_of(model):
    def read(**options):
        with unshard.gradients(model, **options) as grads:
            shared = [dict(grads)]
        dist.broadcast_object_list(shared)
        return shared[0]

    return read


def gradients_that_differ():
    job, plain = start("gpipe", tied=True), start("plain", tied=True)
    job.backward(0)
    plain.backward(0)
    for given in ({"like": plain.model}, {"tied": "sum"}):
        call = partial(gradients_of(job.model), **given)
        follow(call, plain_gradients(plain.model), must_succeed=True, like=plain.model)

    rank, whole = dist.get_rank(), stack(layers=2)
    whole(torch.ones(10)).sum().backward()
    follow(gradients_of(nn.Sequential(whole[rank])), plain_gradients(whole), must_succeed=True, like=whole)

    own, both = new_net(layers=1), new_net(layers=1)
    loss_of(own(batch(rank)[0]), batch(rank)[1]).backward()
    (sum(loss_of(both(batch(step)[0]), batch(step)[1]) for step in range(2)) / 2).backward()
    follow(gradients_of(own), plain_gradients(both), must_succeed=True, like=both)


def in_folder(folder, cases):
    os.chdir(folder)
    cases()


@pytest.mark.parametrize("cases", [copies_that_differ, checkpoints_that_do_not_fit, gradients_that_differ])
def test_advice_leads_to_the_trained_model_or_to_a_refusal(tmp_path, cases):
    run_ranks(2, in_folder, tmp_path, cases)
