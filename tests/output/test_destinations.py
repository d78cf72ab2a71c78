"""What is written, and what may be replaced."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.compare import assert_same_tensors
from tests.support.files import files_here, flip_a_bit_of, not_converted, refused, saved, saved_dcp, state, succeeds
from tests.support.models import Net
from tests.support.readers import ORACLES
from tests.support.saved_job import step
from unshard.storage.local.durable import LocalSink

every_format = pytest.mark.parametrize("to", ORACLES)


@pytest.mark.parametrize(
    "dest, to",
    [("a.safetensors", "safetensors"), *((f"a.{s}", "torch") for s in ("pt", "pth", "bin", "ckpt")), ("a/v1.5", "hf")],
)
def test_the_format_follows_from_the_name(dest, to):
    assert f"Wrote {dest} ({to})" in succeeds("convert", saved("model.pt", Net()), dest).out
    Net(1).load_state_dict(ORACLES[to](dest))


@every_format
def test_ties_survive_every_format(to):
    succeeds("convert", saved("model.pt", Net()), "between", "--to", to, "--max-shard-size", "1kB")
    assert_same_tensors(ORACLES[to]("between"), Net().state_dict())
    succeeds("convert", "between", "back.pt")
    back = torch.load("back.pt", weights_only=True, mmap=True)
    assert back["head.weight"].data_ptr() == back["embed.weight"].data_ptr()


@every_format
def test_overwriting(to):
    succeeds("convert", saved("old.pt", state(1)), "output", "--to", to, "--max-shard-size", "1kB")
    refused("exists.*--overwrite", "convert", saved("new.pt", state(2, layers=1)), "output", "--to", to)
    refused("is a source", "convert", "output", "output", "--to", to, "--overwrite")
    flip_a_bit_of(state()["head.weight"], saved("damaged.pt", state()))
    refused("CRC", "convert", "damaged.pt", "output", "--to", to, "--overwrite")
    notes = Path("output/notes.txt" if os.path.isdir("output") else "notes.txt")
    notes.write_text("mine")
    succeeds("convert", "new.pt", "output", "--to", to, "--overwrite")
    assert_same_tensors(ORACLES[to]("output"), state(2, layers=1))
    assert notes.read_text() == "mine"


def test_a_source_is_never_replaced():
    os.symlink(saved("run/model.pt", state()), "alias.pt")
    for dest in ("run/model.pt", "alias.pt", "run"):
        refused("is a source", "convert", "run", dest, "--overwrite")
    refused("is a source", "convert", "run", saved("like.pt", state()), "--like", "like.pt", "--overwrite")


@every_format
def test_a_dry_run_writes_nothing(to):
    source = saved("model.pt", state())
    before = files_here()
    assert "Would write" in succeeds("convert", source, "new/output", "--to", to, "--dry-run").out
    assert files_here() == before


@pytest.mark.parametrize("dest", ["new/model.safetensors", "new/folder"])
def test_a_disk_that_takes_no_more(dest):
    source = saved("model.pt", {"a.weight": torch.ones(100_000)})
    before = files_here()
    limited = ["sh", "-c", 'ulimit -f 64 && exec "$@"', "sh", sys.executable, "-B", "-m", "unshard"]
    done = subprocess.run([*limited, "convert", source, dest], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
    assert files_here() == before


@every_format
def test_a_writer_that_gives_up_does_not_take_the_folder_from_another(to, monkeypatch):
    source, other = saved("model.pt", Net()), LocalSink("new/other", 1, sync=False)

    def after_the_other_gave_up(call):
        def late(path, *arguments, **options):
            if Path(path).absolute().is_relative_to(Path("new").absolute()):
                other.discard()
            return call(path, *arguments, **options)

        return late

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", after_the_other_gave_up(os.open))
        patch.setattr(os, "mkdir", after_the_other_gave_up(os.mkdir))
        succeeds("convert", source, "new/out", "--to", to)
    assert os.listdir("new") == ["out"]
    assert_same_tensors(ORACLES[to]("new/out"), Net().state_dict())


def test_a_dtype_that_safetensors_lacks():
    wide = {"a.weight": torch.randn(3, dtype=torch.complex128)}
    not_converted("cannot hold.*torch file", saved("model.pt", wide))
    succeeds("convert", "model.pt", "out.pt")
    assert_same_tensors(torch.load("out.pt"), wide)


def test_extra_state_is_part_of_the_model():
    class Counting(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls, "history": torch.ones(2)}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    model, fresh = (nn.Sequential(Counting(2, 2)) for _ in range(2))
    model[0].calls = 5
    succeeds("convert", saved("model.pt", nn.DataParallel(model).state_dict()), "plain.pt")
    fresh.load_state_dict(torch.load("plain.pt"))
    assert fresh[0].calls == 5
    assert "_extra_state" in succeeds("convert", "model.pt", "plain.safetensors").err


@pytest.mark.parametrize("kind", ["SGD", "Adam", "Adagrad", "RMSprop", "Adafactor"])
@pytest.mark.parametrize("between", ["torch", "dcp", "sharded"])
def test_optimizer_state_by_position(kind, between):
    def build(seed):
        model = Net(seed)
        return model, getattr(torch.optim, kind)(model.parameters(), **({"momentum": 0.9} if kind == "SGD" else {}))

    model, optimizer = step(*build(0))
    source = saved("a.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 2})
    succeeds("convert", source, "between", "--to", between, "--part", "all", "--no-sync")
    succeeds("convert", "between", "b.pt", "--part", "all", "--no-sync")
    checkpoint, resumed = torch.load("b.pt", weights_only=True), build(1)
    assert checkpoint["epoch"] == 2
    resumed[0].load_state_dict(checkpoint["model_state_dict"])
    resumed[1].load_state_dict(checkpoint["optimizer_state_dict"])
    assert_same_tensors(step(*resumed)[0].state_dict(), step(model, optimizer)[0].state_dict())
    not_converted("keyed by position", source, "--part", "all", "--exclude", "gate.*")


def test_optimizer_state_of_unknown_order_is_keyed_by_name():
    moments = {"state": {"head.weight": {"exp_avg": torch.ones(23, 10)}}}
    outcome = succeeds("convert", saved_dcp("run", {"model": state(), "optim": moments}), "b.pt", "--part", "all")
    assert "keyed by name" in outcome.err
    assert list(torch.load("b.pt")["optimizer_state_dict"]["state"]) == ["head.weight"]
