"""What `diff` says about how two checkpoints differ."""

import io
import json
import math
from contextlib import redirect_stdout

import pytest
import torch

import unshard
from tests.support.command import command
from tests.support.files import prefixed, saved, saved_dcp, state, succeeds
from tests.support.models import Net
from tests.support.saved_job import stepped
from unshard.cli.main import run


def relative(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


def test_values_shapes_and_tolerances():
    a = saved("a.pt", {"x.a": torch.tensor([1, 2, torch.nan]), "x.b": torch.ones(2), "x.c": torch.ones(1)})
    b = saved_dcp("b", {"x.a": torch.tensor([1, 2.5, torch.nan]), "x.b": torch.ones(3), "x.d": torch.ones(1)})
    outcome = command("diff", a, b, "--json")
    found = json.loads(outcome.out)
    assert (outcome.code, found["equal"], found["only_in_a"], found["only_in_b"]) == (1, False, ["x.c"], ["x.d"])
    assert (found["different"]["x.a"]["elements"], found["different"]["x.a"]["largest"]) == (1, 0.5)
    assert "x.b: float32 [2] against float32 [3]" in command("diff", a, b).out
    for tolerance, code in (("--atol=0.5", 0), ("--atol=0.4", 1), ("--rtol=0.2", 0), ("--rtol=0.19", 1)):
        assert command("diff", a, b, "--include", "x.a", tolerance).code == code


def test_across_dtypes_and_entries():
    succeeds("convert", saved("a.pt", {"ema": state(1), "model": state(2)}), "b.pt", "--key=ema", "--dtype=bfloat16")
    assert not unshard.diff("a.pt", "b.pt", key="ema").equal
    assert unshard.diff("a.pt", "b.pt", key="ema", rtol=0.01).equal
    assert not unshard.diff("a.pt", "b.pt", rtol=0.01).equal
    large = [saved(f"{n}.pt", {"a.weight": torch.tensor([2**62 + n])}) for n in range(2)]
    assert not unshard.diff(*large, atol=0.5).equal


def test_relative_changes_of_a_sharded_model(job):
    before, after = Net().state_dict(), stepped(Net())[0].state_dict()
    found = unshard.diff(saved("before.pt", before), job / "fsdp2-tp-dcp")
    want = {name: relative(before[name], after[name]) for name in before if not before[name].equal(after[name])}
    assert {name: one.relative for name, one in found.different.items()} == pytest.approx(want)
    assert len(want) > 10 and not found.differs_only_in


@pytest.mark.parametrize("options", [{}, {"atol": 0.5}])
def test_blocks_that_are_equal_count_towards_the_size(options):
    b = torch.randn(600, 1000)
    a = b.clone()
    a[300, :2] += torch.tensor([3, 0.25])
    found = unshard.diff(saved("a.pt", {"weight": a}), saved_dcp("b", {"weight": b}), memory="1MiB", **options)
    assert found.different["weight"].relative == pytest.approx(relative(a, b))
    assert found.different["weight"].elements == 2 - len(options)


def test_zeros_infinities_and_other_dtypes():
    pairs = {
        "zero.weight": ([1.0], [0.0]),
        "mask.weight": ([-math.inf, math.nan, 3.0], [-math.inf, math.nan, 2.0]),
        "sign.weight": ([-0.0], [0.0]),
        "burst.weight": ([math.nan], [1.0]),
        "complex.weight": ([3 + 4j], [4j]),
        "count": ([2**62 + 2**61], [2**62]),
    }
    a, b = (saved(f"{side}.pt", {n: torch.tensor(pair[side]) for n, pair in pairs.items()}) for side in (0, 1))
    found = [one.relative for one in unshard.diff(a, b).different.values()]
    assert found == pytest.approx([math.inf, 0.5, 0, math.nan, 0.75, 0.5], nan_ok=True)


def rounded(tensors):
    return {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("kinds", [["names"], ["dtypes"], ["names", "dtypes"]], ids="+".join)
def test_only_names_or_dtypes_differ(kinds):
    original = state() | {"long.weight": torch.randn(5000)}
    other = rounded(original) if "dtypes" in kinds else original
    prefix = "net." if "names" in kinds else ""
    a, b = saved("a.pt", original), saved_dcp("b", prefixed(prefix, other))
    for found in (unshard.diff(b, a), unshard.diff(a, b)):
        assert found.differs_only_in == kinds and not found.equal
    assert found.renamed == {name: prefix + name for name in original if prefix}
    assert f"Only the {' and '.join(kinds)} differ." in command("diff", a, b).out
    assert unshard.diff(a, b, rtol=0.01).differs_only_in == ["names"] * bool(prefix)

    other = other | {"long.weight": other["long.weight"].clone()}
    other["long.weight"][-1] *= 1.02
    found = unshard.diff(a, saved("changed.pt", prefixed(prefix, other)))
    assert not found.differs_only_in and not found.renamed


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_frozen_and_exploded_layers():
    factors = {"embed.weight": 1, "head.weight": 1.001}
    factors |= {f"layers.{n}.fc.weight": factor for n, factor in enumerate([1, 1, 1.001, 1.001, 11, 1.001])}
    factors |= {
        f"layers.{n}.experts.{e}.weight": math.nan if (n, e) == (5, 1) else 1.2 for n in range(6) for e in (0, 1)
    }
    a = saved("a.pt", {name: torch.full([4], factor, dtype=torch.float64) for name, factor in factors.items()})
    b = saved("b.pt", {name: torch.ones(4, dtype=torch.float64) for name in factors})
    with redirect_stdout(Terminal()) as out:
        assert run(["diff", str(a), str(b)]) == 1
    assert out.getvalue().splitlines()[2:] == [
        "embed.weight              ·       equal",
        "head.weight               ▁       0.001",
        "layers.{0..5}",
        "├─ fc.weight              ··▁▁█▁  0.001 to 10; most in layer 4; equal in layers 0, 1",
        "└─ experts.{0..1}.weight  ▅▅▅▅▅!  0.2; not finite in layer 5",
        "",
        "Different: 17. Equal: 3.",
    ]
    first, second, *_ = command("diff", a, b).out.splitlines()
    assert first.startswith("layers.5.experts.1.weight: relative change nan")
    assert second.startswith("layers.4.fc.weight: relative change 10; 4 elements off")
    json.loads(command("diff", a, b, "--json").out, parse_constant=pytest.fail)


def test_a_terminal_counts_casts_and_lists_other_shapes():
    names = [f"layers.{n}.weight" for n in range(50)]
    a = saved("a.pt", {name: torch.full([4], 2.0) for name in names} | {"head": torch.ones(3)})
    b = saved("b.pt", {name: torch.ones(4, dtype=torch.bfloat16) for name in names} | {"head": torch.ones(2)})
    with redirect_stdout(Terminal()) as out:
        assert run(["diff", str(a), str(b)]) == 1
    assert out.getvalue().splitlines()[4:] == [
        "50 tensors: float32 against bfloat16",
        "head: float32 [3] against float32 [2]",
        "Different: 51. Equal: 0.",
    ]
