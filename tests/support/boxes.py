"""Random boxes, tilings and tensors whose values numpy knows."""

import zlib

import numpy
import pytest

from unshard.catalog import Box, Checksums, Piece, Span, Stored, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.engine import Budget, Reader, read_array

seeded = pytest.mark.parametrize("seed", range(4))
CASES = 150  # for each seed


def generators(seed):
    return (numpy.random.default_rng([seed, case]) for case in range(CASES))


class MemoryFile:
    """Counts the bytes that are read."""

    def __init__(self, data, is_remote=False):
        self.data, self.size, self.is_remote, self.bytes_read = bytearray(data), len(data), is_remote, 0

    def read_into(self, start, buffer):
        assert 0 <= start <= start + len(buffer) <= self.size
        buffer[:] = memoryview(self.data)[start : start + len(buffer)]
        self.bytes_read += len(buffer)


def random_shape(rng, least_dims=0, longest=7):
    return tuple(rng.integers(1, longest, rng.integers(least_dims, 5)).tolist())


def random_box(rng, shape):
    starts = [int(rng.integers(length)) for length in shape]
    return Box(tuple(starts), tuple(int(rng.integers(1, n - at + 1)) for at, n in zip(starts, shape, strict=True)))


def random_tiling(rng, box, depth=3):
    dims = [dim for dim, length in enumerate(box.shape) if length > 1]
    if not dims or not depth or rng.random() < 0.15:
        return [box]
    dim = int(rng.choice(dims))
    cut = int(rng.integers(1, box.shape[dim]))
    halves = box.along(dim, box.offset[dim], cut), box.along(dim, box.offset[dim] + cut, box.shape[dim] - cut)
    return [part for half in rng.permutation(2) for part in random_tiling(rng, halves[half], depth - 1)]


def checksummed(data, block, is_remote=False):
    crcs = tuple(zlib.crc32(data[at : at + block]) for at in range(0, len(data), block))
    return Span(MemoryFile(b"header" + data, is_remote), 6, len(data), Checksums(block, crcs))


def stored(rng, values, is_remote=False):
    """In a file of its own, in any order of dimensions and with gaps."""
    order, steps = rng.permutation(values.ndim), rng.integers(1, 3, values.ndim)
    storage = numpy.zeros([values.shape[dim] * steps[dim] + 1 for dim in order], values.dtype)
    view = storage.transpose(numpy.argsort(order))[(*(slice(1, None, step) for step in steps), ...)]
    view[...] = values
    span = checksummed(storage.tobytes(), int(rng.integers(16, 200)), is_remote)
    offset = view.ctypes.data - storage.ctypes.data
    return Stored(span, offset, tuple(stride // values.itemsize for stride in view.strides))


def sharded(rng, values, is_remote=False):
    boxes = random_tiling(rng, Box.whole(values.shape))
    pieces = [Piece(box, stored(rng, values[box.slices], is_remote)) for box in boxes]
    return Tensor(values.shape, DTYPES[values.dtype.name], pieces)


def random_tensor(rng, shape, dtype="float32", is_remote=False):
    values = numpy.asarray(rng.normal(size=shape) * 100).astype(dtype)
    return sharded(rng, values, is_remote), values


def read(tensor, box=None, block=64, remote=False):
    """In blocks so small that every path through the engine is taken."""
    box = box or tensor.box
    reader = Reader(Budget.of(remote=remote)._replace(threads=1, block=block, large_block=block))
    reader.prove([("tensor", tensor)])
    out = numpy.empty(box.shape, tensor.dtype.raw)
    read_array(reader, tensor, box, out)
    reader.finish()
    return out.view(tensor.dtype.numpy)


def assert_reads_as(rng, tensor, values):
    assert (tensor.shape, tensor.dtype.name) == (values.shape, values.dtype.name)
    for box in (tensor.box, random_box(rng, tensor.shape)):
        assert read(tensor, box).tobytes() == values[box.slices].tobytes()
