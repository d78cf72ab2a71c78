"""Fused tensors are found by their shapes, whatever they are called. Every join is reported."""

import pytest
import torch
from torch.nn.functional import linear, silu

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, not_converted, saved


def gated(weights, x):
    gate, up = linear(x, weights["mlp.a.weight"], weights["mlp.a.bias"]).chunk(2, -1)
    return linear(silu(gate) * up, weights["mlp.b.weight"])


def write(ranks, dims):
    for rank, own in enumerate(ranks):
        saved(f"ckpt/tp{rank}.pt", own)
    whole = {name: torch.cat([own[name] for own in ranks], dim) for name, dim in dims.items()}
    return whole, ("--like", saved("plain.pt", whole))


def test_a_gated_mlp_computes_what_its_ranks_did():
    shapes = {"mlp.a.weight": (6, 4), "mlp.a.bias": (6,), "mlp.b.weight": (4, 3)}
    ranks = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    _, like = write(ranks, {"mlp.a.weight": 0, "mlp.a.bias": 0, "mlp.b.weight": 1})
    not_converted(r"--fused 'mlp.a.\*=6,6'", "ckpt", *like)
    joined, x = converted("ckpt", *like, "--fused", "mlp.a.*=6,6", notice="part by part"), torch.randn(5, 4)
    torch.testing.assert_close(gated(joined, x), sum(gated(own, x) for own in ranks))


@pytest.mark.parametrize("is_transposed", [False, True], ids=["Linear", "Conv1D"])
def test_an_attention_is_found_by_its_shapes(is_transposed):
    shapes, dims = {"h.0.first.weight": (12, 8), "h.0.second.weight": (8, 4)}, (0, 1)
    if is_transposed:
        shapes, dims = {name: shape[::-1] for name, shape in shapes.items()}, (1, 0)
    ranks = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    _, like = write(ranks, dict(zip(shapes, dims, strict=True)))
    not_converted(r"--fused 'h.\*.first.\*=8,8,8'", "ckpt", *like)


def test_an_mlp_as_wide_as_the_attention_does_not_hide_it():
    shapes = {"0.attn.a.weight": (12, 8), "0.attn.b.weight": (8, 4)}
    shapes |= {"0.mlp.a.weight": (12, 8), "0.mlp.b.weight": (8, 12)}
    ranks = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    _, like = write(ranks, dict(zip(shapes, (0, 1, 0, 1), strict=True)))
    not_converted(r"--fused '\*.attn.a.\*=8,8,8'", "ckpt", *like)
    converted("ckpt", *like, "--fused", "*.attn.a.*=8,8,8")


def test_a_grouped_query_attention_is_refused():
    ranks = [{"attn.a.weight": torch.randn(6, 8), "attn.b.weight": torch.randn(8, 4)} for _ in range(2)]
    _, like = write(ranks, {"attn.a.weight": 0, "attn.b.weight": 1})
    not_converted("'attn.a.weight' looks like a fused tensor", "ckpt", *like)


def test_every_other_join_is_reported():
    shapes = {"mlp.up.weight": (6, 4), "mlp.down.weight": (4, 6)}
    ranks = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(2)]
    whole, like = write(ranks, {"mlp.up.weight": 0, "mlp.down.weight": 1})
    notice = "end to end: along dimension 0, 'mlp.up.weight'; along dimension 1, 'mlp.down.weight'.*--fused"
    assert_same_tensors(converted("ckpt", *like, notice=notice), whole)


def test_whole_shards_of_padding():
    table = torch.randn(16, 3)
    for rank, shard in enumerate(table.chunk(4)):
        saved(f"ckpt/tp{rank}.pt", {"embed.weight": shard.clone()})
    like = saved("plain.pt", {"embed.weight": table[:7]})
    assert_same_tensors(converted("ckpt", "--like", like, "--trim-padding"), {"embed.weight": table[:7]})


def test_shards_with_scales_of_their_own_are_not_called_damaged(tmp_path):
    weight = torch.randn(8, 4).to(torch.float8_e4m3fn)
    torch.save({"fc.weight": torch.zeros(8, 4)}, like := tmp_path / "plain.pt")

    def convert(*scales):
        files = [tmp_path / f"rank{rank}.pt" for rank in range(2)]
        for file, shard, scale in zip(files, weight.chunk(2), scales, strict=True):
            torch.save({"fc.weight": shard.clone(), "fc.weight_scale": torch.tensor(scale)}, file)
        unshard.convert(files, tmp_path / "out.pt", like=like, overwrite=True)
        return torch.load(tmp_path / "out.pt")["fc.weight"]

    assert torch.equal(convert(2.0, 2.0).float(), weight.float() * 2)
    with pytest.raises(unshard.UnsupportedError, match="quantized by itself"):
        convert(2.0, 3.0)
