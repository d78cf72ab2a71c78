"""Trains a small model as a two-rank GPipe pipeline, and gets the plain model back from the stage files."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

RANKS, LAYERS, WIDTH, STEPS = 2, 4, 32, 40
BATCH, MICROBATCHES = 64, 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({str(index): nn.Linear(WIDTH, WIDTH) for index in range(LAYERS)})

    def forward(self, x):
        for layer in self.layers.values():
            x = x + layer(x).tanh()
        return x


def batch(step):
    """The task is to reverse a vector."""
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.flip(1)


def train(rank, folder):
    """Plain PyTorch: the job knows nothing of unshard."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = Model()
    for name in list(model.layers):
        if int(name) * RANKS // LAYERS != rank:
            del model.layers[name]
    stage = PipelineStage(model, rank, RANKS, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICROBATCHES, nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def run(step):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        return schedule.step(inputs) if stage.is_first else schedule.step(target=targets)

    for step in range(STEPS):
        outputs = run(step)
        optimizer.step()
        if stage.is_last and step in (0, STEPS - 1):
            print(f"step {step + 1}: loss {nn.functional.mse_loss(outputs, batch(step)[1]):.3f}", flush=True)
    outputs = run(STEPS)
    torch.save(model.state_dict(), folder / "checkpoint" / f"stage_{rank}.pt")
    if stage.is_last:
        torch.save(outputs.detach(), folder / "outputs.pt")
    dist.barrier()
    dist.destroy_process_group()


def unshard(folder, *arguments):
    print("\n$ unshard", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "unshard", *arguments], cwd=folder, check=True)


def main(folder):
    print(f"Training a GPipe pipeline on {RANKS} ranks", flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (folder / "checkpoint").mkdir()
    torch.multiprocessing.spawn(train, (folder,), RANKS)

    unshard(folder, "inspect", "checkpoint")
    unshard(folder, "convert", "checkpoint", "model.pt")

    torch.set_num_threads(1)
    model = Model()
    model.load_state_dict(torch.load(folder / "model.pt", weights_only=True))
    # In the pipeline's microbatches, since rounding depends on the size of a batch.
    outputs = torch.cat([model(inputs) for inputs in batch(STEPS)[0].chunk(MICROBATCHES)])
    if not torch.equal(outputs, torch.load(folder / "outputs.pt")):
        sys.exit("The plain model's output differs from the pipeline's.")
    print("\nThe plain model loads strictly, and its output equals the pipeline's bit for bit.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
