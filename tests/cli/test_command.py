"""The command itself: its help, its progress bar, and what it imports."""

import os
import pty
import re
import subprocess
import sys

import pytest
import torch

import unshard
from tests.support.files import saved, saved_dcp, state, succeeds
from tests.support.folders import ROOT
from tests.support.models import Net
from unshard.cli import progress
from unshard.engine.progress import Meter, watched


def test_names_cannot_act_on_the_terminal():
    assert "\x1b" not in succeeds("inspect", saved("a.pt", {"\x1b[2J.weight": torch.ones(1)})).out


WITHOUT_TORCH = """
import sys, unshard
from unshard.cli.main import run
for source in sys.argv[1:]:
    for to in ("safetensors", "torch", "hf", "dcp", "sharded"):
        assert run(["convert", source, to, "--to", to, "--dtype", "bfloat16", "--overwrite", "--no-sync"]) == 0
        assert run(["inspect", to]) == run(["verify", to]) == run(["diff", source, to, "--rtol", "0.01"]) == 0
    unshard.open(source).model["head.weight"][:2].numpy()
assert "torch" not in sys.modules
"""


def test_files_need_no_torch():
    sources = [saved("whole.pt", Net()), saved_dcp("run", state())]
    done = subprocess.run([sys.executable, "-P", "-c", WITHOUT_TORCH, *sources], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("verb", ["convert", "inspect", "verify", "diff"])
def test_help_has_examples_and_the_docs_have_every_option(verb):
    text = succeeds(verb, "--help").out
    assert f"unshard {verb} run/step-1000" in text
    docs = (ROOT / "docs/commands.md").read_text()
    options = set(re.findall(r"--[a-z-]+", text))
    assert "--like" in options and not [option for option in options if option not in docs]


def test_progress_is_reported_up_to_the_total():
    calls = []
    source = saved("a.pt", {"a.weight": torch.ones(4_000_000)})
    with watched(lambda *call: calls.append(call)):
        unshard.convert(source, "b.pt", sync=False)
    assert len(calls) > 2 and calls == sorted(calls) and calls[-1] == (os.path.getsize("b.pt"),) * 2


def test_the_bar_shows_rate_and_time_left_on_a_terminal(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", -1)
    monkeypatch.setenv("TERM", "xterm")
    assert succeeds("convert", saved("a.pt", state()), "b.pt").err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        with progress.progress_bar("Converting"):
            meter = Meter(8_000_000)
            for _ in range(3):
                meter.advance(1_000_000)
        stderr.write("end")
        stderr.flush()
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert re.search(r"Converting.*3\.0/8\.0 MB.*B/s.*\d:\d\d:\d\d", shown.decode())
