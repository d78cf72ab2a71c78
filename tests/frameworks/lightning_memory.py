"""How much private memory restoring costs a worker. A file's pages, which workers share, are not private."""

import ctypes
import gc
import threading
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.frameworks.lightning_jobs import trainer

LAYERS, WIDTH = 4, 1024
WEIGHTS = LAYERS * WIDTH * WIDTH * 4  # bytes; with Adam's moments a checkpoint has three times as many


def private_bytes():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


class Meter(L.Callback):
    """The peak growth while Lightning restores. DDP's own buffers, which it makes in between, are left out."""

    def __init__(self):
        self.growth = 0

    def start(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, unseen
        self._before = self._peak = private_bytes()
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()

    def _sample(self):
        while not self._stopped.wait(0.002):
            self._peak = max(self._peak, private_bytes())

    def stop(self):
        self._stopped.set()
        self._sampler.join()
        self.growth += max(self._peak, private_bytes()) - self._before

    def setup(self, trainer, module, stage):
        if not trainer.strategy.restore_checkpoint_after_setup:
            self.start()

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if not trainer.strategy.restore_checkpoint_after_setup:
            self.stop()

    def on_fit_start(self, trainer, module):
        self.start()

    def on_train_start(self, trainer, module):
        self.stop()


class Wide(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1, WIDTH))

    def training_step(self, inputs):
        return self.net(inputs).square().mean()


def measure(root):
    """By what restores and what wrote, in units of the model's weights."""
    for kind in ("plugin", "strategy"):
        run = trainer(kind)
        run.fit(Wide())
        run.save_checkpoint(root / f"{kind}.ckpt")
    growth = {}
    for kind, writer in [("stock", "plugin"), ("plugin", "plugin"), ("strategy", "strategy"), ("strategy", "plugin")]:
        run = trainer(kind, 2, [meter := Meter()])
        run.fit(Wide(), ckpt_path=root / f"{writer}.ckpt")
        assert [int(state["step"]) for state in run.optimizers[0].state.values()] == [2] * LAYERS
        growth[kind, writer] = meter.growth / WEIGHTS
    return growth


def measured_after(job, root, *args):
    """Importing Lightning is most of a job's time, so the measurement shares one. It finds all code warmed up, too."""
    return job(root, *args) | {"growth": measure(root / f"memory-{torch.distributed.get_world_size()}")}
