"""A checkpoint that discovery has found, and whether it is complete."""

from collections.abc import Callable
from typing import NamedTuple

from unshard.catalog import Box, Catalog
from unshard.catalog.coverage import Prover
from unshard.errors import DamageError, tolerating_errors
from unshard.messages import held_notices, listed
from unshard.runs.names import read_name
from unshard.storage import Location


class FoundCheckpoint(NamedTuple):
    """The parts of one checkpoint, and where it lies."""

    parts: list[Catalog]
    folder: Location  # where a config and a tokenizer would be
    location: Location  # the file or folder that stands for it
    run: Location | None = None  # the run that it was chosen from


def require_coverage(parts: list[Catalog]) -> None:
    """Refuses parts whose pieces do not cover every weight."""
    if len(parts) == 1:
        prover = Prover()
        for name, tensor in parts[0].model.items():
            prover.prove(name, tensor)
        return
    # Parts are joined later, and may have replicas, so only a shortfall can be seen here.
    boxes: dict[tuple[str, int], set[Box]] = {}
    for part in parts:
        for name, tensor in part.model.items():
            boxes.setdefault((name, tensor.box.size), set()).update(piece.box for piece in tensor.pieces)
    if short := [name for (name, size), held in boxes.items() if sum(box.size for box in held) < size]:
        raise DamageError(f"It lacks shards of {listed(short, 3)}.")


def require_no_less(parts: list[Catalog], previous: Callable[[], FoundCheckpoint]) -> None:
    """Refuses loose files that lack tensors which the step before them has. Nothing else shows a missing file."""
    names = {name for part in parts for name in part.model}
    if names and not read_name(parts[0].origin.label).places:
        return
    before = []
    with tolerating_errors(), held_notices():
        before = previous().parts
    if names < {name for part in before for name in part.model}:
        raise DamageError("It lacks tensors that the step before it has.")
