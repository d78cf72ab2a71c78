"""Train a traced pipeline with GPipe, and get the ordinary model back.

torchrun --nproc-per-node 2 examples/gather_pipeline.py model.pt
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

import unshard


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 32)
        self.decoder = nn.Linear(32, 1)

    def forward(self, x):
        return self.decoder(self.encoder(x).relu())


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
inputs = torch.randn(64, 8)
targets = inputs.sum(dim=1, keepdim=True)

pipe = pipeline(Net(), (inputs[:16],), split_spec={"decoder": SplitPoint.BEGINNING})
stage = pipe.build_stage(rank, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.Adam(stage.submod.parameters(), lr=0.05)
for _ in range(30):
    optimizer.zero_grad()
    schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
    optimizer.step()

model = unshard.gather(schedule, into=Net)  # all ranks call it, and rank 0 gets the model
if model is not None:
    print(f"{type(model).__name__} with all stages' weights: loss {nn.functional.mse_loss(model(inputs), targets):.3f}")
    torch.save(model.state_dict(), sys.argv[1])
dist.destroy_process_group()
