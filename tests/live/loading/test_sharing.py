"""Replicas on several machines read each byte of a checkpoint once between them."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.folders import flip_byte
from tests.support.ranks import run_ranks
from unshard.storage.local.files import LocalFile


def trained(layout, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(401, 401) for _ in range(8)))
    if layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    else:
        model = DistributedDataParallel(model)
    zero = layout == "zero"
    optimizer = (
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam) if zero else torch.optim.Adam(model.parameters())
    )
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()
    state = (optimizer.optim if zero else optimizer).state
    tensors = [tensor for p in model.parameters() for tensor in (p, *state.get(p, {}).values())]
    return model, optimizer, [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]


def resume(folder, layout, ranks_per_machine):
    os.environ["GROUP_RANK"] = str(dist.get_rank() // ranks_per_machine)
    *saved, want = trained(layout, 0)
    unshard.save(folder / "step", *saved, sync=False)
    *job, got = trained(layout, 1)
    with patch.object(LocalFile, "read_into", autospec=True, side_effect=LocalFile.read_into) as reading:
        unshard.load(folder / "step", *job)
    assert all(map(torch.equal, got, want))
    return {(str(file), start, len(buffer)) for (file, start, buffer), _ in reading.call_args_list}


@pytest.mark.parametrize(
    "layout, ranks, ranks_per_machine", [("ddp", 3, 1), ("ddp", 3, 2), ("zero", 2, 1), ("hsdp", 4, 2)]
)
def test_each_byte_is_read_on_one_machine(tmp_path, layout, ranks, ranks_per_machine):
    reads = run_ranks(ranks, resume, tmp_path, layout, ranks_per_machine)
    machines = [set().union(*reads[at : at + ranks_per_machine]) for at in range(0, ranks, ranks_per_machine)]
    stored = sum(path.stat().st_size for path in (tmp_path / "step").rglob("*") if path.is_file())
    assert 0.9 * stored < sum(size for own in machines for *_, size in own) < 1.2 * stored


def damaged(folder):
    os.environ["GROUP_RANK"] = str(dist.get_rank())
    model, *_ = trained("ddp", 0)
    unshard.save(path := folder / "model.safetensors", model)
    if dist.get_rank() == 0:
        flip_byte(path, path.stat().st_size * 3 // 4)
    dist.barrier()
    with pytest.raises(unshard.DamageError, match="CRC mismatch"):
        unshard.load(path, model)


def test_damage_in_one_share_is_raised_on_all_ranks(tmp_path):
    run_ranks(2, damaged, tmp_path)
