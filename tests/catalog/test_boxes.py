"""Boxes, tilings and the proof of coverage, against masks in numpy."""

import re

import numpy
import pytest

from tests.support.boxes import generators, random_box, random_shape, random_tiling, seeded
from unshard.catalog import Box, Held, Piece, Tensor
from unshard.catalog.box import flat_range, is_dense, reach
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tiling import Tiling
from unshard.errors import DamageError


def counts(shape, boxes):
    found = numpy.zeros(shape, int)
    for box in boxes:
        found[box.slices] += 1
    return found


def elements(shape, boxes):
    numbers = numpy.arange(Box.whole(shape).size).reshape(shape)
    return [number for box in boxes for number in numbers[box.slices].flat]


@seeded
def test_an_overlap_is_what_both_boxes_hold(seed):
    for rng in generators(seed):
        shape = random_shape(rng)
        a, b = random_box(rng, shape), random_box(rng, shape)
        overlap = a.overlap(b)
        assert (counts(shape, [overlap] if overlap else []) == (counts(shape, [a, b]) == 2)).all()
        assert overlap is None or overlap.within(a).moved(a.offset) == overlap


@seeded
def test_blocks_are_small_and_in_row_major_order(seed):
    for rng in generators(seed):
        shape, most = random_shape(rng), int(rng.integers(1, 60))
        box = random_box(rng, shape)
        blocks = list(box.blocks(most))
        assert elements(shape, blocks) == elements(shape, [box])
        assert all(0 < block.size <= most for block in blocks)


@seeded
def test_a_flat_range_is_a_few_boxes_in_order(seed):
    for rng in generators(seed):
        shape = random_shape(rng)
        start, stop = sorted(rng.integers(0, Box.whole(shape).size + 1, 2).tolist())
        boxes = flat_range(shape, start, stop)
        assert elements(shape, boxes) == list(range(start, stop))
        assert len(boxes) <= max(2 * len(shape) - 1, 1)


@seeded
def test_density_and_reach_of_a_view(seed):
    for rng in generators(seed):
        shape = random_shape(rng, least_dims=1)
        numbers = numpy.arange(Box.whole(shape).size).reshape(shape)
        view = numbers[random_box(rng, shape).slices].transpose(rng.permutation(len(shape)))
        strides = tuple(stride // view.itemsize for stride in view.strides)
        assert is_dense(view.shape, strides) == view.flags.c_contiguous
        assert reach(view.shape, strides) == view.max() - view.min() + 1


@seeded
def test_the_index_of_a_tiling_misses_no_box(seed):
    for rng in generators(seed):
        shape = random_shape(rng)
        boxes, wanted = random_tiling(rng, Box.whole(shape), 5), random_box(rng, shape)
        found = dict(Tiling(shape, boxes).overlapping(wanted))
        assert found.keys() == {n for n, box in enumerate(boxes) if (counts(shape, [box, wanted]) == 2).any()}
        assert (counts(shape, found.values()) == counts(shape, [wanted])).all()


@seeded
def test_the_proof_finds_the_first_gap_or_overlap(seed):
    outcomes = set()
    for rng in generators(seed):
        shape = random_shape(rng, least_dims=1)
        boxes = [box for box in random_tiling(rng, Box.whole(shape)) if rng.random() > 0.1]
        boxes += [random_box(rng, shape) for _ in range(rng.choice([0, 0, 1, 2]))]
        tensor = Tensor(shape, DTYPES["uint8"], [Piece(box, Held(0, key)) for key, box in enumerate(boxes)])
        found = counts(shape, boxes)
        if (found == 1).all():
            Prover().prove("tensor", tensor)
            outcomes.add("exact")
            continue
        first = numpy.argwhere(found != 1)[0].tolist()
        outcome = "overlap" if found[tuple(first)] else "gap"
        with pytest.raises(DamageError, match=f"{outcome}.*element {re.escape(str(first))}"):
            Prover().prove("tensor", tensor)
        outcomes.add(outcome)
    assert outcomes == {"exact", "gap", "overlap"}
