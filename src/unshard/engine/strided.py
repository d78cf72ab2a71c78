"""Reading a region of a strided view out of a file, with few reads and little scratch memory."""

from itertools import product
from math import prod
from operator import mul

from unshard.catalog import Array, Box, DType, Shape, Span, Stored
from unshard.catalog.box import is_dense, reach
from unshard.engine.checksums import Verifier

_SCRATCH = 2 << 20
# Reading through a gap of up to this many bytes is cheaper than another read.
_LOCAL_GAP, _REMOTE_GAP = 8 << 10, 1 << 20


def bytes_of(array: Array) -> memoryview:
    """Returns the bytes of a contiguous array, without a copy."""
    return array.reshape(-1).view("u1").data


def start_of(stored: Stored, width: int, box: Box) -> int:
    """Returns where in the span the region's first element lies."""
    return stored.offset + sum(map(mul, box.offset, stored.strides)) * width


def is_run(stored: Stored, box: Box) -> bool:
    """Says whether the region's elements are one run of the file's bytes, as they are."""
    return not (stored.negate or stored.conjugate) and is_dense(box.shape, stored.strides)


def read_stored(stored: Stored, dtype: DType, box: Box, out: Array, verifier: Verifier) -> None:
    """Reads `box` of a strided view into `out`, and applies the view's negation or conjugation."""
    _read(stored.span, start_of(stored, dtype.itemsize, box), stored.strides, out, verifier)
    if stored.negate or stored.conjugate:
        import numpy

        values = out.view(dtype.numpy)
        if stored.negate:
            numpy.negative(values, out=values)
        if stored.conjugate:
            numpy.conjugate(values, out=values)


def read_run(stored: Stored, width: int, box: Box, data: memoryview, verifier: Verifier) -> None:
    """Reads a region that is one run of the file's bytes (see `is_run`) straight into `data`."""
    _read_range(stored.span, start_of(stored, width, box), data, verifier)


def _read(span: Span, start: int, strides: Shape, out: Array, verifier: Verifier) -> None:
    """Fills `out` from a view at `start` in `span`. It reads through small gaps, and skips large ones."""
    import numpy

    width = out.itemsize
    if is_dense(out.shape, strides) and (out.flags.c_contiguous or out.nbytes <= _SCRATCH):
        target = out if out.flags.c_contiguous else numpy.empty(out.shape, out.dtype)
        _read_range(span, start, bytes_of(target), verifier)
        if target is not out:
            out[...] = target
        return

    # From here on, dimensions are in the file's order.
    order = sorted(range(out.ndim), key=lambda dim: (out.shape[dim] > 1, -strides[dim]))
    out, strides = out.transpose(order), tuple(strides[dim] for dim in order)
    shape = out.shape
    most_gap = (_REMOTE_GAP if span.file.is_remote else _LOCAL_GAP) // width
    gaps = [strides[d] - reach(shape[d + 1 :], strides[d + 1 :]) if shape[d] > 1 else 0 for d in range(out.ndim)]
    outer = max((dim + 1 for dim, gap in enumerate(gaps) if gap > most_gap), default=0)  # each index is a read
    run = reach(shape[outer:], strides[outer:]) * width
    count = prod(shape[:outer])

    if count * run > _SCRATCH:
        dim = next(dim for dim, length in enumerate(shape) if length > 1)
        half, before = shape[dim] // 2, (slice(None),) * dim
        _read(span, start, strides, out[(*before, slice(half))], verifier)
        _read(span, start + half * strides[dim] * width, strides, out[(*before, slice(half, None))], verifier)
        return

    scratch = numpy.empty(count * run, "u1")
    data = scratch.data
    if outer:
        offsets_by_dim = [[index * strides[dim] * width for index in range(shape[dim])] for dim in range(outer)]
        for row, offsets in enumerate(product(*offsets_by_dim)):
            span.file.read_into(span.start + start + sum(offsets), data[row * run : row * run + run])
        verifier.touch(span, start, start + reach(shape, strides) * width)
    else:
        _read_range(span, start, data, verifier)
    packed = [run * prod(shape[dim + 1 : outer]) for dim in range(outer)]
    out[...] = numpy.ndarray(shape, out.dtype, scratch, 0, (*packed, *(stride * width for stride in strides[outer:])))


def _read_range(span: Span, start: int, data: memoryview, verifier: Verifier) -> None:
    span.file.read_into(span.start + start, data)
    verifier.add(span, start, data)
