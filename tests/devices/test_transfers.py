"""Where the bytes of each verb travel. The values are checked on any accelerator, and the counts on the stand-in."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.devices.test_accelerator import IS_STAND_IN, counted, mesh, stack
from tests.support.compare import assert_same_tensors
from tests.support.device import KIND, device
from tests.support.layouts import layouts_for, new_net, start
from tests.support.ranks import Died, run_ranks
from unshard.live.ranks.requests import Requests
from unshard.live.streaming import batches as streaming
from unshard.live.transfer import collective
from unshard.live.transfer.memory import BLOCK

pytestmark = pytest.mark.skipif(KIND == "cpu", reason="TEST_DEVICE names no accelerator")
FEW_BYTES = 4096  # fingerprints, and the sums that check a cast


def require(counts, **most):
    if IS_STAND_IN:
        assert not counts.races and not counts.pageable, counts
        assert all(getattr(counts, kind) <= limit for kind, limit in most.items()), (counts, most)


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def on_one_rank(folder):
    model, got = fully_shard(stack(1500), mesh=mesh()), {}
    want = on_host(stack(1500).state_dict())
    half, size = {name: tensor.bfloat16() for name, tensor in want.items()}, sum(t.nbytes for t in want.values())
    blocks = 4 * (3 + 1)  # each layer's weight takes three, and its bias may take another

    counts = counted(lambda: got.update(unshard.stream(model, device=device(), dtype="bfloat16")))
    require(counts, to_host=FEW_BYTES, to_device=0, copies=1, waits=2)
    assert_same_tensors(on_host(got), half)
    into = stack(1500).requires_grad_(False)
    torch._foreach_zero_(list(into.parameters()))
    require(counted(lambda: unshard.gather(model, into=into)), copies=0, waits=1)
    assert_same_tensors(on_host(into.state_dict()), want)

    require(counted(lambda: unshard.save(folder / "whole", model)), to_host=size, copies=blocks, waits=blocks)
    require(counted(lambda: unshard.load(folder / "whole", model)), to_device=size, copies=blocks, waits=blocks + 1)
    for number, background in enumerate((False, True, "overlap")):

        def save(path=folder / f"{number}.safetensors", background=background):
            saving = unshard.save(path, model, dtype="bfloat16", background=background)
            assert not saving or saving.result() is None

        require(counted(save), to_host=size // 2 + FEW_BYTES)
        assert_same_tensors(load_file(folder / f"{number}.safetensors"), half)
    require(counted(lambda: unshard.load(folder / "0.safetensors", into)), to_device=size // 2 + FEW_BYTES)
    assert_same_tensors(on_host(into.state_dict()), {name: tensor.float() for name, tensor in half.items()})


def test_only_the_fewest_bytes_cross_the_bus(tmp_path):
    run_ranks(1, on_one_rank, tmp_path)


def many_small_tensors(folder):
    model = stack(20, layers=300)
    want = on_host(model.state_dict())
    assert sum(tensor.nbytes for tensor in want.values()) < BLOCK
    require(counted(lambda: unshard.save(folder / "small.pt", model)), copies=1, waits=1)
    torch._foreach_zero_([parameter.detach() for parameter in model.parameters()])
    require(counted(lambda: unshard.load(folder / "small.pt", model)), copies=1, waits=2)
    assert_same_tensors(on_host(model.state_dict()), want)


def test_small_tensors_cross_it_together(tmp_path):
    run_ranks(1, many_small_tensors, tmp_path)


def holding(tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor.clone())
    return module


def awkward_casts(folder):
    """Has every 16-bit pattern, and the numbers around the ties between them."""
    kept = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    wide = ((kept[:, None] << 16) + torch.tensor([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(
        torch.float32
    )
    fitting = wide[~wide.isfinite() | (wide.abs() < 65000)]
    for dtype in (torch.bfloat16, torch.float16):
        narrow = kept.short().view(dtype)
        for values, target in ((fitting, dtype), (narrow, torch.float32)):
            tensors = {"finite": values[values.isfinite()], "any": values}
            want = dict(unshard.stream(holding(tensors), dtype=target))
            model = holding(tensors).to(device())
            unshard.save(folder / "uncast", model, overwrite=True)
            for source, where in ((model, device()), (model, "cpu"), (folder / "uncast", device())):
                got = on_host(dict(unshard.stream(source, dtype=target, device=where)))
                assert all(got[name].view(torch.uint8).equal(want[name].view(torch.uint8)) for name in want)
    with pytest.raises(unshard.MismatchError, match="'large' are too large"):
        list(unshard.stream(holding({"large": torch.tensor([7e4])}).to(device()), dtype="float16", device=device()))


def test_a_device_casts_to_the_bits_that_the_host_does(tmp_path):
    run_ranks(1, awkward_casts, tmp_path)


def forbid_gloo():
    def ask(*_, **__):
        raise AssertionError("a tensor was asked for over gloo")

    Requests.ask = ask


def every_layout():
    forbid_gloo()
    collective.BATCH, collective.SMALL = 2048, 256  # so that there are several rounds, and tensors of several blocks
    for layout in sorted(set(layouts_for(dist.get_world_size())) - {"traced"}):
        model, want = start(layout, seed=3).model, on_host(new_net(3).state_dict())
        for everywhere in (False, True):
            gets = everywhere or dist.get_rank() == 0
            got = dict(unshard.stream(model, everywhere=everywhere, device=device(), dtype="bfloat16"))
            assert_same_tensors(on_host(got), {name: tensor.bfloat16() for name, tensor in want.items() if gets})
            plain = unshard.gather(model, into=new_net, everywhere=everywhere)
            assert_same_tensors(on_host(plain.state_dict()) if gets else want, want)


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_device_memory_goes_over_the_jobs_backend(world_size):
    run_ranks(world_size, every_layout)


def stopping_early():
    collective.BATCH = streaming.BATCH = 1 << 16
    model, want = fully_shard(stack(200), mesh=mesh()), on_host(stack(200).state_dict())
    for count in (0, 3):
        weights = unshard.stream(model, everywhere=True, device=device())
        got = dict(weights) if dist.get_rank() else dict(next(weights) for _ in range(count))
        weights.close()
        assert_same_tensors(on_host(got), want if dist.get_rank() else dict(list(want.items())[:count]))
    for name, tensor in unshard.stream(model, everywhere=True, device=device()):
        dist.all_reduce(total := tensor.clone())  # the job's own collectives keep their order with the stream's
        assert total.cpu().equal(2 * want[name])
    with pytest.raises(unshard.RankError) as caught:
        for _ in unshard.stream(model, everywhere=True, device=device()):
            if dist.get_rank() == 1:
                os._exit(9)
    return caught.value.ranks


def test_a_rank_that_stops_early_or_dies_leaves_none_waiting_in_a_collective():
    assert run_ranks(2, stopping_early, may_die=True, timeout=100) == [[1], Died(9)]


def on_two_machines(folder):
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    model = DistributedDataParallel(stack(700))
    unshard.save(folder / "step", model)
    torch._foreach_zero_([parameter.detach() for parameter in model.parameters()])
    forbid_gloo()
    unshard.load(folder / "step", model)
    assert_same_tensors(on_host(model.module.state_dict()), on_host(stack(700).state_dict()))


def test_replicas_pass_their_shares_over_the_jobs_backend(tmp_path):
    run_ranks(2, on_two_machines, tmp_path)
