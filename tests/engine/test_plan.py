"""A plan says what reading will take. These compare it with what reading does take."""

import tracemalloc
from collections import Counter

import numpy
import pytest

from tests.support.boxes import checksummed, generators, random_box, random_shape, random_tensor, seeded
from tests.support.operations import OPERATIONS
from unshard.catalog import Box, Held, Piece, Stored, Tensor, dense_strides
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import cast, cast_numbers, mean
from unshard.catalog.operations.low_rank import Adapted
from unshard.catalog.operations.moves import concatenated, unflattened, unstacked, window
from unshard.catalog.operations.replicas import Replicas
from unshard.engine import Budget, Reader, copy_into, plan


class Arrays:
    """The memory of some ranks, of which this process is rank 0."""

    def __init__(self):
        self.arrays = []

    def hold(self, rank, array):
        self.arrays.append(array.view("u4"))
        return Held(rank, len(self.arrays) - 1)

    def lend(self, held):
        return None if held.rank else self.arrays[held.key]

    def buffer(self, size):
        return None

    def read(self, transfers):
        for transfer, out in transfers:
            values = self.arrays[transfer.source.key][transfer.box.slices]
            if transfer.cast is None:
                out[...] = values
            else:
                cast_numbers(transfer.cast, values.view("float32"), out, transfer.dtype)

    def write(self, held, box, data):
        self.arrays[held.key][box.slices] = data


def on_ranks(rng, memory, shape):
    tensor, values = random_tensor(rng, shape)
    pieces = [Piece(box, memory.hold(int(rng.integers(3)), values[box.slices].copy())) for box, _ in tensor.pieces]
    return Tensor(shape, tensor.dtype, pieces), values


@seeded
def test_the_planned_reads_are_those_that_are_made(seed, monkeypatch):
    made = []
    from_file = Reader._from_file
    monkeypatch.setattr(Reader, "_from_file", lambda *call: (made.append(call[1]), from_file(*call)))
    for rng in generators(seed):
        tensor, values = random_tensor(rng, random_shape(rng))
        for step in rng.choice(OPERATIONS, 4):
            tensor, values = step(rng, tensor, values)
        box = random_box(rng, tensor.shape)
        made.clear()
        Reader(Budget.of()).read(tensor, box)
        assert Counter(plan.lower(tensor, box).transfers()) == Counter(made)


@seeded
def test_from_any_ranks_through_any_operations_to_any_ranks(seed):
    for rng in generators(seed):
        memory = Arrays()
        tensor, values = on_ranks(rng, memory, random_shape(rng))
        for step in rng.choice([step for step in OPERATIONS if step.__name__ != "rounded"], 3):
            tensor, values = step(rng, tensor, values)
        targets = [piece for _ in range(2) for piece in on_ranks(rng, memory, tensor.shape)[0].pieces]
        copy_into(
            Reader(Budget.of()._replace(threads=1, block=32, large_block=32), memory), memory, [(tensor, targets)]
        )
        for box, held in targets:
            assert memory.arrays[held.key].tobytes() == values[box.slices].tobytes()


@seeded
def test_moves_leave_the_sources_bare(seed):
    for rng in generators(seed):
        flat, _ = random_tensor(rng, (130,))
        rows = unflattened(flat, int(rng.integers(10)), (4, 5, 6))
        moved = unstacked(window(concatenated([rows, rows], 1), random_box(rng, (4, 10, 6))), 0)
        assert all(isinstance(source, Stored) for _, source in moved.pieces)


def test_a_window_of_one_ranks_rows_is_that_ranks():
    shards = [Piece(Box((4 * rank, 0), (4, 8)), Held(rank, 0)) for rank in range(4)]
    tensor = Tensor((16, 8), DTYPES["float32"], shards)
    for whole in (tensor, cast("tensor", tensor, DTYPES["bfloat16"]), mean([tensor, tensor])):
        assert list(plan.bytes_by_rank(window(whole, Box((13, 0), (2, 8))))) == [3]


def ones(shape, dtype):
    span = checksummed(numpy.ones(shape, DTYPES[dtype].numpy).tobytes(), 1 << 20)
    return Tensor.of(shape, DTYPES[dtype], Stored(span, 0, dense_strides(shape)))


SHAPE = (1024, 1024)
COSTLY = {
    "a narrowing cast": lambda: cast("tensor", ones(SHAPE, "float64"), DTYPES["float8_e5m2"]),
    "a mean": lambda: mean([ones(SHAPE, "bfloat16")] * 3),
    "replicas of a mean": lambda: Tensor.of(
        SHAPE, DTYPES["float16"], Replicas((mean([ones(SHAPE, "float16")] * 2),) * 2, "tensor", "ab")
    ),
    "a merge": lambda: Tensor.of(
        SHAPE,
        DTYPES["bfloat16"],
        Adapted(
            (ones(SHAPE, "bfloat16"), ones((4, 1024), "float32"), ones((1024, 4), "float32")),
            1.0,
            False,
            DTYPES["bfloat16"],
        ),
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_blocks_shrink_until_their_scratch_memory_fits(name):
    tensor, budget = COSTLY[name](), Budget.of(2 << 20)
    reader = Reader(budget)
    tracemalloc.start()
    try:
        for block in plan.blocks(tensor, tensor.box, budget):
            reader.run(block)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert budget.block // 2 < peak <= budget.per_thread
