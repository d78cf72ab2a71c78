"""Checking a checksum that no one rank has read all of: the ranks' CRCs of their slices combine."""

from typing import Any

from unshard.catalog import Span
from unshard.engine import Reader
from unshard.engine.ledger import Run
from unshard.formats.writers.sharded import CHECKSUM_BLOCK
from unshard.live.team import Team


def finish_together(team: Team, reader: Reader) -> None:
    def own_runs() -> list[tuple[Span, int, list[Run]]]:
        reader.complete(CHECKSUM_BLOCK)
        runs = []
        for (span, number), known in reader.ledger.open.items():
            name: Any = str(span.file)  # stands for the file, which cannot travel and is not read again
            runs.append((span._replace(file=name), number, known))
        reader.ledger.open.clear()
        return runs

    def combine(everyone: list[list[tuple[Span, int, list[Run]]]]) -> None:
        for runs in everyone:
            for span, number, known in runs:
                reader.ledger.add_runs(span, number, known)
        reader.finish(0)

    team.reduce(own_runs, combine)
