"""Train under Lightning, and resume with another strategy or another number of devices. It runs on the CPU.

python examples/lightning_trainer.py run --devices 2 --epochs 1 --sharded
python examples/lightning_trainer.py run --devices 1 --epochs 2
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, TensorDataset

from unshard.integrations.lightning import UnshardCheckpointIO, UnshardStrategy, load_from_checkpoint


class Regressor(L.LightningModule):
    def __init__(self, width: int):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def main(folder: str, devices: int, epochs: int, sharded: bool):
    L.seed_everything(0)
    inputs = torch.randn(192, 4)
    targets = inputs.sum(dim=1, keepdim=True)
    checkpoints = ModelCheckpoint(folder, save_last=True)
    common = {"accelerator": "cpu", "max_epochs": epochs, "callbacks": checkpoints, "logger": False}

    if sharded:
        strategy = UnshardStrategy(data_parallel_size=devices, tensor_parallel_size=1)
        trainer = L.Trainer(strategy=strategy, devices=devices, **common)
    else:
        trainer = L.Trainer(plugins=UnshardCheckpointIO(), devices=devices, **common)
    trainer.fit(Regressor(width=15), DataLoader(TensorDataset(inputs, targets), batch_size=8), ckpt_path="last")

    if trainer.is_global_zero:
        model = load_from_checkpoint(Regressor, checkpoints.last_model_path)
        print(f"\nstep {trainer.global_step}: loss {nn.functional.mse_loss(model.net(inputs), targets):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--sharded", action="store_true")
    main(**vars(parser.parse_args()))
