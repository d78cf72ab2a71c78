"""What the verbs add to each rank's peak memory, with a model of 1 GB."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import unshard
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 10**6


def added_by(call):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def gigabyte():
    """Half of it is one tensor, so holding any whole tensor would show."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # the buffers grow with the cores
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Linear(4096, 32768, bias=False), *(nn.Linear(4096, 4096, bias=False) for _ in range(8))
        )
    fully_shard(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.to_local().detach().fill_(dist.get_rank() + 1)
    return model


def save_both_ways(folder):
    model = gigabyte()
    return {
        "file": added_by(lambda: unshard.save(folder / "model.pt", model, sync=False)),
        "folder": added_by(lambda: unshard.save(folder / "sharded", model, sync=False)),
        "gather": added_by(lambda: unshard.state_dict(model)),
    }


def load_both(folder):
    model, added = gigabyte(), []
    for name in ("sharded", "model.pt"):
        model[0].weight.to_local().detach().zero_()
        added.append(added_by(lambda path=folder / name: unshard.load(path, model)))
        assert model[0].weight.to_local()[-1, -1] == 1 + (dist.get_rank() >= dist.get_world_size() // 2)
    return added


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gigabyte")
    yield folder, run_ranks(2, save_both_ways, folder)
    shutil.rmtree(folder)


def test_saving_holds_no_model_and_gathering_only_on_rank_0(saved):
    first, second = saved[1]
    print(saved[1])
    assert max(first["file"], first["folder"], *second.values()) < 64 * MB
    assert first["gather"] > 1000 * MB  # the measurement does see a model


@pytest.mark.parametrize("size", [2, 4])
def test_loading_adds_little_on_any_rank(saved, size):
    added = run_ranks(size, load_both, saved[0])
    print(added)
    assert max(map(max, added)) < 64 * MB
