"""Each operation, and chains of them, against the same in numpy."""

import ml_dtypes
import numpy
import pytest

from tests.support.boxes import (
    assert_reads_as,
    generators,
    random_box,
    random_shape,
    random_tensor,
    random_tiling,
    read,
    seeded,
    sharded,
    stored,
)
from tests.support.operations import OPERATIONS, windowed
from unshard.catalog import Box, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import cast
from unshard.catalog.operations.low_rank import Adapted
from unshard.catalog.operations.moves import placed, unflattened
from unshard.catalog.operations.replicas import Replicas
from unshard.errors import DamageError
from unshard.formats.deepspeed.flat import cut_dealt, cut_joined, shaped


@seeded
def test_chains_of_operations(seed):
    for rng in generators(seed):
        tensor, values = random_tensor(rng, random_shape(rng))
        for operation in rng.choice(OPERATIONS, 4):
            tensor, values = operation(rng, tensor, values)
        assert_reads_as(rng, tensor, values)


@seeded
def test_a_run_of_a_flat_buffer(seed):
    for rng in generators(seed):
        shape, start = random_shape(rng), int(rng.integers(20))
        size = Box.whole(shape).size
        flat, values = random_tensor(rng, (start + size + int(rng.integers(20)),))
        tensor, values = unflattened(flat, start, shape), values[start : start + size].reshape(shape)
        assert_reads_as(rng, tensor, values)
        assert_reads_as(rng, *windowed(rng, tensor, values))


@seeded
def test_regions_of_a_shard_in_their_places(seed):
    for rng in generators(seed):
        shape = random_shape(rng)
        local, values = random_tensor(rng, shape)
        larger, corner = tuple(n + 3 for n in shape), tuple(rng.integers(0, 4, len(shape)).tolist())
        whole = placed(larger, local, [(box, box.moved(corner)) for box in random_tiling(rng, local.box)])
        assert whole.is_partial == bool(shape)
        assert sum(piece.box.size for piece in whole.pieces) == values.size
        for piece in whole.pieces:
            assert_reads_as(rng, whole.alone(piece), values[piece.box.within(Box(corner, shape)).slices])


@seeded
@pytest.mark.parametrize("stage", [2, 3])
def test_parameters_out_of_zero_partitions(seed, stage):
    for rng in generators(seed):
        ranks = int(rng.integers(1, 6))
        parameters = {name: rng.normal(size=random_shape(rng, longest=5)).astype("float32") for name in "abc"}
        runs = [values.reshape(-1) for values in parameters.values()]
        runs = runs if stage == 3 else [numpy.concatenate(runs)]
        rows = numpy.hstack([numpy.pad(run, (0, -run.size % ranks)).reshape(ranks, -1) for run in runs])
        partitions = [Tensor.of(row.shape, DTYPES["float32"], stored(rng, row)) for row in rows]
        cut = (cut_dealt if stage == 3 else cut_joined)(partitions, {n: v.size for n, v in parameters.items()})
        for name, values in parameters.items():
            assert_reads_as(rng, shaped(name, cut[name], values.shape), values)


@seeded
def test_replicas_that_differ_in_one_element_are_refused(seed):
    for rng in generators(seed):
        tensor, values = random_tensor(rng, random_shape(rng))
        other = values.copy()
        other[random_box(rng, tensor.shape).offset] += 1
        copies = Replicas((tensor, tensor, sharded(rng, other)), "tensor", ["a", "b", "c"])
        with pytest.raises(DamageError, match="in a and c differ"):
            read(Tensor.of(tensor.shape, tensor.dtype, copies))


def test_every_tie_in_rounding_to_bfloat16():
    kept = numpy.arange(1 << 16, dtype="u4")[:, None] << 16
    values = (kept | numpy.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).view("float32").reshape(-1)
    values = values[numpy.isinf(values) | numpy.isfinite(values.astype(ml_dtypes.bfloat16))]
    tensor = cast("tensor", sharded(numpy.random.default_rng(0), values), DTYPES["bfloat16"])
    assert read(tensor, block=1 << 20).tobytes() == values.astype(ml_dtypes.bfloat16).tobytes()


@seeded
@pytest.mark.parametrize("transposed", [False, True])
def test_a_low_rank_update(seed, transposed):
    for rng in generators(seed):
        rows, columns, rank = rng.integers(1, 9, 3).tolist()
        # Small whole numbers, so that the order of the sums does not show.
        a, b, base = (rng.integers(-9, 9, s).astype("f4") for s in ((rank, columns), (rows, rank), (rows, columns)))
        base, want = (base.T, (base + b @ a / 2).T) if transposed else (base, base + b @ a / 2)
        update = Adapted((sharded(rng, base), sharded(rng, a), sharded(rng, b)), 0.5, transposed, DTYPES["float32"])
        tensor, want = windowed(rng, Tensor.of(base.shape, DTYPES["float32"], update), want)
        numpy.testing.assert_array_equal(read(tensor), want)
