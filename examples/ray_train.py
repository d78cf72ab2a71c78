"""Train under Ray Train, and resume with another number of workers. It runs on the CPU, in a Ray of its own.

python examples/ray_train.py run --workers 2 --epochs 2
python examples/ray_train.py run --workers 1 --epochs 4
"""

import argparse
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

# Ray stays on this machine's loopback.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray
import torch
from ray.train import CheckpointConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

from unshard.integrations.ray import report, restore


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 15), nn.Tanh(), nn.Linear(15, 1))


def loss_of(model: nn.Module, seed: int) -> torch.Tensor:
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))


def train(config: dict):
    torch.manual_seed(0)
    model = prepare_model(build())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    restored = restore(model, optimizer)
    for epoch in range(restored.extra["epoch"] + 1 if restored else 0, config["epochs"]):
        loss = train_one_epoch(model, optimizer, epoch)
        report({"loss": loss}, model, optimizer, extra={"epoch": epoch})


def train_one_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, epoch: int) -> float:
    for step in range(10):
        optimizer.zero_grad()
        loss = loss_of(model, seed=10 * epoch + step)
        loss.backward()
        optimizer.step()
    return loss.item()


@contextmanager
def local_ray(cpus: int):
    """Without a cluster file in its home, Ray asks cloud metadata services where it is, even with usage stats off."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home)
        with ray.init(address="local", num_cpus=cpus, include_dashboard=False, object_store_memory=100 << 20):
            yield


def main(folder: str, workers: int, epochs: int):
    storage, name = os.path.split(os.path.abspath(folder))
    result = TorchTrainer(
        train,
        train_loop_config={"epochs": epochs},
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig(name=name, storage_path=storage, checkpoint_config=CheckpointConfig(num_to_keep=2)),
    ).fit()

    model = build()
    saved = restore(model, checkpoint=result.checkpoint)
    print(f"epoch {saved.extra['epoch']}, {saved.saved_with.world_size} workers: loss {loss_of(model, seed=999):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    with local_ray(arguments.workers):
        main(**vars(arguments))
