"""Weights of many small or a few large tensors, for the tests of stores."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

LAYERS = 60


def weights(seed=0):
    """Many small tensors, and a few awkward ones."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"layers.{index}.weight": (61, 40 + index) for index in range(LAYERS)}
    shapes |= {"embed.weight": (1500, 257), "gate.weight": (1, 9), "scale": (), "nothing": (0, 3)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def large_weights(seed=0):
    """13 MB, which is more than two of S3's smallest parts."""
    generator = torch.Generator().manual_seed(seed)
    return {f"w{index}": torch.randn(801, 1013, generator=generator) for index in range(4)}


def save_sharded(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def sharded(seed):
        return {
            name: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) if t.ndim and t.numel() else t
            for name, t in weights(seed).items()
        }

    first, second = sharded(1), sharded(2)
    state = {name: {"exp_avg": first[name], "exp_avg_sq": second[name]} for name in first}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}
    dcp.save({"model": sharded(0), "optimizer": optimizer}, checkpoint_id=folder)
