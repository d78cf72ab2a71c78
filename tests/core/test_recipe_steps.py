"""Each step of a recipe against the same in numpy, there and back."""

import re
from pathlib import Path

import numpy
import pytest

from tests.core.samples import assert_reads_as, generators, random_shape, random_tensor, read, seeded, sharded
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.edits.recipes.recipe import Recipe, as_weights
from unshard.edits.recipes.steps import Rename, Reorder, Split, Trim, Unstack, Zero
from unshard.errors import MismatchError, UnsupportedError


def assert_translates(rng, steps, own, hf):
    recipe = Recipe("test", steps)
    there = recipe.to_hf(as_weights({name: sharded(rng, values) for name, values in own.items()}))
    wanted = {name: values.shape for name, values in own.items()}
    fresh = as_weights({name: sharded(rng, values) for name, values in hf.items()})
    for got, want in ((there, hf), (recipe.from_hf(there, wanted), own), (recipe.from_hf(fresh, wanted), own)):
        assert sorted(got) == sorted(want)
        for name, values in want.items():
            assert_reads_as(rng, got[name].tensor, values)


def matrix(rng, rows):
    return rng.normal(size=(rows, *rng.integers(1, 5, rng.integers(3)))).astype("float32")


def some(seed):
    return list(generators(seed))[:20]


@seeded
def test_chains_of_views(seed):
    for rng in some(seed):
        tensor, values = random_tensor(rng, random_shape(rng, least_dims=2))
        for _ in range(3):
            first, second = rng.integers(values.ndim, size=2).tolist()
            tensor, values = transposed(tensor, first, second), values.swapaxes(first, second)
            assert_reads_as(rng, tensor, values)
            shape = tuple(rng.permutation(values.shape).tolist())
            tensor, values = reshaped(tensor, shape), values.reshape(shape)
            assert_reads_as(rng, tensor, values)
        dim = int(rng.integers(values.ndim + 1))
        assert_reads_as(rng, stacked([tensor, sharded(rng, -values)], dim), numpy.stack([values, -values], dim))


@seeded
def test_a_grouped_split(seed):
    for rng in some(seed):
        groups, *rows = rng.integers(1, 4, 4).tolist()
        fused = matrix(rng, groups * sum(rows))
        parts = numpy.split(fused.reshape(groups, sum(rows), *fused.shape[1:]), numpy.cumsum(rows[:2]), axis=1)
        hf = {f"a.{name}.weight": part.reshape(-1, *fused.shape[1:]) for name, part in zip("qkv", parts, strict=True)}
        assert_translates(rng, [Split("qkv", ("q", "k", "v"), tuple(rows), groups)], {"a.qkv.weight": fused}, hf)


@seeded
def test_the_rotary_order(seed):
    for rng in some(seed):
        heads, size = int(rng.integers(1, 4)), 2 * int(rng.integers(1, 5))
        values = matrix(rng, heads * size)
        order = [head * size + row for head in range(heads) for row in (*range(0, size, 2), *range(1, size, 2))]
        assert_translates(rng, [Reorder("q", size)], {"q.weight": values}, {"q.weight": values[order]})


def test_experts_are_stacked_by_their_numbers():
    rng = numpy.random.default_rng(0)
    values = rng.normal(size=(12, 4, 3))
    steps = [Unstack("experts.w", "experts.*.w.weight"), Split("experts.*.w", ("experts.*.a", "experts.*.b"))]
    hf = {f"experts.{n}.{part}.weight": values[n, at : at + 2] for n in range(12) for part, at in (("a", 0), ("b", 2))}
    dense = {"mlp.a.weight": values[0], "mlp.b.weight": values[1]}
    assert_translates(rng, steps, {"experts.w": values} | dense, dict(sorted(hf.items())) | dense)


def test_padding_and_a_zero_bias_come_back():
    rng = numpy.random.default_rng(0)
    values, zeros = rng.normal(size=(5, 3)).astype("float32"), numpy.zeros((5, 3), "float32")
    own = {"table": numpy.concatenate([values, zeros]), "gate": values, "bias": zeros[:, 0]}
    assert_translates(rng, [Trim(("table",), 5), Zero("bias", "gate")], own, {"table": values, "gate": values})
    biased = as_weights({"gate": sharded(rng, values), "bias": sharded(rng, values[:, 0])})
    with pytest.raises(UnsupportedError, match="'bias' is not zero"):
        read(Zero("bias", "gate").apply(biased)["gate"].tensor)


@pytest.mark.parametrize(
    "step, names, error, message",
    [
        (Rename("a", "b"), ["a.weight", "b.weight"], MismatchError, "mixes two layouts"),
        (Split("a", ("b", "c"), (2, 2)), ["a.weight"], MismatchError, "not 1 times 2 . 2 rows"),
        (Split("a", ("b", "c")), ["a.weight_scale"], UnsupportedError, "no plain weight"),
        (Reorder("a", 4), ["a.weight"], MismatchError, "heads of 4 rows"),
    ],
)
def test_what_a_step_cannot_take(step, names, error, message):
    rng = numpy.random.default_rng(0)
    with pytest.raises(error, match=message):
        step.apply(as_weights({name: random_tensor(rng, (6, 2))[0] for name in names}))


def test_the_recipe_in_the_docs():
    exec(re.search(r"(?s)```py\n(.*?)```", (Path(__file__).parents[2] / "docs/recipes.md").read_text())[1], page := {})
    rng = numpy.random.default_rng(0)
    qkv, mlp = rng.normal(size=(16, 8)), rng.normal(size=(6, 8))
    own = {"blocks.0.attention.qkv.weight": qkv, "blocks.0.mlp.gate_up.weight": mlp}
    hf = {
        "self_attn.q_proj": qkv[[0, 2, 1, 3, 4, 6, 5, 7]],
        "self_attn.k_proj": qkv[[8, 10, 9, 11]],
        "self_attn.v_proj": qkv[12:],
        "mlp.gate_proj": mlp[:3],
        "mlp.up_proj": mlp[3:],
    }
    steps = page["steps"]({"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1})
    assert_translates(rng, steps, own, {f"model.layers.0.{name}.weight": values for name, values in hf.items()})
