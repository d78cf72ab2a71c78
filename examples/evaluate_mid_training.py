"""Trains a two-rank pipeline, evaluates it as it goes, and switches from GPipe to 1F1B halfway."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss

import unshard

RANKS, WIDTH, STEPS = 2, 16, 40


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.Dropout(0.1), nn.Tanh(), nn.Linear(64, WIDTH))


def batch(seed, size=64):
    """The task is to reverse a vector."""
    inputs = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.flip(1)


def main(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    stage = PipelineStage(build()[2 * rank : 2 * rank + 2], rank, RANKS, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, mse_loss)
    optimizer = torch.optim.Adam(stage.submod.parameters(), lr=0.01)
    held_out, answers = batch(1000, size=333)

    for step in range(1, STEPS + 1):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        schedule.step(inputs) if stage.is_first else schedule.step(target=targets)
        optimizer.step()
        if step % 10 == 0:
            with unshard.detached(schedule) as model:  # every rank calls it, and gets the output
                outputs = model(held_out)
            if rank == 0:
                print(f"step {step}: validation loss {mse_loss(outputs, answers):.4f}")
        if step == STEPS // 2:
            old, schedule = schedule, Schedule1F1B(stage, 4, mse_loss)
            unshard.switch(old, schedule)

    with unshard.detached(schedule, into=build) as plain:  # an ordinary module, which needs no other rank
        torch.testing.assert_close(plain(held_out), outputs)
    if rank == 0:
        print("A plain copy gives the same outputs.")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, args=(Path(folder, "rendezvous").as_uri(),), nprocs=RANKS)
