"""Comparing copies in the ranks' memory by reading them, which tells by how much they differ."""

from collections.abc import Sequence
from typing import NoReturn

from unshard.catalog import Region, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.operations.replicas import Gap, Replicas
from unshard.edits.joining.replicas import one_of
from unshard.engine import Reader, read_through
from unshard.errors import MismatchError, UnshardError


def read_all(tensor: Tensor, reader: Reader) -> None:
    """Reads a tensor only for the comparisons in it. That ends at the first block in which copies differ."""
    Prover().prove("a copy", tensor)
    read_through(reader, [Region(tensor, tensor.box)])


def refuse_copies(replicas: Replicas, reader: Reader) -> NoReturn:
    """Raises the error for copies whose checksums differ, having read them to tell by how much."""
    read_all(Tensor.of(replicas.inputs[0].shape, replicas.inputs[0].dtype, replicas), reader)
    raise replicas.make_error(replicas.name, replicas.labels[0], replicas.labels[1], Gap())


def gap_among(copies: Sequence[Tensor], reader: Reader) -> Gap | None:
    """Returns by how much the copies differ, or None if they are equal."""
    gaps: list[Gap] = []

    def note(name: str, first: str, other: str, gap: Gap) -> UnshardError:
        gaps.append(gap)
        return MismatchError(f"The copies differ {gap}.")

    try:
        read_all(one_of("", copies, [""] * len(copies), None, make_error=note), reader)
    except MismatchError:
        if not gaps:
            raise
    return gaps[0] if gaps else None
