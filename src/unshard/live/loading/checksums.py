"""Checking a checksum that no one rank has read all of: the ranks' CRCs of their slices combine."""

from collections.abc import Callable
from typing import Any

from unshard.engine import Reader
from unshard.engine.read import PendingChecks
from unshard.formats.sharded.writer import CHECKSUM_BLOCK
from unshard.live.ranks.team import Team


def read_together(team: Team, reader: Reader, read: Callable[[], None]) -> None:
    """Runs `read` on every rank, and then finishes all their readers as one."""

    def own() -> tuple[PendingChecks, list[Any]]:
        read()
        reader.complete(CHECKSUM_BLOCK)
        files = list({span.file for span, _ in reader.verifier.open})
        return reader.pending_checks(files), list(map(str, files))  # a file cannot travel, and is not read again

    def combine(everyone: list[tuple[PendingChecks, list[Any]]]) -> None:
        pooled = Reader(reader.budget)
        for pending_checks, names in everyone:
            pooled.absorb(pending_checks, names)
        pooled.finish(0)

    team.reduce(own, combine)
