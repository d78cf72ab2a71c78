"""Whether two checkpoints have the same weights, by the first few values of every tensor."""

from collections.abc import Iterator, Sequence

from unshard.catalog import Array, Box, Catalog, Tensor
from unshard.engine import Budget, Reader

_VALUES = 16


def has_weights_of(copy: Sequence[Catalog], original: Sequence[Catalog]) -> bool:
    """Says whether each weight of `copy` is one of `original`'s, under any name and perhaps cast."""
    reader = Reader(Budget.of())
    samples = list(_samples(copy, reader))
    dtypes = {values.dtype for _, values in samples}
    known = {(t.shape, values.astype(dtype).tobytes()) for t, values in _samples(original, reader) for dtype in dtypes}
    return bool(samples) and all((tensor.shape, values.tobytes()) in known for tensor, values in samples)


def _samples(parts: Sequence[Catalog], reader: Reader) -> Iterator[tuple[Tensor, Array]]:
    """Yields each floating-point weight with its first few values, where its part holds those."""
    for tensor in (tensor for part in parts for tensor in part.model.values()):
        if tensor.dtype.is_floating and tensor.shape and tensor.box.size:
            *outer, length = tensor.shape
            corner = Box.whole((*(1 for _ in outer), min(length, _VALUES)))
            # Another part may have this corner.
            if sum(overlap.size for _, overlap in tensor.overlapping(corner)) == corner.size:
                yield tensor, reader.read(tensor, corner).view(tensor.dtype.numpy)
