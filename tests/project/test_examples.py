import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import unshard
from tests.support.folders import ROOT
from tests.support.old_torch import trains_by_itself

EXAMPLES = ROOT / "examples"


def command_line(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*launcher, EXAMPLES / script, *arguments]


def output_of(*arguments):
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(*arguments):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output_of(*arguments))]


@pytest.mark.slow
def test_gather_pipeline(tmp_path):
    (loss,) = torchrun(2, "gather_pipeline.py", tmp_path / "model.pt")
    assert loss < 0.5  # it starts at about 8
    assert list(torch.load(tmp_path / "model.pt")) == [
        "encoder.weight",
        "encoder.bias",
        "decoder.weight",
        "decoder.bias",
    ]


@pytest.mark.slow
@trains_by_itself
def test_update_engine():
    assert output_of(3, "update_engine.py").count("the engine's logits are equal") == 3


@pytest.mark.slow
@trains_by_itself
def test_resume(tmp_path):
    unbroken = torchrun(1, "resume.py", tmp_path / "unbroken", "--layout=ddp")
    losses = torchrun(3, "resume.py", tmp_path / "run", "--layout=fsdp", "--until=4")
    losses += torchrun(2, "resume.py", tmp_path / "run", "--layout=ddp")
    assert len(losses) == 8 and losses == pytest.approx(unbroken, abs=2e-4)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["step-6", "step-8"]


@pytest.mark.slow
@trains_by_itself
def test_resume_stops_on_all_ranks_when_one_gets_sigterm(tmp_path):
    words = command_line(2, "resume.py", tmp_path, "--layout=ddp", "--until=100000")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        lines = [job.stdout.readline() for _ in range(3)]
        (rank,) = (child for child in psutil.Process(job.pid).children() if child.environ().get("RANK") == "1")
        rank.send_signal(signal.SIGTERM)
        lines += job.stdout.readlines()
    assert job.returncode == 0
    last = int(re.match(r"step (\d+)", lines[-1])[1])
    assert unshard.latest(tmp_path) == f"{tmp_path}/step-{last}" and len(list(tmp_path.iterdir())) == 2
