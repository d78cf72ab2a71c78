"""Edit the gradients of a two-stage pipeline on the CPU, between the backward pass and the step.

Run it with `python examples/edit_gradients.py`. It starts its own two ranks.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import unshard

RANKS = 2


def build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))


def train(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    layers = build()[2 * rank : 2 * rank + 2]
    schedule = ScheduleGPipe(PipelineStage(layers, rank, RANKS, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    inputs = torch.randn(16, 8)

    for step in range(3):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=inputs.sum(1, keepdim=True))

        # All at once: rank 0 has the gradients of both stages, and rank 1 an empty dict.
        with unshard.gradients(schedule) as grads:
            if grads:
                norm = nn.utils.get_total_norm(grads.values())
                print(f"step {step}: {len(grads)} gradients with the norm {norm:.2f}, clipped to 1")
                for grad in grads.values():
                    grad /= norm.clamp(min=1)

        # One at a time: hold the first layer still.
        unshard.map_gradients(schedule, lambda name, grad: grad.zero_(), include="0.*")
        optimizer.step()

    if trained := unshard.gather(schedule, into=build):
        first, last = (torch.equal(trained[index].weight, build()[index].weight) for index in (0, 3))
        print(f"first layer unchanged: {first}; last layer unchanged: {last}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (folder,), RANKS)
