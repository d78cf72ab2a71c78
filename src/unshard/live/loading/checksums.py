"""Checking a checksum that no one rank has read all of: the ranks' CRCs of their slices combine."""

from typing import Any

from unshard.engine import Reader
from unshard.engine.read import Findings
from unshard.formats.sharded.writer import CHECKSUM_BLOCK
from unshard.live.ranks.team import Team


def finish_together(team: Team, reader: Reader) -> None:
    def own() -> tuple[Findings, list[Any]]:
        reader.complete(CHECKSUM_BLOCK)
        files = list({span.file for span, _ in reader.ledger.open})
        return reader.findings(files), list(map(str, files))  # a file cannot travel, and is not read again

    def combine(everyone: list[tuple[Findings, list[Any]]]) -> None:
        pooled = Reader(reader.budget)
        for findings, names in everyone:
            pooled.absorb(findings, names)
        pooled.finish(0)

    team.reduce(own, combine)
