"""Checking a checksum that no one rank has read all of: the ranks' CRCs of their slices combine."""

from collections.abc import Callable
from typing import Any

from unshard.containers.safetensors import CHECKSUM_BLOCK
from unshard.engine import Reader
from unshard.engine.checksums import Block, block_of
from unshard.engine.execute import PendingChecks
from unshard.live.ranks.team import Team

_Report = tuple[PendingChecks, list[Any]]


def read_together(team: Team, reader: Reader, read: Callable[[], None], check_slices: bool) -> None:
    """Runs `read` on every rank, and then finishes all their readers as one.

    Where bytes of a checksum are left that no rank wanted, the lowest rank that has read some of it reads the rest.
    """

    def read_own() -> _Report:
        read()
        reader.complete(CHECKSUM_BLOCK if check_slices else 0)
        files = list({span.file for span, _ in reader.verifier.open})
        return reader.pending_checks(files), list(map(str, files))  # a file cannot travel

    def combine(reports: list[_Report]) -> dict[Block, int]:
        pooled, readers = Reader(reader.budget), dict[Block, int]()
        for rank, (pending_checks, names) in enumerate(reports):
            pooled.absorb(pending_checks, names)
            for file, start, *_ in pending_checks.open_blocks:
                readers.setdefault((names[file], start), rank)
        pooled.finish(0)
        return {block: readers[block] for block in map(block_of, pooled.verifier.open)}

    def read_rest() -> None:
        verifier = reader.verifier
        verifier.open = {key: ranges for key, ranges in verifier.open.items() if left.get(block_of(key)) == team.rank}
        reader.complete()

    if (left := team.reduce(read_own, combine)) and check_slices:
        team.run(read_rest)
