"""An output is no more readable than its source, or than what it replaces."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import unshard

OUTPUTS = [("out.pt", None), ("out.safetensors", None), ("out", "hf"), ("out", "dcp"), ("out", "sharded")]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def files(path):
    return [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]


def modes(path):
    return {file.stat().st_mode & 0o777 for file in files(path)}


@pytest.mark.parametrize(("source", "output"), [(0o600, 0o600), (0o440, 0o640), (0o777, 0o644)])
@pytest.mark.parametrize(("name", "to"), OUTPUTS)
def test_a_conversion_follows_its_source(name, to, source, output):
    torch.save(nn.Linear(2, 2).state_dict(), "m.pt")
    os.chmod("m.pt", source)
    unshard.convert("m.pt", name, to=to)
    assert modes(name) == {output}


def test_every_source_counts_and_so_does_its_folder():
    for name in ("a", "b"):
        unshard.save(name, nn.Linear(2, 2))
    os.chmod("a", 0o750)
    unshard.average(["a", "b"], "mean.pt")
    unshard.convert("b", "b.pt", like="a")
    assert (modes("mean.pt"), modes("b.pt")) == ({0o640}, {0o644})


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(("name", "to"), OUTPUTS)
def test_an_overwrite_stays_private(name, to, saves):
    unshard.save("m.pt", net := nn.Linear(2, 2))
    unshard.convert("m.pt", name, to=to)
    for file in files(name):
        file.chmod(0o600)
    unshard.save(name, net, to=to, overwrite=True) if saves else unshard.convert("m.pt", name, to=to, overwrite=True)
    assert modes(name) == {0o600}


def test_a_file_that_a_team_shares_stays_shared():
    unshard.save("m.pt", net := nn.Linear(2, 2))
    os.chmod("m.pt", 0o660)
    os.chown("m.pt", -1, group := 12345 if os.geteuid() == 0 else os.getgroups()[-1])
    unshard.save("m.pt", net, overwrite=True)
    assert (modes("m.pt"), os.stat("m.pt").st_gid) == ({0o660}, group)
