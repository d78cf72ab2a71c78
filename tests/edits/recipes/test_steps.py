"""Each step of a recipe against the same in numpy, there and back."""

import numpy
import pytest

from tests.support.boxes import assert_reads_as, generators, random_shape, random_tensor, read, seeded, sharded
from unshard.catalog.operations.views import reshaped, stacked, transposed
from unshard.edits.recipes.recipe import Recipe, as_weights
from unshard.errors import MismatchError, UnsupportedError
from unshard.recipes import (
    AddOne,
    Bias,
    Copy,
    Interleave,
    Join,
    Rename,
    Renumber,
    Reorder,
    Reshape,
    Split,
    Stack,
    Transpose,
    Trim,
    Unstack,
    Within,
    Zero,
)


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
    one_more = {"vector": numpy.append(values[:, 0], numpy.float32(0))}
    assert_translates(rng, [Trim(("vector",), 5)], one_more, {"vector": values[:, 0]})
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
        (Reshape("a", (4, -1), (-1,)), ["a.weight"], MismatchError, r"not \[4, -1\]"),
        (Join(("a", "b"), "c"), ["a.weight"], MismatchError, "cannot be joined without 'b.weight'"),
        (Transpose("a", (0, 2)), ["a.weight"], MismatchError, "with the axes"),
    ],
)
def test_what_a_step_cannot_take(step, names, error, message):
    rng = numpy.random.default_rng(0)
    with pytest.raises(error, match=message):
        step.apply(as_weights({name: random_tensor(rng, (6, 2))[0] for name in names}))


@seeded
def test_joins_stacks_and_views(seed):
    for rng in some(seed):
        count, rows, columns = rng.integers(1, 4, 3).tolist()
        gate, up = rng.normal(size=(2, count, rows, columns)).astype("float32")
        own = {f"e.{n}.{name}.weight": part[n] for n in range(count) for name, part in (("g", gate), ("u", up))}
        steps = [Join(("g", "u"), "gu"), Interleave("gu"), Transpose("gu"), Stack("e.*.gu.weight", "e.all")]
        steps.append(Reshape("e.all", (count, columns, -1), (-1, 2 * rows)))
        fused = numpy.stack([gate, up], 2).reshape(count, 2 * rows, columns).swapaxes(1, 2)
        assert_translates(rng, steps, own, {"e.all": fused.reshape(-1, 2 * rows)})


def test_numbers_copies_and_offsets():
    rng = numpy.random.default_rng(0)
    a, b, c = rng.integers(-8, 8, (3, 4)).astype("float32") / 8
    steps = [
        Renumber("^more.*", "^layers.*", {0: 1}),
        Within("^layers", [AddOne("norm"), Transpose("norm")]),
        Copy("^norm", "^layers.1.last"),
    ]
    own = {"layers.0.norm": a, "more.0.norm": b, "more.1.norm": b, "norm": c}
    hf = {"layers.0.norm": a + 1, "layers.1.norm": b + 1, "more.1.norm": b, "norm": c, "layers.1.last": c}
    assert_translates(rng, steps, own, hf)
    differing = as_weights({"norm": sharded(rng, a), "layers.1.last": sharded(rng, b)})
    with pytest.raises(MismatchError, match=r"one tensor for 'norm' and 'layers\.1\.last'"):
        read(steps[2].undo(differing, {})["norm"].tensor)


@pytest.mark.parametrize("state, offset", [("exp_avg", 0), ("fp32_param", 1), ("slow_weights", None)])
def test_one_is_added_to_masters_and_not_to_moments(state, offset):
    rng = numpy.random.default_rng(0)
    weights = as_weights({"norm": sharded(rng, values := numpy.arange(4, dtype="float32"))}, state)
    if offset is None:
        with pytest.raises(UnsupportedError, match="slow_weights"):
            AddOne("norm").apply(weights)
    else:
        assert_reads_as(rng, AddOne("norm").apply(weights)["norm"].tensor, values + offset)


def test_a_bias_of_zeros_comes_and_goes():
    rng = numpy.random.default_rng(0)
    values = matrix(rng, 3)
    assert_translates(rng, [Bias("a")], {"a.weight": values}, {"a.weight": values, "a.bias": numpy.zeros(3, "float32")})
    biased = as_weights({"a.weight": sharded(rng, values), "a.bias": sharded(rng, numpy.ones(3, "float32"))})
    with pytest.raises(UnsupportedError, match=r"'a\.bias' is not zero"):
        read(Bias("a").undo(biased, {"a.weight": values.shape})["a.weight"].tensor)
