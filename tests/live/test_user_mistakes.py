"""Natural mistakes and traps, each of which would otherwise give a wrong result without a word."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed import pipelining

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import CPU, adam, new_net, scheduled, start
from tests.support.models import Net, batch, loss_of, train
from tests.support.ranks import run_ranks


def ranks_disagree(folder):
    rank, job = dist.get_rank(), start("fsdp1")
    with pytest.raises(unshard.RankError, match="The ranks disagree"):
        unshard.load(folder / f"{rank}.safetensors", job.model)
    with pytest.raises(unshard.RankError, match="not the same on rank 1 as on rank 0"):
        unshard.load(folder / f"node{rank}/copy.safetensors", job.model)
    with pytest.raises(unshard.RankError, match=r"disagree.*background=True"):
        unshard.save(folder / "never", job.model, background=rank == 0)
    with pytest.raises(unshard.UsageError, match="only rank 0's part of an optimizer"):
        unshard.save(folder / "never", job.model, extra={"optimizer": job.optimizer})
    with pytest.raises(unshard.UsageError, match="takes seconds"):
        unshard.save(folder / "never", job.model, timeout="5")
    unshard.save(folder / f"disk{rank}", job.model, timeout=timedelta(minutes=1))
    unshard.save(folder / "whole", job.model, job.optimizer)
    with pytest.raises(unshard.RankError, match="Other ranks passed an optimizer"):
        unshard.load(folder / "whole", job.model, job.optimizer if rank else None)


def test_ranks_that_disagree_are_refused(tmp_path):
    for rank in range(2):
        (tmp_path / f"node{rank}").mkdir()
        for name in (f"{rank}.safetensors", f"node{rank}/copy.safetensors"):
            save_file(new_net(rank).state_dict(), tmp_path / name)
    run_ranks(2, ranks_disagree, tmp_path)
    assert unshard.diff([tmp_path / "disk0", tmp_path / "disk1"], tmp_path / "0.safetensors").equal


def test_a_plain_tensor_attribute_does_not_stay_on_the_meta_device(tmp_path):
    unshard.save(tmp_path, Net())
    with torch.device("meta"):
        net = Net()
        net.gate.mix = torch.eye(2)
    with pytest.raises(unshard.UsageError, match=r"'gate\.mix' would stay uninitialised"):
        unshard.load(tmp_path, net)
    unshard.load(tmp_path, net, init=lambda model: setattr(model.gate, "mix", torch.eye(2)))
    assert net.gate.mix.tolist() == [[1, 0], [0, 1]]


def resume_a_pipeline(folder):
    def fresh(seed):
        job = start("gpipe", seed, batch_norm=True)
        job.modules[0].layers[str(2 * dist.get_rank())].fc.register_forward_hook(
            lambda *io: torch.dropout(io[2], 0.5, True)
        )
        return job

    first, second = fresh(0), fresh(1)
    first.train(range(2))
    unshard.save(folder / "saved", first.model, first.optimizer)
    losses = first.train(range(2, 4))
    unshard.load(folder / "saved", second.model, second.optimizer)
    assert second.train(range(2, 4)) == losses
    assert_same_tensors(second.modules[0].state_dict(), first.modules[0].state_dict())
    with unshard.detached(first.model) as model:
        unshard.save(folder / "best.safetensors", model)


def test_a_new_schedule_spoils_neither_statistics_nor_dropout(tmp_path):
    run_ranks(2, resume_a_pipeline, tmp_path)
    assert sorted(load_file(tmp_path / "best.safetensors")) == sorted(Net().state_dict())


def traced_and_tied():
    split = {"layers.2": pipelining.SplitPoint.BEGINNING}
    stage = pipelining.pipeline(new_net(tied=True), (batch(0)[0][:4],), split_spec=split).build_stage(
        dist.get_rank(), CPU
    )
    job = scheduled(pipelining.ScheduleGPipe(stage, 2, loss_fn=loss_of), [stage], adam(stage.submod.parameters()))
    job.backward(0)
    with unshard.gradients(job.model, like=new_net(tied=True), tied="sum") as grads:
        gradient = grads.get("embed.weight")
    job.optimizer.step()
    return gradient, unshard.gather(job.model, into=new_net(tied=True))


def test_the_tracers_unused_copy_of_a_tied_weight_is_ignored():
    net = new_net(tied=True)
    loss_of(net(batch(0)[0]), batch(0)[1]).backward()
    adam(net.parameters()).step()
    gradient, plain = run_ranks(2, traced_and_tied)[0]
    torch.testing.assert_close(gradient, net.embed.weight.grad)
    torch.testing.assert_close(plain.head.weight, net.head.weight, atol=1e-4, rtol=0)


def test_a_background_save_stays_where_it_was_sent(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    moved, mkdir = threading.Event(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *arguments: moved.wait() and mkdir(*arguments))
    future = unshard.save("saved", Net(), background=True)
    os.chdir("elsewhere")
    moved.set()
    future.result()
    assert unshard.verify(tmp_path / "saved").ok and not os.listdir()


def test_keep_leaves_other_runs(tmp_path):
    for name in (
        "seed1-step1",
        "seed2-step1",
        "seed2-step2",
        "lr0.1-5",
        "lr0.3-5",
        "lr0.3-6",
        "epoch0-step9",
        "epoch1-step10",
    ):
        unshard.save(tmp_path / name, nn.Linear(1, 1), keep=1, sync=False)
    assert sorted(os.listdir(tmp_path)) == ["epoch1-step10", "lr0.1-5", "lr0.3-6", "seed1-step1", "seed2-step2"]


@pytest.mark.parametrize("kinds", [("exp_avg", "exp_avg_sq"), ("momentum_buffer",)])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_state_without_a_count_of_steps_is_refused_before_anything_changes(tmp_path, kinds, optimizer):
    state = {"weight": {kind: torch.ones(2, 2) for kind in kinds}}
    dcp.save({"model": {"weight": torch.ones(2, 2)}, "optimizer": {"state": state}}, checkpoint_id=tmp_path)
    net = nn.Linear(2, 2, bias=False)
    before, fresh = net.weight.clone(), optimizer(net.parameters())
    with pytest.raises(unshard.MismatchError, match=f"needs a count of steps.*'weight' has only '{kinds[0]}'"):
        unshard.load(tmp_path, net, fresh)
    assert torch.equal(net.weight, before) and not fresh.state


def test_another_optimizer_or_order_of_groups_does_not_pass_silently(tmp_path):
    def groups(net):
        return [{"params": list(net.layers.parameters())}, {"params": list(net.norm.parameters()), "lr": 0.5}]

    net = Net()
    optimizer = torch.optim.Adam(groups(net))
    train(net, optimizer, range(1))
    unshard.save(tmp_path, net, optimizer)
    for kind in (torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam):
        with pytest.raises(unshard.MismatchError, match="another kind of optimizer"):
            unshard.load(tmp_path, net, kind(groups(net)))
    swapped = torch.optim.Adam(groups(net)[::-1])
    with torch.inference_mode():
        assert "another order" in unshard.load(tmp_path, net, swapped).inexact[0]
    assert swapped.param_groups[0]["lr"] == 0.5
    train(net, swapped, range(1))


def save_adapted(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=11, hidden_size=8, intermediate_size=10, num_hidden_layers=1, num_attention_heads=2)
    model = get_peft_model(
        LlamaForCausalLM(config), LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    logits = model(torch.arange(5)[None]).logits.detach()
    torch.distributed.fsdp.fully_shard(model)
    unshard.save(folder / "merged", model, to="hf", merge_lora=True)
    with pytest.raises(unshard.MismatchError, match="merge_lora=True restores them"):
        unshard.save(folder / "apart", model, to="hf")
    return logits


def test_adapters_are_merged_or_refused(tmp_path):
    from transformers import AutoModelForCausalLM

    logits = run_ranks(2, save_adapted, tmp_path)[0]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(torch.arange(5)[None]).logits, logits
    )
    assert not (tmp_path / "apart").exists()


def test_a_scheduler_of_another_kind_is_refused(tmp_path):
    net, schedulers = Net(), torch.optim.lr_scheduler
    unshard.save(tmp_path, net, extra={"scheduler": schedulers.StepLR(adam(net.parameters()), 3)})
    other = schedulers.ExponentialLR(adam(net.parameters()), 0.5)
    with pytest.raises(unshard.MismatchError, match=r"another kind of scheduler.*step_size"):
        unshard.load(tmp_path, net, extra={"scheduler": other})
    assert other.gamma == 0.5


@pytest.mark.parametrize("device", ["cuda:99", "meta", "gpu"])
def test_a_device_that_cannot_be_used_is_refused(tmp_path, device):
    unshard.save(tmp_path, Net())
    with torch.device("meta"):
        net = Net()
    with pytest.raises(unshard.UsageError, match="device="):
        unshard.load(tmp_path, net, device=device)


@pytest.mark.parametrize("writer", ["torch", "unshard"])
def test_a_scheduler_gets_back_the_keys_that_dcp_made_text(tmp_path, writer, caplog):
    def rates(scheduler):
        return [(scheduler.optimizer.step(), scheduler.step(), scheduler.get_last_lr()[0])[2] for _ in range(5)]

    net = Net()
    saved, fresh = (torch.optim.lr_scheduler.MultiStepLR(adam(net.parameters()), at) for at in ([2, 4], [3]))
    if writer == "torch":
        dcp.save({"model": net.state_dict(), "scheduler": saved}, checkpoint_id=tmp_path)
    else:
        unshard.save(tmp_path, net, extra={"scheduler": saved, "nothing": {}}, to="dcp")
        assert "'scheduler.milestones', 'nothing'" in caplog.text
    unshard.load(tmp_path, net, extra={"scheduler": fresh})
    assert rates(fresh) == rates(saved)


def test_latest_is_not_misled_by_a_conversion_or_a_save_in_progress(tmp_path, monkeypatch):
    net = Net()
    for step in (1, 2):
        unshard.save(tmp_path / f"step-{step}", net, adam(net.parameters()))
    unshard.convert(tmp_path / "step-1", tmp_path / "resume.pt", part="all")
    unshard.convert(tmp_path / "step-1", tmp_path / "copy", to="sharded", part="all")
    assert unshard.latest(tmp_path) == f"{tmp_path}/step-2"
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (time.sleep(0.05), fsync(descriptor)))
    unshard.save(tmp_path / "step-3", net, adam(net.parameters()), background=True, keep=1)
    assert unshard.latest(tmp_path) == f"{tmp_path}/step-3"


def test_keep_tells_a_metric_from_a_seed(tmp_path):
    for name in ("final-seed1", "final-seed2", "step=1-loss=0.53", "step=2-loss=0.41"):
        unshard.save(tmp_path / name, Net(), keep=1)
    assert sorted(os.listdir(tmp_path)) == ["final-seed1", "final-seed2", "step=2-loss=0.41"]


def test_what_would_pass_unnoticed_is_said(tmp_path, caplog):
    unshard.save(tmp_path / "model.pth.tar", Net())
    assert "model.pth.tar is a folder" in caplog.text
    assert "with rounding" in unshard.load(tmp_path / "model.pth.tar", Net().bfloat16()).inexact[0]
    with pytest.raises(unshard.UsageError, match=r"Use \.equal"):
        bool(unshard.diff(tmp_path / "model.pth.tar", tmp_path / "model.pth.tar"))
    unshard.save(tmp_path / "trained", Net(), trainable_only=True)
    with pytest.raises(unshard.MismatchError, match="started from, and then this one with trainable_only=True"):
        unshard.load(tmp_path / "trained", Net())
    with pytest.raises(unshard.UsageError, match="order of the arguments"):
        unshard.save(Net(), tmp_path / "swapped")
