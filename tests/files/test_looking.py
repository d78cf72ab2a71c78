"""inspect, verify, diff and open, and the command itself."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

import unshard
from tests.files.helpers import flip_a_bit_of, refused, saved, saved_dcp, state, succeeds
from tests.files.jobs import stepped
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.models import Net
from unshard.cli import progress
from unshard.engine.progress import Meter, watched


def test_inspect_reads_only_metadata():
    flip_a_bit_of(Net().state_dict()["gate.weight"], saved("a.pt", {"model": Net(), "step": 0}))
    found = json.loads(succeeds("inspect", "a.pt", "--json").out)
    assert (found["format"], found["step"], found["problems"]) == ("torch.save", 0, [])
    assert found["model"]["head.weight"]["tied_to"] == "embed.weight"
    assert re.search(r"head\.weight +float32 +\[23, 10\] +tied to embed\.weight", succeeds("inspect", "a.pt").out)


def test_inspect_describes_what_convert_refuses():
    for rank in range(2):
        saved(f"run/rank{rank}.pt", {"a.weight": torch.ones(rank + 1)})
    text = succeeds("inspect", "run").out
    assert re.search(r"(?s)rank1.pt.*\[2\].*problem: .*--like", text)


def test_names_cannot_act_on_the_terminal():
    assert "\x1b" not in succeeds("inspect", saved("a.pt", {"\x1b[2J.weight": torch.ones(1)})).out


def test_verify():
    assert succeeds("verify", saved("a.pt", {"model": state(), "best": torch.tensor(torch.inf)})).out.startswith(
        "Sound"
    )
    flip_a_bit_of(state()["gate.weight"], "a.pt")
    outcome = command("verify", "a.pt")
    assert outcome.code == 1 and re.search("gate.weight.*CRC", outcome.out)
    save_file(state(), "a.safetensors")
    assert "no checksum" in succeeds("verify", "a.safetensors").out
    refused("does not exist", "verify", "typo")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_verify_counts_nan_and_inf(dtype):
    values = torch.tensor([1, torch.nan, torch.inf, -torch.inf]).to(dtype)
    assert unshard.verify(saved("a.pt", {"a.weight": values})).problems == ["'a.weight' holds 1 NaN and 2 Inf."]


def test_verify_compares_replicas_and_reads_the_optimizer():
    model, optimizer = stepped(Net())
    optimizer.state[model.gate.weight]["exp_avg"][0, 0] = torch.nan
    saved("run/rank0.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    model.norm.bias.data += 1
    saved("run/rank1.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    replicas, nan = unshard.verify("run").problems
    assert "'norm.bias'" in replicas and nan == "'gate.weight.exp_avg' holds 1 NaN."


def test_diff():
    a = saved("a.pt", {"x.a": torch.tensor([1, 2, torch.nan]), "x.b": torch.ones(2), "x.c": torch.ones(1)})
    b = saved_dcp("b", {"x.a": torch.tensor([1, 2.5, torch.nan]), "x.b": torch.ones(3), "x.d": torch.ones(1)})
    outcome = command("diff", a, b, "--json")
    found = json.loads(outcome.out)
    assert (outcome.code, found["equal"], found["only_in_a"], found["only_in_b"]) == (1, False, ["x.c"], ["x.d"])
    assert (found["different"]["x.a"]["elements"], found["different"]["x.a"]["largest"]) == (1, 0.5)
    assert "x.b: float32 [2] against float32 [3]" in command("diff", a, b).out
    for tolerance, code in (("--atol=0.5", 0), ("--atol=0.4", 1), ("--rtol=0.2", 0), ("--rtol=0.19", 1)):
        assert command("diff", a, b, "--include", "x.a", tolerance).code == code


def test_diff_across_dtypes_and_entries():
    succeeds("convert", saved("a.pt", {"ema": state(1), "model": state(2)}), "b.pt", "--key=ema", "--dtype=bfloat16")
    assert not unshard.diff("a.pt", "b.pt", key="ema").equal
    assert unshard.diff("a.pt", "b.pt", key="ema", rtol=0.01).equal
    assert not unshard.diff("a.pt", "b.pt", rtol=0.01).equal
    large = [saved(f"{n}.pt", {"a.weight": torch.tensor([2**62 + n])}) for n in range(2)]
    assert not unshard.diff(*large, atol=0.5).equal


@pytest.mark.parametrize(
    "index",
    [(), 2, -1, slice(3), slice(1, None, 2), (..., 1), (1, 2, 3), (slice(2, 2), 1), (slice(-2, 99), ..., slice(2))],
)
def test_open_reads_slices(index):
    whole = torch.randn(5, 4, 6).bfloat16()
    lazy = unshard.open(saved_dcp("run", {"a.weight": whole})).model["a.weight"][index]
    assert (lazy.shape, lazy.dtype) == (whole[index].shape, "bfloat16")
    assert_same_tensors({"a": lazy.torch()}, {"a": whole[index]})
    assert numpy.array_equal(lazy.numpy().astype("float32"), whole[index].float().numpy())


def test_open_is_lazy():
    model, optimizer = stepped(Net())
    saved("a.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 4})
    flip_a_bit_of(model.state_dict()["gate.weight"], "a.pt")
    with unshard.open("a.pt") as checkpoint:
        assert (checkpoint.info.step, checkpoint.extra, checkpoint.param_groups[1]["lr"]) == (4, {"step": 4}, 0.01)
        assert torch.equal(checkpoint.model["head.weight"][:10].torch(), model.head.weight[:10])
        assert torch.equal(
            checkpoint.optimizer["gate.weight.exp_avg"].torch(), optimizer.state[model.gate.weight]["exp_avg"]
        )
        with pytest.raises(unshard.DamageError, match="CRC"):
            checkpoint.model["gate.weight"].numpy()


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
    docs = (Path(__file__).parents[2] / "docs/commands.md").read_text()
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
