"""Real architectures through a pipeline with the docs' recipe, judged by the logits of one process's training."""

import copy
import logging
import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining

import unshard
from tests.support.docs import run_example
from tests.support.layouts import CPU, adam, new_net, scheduled, start
from tests.support.models import batch, loss_of
from tests.support.old_torch import IS_OLD
from tests.support.ranks import run_ranks

BATCHES = torch.randint(1, 29, (3, 2, 8, 5), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": 29, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
# The class, its config, the head's name, and the modules that stages begin with.
CASES = {
    "gpt2": (
        "GPT2LMHeadModel",
        SMALL | {"n_positions": 6, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
        "lm_head.weight",
        ["transformer.h.1"],
    ),
    "llama": ("LlamaForCausalLM", SMALL | {"intermediate_size": 12}, "lm_head.weight", ["model.layers.1"]),
    "bert": (
        "BertForMaskedLM",
        SMALL | NO_DROPOUT | {"intermediate_size": 12, "max_position_embeddings": 6},
        "cls.predictions.decoder.weight",
        ["bert.encoder.layer.1"],
    ),
}
T5 = {"vocab_size": 29, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
T5 |= {"use_cache": False, "decoder_start_token_id": 0}
CASES["t5"] = ("T5ForConditionalGeneration", T5, "lm_head.weight", ["decoder.block.0"])


def build(case, seed=0, **changes):
    import transformers

    kind = getattr(transformers, CASES[case][0])
    torch.manual_seed(seed)
    return kind(kind.config_class(**CASES[case][1] | {"tie_word_embeddings": True} | changes))


def inputs_of(model, tokens):
    """An encoder and decoder takes the tokens, their mask, and the decoder's tokens."""
    return (tokens, torch.ones_like(tokens), tokens.flip(1)) if "T5" in type(model).__name__ else (tokens,)


def logits_of(model, tokens=BATCHES[0, 0]):
    output = model(*inputs_of(model, tokens))
    return output if torch.is_tensor(output) else output.logits


def token_loss(output, targets):
    return loss_of((output if torch.is_tensor(output) else output[0]).flatten(0, -2), targets.flatten())


def trained_alone(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for tokens, targets in batches:
        optimizer.zero_grad()
        token_loss(logits_of(model, tokens), targets).backward()
        optimizer.step()
    return model


def send_dense_tensors():
    """gloo moves only contiguous tensors, and attention masks and position biases are views."""
    allocate, send = pipelining.stage._make_tensor_from_meta, dist.ProcessGroup.send
    pipelining.stage._make_tensor_from_meta = lambda *args, **kwargs: allocate(*args, **kwargs).contiguous()
    dist.ProcessGroup.send = lambda group, tensors, *args: send(group, [t.contiguous() for t in tensors], *args)


def traced_stage(case, seed=1):
    model, split = build(case, seed), dict.fromkeys(CASES[case][3], pipelining.SplitPoint.BEGINNING)
    pipe = pipelining.pipeline(model, inputs_of(model, BATCHES[0, 0, :2]), split_spec=split)
    return pipe.build_stage(dist.get_rank(), CPU)


def assert_same_logits(got, wanted, tokens=BATCHES[0, 0]):
    torch.testing.assert_close(logits_of(got, tokens), logits_of(wanted, tokens), atol=2e-5, rtol=0)


def loaded(model, state):
    model.load_state_dict(torch.load(state) if isinstance(state, str) else state)
    return model


def save_stages(stages, folder):
    os.makedirs(folder, exist_ok=True)
    for stage in stages:
        torch.save(stage.submod.state_dict(), f"{folder}/stage{stage.stage_index}.pt")
    dist.barrier()


def run_recipe(make, stages, kind, head, batches):
    is_first = any(stage.is_first for stage in stages)
    names = {"torch": torch, "unshard": unshard, "device": CPU, "loss_fn": token_loss, "head": head}
    batches = [(inputs_of(make(), tokens) if is_first else (), targets) for tokens, targets in batches]
    names = run_example("Tied weights", **names, Net=make, stages=stages, Schedule=kind, batches=batches)
    return names["schedule"], names["optimizer"]


def with_the_recipe(case):
    make, stage = partial(build, case), traced_stage(case)
    make().save_pretrained("pretrained")  # which only rank 0 writes
    if dist.get_rank() == 0:
        torch.save(make(2).state_dict(), "plain.pt")
    dist.barrier()
    assert not unshard.load("pretrained", stage).missing  # the config alone shows the ties
    assert_same_logits(unshard.gather(stage, into=partial(make, 3), everywhere=True), make())

    schedule, optimizer = run_recipe(make, [stage], pipelining.Schedule1F1B, CASES[case][2], BATCHES[:2])
    wanted = trained_alone(make(), BATCHES[:2])
    assert_same_logits(unshard.gather(schedule, into=partial(make, 3), everywhere=True), wanted)
    assert_same_logits(loaded(make(3), unshard.state_dict(schedule, like=make().state_dict(), everywhere=True)), wanted)
    with pytest.raises(unshard.AmbiguityError, match="like="):
        unshard.map_gradients(schedule, lambda name, grad: None, tied="sum")
    unshard.save("by-name.pt", schedule, optimizer)
    unshard.save("sharded", schedule, optimizer)
    save_stages([stage], "stages")
    for source in ("checkpoint.pt", "by-name.pt", "sharded"):
        before = copy.deepcopy(optimizer.state_dict()["state"])
        assert not unshard.load(source, schedule, optimizer).inexact
        torch.testing.assert_close({key: optimizer.state_dict()["state"][key] for key in before}, before)
    if dist.get_rank():
        return

    for like in ("plain.pt", "pretrained"):
        unshard.convert("stages", "from-stages.pt", like=like, overwrite=True)
        assert_same_logits(loaded(make(3), "from-stages.pt"), wanted)
    unshard.convert("stages", "served", like="pretrained")
    assert_same_logits(type(wanted).from_pretrained("served"), wanted)
    unshard.convert("stages", "no-option.pt")
    assert torch.equal(torch.load("no-option.pt")[CASES[case][2]], torch.load("from-stages.pt")[CASES[case][2]])

    unshard.convert("sharded", "ordered.pt", like="plain.pt", part="all")
    for file in map(torch.load, ("checkpoint.pt", "ordered.pt")):
        stock = torch.optim.AdamW((model := loaded(make(3), file["model_state_dict"])).parameters())
        stock.load_state_dict(file["optimizer_state_dict"])
        assert_same_logits(trained_alone(model, BATCHES[2:], stock), trained_alone(make(), BATCHES))
    unshard.convert("sharded", "unordered.pt", part="all")
    for file in map(torch.load, ("by-name.pt", "unordered.pt")):
        with pytest.raises(ValueError, match="different number of parameter groups"):
            stock.load_state_dict(file["optimizer_state_dict"])


def without_summing(case):
    """Stock training leaves the embedding and the head apart, and so trains the untied model."""
    stage, untied = traced_stage(case, seed=0), partial(build, case, tie_word_embeddings=False)
    schedule = pipelining.ScheduleGPipe(stage, 4, loss_fn=token_loss)
    optimizer = torch.optim.AdamW(stage.submod.parameters())
    schedule.step(BATCHES[0, 0]) if stage.is_first else schedule.step(target=BATCHES[0, 1])
    optimizer.step()
    wanted = trained_alone(loaded(untied(), build(case).state_dict()), BATCHES[:1])
    tied = build(case)
    for attempt in (partial(unshard.gather, into=tied), partial(unshard.state_dict, like=tied)):
        with pytest.raises(unshard.MismatchError, match=r"differ by [\d.]+% .* untied") as refusal:
            attempt(schedule)
        assert "replicas" not in str(refusal.value)
    assert_same_logits(unshard.gather(schedule, into=untied, everywhere=True), wanted)
    save_stages([stage], "drifted")
    dcp.save(stage.submod.state_dict(), checkpoint_id="dcp")
    unshard.save("resumable", schedule, optimizer, like=tied)
    unshard.load("resumable", schedule, optimizer, like=tied)
    assert_same_logits(unshard.gather(schedule, into=untied, everywhere=True), wanted)
    if dist.get_rank():
        return
    with pytest.raises(unshard.MismatchError, match="untied"):
        unshard.convert("drifted", "refused.pt", like="plain.pt")
    with pytest.raises(unshard.MismatchError, match="DCP may then have kept the tracer's untrained copy"):
        unshard.convert("dcp", "refused.pt", like="plain.pt")
    assert not Path("refused.pt").exists()
    assert any(
        "tie_word_embeddings false" in line for line in unshard.convert("drifted", "untied", like="pretrained").notices
    )
    assert_same_logits(type(wanted).from_pretrained("untied"), wanted)
    with pytest.raises(unshard.AmbiguityError, match=re.escape("replicas='lm_head.weight=last'")):
        unshard.convert("drifted", "advised.pt")
    unshard.convert("drifted", "advised.pt", replicas="lm_head.weight=last")
    unshard.load("advised.pt", model := untied(3), alone=True)
    assert_same_logits(model, wanted)


def architectures(folder):
    logging.getLogger("transformers").setLevel(logging.ERROR)
    send_dense_tensors()
    for number, case in enumerate(CASES):
        (folder / str(number)).mkdir(exist_ok=True)
        os.chdir(folder / str(number))
        with_the_recipe(case)
        dist.barrier()
        if case in ("gpt2", "llama"):
            without_summing(case)


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD, reason="its tracer does not take these models")
def test_a_traced_language_model_comes_back(tmp_path):
    run_ranks(2, architectures, tmp_path)


def v_shaped(kind):
    """Rank 0 has the first stage and the last. `kind` says whether they share the tied parameter."""
    modules = [new_net(1, tied=True).as_stage(index, 4) for index in range(4)]
    if kind == "shared":
        modules[3].head.weight = modules[0].embed.weight
    if kind == "traced":
        split = {f"layers.{index}": pipelining.SplitPoint.BEGINNING for index in (1, 2, 3)}
        pipe = pipelining.pipeline(new_net(1, tied=True), (batch(0)[0][:2],), split_spec=split)
        stages = [pipe.build_stage(index, CPU) for index in (dist.get_rank(), 3 - dist.get_rank())]
        for stage in stages:
            stage._get_init_p2p_neighbors_ops = list  # a warm-up in which a rank sends to itself, which gloo cannot
        return stages
    return [pipelining.PipelineStage(modules[index], index, 4, CPU) for index in (dist.get_rank(), 3 - dist.get_rank())]


def zero_bubble(folder):
    os.chdir(folder)
    make, batches = partial(new_net, tied=True), [batch(step) for step in range(3)]
    unshard.save("pretrained", make())
    for kind in ("separate", "shared", "traced"):
        schedule, _ = run_recipe(make, v_shaped(kind), pipelining.ScheduleZBVZeroBubble, "head.weight", batches)
        got = unshard.gather(schedule, into=make, everywhere=True)
        assert_same_logits(got, trained_alone(make(), batches), batch(0)[0])
        if dist.get_rank() == 0:
            os.remove("checkpoint.pt")

    stages = v_shaped("shared")
    job = scheduled(pipelining.ScheduleZBVZeroBubble(stages, 4, loss_fn=loss_of), stages, None)
    job.backward(0)
    loss_of((plain := new_net(1, tied=True))(batch(0)[0]), batch(0)[1]).backward()
    assert dist.get_rank() or not torch.allclose(stages[0].submod.embed.weight.grad, plain.embed.weight.grad, atol=1e-3)
    with pytest.raises(unshard.UnsupportedError, match="scale_grads=False"):
        unshard.map_gradients(job.model, lambda name, grad: None, like=plain, tied="sum")


def test_one_rank_with_both_ends(tmp_path):
    run_ranks(2, zero_bubble, tmp_path)


def summed_once():
    job, plain = start("gpipe", tied=True), start("plain", tied=True)
    own = job.modules[0].head.weight if dist.get_rank() else job.modules[0].embed.weight
    for step, set_to_none in enumerate((True, False, True)):
        for one in (job, plain):
            one.optimizer.zero_grad(set_to_none)
            one.backward(step)
        with pytest.raises(unshard.AmbiguityError, match=r"may be tied\. Pass like="):
            unshard.map_gradients(job.model, lambda name, grad: None, tied="sum")
        for factor in (2, 4):
            unshard.map_gradients(job.model, lambda name, grad: 2 * grad, like=plain.model, tied="sum")
            torch.testing.assert_close(own.grad, factor * plain.model.embed.weight.grad)
        job.backward(step)
        with pytest.raises(unshard.UsageError, match="count a part twice"):
            unshard.map_gradients(job.model, lambda name, grad: None, like=plain.model, tied="sum")
        torch.optim.SGD([own], lr=0.0).step()


class Offset(nn.Module):
    """Two of these in a row get equal gradients, which are still only the halves of a tied weight's."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x + self.offset


def equal_halves():
    stage = pipelining.PipelineStage(Offset(), dist.get_rank(), 2, CPU)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda output, _: (1 * output).sum())
    for _ in range(2):
        stage.submod.zero_grad()
        schedule.step(torch.ones(2, 3)) if stage.is_first else schedule.step(target=torch.ones(2))
        unshard.map_gradients(schedule, lambda name, grad: None, tied="sum")
        assert stage.submod.offset.grad.tolist() == [2, 2, 2]


def overflow():
    def clip(grads):
        norm = sum(grad.norm() for grad in grads.values())
        for grad in grads.values():
            grad *= norm.clamp(max=1) + 0 * norm

    job, like, scaler = start("gpipe", tied=True), new_net(tied=True), torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.scale(torch.ones(1))
    job.backward(0)
    if dist.get_rank() == 0:
        job.modules[0].embed.weight.grad[0, 0] = torch.inf
    scaler.unscale_(job.optimizer)
    with unshard.gradients(job.model, like=like, tied="sum") as grads:
        clip(grads)
    scaler.step(job.optimizer)
    got = unshard.gather(job.model, into=like, everywhere=True)  # which also shows that the tie holds
    assert all(parameter.isfinite().all() for parameter in got.parameters())


def sums():
    summed_once()
    equal_halves()
    overflow()


def test_tied_gradients_are_summed_once_and_an_overflow_stays_in_its_stage():
    run_ranks(2, sums)


def groups(folder):
    def grouped(model, order=list):
        named = order(model.named_parameters())
        return [{"params": [p for _, p in named if p.dim() == dim], "weight_decay": dim / 10} for dim in (2, 1)]

    job, plain = start("traced"), start("plain")
    job.optimizer, plain.optimizer = adam(grouped(job.modules[0])), adam(grouped(plain.model))
    job.train(range(2))
    plain.train(range(2))
    unshard.save(folder / "grouped.pt", job.model, job.optimizer, like=new_net)
    (stock := adam(grouped(new_net()))).load_state_dict(torch.load(folder / "grouped.pt")["optimizer_state_dict"])
    torch.testing.assert_close(stock.state_dict()["state"], plain.optimizer.state_dict()["state"])
    # Neither groups in an order of their own nor a reference whose file sorts its names tell the plain job's order.
    unshard.save(folder / "a.pt", job.model, adam(grouped(job.modules[0], sorted)), like=new_net)
    unshard.save(folder / "b.pt", job.model, job.optimizer, like=dict(sorted(new_net().state_dict().items())))
    for name in ("a.pt", "b.pt"):
        with pytest.raises(ValueError, match="different number of parameter groups"):
            stock.load_state_dict(torch.load(folder / name)["optimizer_state_dict"])


def test_groups_are_put_in_the_plain_order_only_where_that_is_known(tmp_path):
    run_ranks(2, groups, tmp_path)
