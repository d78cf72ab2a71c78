"""A checkpoint that discovery has found, and whether it is complete."""

from collections.abc import Callable
from typing import NamedTuple

from unshard.catalog import Box, Catalog
from unshard.catalog.coverage import Prover
from unshard.discovery.numbering import numbering
from unshard.errors import DamageError, tolerating_errors
from unshard.formats.base import Request
from unshard.messages import held_notices, listed
from unshard.storage import Location


class Found(NamedTuple):
    parts: list[Catalog]
    folder: Location  # where a config and a tokenizer would be


Reading = Callable[[Request], Found]


def require_coverage(parts: list[Catalog]) -> None:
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


def require_no_less(parts: list[Catalog], previous: Reading, request: Request) -> None:
    """Loose files cannot tell that one is missing, but the step before them can."""
    names = {name for part in parts for name in part.model}
    if names and not numbering(parts[0].origin.label).places:
        return
    before = []
    with tolerating_errors(), held_notices():
        before = previous(request).parts
    if names < {name for part in before for name in part.model}:
        raise DamageError("It lacks tensors that the step before it has.")
