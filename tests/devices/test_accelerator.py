"""What only an accelerator shows: streams, the bus, generators and placement. TEST_DEVICE is `sim` or `cuda`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.accelerator import take_counts
from tests.support.compare import assert_same_tensors
from tests.support.device import KIND, device
from tests.support.layouts import new_net, start
from tests.support.models import train
from tests.support.ranks import run_ranks
from unshard.live.transfer.fingerprints import fingerprints

pytestmark = pytest.mark.skipif(KIND == "cpu", reason="TEST_DEVICE names no accelerator")
IS_STAND_IN = KIND == "sim"


def stack(width, layers=4):
    torch.default_generator.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device())


def mesh():
    return init_device_mesh(KIND, (dist.get_world_size(),))


def shards_of(tensors):
    return [tensor.detach().to_local() for tensor in tensors]


def on_a_side_stream(folder):
    """The stand-in counts races. On a GPU the stream is held up, so that a copy that does not wait has old values."""
    module, model = torch.get_device_module(KIND), fully_shard(stack(1500), mesh=mesh())
    model(torch.ones(2, 1500, device=device())).sum().backward()
    weights, gradients = shards_of(model.parameters()), shards_of(p.grad for p in model.parameters())

    def fill_late(tensors, value):
        torch.accelerator.synchronize()
        take_counts() if IS_STAND_IN else torch.cuda._sleep(2_000_000_000)
        for tensor in tensors:
            tensor.fill_(value)

    def require(tensors, value):
        assert all(bool((tensor == value).all()) for tensor in tensors)
        assert not IS_STAND_IN or take_counts().races == 0

    with module.stream(module.Stream()):
        for value, background in ((1, False), (2, True)):
            fill_late(weights, value)
            saving = unshard.save(folder / f"step-{value}", model, background=background)
            if background:
                torch._foreach_zero_(weights)
                saving.result()
            require([tensor.torch() for tensor in unshard.open(folder / f"step-{value}").model.values()], value)
        fill_late(weights, 3)
        require(unshard.state_dict(model, everywhere=True).values(), 3)
        require(dict(unshard.stream(model, everywhere=True, device=device())).values(), 3)
        fill_late(weights, 4)
        unshard.load(folder / "step-1", model)
        require(weights, 1)
        fill_late(gradients, 5)
        unshard.map_gradients(model, lambda name, grad: grad + 1)
        require(gradients, 6)
        if IS_STAND_IN:  # the detector does see a copy that has not waited
            fill_late(weights, 7)
    if IS_STAND_IN:
        weights[0].cpu()
        assert take_counts().races == 1


def test_copies_are_ordered_with_the_callers_stream(tmp_path):
    run_ranks(2, on_a_side_stream, tmp_path)


def counted(call):
    """A GPU has no such counters, so there only the values are checked."""
    if not IS_STAND_IN:
        return call()
    take_counts()
    call()
    return take_counts()


def over_the_bus(folder):
    model = DistributedDataParallel(stack(1500, layers=8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 1500, device=device())).sum().backward()
    optimizer.step()
    want, counts = {name: tensor.cpu() for name, tensor in model.module.state_dict().items()}, {}
    calls = {
        "save": lambda: unshard.save(folder / "save", model, optimizer, sync=False),
        "background": lambda: unshard.save(folder / "background", model, optimizer, background=True).result(),
        "again": lambda: unshard.save(folder / "again", model, optimizer, background=True).result(),
        "one file": lambda: unshard.save(folder / "one.pt", model, optimizer, background=True).result(),
        "load": lambda: unshard.load(folder / "again", model, optimizer),
    }
    for name, call in calls.items():
        if name == "load":
            torch._foreach_zero_([parameter.detach() for parameter in model.parameters()])
        counts[name] = counted(call)
    assert_same_tensors(model.module.state_dict(), want)
    for name in ("save", "background", "one.pt"):
        assert_same_tensors({key: t.torch() for key, t in unshard.open(folder / name).model.items()}, want)
    return counts, 3 * sum(parameter.nbytes for parameter in model.parameters())


def test_only_a_ranks_share_crosses_the_bus_and_none_of_it_pageable(tmp_path):
    for counts, whole in run_ranks(3, over_the_bus, tmp_path):
        if not IS_STAND_IN:
            continue
        share = whole / 3
        assert all(0.9 * share < counts[name].to_host < 1.1 * share for name in ("save", "background", "again"))
        assert whole <= counts["load"].to_device < 1.01 * whole and counts["load"].to_host == 0
        assert not any(own.pageable or own.races for own in counts.values())
        assert counts["save"].pinned <= 32 << 20 and counts["again"].pinned == 0
        assert share < counts["background"].pinned < 1.1 * share + (64 << 20)


def awkward_tensors():
    values = torch.randn(1030, 4100, generator=torch.Generator().manual_seed(0))  # more than one block
    small = values[:7, :33]
    views = [values, small.t(), small.half().flatten()[1:], small > 0, small[0, 0], small.to(torch.complex64)]
    return dict(enumerate(views))


def fingerprints_of_replicas(folder):
    on_cpu = awkward_tensors()
    expected = fingerprints(on_cpu.items())
    assert fingerprints((key, view.to(device())) for key, view in on_cpu.items()) == expected
    values = on_cpu[0]
    changed = [values.clone(), values.clone(), -values, values.roll(1, 0)]
    changed[0].view(torch.int32)[-1, -1] ^= 1
    changed[1][0, :2] = values[0, :2].flip(0)
    found = fingerprints(enumerate(tensor.to(device()) for tensor in changed))
    assert len({expected[0], *found.values()}) == 5

    model = stack(40).cpu() if dist.get_rank() else stack(40)  # one replica is on the CPU
    for step in range(2):
        unshard.save(folder / f"step-{step}", model)
    for drifted in (model, stack(40)):
        drifted[1].weight.detach()[3, 3] += dist.get_rank() * 1e-6
        with pytest.raises(unshard.DamageError, match=r"1\.weight"):
            unshard.save(folder / "never", drifted)


def test_replicas_are_compared_where_they_are(tmp_path):
    run_ranks(2, fingerprints_of_replicas, tmp_path)


def draw(on):
    return torch.empty(3, device=on).normal_().tolist()


def with_generators(folder):
    own, job = device(), start("ddp")
    other = torch.device(KIND, (own.index + 1) % torch.accelerator.device_count())
    torch.accelerator.set_device_index(other.index)
    unshard.save(folder / "saved", job.model, job.optimizer)
    want = draw(own)
    unshard.load(folder / "saved", job.model, job.optimizer)
    assert draw(own) == want

    def build():
        draw(own), draw(other)
        return new_net()

    unshard.load(folder / "saved", job.model, job.optimizer)
    unshard.gather(job.model, into=build, everywhere=True)
    with unshard.detached(job.model):
        draw(own)
    assert draw(own) == want


def test_the_generators_are_those_of_the_models_device(tmp_path):
    run_ranks(2, with_generators, tmp_path)


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Counting(torch.optim.Optimizer):
    """Unlike torch's, it counts steps on the parameter's device without being asked to."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("step", parameter.new_zeros(())).add_(1)


def placement_of(optimizer):
    return [{kind: value.device for kind, value in state.items()} for state in optimizer.state.values()]


def state_in_two_places(folder):
    def state():
        return {"near": torch.ones(2, device=device()), "far": [torch.ones(2)]}

    def require_placed(found):
        assert (found["near"].device, found["far"][0].device.type) == (device(), "cpu")

    model = stack(4)
    for name in ("folder", "file.pt"):
        entries = {"owned": Stateful(**state()), "loose": state()}
        unshard.save(folder / name, model, extra=entries, per_rank=entries)
        extra, per_rank = Stateful(), Stateful()
        report = unshard.load(folder / name, model, extra={"owned": extra}, per_rank={"owned": per_rank})
        for found in (extra.state, per_rank.state, report.extra["loose"], report.per_rank["loose"]):
            require_placed(found)
    assert unshard.load(folder / "folder", stack(4).cpu()).extra["loose"]["near"].is_cpu
    unshard.save(folder / "from the cpu", model, extra={"owned": Stateful(near=torch.ones(2), far=[torch.ones(2)])})
    unshard.load(folder / "from the cpu", model, extra={"owned": extra})
    require_placed(extra.state)

    model(torch.ones(4, device=device())).sum().backward()
    for kind in (torch.optim.AdamW, torch.optim.NAdam, torch.optim.ASGD, Counting):
        (optimizer := kind(model.parameters())).step()
        unshard.save(folder / kind.__name__, model, optimizer)
        unshard.load(folder / kind.__name__, model, resumed := kind(model.parameters()))
        assert placement_of(resumed) == placement_of(optimizer), kind
        resumed.step()


def test_state_comes_back_where_it_was(tmp_path):
    run_ranks(2, state_in_two_places, tmp_path)


def offloaded(folder):
    plain = new_net(batch_norm=True)
    unshard.save(folder / "plain", plain)
    with torch.device("meta"):
        model = new_net(batch_norm=True)
    unshard.load(folder / "plain", fully_shard(model, mesh=mesh(), offload_policy=CPUOffloadPolicy()))
    assert {shard.device.type for shard in shards_of(model.parameters())} == {"cpu"}
    assert {buffer.device for buffer in model.buffers()} == {device()}
    got, want = (train(net, torch.optim.SGD(net.parameters(), lr=0.1), range(2)) for net in (model, plain))
    assert got == pytest.approx(want, rel=1e-5)


def test_a_meta_model_with_cpu_offload_trains_after_a_load(tmp_path):
    run_ranks(2, offloaded, tmp_path)
