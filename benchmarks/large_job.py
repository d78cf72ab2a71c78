"""A real job with as many ranks as two cores allow: `python -m benchmarks.large_job FOLDER` prints its row as JSON.

Each rank has one row of each of a large model's tensors, so nearly all of the time goes to planning and exchanges.
"""

import json
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401  DTensor would import it on every rank
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import unshard
from benchmarks import measure
from benchmarks.jobs import on_ranks
from benchmarks.large_load import model_of_rows
from benchmarks.live import timed

RANKS = 16


def job(folder):
    model = model_of_rows(init_device_mesh("cpu", (RANKS,)))
    contenders = {
        "unshard, the first time": lambda: unshard.save(folder / "step-1", model),
        "unshard, after that": lambda: unshard.save(folder / "step-2", model),
        "dcp.save": lambda: dcp.save(model.state_dict(), checkpoint_id=folder / "dcp"),
    }
    found = {label: measure.summary([timed(work)]) for label, work in contenders.items()}
    if dist.get_rank() == 0:
        print(json.dumps({"save on 16 ranks": found}), flush=True)


if __name__ == "__main__":
    _ = unshard.save  # imported once, before the forks
    on_ranks(RANKS, job, Path(sys.argv[1]))
