"""The manifest's lists of places. Ranks report theirs as text, which rank 0 regroups by tensor without parsing it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from unshard.catalog import Array

_ITEMS_AT_ONCE = 1 << 14


class WrittenShare(NamedTuple):
    """Where a rank has put its share."""

    files: list[dict[str, Any]]  # as the manifest lists them
    numbers: Sequence[int]  # for each piece, which of those files
    # Each piece's first byte and its checksums, as JSON, and each followed by a comma.
    starts: bytes
    checksums: bytes


class Regrouping:
    """Reorders the places of pieces from the ranks' order into the tensors'."""

    def __init__(self, writers: Sequence[Sequence[int]]) -> None:
        """Takes, for each tensor, the rank of each piece. Every rank reports its pieces in this order."""
        import numpy

        self._edges = list(accumulate(map(len, writers), initial=0))
        ranks = numpy.fromiter(chain.from_iterable(writers), "u4", self._edges[-1])
        self._rows = numpy.empty(len(ranks), "i8")  # where each piece stands among those of all reports
        self._rows[ranks.argsort(kind="stable")] = numpy.arange(len(ranks))

    def places(self, shares: Sequence[WrittenShare]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Gives the items of each tensor's `files`, `starts` and `checksums`."""
        import numpy

        firsts = list(accumulate((len(share.files) for share in shares), initial=0))
        files = numpy.concatenate([numpy.array(s.numbers, "i8") + n for s, n in zip(shares, firsts, strict=False)])
        return zip(
            self._by_tensor(b"".join(b"%d," % number for number in range(firsts[-1])), files[self._rows]),
            self._by_tensor(b"".join(share.starts for share in shares), self._rows),
            self._by_tensor(b"".join(share.checksums for share in shares), self._rows),
            strict=True,
        )

    def _by_tensor(self, items: bytes, rows: Array) -> list[bytes]:
        """Reorders comma-terminated items by `rows`, and returns the text of each tensor's items."""
        import numpy

        text = numpy.frombuffer(items, "u1")
        ends = numpy.flatnonzero(text == ord(",")) + 1
        lengths = numpy.diff(ends, prepend=0)[rows]
        new_ends = lengths.cumsum()
        shifts, chunks, done = ends[rows] - new_ends, [], 0
        for first in range(0, len(rows), _ITEMS_AT_ONCE):
            moves = shifts[first : first + _ITEMS_AT_ONCE].repeat(lengths[first : first + _ITEMS_AT_ONCE])
            chunks.append(text[moves + numpy.arange(done, done := done + len(moves))].tobytes())
        regrouped, cuts = b"".join(chunks), numpy.concatenate([[0], new_ends])[self._edges].tolist()
        return [regrouped[start : end - 1] for start, end in pairwise(cuts)]
