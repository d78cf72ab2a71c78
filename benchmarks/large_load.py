"""One rank's part in a large job's `load`: `python -m benchmarks.large_load CHECKPOINT RANKS`.

The last rank runs by itself, with the shards that it has in the whole job. It exchanges nothing.
"""

import sys
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import unshard
from benchmarks.large_checkpoint import TENSORS, WIDTH, names_of
from unshard.live.ranks.team import Team


def model_of_rows(mesh):
    """This rank has one row of each tensor."""
    model = nn.Module()
    for name in names_of(TENSORS):
        *path, leaf = name.split(".")
        module = model
        for word in path:
            if not hasattr(module, word):
                module.add_module(word, nn.Module())
            module = getattr(module, word)
        row = DTensor.from_local(torch.zeros(1, WIDTH), mesh, [Shard(0)], run_check=False)
        module.register_parameter(leaf, nn.Parameter(row))
    return model


if __name__ == "__main__":
    source, ranks = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    model = model_of_rows(init_device_mesh("cpu", (ranks,)))
    with patch.object(Team, "assemble", return_value=Team.solo()):
        unshard.load(source, model)
    loaded = [int(parameter.detach().to_local()[0, 0]) for parameter in model.parameters()]
    if loaded != list(range(ranks - 1, TENSORS * ranks, ranks)):
        sys.exit("Other values were loaded.")
