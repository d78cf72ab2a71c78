"""Replicas are compared by fingerprint, and each is assigned to one of its holders, so that the work is spread."""

from collections.abc import Iterable
from typing import Any

from unshard.catalog import Catalog, Held, Piece, Tensor
from unshard.catalog.operations import DRIFTED, Replicas
from unshard.live.saving.description import Description
from unshard.messages import listed
from unshard.notices import notice


def _comparable(source: Any) -> list[Held] | None:
    """The copies of a `Replicas`, where each is one rank's memory."""
    if not isinstance(source, Replicas):
        return None
    sources = [piece.source for copy in source.inputs for piece in copy.pieces]
    held = [one for one in sources if isinstance(one, Held)]
    return held if len(held) == len(sources) == len(source.inputs) else None


def replicated(tensor: Tensor) -> Iterable[Held]:
    for _, source in tensor.pieces:
        if not isinstance(source, Held):
            yield from _comparable(source) or ()


class Settler:
    """Replaces replicas by one of their copies. Those that it cannot compare are left to the engine."""

    def __init__(self, fingerprints: list[dict[int, int]], descriptions: list[Description]) -> None:
        self._fingerprints, self._descriptions = fingerprints, descriptions
        self._load = [0] * len(descriptions)
        self._drifted: list[str] = []

    def settle(self, catalog: Catalog) -> Catalog:
        if not any(self._fingerprints):
            return catalog
        for tensor in {tensor for _, tensor in catalog.tensors()}:
            for box, source in tensor.pieces:
                if isinstance(source, Held):
                    self._load[source.rank] += box.size * tensor.dtype.itemsize
        catalog = catalog.map_tensors(lambda t: Tensor(t.shape, t.dtype, [self._piece(p, t) for p in t.pieces]))
        if self._drifted:
            notice(DRIFTED.format(listed(self._drifted)))
        return catalog

    def _piece(self, piece: Piece, tensor: Tensor) -> Piece:
        copies, replicas = _comparable(piece.source), piece.source
        if not copies or not isinstance(replicas, Replicas):
            return piece
        prints = [self._fingerprints[rank][key] for rank, key in copies]
        if len(set(prints)) > 1:
            if not replicas.may_differ and not all(
                key in self._descriptions[rank].follows_rank_0 for rank, key in copies
            ):
                raise replicas.refusal(next(index for index, crc in enumerate(prints) if crc != prints[0]))
            self._drifted.append(replicas.name)
            copies = copies[:1]
        chosen = min(copies, key=lambda held: self._load[held.rank])
        self._load[chosen.rank] += piece.box.size * tensor.dtype.itemsize
        return Piece(piece.box, chosen)
