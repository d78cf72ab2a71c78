"""Random operations on a tensor. Each returns the result, and the values that numpy gives for it."""

import numpy

from tests.support.boxes import (
    random_box,
    random_tensor,
    sharded,
)
from unshard.catalog import Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import cast, mean
from unshard.catalog.operations.moves import concatenated, unstacked, window
from unshard.catalog.operations.replicas import Replicas


def windowed(rng, tensor, values):
    box = random_box(rng, tensor.shape)
    return window(tensor, box), values[box.slices]


def indexed(rng, tensor, values):
    index = [int(rng.integers(length)) for length in tensor.shape[: rng.integers(len(tensor.shape) + 1)]]
    return unstacked(tensor, *index), values[(*index, ...)]


def extended(rng, tensor, values):
    if not tensor.shape:
        return tensor, values
    dim = int(rng.integers(len(tensor.shape)))
    other, more = random_tensor(rng, tensor.box.along(dim, 0, int(rng.integers(1, 4))).shape, values.dtype)
    return concatenated([other, tensor], dim), numpy.concatenate([more, values], dim)


def rounded(rng, tensor, values):
    dtype = DTYPES[rng.choice(["float16", "bfloat16", "float32", "float64"])]
    # torch rounds to a narrow type through float32.
    wide = values.astype("float32") if dtype.itemsize < 4 else values
    return cast("tensor", tensor, dtype), wide.astype(dtype.numpy)


def averaged(rng, tensor, values):
    other, more = random_tensor(rng, tensor.shape, values.dtype)
    want = numpy.asarray((values.astype("float64") + more.astype("float64")) / 2)
    want = want.astype("float32") if values.itemsize < 4 else want
    return mean([tensor, other]), want.astype(values.dtype)


def replicated(rng, tensor, values):
    copies = Replicas((tensor, sharded(rng, values)), "tensor", ["here", "there"])
    return Tensor.of(tensor.shape, tensor.dtype, copies), values


OPERATIONS = [windowed, indexed, extended, rounded, averaged, replicated]
