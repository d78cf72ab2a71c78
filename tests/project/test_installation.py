"""The main job runs from a wheel and from a git URL, in a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from safetensors.torch import load_file, save_file

from tests.data.make import counting
from tests.support.folders import ROOT

WITH_TORCH = """
import torch, unshard
model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 5, bias=False) for name in ("grid", "copies", "slice")})
unshard.load("dcp", model)
unshard.save("again", model)
assert unshard.diff("again", "model.safetensors").equal and "environment" in unshard.__file__
"""


def run(*command, cwd):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, cwd=ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "--without-pip", "environment", cwd=tmp_path)
    python = tmp_path / "environment/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=tmp_path)
    shutil.copytree(ROOT / "tests/data/torch-2.7/dcp", tmp_path / "dcp")

    run(python, "-c", "import importlib.util; assert not importlib.util.find_spec('torch')", cwd=tmp_path)
    run(python.with_name("unshard"), "convert", "dcp", "model.safetensors", cwd=tmp_path)
    assert load_file(tmp_path / "model.safetensors")["grid.weight"].equal(counting(5, 3))

    (tmp_path / "run").mkdir()
    shutil.copytree(tmp_path / "dcp", tmp_path / "run/step-1")
    tripled = {name: 3 * tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "run/step-2").mkdir()
    save_file(tripled, tmp_path / "run/step-2/model.safetensors")
    listing = json.loads(run(python.with_name("unshard"), "list", "run", "--json", cwd=tmp_path))
    assert [(one["step"], one["complete"]) for one in listing] == [(1, True), (2, True)]
    run(python.with_name("unshard"), "average", "run", "--last", "2", "-o", "mean.safetensors", cwd=tmp_path)
    assert load_file(tmp_path / "mean.safetensors")["grid.weight"].equal(2 * counting(5, 3))

    # Lends it the torch of this environment, after its own packages.
    (packages,) = tmp_path.glob("environment/lib/python*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-c", WITH_TORCH, cwd=tmp_path)
