import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import CPU, new_net, shard, single_process, start, traced
from tests.support.models import Block, Net, batch, train
from tests.support.ranks import run_ranks


def gather_traced_pipeline():
    original = new_net()
    job = traced(original)
    job.train(range(2))
    before = {name: tensor.clone() for name, tensor in job.modules[0].state_dict().items()}
    built = []
    rng = torch.get_rng_state()
    plain = unshard.gather(job.model, into=lambda: built.append(1) or new_net(seed=7))
    assert len(built) == (dist.get_rank() == 0) and torch.equal(rng, torch.get_rng_state())
    everywhere = unshard.gather(job.model, into=original, everywhere=True)
    with torch.no_grad():
        for module in filter(None, (plain, everywhere)):
            kept = module.head.weight.clone()
            module.embed.weight += 1
            module.head.weight += 1
            assert_same_tensors(job.modules[0].state_dict(), before)
            module.head.weight.copy_(kept)
    return unshard.gather(job.model, into=new_net), everywhere.head.weight.detach()


def test_a_traced_pipeline_becomes_an_ordinary_module_and_is_left_as_it_was():
    (plain, head), (nothing, other_head) = run_ranks(2, gather_traced_pipeline)
    want, _ = single_process(range(2))
    assert type(plain) is Net and nothing is None
    torch.testing.assert_close(plain(batch(9)[0]), want(batch(9)[0]), atol=1e-4, rtol=1e-4)
    assert torch.equal(head, plain.head.weight) and torch.equal(other_head, head)
    torch.save(plain, io.BytesIO())


def with_spare(seed):
    net = new_net(seed)
    net.spare = nn.Parameter(torch.full((3,), float(seed)))
    return net


def gather_with_dropped_parameter():
    return unshard.gather(traced(with_spare(0)).model, into=partial(with_spare, 5))


def test_what_the_tracer_dropped_keeps_the_values_of_into():
    plain = run_ranks(2, gather_with_dropped_parameter)[0]
    assert_same_tensors(plain.state_dict(), new_net().state_dict() | {"spare": torch.full((3,), 5.0)})


def stack(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(4)))


def renumbered_stages(folder):
    def own(seed):
        rank = dist.get_rank()
        return pipelining.PipelineStage(nn.Sequential(*list(stack(seed))[2 * rank : 2 * rank + 2]), rank, 2, CPU)

    with pytest.raises(unshard.DamageError, match=r"'0\.fc\.weight'.*like="):
        unshard.state_dict(own(0))
    assert_same_tensors(
        unshard.gather(own(0), into=partial(stack, 2), everywhere=True).state_dict(), stack().state_dict()
    )
    unshard.save(folder, own(0), like=stack)
    stage = own(1)
    unshard.load(folder, stage)
    assert_same_tensors(stage.submod.state_dict(), own(0).submod.state_dict())
    return (
        unshard.gather(stage, into=partial(stack, 2), like=stack()).state_dict()
        if dist.get_rank() == 0
        else unshard.gather(stage, into=stack, like=stack())
    )


def test_stages_that_count_from_zero_need_like_and_then_round_trip(tmp_path):
    assert_same_tensors(run_ranks(2, renumbered_stages, tmp_path / "saved")[0], stack().state_dict())


def drifted_tie():
    job = start("gpipe", tied=True)
    assert_same_tensors(
        unshard.gather(job.model, into=partial(new_net, 1, tied=True), everywhere=True).state_dict(),
        new_net(tied=True).state_dict(),
    )
    job.train(range(1))
    with pytest.raises(unshard.MismatchError, match=r"differ by .*drifted apart.*untied"):
        unshard.gather(job.model, into=partial(new_net, tied=True))
    plain = unshard.gather(job.model, into=partial(new_net, tied=True), replicas={"head.weight": "mean"})
    own = job.modules[0].head if dist.get_rank() else job.modules[0].embed
    return plain, own.weight.detach()


def test_tied_copies_that_drifted_are_refused_unless_replicas_chooses():
    (plain, embed), (_, head) = run_ranks(2, drifted_tie)
    assert plain.head.weight is plain.embed.weight
    assert torch.equal(plain.head.weight, ((embed.double() + head.double()) / 2).float())


def replicas_that_differ(folder):
    rank = dist.get_rank()
    model = shard(Net())
    model.norm.running_mean += rank
    assert_same_tensors(unshard.state_dict(model, everywhere=True), Net().state_dict())

    model = DistributedDataParallel(Net())
    model.module.scale += rank  # DDP would overwrite it with rank 0's
    assert_same_tensors(unshard.state_dict(model, everywhere=True), Net().state_dict())
    model.module.gate.weight.data += rank
    with pytest.raises(unshard.DamageError, match=r"'gate\.weight' in rank 0 and rank 1 differ"):
        unshard.state_dict(model)
    assert torch.equal(
        unshard.state_dict(model, replicas="gate.*=last", everywhere=True)["gate.weight"], Net().gate.weight + 1
    )
    unshard.save(folder, model, replicas="gate.*=mean", dtype=torch.float64)


def ddp_out_of_step(folder):
    rank, model = dist.get_rank(), DistributedDataParallel(Net())
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(1))
    moment = optimizer.state[model.module.gate.weight]["exp_avg"]
    first = moment.clone()
    moment += rank
    for like in ({}, {"like": Net}):
        with pytest.raises(unshard.DamageError, match=r"'gate\.weight\.exp_avg'.*DDP should.*replicas='\*=first'"):
            unshard.save(folder / "refused", model, optimizer, **like)
    for number, glob in enumerate(("*", "gate.weight", "gate.weight.exp_avg")):
        unshard.save(folder / str(number), model, optimizer, replicas=f"{glob}=first", sync=False)
        assert torch.equal(unshard.open(folder / str(number)).optimizer["gate.weight.exp_avg"].torch(), first)

    # Without DDP across all ranks they may be slices, of which a choice would drop all but one.
    own = [dist.new_group([one]) for one in range(2)][rank]
    for sliced in (Net(rank), DistributedDataParallel(Net(rank), process_group=own)):
        with pytest.raises(unshard.DamageError, match="Pass like="):
            unshard.state_dict(sliced, include="gate.*")


def test_advice_for_ddp_replicas_that_drifted_leads_to_a_checkpoint(tmp_path):
    run_ranks(2, ddp_out_of_step, tmp_path)


def test_replicas_are_compared(tmp_path):
    run_ranks(2, replicas_that_differ, tmp_path / "mean")
    torch.testing.assert_close(
        unshard.open(tmp_path / "mean").model["gate.weight"].torch(), (Net().gate.weight + 0.5).double()
    )


def refusals():
    pipe = pipelining.pipeline(new_net(), (batch(0)[0],), split_spec={"layers.2": pipelining.SplitPoint.BEGINNING})
    with pytest.raises(unshard.UsageError, match="Pass the schedule"):
        unshard.state_dict(pipe)
    interleaved = start("interleaved")
    with pytest.raises(unshard.UsageError, match="No rank passed stages 2, 3"):
        unshard.state_dict(interleaved.model._stages[0])
    with pytest.raises(unshard.UnsupportedError, match="FullyShardedDataParallel wrapper"):
        unshard.state_dict(unshard.unwrap(start("fsdp1").model))
    for layout in ("fsdp1", "fsdp2", "tp", "gpipe"):
        model = start(layout).model
        if dist.get_rank() == 0:
            with pytest.raises(unshard.UsageError, match="the model is sharded"):
                unshard.state_dict(model, alone=True)
    model = start("compiled").model
    assert type(unshard.unwrap(model)) is Net
    return unshard.state_dict(model, alone=True) if dist.get_rank() == 1 else None


def test_what_would_be_partial_is_refused():
    assert_same_tensors(run_ranks(2, refusals)[1], new_net().state_dict())


def in_pairs():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    own = dist.get_rank() % 2
    return unshard.state_dict(DistributedDataParallel(Net(own), process_group=groups[own]), group=groups[own])


def test_groups_work_side_by_side():
    first, second, *others = run_ranks(4, in_pairs)
    assert_same_tensors(first, Net(0).state_dict())
    assert_same_tensors(second, Net(1).state_dict())
    assert others == [None, None]


class Odd(nn.Module):
    """Names and values that only its own methods know."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.module = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.calls = {"count": seed, "seen": torch.full((2,), seed)}
        self.register_buffer("codes", torch.randn(3, 2).to(torch.float8_e4m3fn).t())
        self.register_buffer("wave", torch.randn(2, dtype=torch.complex128).conj())
        self.register_buffer("flags", torch.rand(9) > 0.5)
        self.register_buffer("cache", torch.ones(1), persistent=False)
        self.doubled = Doubled()

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Doubled(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "twice"] = self.weight.detach() * 2

    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data = state[prefix + "twice"] / 2


@pytest.mark.parametrize("name", ["folder", "file.pt"])
def test_a_module_is_saved_as_its_own_state_dict_says(tmp_path, name):
    want = Odd(0).state_dict()
    extra = want.pop("_extra_state")
    unshard.save(tmp_path / name, nn.DataParallel(Odd(0)))
    loaded = Odd(1)
    unshard.load(tmp_path / name, loaded)
    for got in (unshard.state_dict(Odd(0)), loaded.state_dict(), unshard.gather(Odd(0), into=Odd(2)).state_dict()):
        calls = got.pop("_extra_state")
        assert calls["count"] == 0 and torch.equal(calls["seen"], extra["seen"])
        assert_same_tensors(got, want)


def test_state_dict_is_a_copy_that_keeps_ties():
    net = Net()
    state = unshard.state_dict(net)
    assert list(state) == list(net.state_dict())
    assert state["head.weight"] is state["embed.weight"]
    assert state["embed.weight"].data_ptr() != net.embed.weight.data_ptr()


def test_into_may_be_on_the_meta_device_but_must_fit():
    with torch.device("meta"):
        empty = Net()
    assert_same_tensors(unshard.gather(Net(), into=empty).state_dict(), Net().state_dict())
    with pytest.raises(unshard.MismatchError, match=r"Only into= has: 'layers\.4"):
        unshard.gather(Net(), into=Net(layers=5))
    with pytest.raises(unshard.MismatchError, match=r"shape of 'layers\.0\.fc\.weight'"):
        unshard.gather(Net(), into=Net(hidden=4))
    with torch.device("meta"), pytest.raises(unshard.UsageError, match="has no values"):
        unshard.state_dict(Net())


@pytest.mark.parametrize(
    ("mark", "value", "message"),
    [("ds_id", 0, "ZeRO-3"), ("dist_layout", object(), "ColossalAI")],
)
def test_a_shard_that_no_adapter_knows_is_refused(mark, value, message):
    net = Net()
    setattr(net.gate.weight, mark, value)
    with pytest.raises(unshard.UnsupportedError, match=rf"'gate\.weight'.*{message}"):
        unshard.state_dict(net)
