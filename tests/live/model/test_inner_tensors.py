"""Tensors inside other values: extra state, hyperparameters and nested optimizer state."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.layouts import shard
from tests.support.ranks import run_ranks


class Scaled(nn.Linear):
    def __init__(self, value, nested):
        super().__init__(3, 3)
        self.scale, self.nested = torch.full((2,), value), nested

    def get_extra_state(self):
        return {"scale": self.scale} if self.nested else self.scale

    def set_extra_state(self, state):
        self.scale = state["scale"] if self.nested else state


def build(value, wrap=lambda net: net):
    torch.manual_seed(0)
    net = nn.Module()
    net.layers = nn.ModuleDict({"a": Scaled(value, nested=False), "b": Scaled(value, nested=True)})
    model = wrap(net)
    return net, model, torch.optim.SGD(model.parameters(), lr=torch.tensor(value))


def save_and_load(folder):
    for wrap in (DistributedDataParallel, shard):
        net, model, optimizer = build(0.0, wrap)
        for number, (suffix, options) in enumerate([("", {}), ("", {}), (".pt", {}), ("", {"to": "dcp"})], 1):
            for layer in net.layers.values():
                layer.scale.fill_(number)
            optimizer.param_groups[0]["lr"].fill_(number)
            optimizer.state[net.layers.a.bias] = {"history": [torch.full((1,), float(number))]}
            path = folder / f"{type(model).__name__}-{number}{suffix}"
            unshard.save(path, model, optimizer, sync=False, **options)

            plain, _, fresh = build(0.0)
            unshard.load(path, plain, fresh)
            assert [layer.scale.tolist() for layer in plain.layers.values()] == [[number, number]] * 2
            assert fresh.param_groups[0]["lr"] == number
            assert fresh.state[plain.layers.a.bias]["history"][0].tolist() == [number]


def test_they_are_saved_by_several_ranks(tmp_path):
    run_ranks(2, save_and_load, tmp_path)


def save_sharded_extra_state(folder):
    net, model, _ = build(0.0, DistributedDataParallel)
    net.layers.b.scale = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(unshard.UnsupportedError, match=r"is sharded.*Make it a buffer"):
        unshard.save(folder / "refused", model)
    net.layers.b.register_buffer("scales", net.layers.b.scale)
    net.layers.b.scale = torch.zeros(2)
    unshard.save(folder / "saved", net)


def test_sharded_extra_state_must_become_a_buffer(tmp_path):
    run_ranks(2, save_sharded_extra_state, tmp_path)
    assert unshard.open(tmp_path / "saved").model["layers.b.scales"].torch().tolist() == [0, 1, 2, 3]
