"""On a disk that several machines share, `latest` says what it says on one machine."""

import socket

import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.support.ranks import run_ranks

NEIGHBOURS = {
    "empty": [],
    "logs": ["train.log", "args.json", "logs/events.out.tfevents.1", "wandb/run-1/files/config.yaml"],
    "samples": ["samples/step-100.png", "eval-200/results.json"],
    "begun": ["step-20/"],
    "foreign": ["step-20.msgpack"],
    "cut": ["step-20.pt"],
    "data": ["tokens.bin"],
}


def answers(runs, has_own_name):
    if has_own_name:
        socket.gethostname = lambda: f"host{dist.get_rank()}"
    found = {}
    for run in runs:
        try:
            found[run.name] = unshard.latest(run)
        except unshard.UnshardError as error:
            found[run.name] = type(error)
    return found


def test_before_and_after_the_first_save(tmp_path):
    for name, files in NEIGHBOURS.items():
        for run in (tmp_path / name, tmp_path / f"{name}-saved"):
            run.mkdir()
            for file in files:
                (run / file).parent.mkdir(parents=True, exist_ok=True)
                (run / file).mkdir() if file.endswith("/") else (run / file).write_text("{}")
        unshard.save(run / "step-10", model := nn.Linear(2, 2), torch.optim.Adam(model.parameters()))
    runs = [tmp_path / "absent", *tmp_path.iterdir()]
    on_one = run_ranks(2, answers, runs, False)[0]
    assert on_one["absent"] is on_one["logs"] is None and on_one["logs-saved"].endswith("step-10")
    for on_two in run_ranks(2, answers, runs, True):
        assert on_two == on_one
