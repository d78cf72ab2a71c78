"""The device that ranks train on. TEST_DEVICE names it: `cpu` by default, `sim` for the stand-in, or `cuda`.

The process that runs the tests stays on the CPU, where it computes the independent answers.
"""

import os

import torch

from tests.support import accelerator
from tests.support.accelerator import staged

KIND = os.environ.get("TEST_DEVICE", "cpu")
_own = torch.device("cpu")


def device():
    return _own


def take_device(kind, rank, world_size):
    """Gives this rank its device, and returns the name of the backend for it."""
    global _own
    if kind == "cpu":
        return "gloo"
    if kind == "sim":
        accelerator.install()
    count = torch.get_device_module(kind).device_count()
    _own = torch.device(kind, rank % count)
    torch.accelerator.set_device_index(_own.index)
    if kind == "cuda" and world_size > count and os.environ.get("TEST_SHARED_CARD") == "nccl":
        # NCCL refuses two ranks on one card, unless it takes them for two machines.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
        return "nccl"
    return "nccl" if kind == "cuda" and world_size <= count else staged.register(kind)
