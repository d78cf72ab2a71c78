"""Strided reads against numpy's views, and combined checksums against zlib's."""

import zlib
from itertools import pairwise

import numpy
import pytest

from tests.support import boxes
from tests.support.boxes import generators, random_box, random_shape, random_tensor, read, seeded
from unshard.engine import Budget, Reader, strided
from unshard.engine.checksums import Verifier, combine_adjacent
from unshard.errors import DamageError


@seeded
@pytest.mark.parametrize("cramped", [False, True])
def test_any_region_of_any_strided_pieces(seed, cramped, monkeypatch):
    if cramped:  # so that small tensors take the paths of large ones
        monkeypatch.setattr(strided, "_SCRATCH", 48)
        monkeypatch.setattr(strided, "_LOCAL_GAP", 8)
    for rng in generators(seed):
        remote = rng.random() < 0.1
        dtype = rng.choice(["uint8", "float16", "float32", "int64", "complex128"])
        tensor, values = random_tensor(rng, random_shape(rng), dtype, remote)
        box = random_box(rng, tensor.shape)
        want = values[box.slices].tobytes()
        assert read(tensor, box, int(rng.choice([64, 4096])), remote).tobytes() == want
        assert Reader(Budget.of()).read(tensor, box).tobytes() == want


@seeded
def test_a_flipped_bit_in_an_element_that_is_read_is_found(seed, monkeypatch):
    monkeypatch.setattr(strided, "_LOCAL_GAP", 8)
    for rng in generators(seed):
        tensor, _ = random_tensor(rng, random_shape(rng))
        place, source = tensor.pieces[rng.integers(len(tensor.pieces))]
        box = random_box(rng, place.shape)
        at = source.span.start + source.offset + 4 * int(numpy.dot(box.offset, source.strides))
        source.span.file.data[at + rng.integers(4)] ^= 1 << int(rng.integers(8))
        with pytest.raises(DamageError, match="CRC mismatch"):
            read(tensor, box.moved(place.offset))


def shuffled_ranges(rng, size):
    ranges = list(pairwise(sorted({0, size, *rng.integers(0, size, 6).tolist()})))
    return [ranges[index] for index in rng.permutation(len(ranges))]


@seeded
def test_the_checksums_of_parts_combine_to_that_of_the_whole(seed):
    for rng in generators(seed):
        data = rng.bytes(int(rng.integers(1, 500)))
        parts = [(start, end, zlib.crc32(data[start:end])) for start, end in shuffled_ranges(rng, len(data))]
        assert combine_adjacent(parts + parts[:2]) == [(0, len(data), zlib.crc32(data))]


@seeded
def test_readers_that_share_a_file_check_it_without_reading_it_again(seed):
    for rng in generators(seed):
        data = rng.bytes(int(rng.integers(1, 500)))
        span, damaged = boxes.checksummed(data, int(rng.integers(1, 200))), rng.random() < 0.5
        arrived = bytearray(data)
        arrived[rng.integers(len(data))] ^= damaged

        def check(span=span, arrived=arrived, rng=rng):
            readers, pooled = [Verifier(), Verifier()], Verifier()
            for start, end in shuffled_ranges(rng, len(arrived)):
                readers[rng.integers(2)].add(span, start, memoryview(arrived)[start:end])
            for reader in readers:
                pooled.absorb(reader.open_blocks([span.file]), [span.file])
            return list(pooled.unread(None, 1000))

        if damaged:
            with pytest.raises(DamageError, match="CRC mismatch"):
                check()
        else:
            assert check() == []
        assert span.file.bytes_read == 0
