"""`inspect`, `verify` and `open`."""

import json
import re

import numpy
import pytest
import torch
from safetensors.torch import save_file

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.files import flip_a_bit_of, refused, saved, saved_dcp, state, succeeds
from tests.support.models import Net
from tests.support.saved_job import stepped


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
