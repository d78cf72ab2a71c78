"""Stop on some ranks, and go on with others, in another layout.

torchrun --nproc-per-node 3 examples/resume.py run --layout fsdp --until 4
torchrun --nproc-per-node 2 examples/resume.py run --layout ddp --until 8

At SIGTERM, as when a job is preempted, all ranks finish the same step, save it, and leave.
"""

import argparse
import signal
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard

parser = argparse.ArgumentParser()
parser.add_argument("run")
parser.add_argument("--layout", choices=["fsdp", "ddp"], default="fsdp")
parser.add_argument("--until", type=int, default=8)
arguments = parser.parse_args()

# The handler only takes note: the signal reaches each rank at another moment, and some perhaps not at all.
told_to_stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())


def any_rank_is_told_to_stop():
    votes = torch.tensor(int(told_to_stop.is_set()))
    dist.all_reduce(votes)
    return bool(votes)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 31), nn.ReLU(), nn.Linear(31, 1))
model = (
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if arguments.layout == "fsdp"
    else DistributedDataParallel(model)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)

step = 0
if path := unshard.latest(arguments.run):
    step = unshard.load(path, model, optimizer, extra={"scheduler": scheduler}).extra["step"]

stopping = False
while step < arguments.until and not stopping:
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    step += 1
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    stopping = any_rank_is_told_to_stop()
    if step % 2 == 0 or stopping:
        extra = {"step": step, "scheduler": scheduler}
        unshard.save(f"{arguments.run}/step-{step}", model, optimizer, extra=extra, keep=2, background=not stopping)

dist.destroy_process_group()  # a save that is still running has its own connections, and exit waits for it
