import re
import subprocess
import sys

import pytest

from tests.support.folders import ROOT


@pytest.mark.slow
def test_the_demo_trains_and_gets_its_model_back():
    demo = ROOT / "examples/demo.py"
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"loss ([0-9.]+)", done.stdout))
    assert last < first / 2
    assert "one file per stage" in done.stdout and "bit for bit" in done.stdout
