"""Writes the samples in this folder, once each. They are never rewritten: later code must go on reading them.

python -m tests.data.make version-2     with the unshard that writes that format version
python -m tests.data.make ordered-run   with 4d09916, whose saves record their order and not their lineage
python -m tests.data.make torch         with another release of torch; needs no unshard
"""

import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.support.ranks import run_ranks

EXTRA = {"step": 1, "values": (Counter({5: 1}), {2.5}, b"\0", float("inf")), "arguments": Namespace(lr=0.5)}


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def model():
    net = nn.Sequential(nn.Linear(2, 3), nn.Linear(2, 3, bias=False))
    net[0].weight.data, net[0].bias.data = counting(3, 2), counting(3)
    net[1].weight = net[0].weight
    net.register_buffer("scale", torch.tensor(2, dtype=torch.bfloat16))
    net.register_buffer("nothing", torch.empty(0, 2))
    return net


def step(net, optimizer):
    """With gradients of one, a learning rate of 1/2 and a momentum of 1/2, all values stay exact."""
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def own_format(folder):
    import unshard

    net = fully_shard(model())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.5)
    step(net, optimizer)
    torch.manual_seed(dist.get_rank())
    for name in ("sharded", "checkpoint.pt"):
        unshard.save(folder / name, net, optimizer, extra=EXTRA, per_rank={"rank": dist.get_rank()})
    unshard.save(folder / "model.safetensors", net)


def torch_release(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    state = {
        "grid.weight": distribute_tensor(counting(5, 3), mesh, [Shard(0), Shard(1)]),
        "copies.weight": distribute_tensor(counting(5, 3), mesh, [Replicate(), Shard(0)]),
        "slice.weight": distribute_tensor(counting(5, 3), mesh["tp"], [Shard(1)]),
    }
    (folder / "per-rank").mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"per-rank/rank{dist.get_rank()}.pt")
    dcp.save(state, checkpoint_id=folder / "dcp")


if __name__ == "__main__":
    from tests.data import make  # so that the ranks find the functions

    here = Path("tests/data")  # relative, since DCP records the path
    if sys.argv[1] == "torch":
        run_ranks(4, make.torch_release, here / "-".join(["torch", ".".join(torch.__version__.split(".")[:2])]))
    else:
        run_ranks(2, make.own_format, here / sys.argv[1])
