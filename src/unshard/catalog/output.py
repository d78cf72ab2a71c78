"""A file to be written, as data: what its bytes are, in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from unshard.catalog.tensor import Tensor

# The CRC32s of a written file's tensors, by their place among its segments: one for each checksum block.
FileChecksums = Mapping[int, Sequence[int]]


class Trailer(NamedTuple):
    """Bytes that depend on the checksums of the tensors before them."""

    size: int
    build: Callable[[FileChecksums], bytes]


Segment = bytes | Tensor | Trailer  # a tensor stands for its elements in row-major order
WHOLE = 1 << 62  # as a checksum block: one checksum per tensor


class OutputFile(NamedTuple):
    """A file to be written: its name, and its contents as segments in order."""

    name: str
    segments: Sequence[Segment]
    checksum_block: int | None = None  # the bytes of a tensor that each CRC32 covers; None for no checksums
    # Where the first segment is only the draft of a header that holds the checksums, this gives the real one.
    header: Callable[[FileChecksums], bytes] | None = None

    @property
    def size(self) -> int:
        return sum(map(segment_size, self.segments))


def segment_size(segment: Segment) -> int:
    if isinstance(segment, Tensor):
        return segment.nbytes
    return segment.size if isinstance(segment, Trailer) else len(segment)
