"""A job for torchrun, whose third host pulls its own cable in the middle of the second save."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import unshard
from tests.support.models import Net, train
from unshard.live.ranks.c10d import init_unconnected_group

folder, host = Path(sys.argv[1]), socket.gethostname()
init_unconnected_group()  # as with NCCL before its first use, the job has only torchrun's store
model = Net(seed=dist.get_world_size())  # a resumed job starts from other weights
optimizer, step = torch.optim.AdamW(model.parameters()), 0


def cut_off(*arguments, write=os.pwrite):
    subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    return write(*arguments)


def report(name, **facts):
    (folder / f"{name}-{host}.json").write_text(json.dumps(facts))


if path := unshard.latest(folder / "run"):
    step = unshard.load(path, model, optimizer).extra["step"]
    report("resumed", step=step, ranks=dist.get_world_size())
while step < 3:
    train(model, optimizer, [step])
    step += 1
    if step == 2 and host == "host2":
        os.pwrite = cut_off
    try:
        unshard.save(folder / f"run/step-{step}", model, optimizer, extra={"step": step}, timeout=8)
    except unshard.RankError as error:
        report("failed", step=step, ranks=error.ranks, message=str(error))
        raise
torch.save(unshard.state_dict(model, everywhere=True), folder / f"final-{host}.pt")
