import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.old_torch import trains_by_itself

EXAMPLES = Path(__file__).parents[2] / "examples"


def torchrun(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*launcher, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]


def test_gather_pipeline(tmp_path):
    (loss,) = torchrun(2, "gather_pipeline.py", tmp_path / "model.pt")
    assert loss < 0.5  # it starts at about 8
    assert list(torch.load(tmp_path / "model.pt")) == [
        "encoder.weight",
        "encoder.bias",
        "decoder.weight",
        "decoder.bias",
    ]


@trains_by_itself
def test_resume(tmp_path):
    unbroken = torchrun(1, "resume.py", tmp_path / "unbroken", "--layout=ddp")
    losses = torchrun(3, "resume.py", tmp_path / "run", "--layout=fsdp", "--until=4")
    losses += torchrun(2, "resume.py", tmp_path / "run", "--layout=ddp")
    assert len(losses) == 8 and losses == pytest.approx(unbroken, abs=2e-4)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["step-6", "step-8"]
