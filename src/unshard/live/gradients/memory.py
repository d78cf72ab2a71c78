"""Gradients as tensors in the ranks' memory, which the engine reads and writes like any others."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from unshard.catalog import Box, Held, Piece, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.errors import UnshardError, UsageError, reworded
from unshard.live.model.local import Gradient, Local, gradient_of
from unshard.live.ranks.team import Team
from unshard.live.transfer.memory import RankMemory

T = TypeVar("T")
_EDITED = "_edited_by_unshard"  # an attribute of the gradient, so that it goes when that is cleared


class GradientShard(NamedTuple):
    """One rank's `Gradient`, with pieces in place of the values."""

    tensor: Tensor
    scale: float
    term: int
    terms: int
    is_copy: bool
    is_edited: bool  # an earlier call wrote it, and it has not been cleared since
    has_stepped: bool  # its weight has changed since that call


@dataclass(eq=False)
class _Lookup:
    """Finds one gradient anew at each use: the user may have cleared it, and a sparse one is made dense for it."""

    name: str
    local: Local
    boxes: list[Box]
    being_written: Gradient | None = None
    unwritten: int = 0

    def find(self) -> Gradient:
        gradient = gradient_of(self.local)
        if gradient is None or [box for box, _ in gradient.regions] != self.boxes:
            raise UsageError(f"The gradient of {self.name!r} was cleared during the edit. Step and clear after it.")
        return gradient


class GradientMemory(RankMemory):
    """A rank's memory that also has keys for its gradients."""

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self._lookups: dict[int, tuple[_Lookup, int]] = {}  # by key, with the number of the region
        self._last: tuple[_Lookup, Gradient] | None = None  # so that a gradient's blocks share one look-up
        self._lock = threading.Lock()

    def add_gradient(self, name: str, local: Local) -> GradientShard | None:
        """Registers a tensor's gradient, and describes this rank's shard of it. None means that it has none."""
        try:
            gradient = gradient_of(local)
        except UnshardError as error:
            raise reworded(error, f"The gradient of {name!r} cannot be used: {error.message}.") from None
        if gradient is None:
            return None
        self.bus.follow(view.device for _, view in gradient.regions)
        lookup, pieces = _Lookup(name, local, [box for box, _ in gradient.regions]), []
        for number, box in enumerate(lookup.boxes):
            self._lookups[key := next(self._keys)] = lookup, number
            pieces.append(Piece(box, Held(self.team.rank, key)))
        tensor = Tensor(local.shape, dtype_named(gradient.dtype), pieces)
        is_edited = local.is_parameter and hasattr(local.owner.grad, _EDITED)
        has_stepped = is_edited and getattr(local.owner.grad, _EDITED) != local.owner._version
        return GradientShard(
            tensor, gradient.scale, gradient.term, gradient.terms, gradient.store is not None, is_edited, has_stepped
        )

    def clear(self, pieces: Iterable[Held]) -> None:
        """Sets the gradients that have these pieces to None, except in a flat parameter, which others share."""
        for held in pieces:
            if held.rank == self.team.rank and not (local := self._lookups[held.key][0].local).is_flat:
                local.owner.grad = None

    def run(self, work: Callable[[], T], clients: Collection[int] = (0,)) -> T:
        try:
            return super().run(work, clients)
        finally:
            self._last = None

    def _view(self, key: int) -> torch.Tensor:
        if key not in self._lookups:
            return super()._view(key)
        lookup, number = self._lookups[key]
        with self._lock:
            if self._last is None or self._last[0] is not lookup:
                self._last = None
                with self.bus.as_caller():
                    self._last = lookup, lookup.find()
            return self._last[1].regions[number][1]

    @contextmanager
    def _writing(self, key: int, box: Box) -> Iterator[torch.Tensor]:
        """Yields a gradient's memory to write to, and marks it as edited once all of it is written.

        It is written in place, since DDP's buckets and FSDP's flat gradients are the same memory.
        """
        lookup, number = self._lookups[key]
        with self._lock:
            if lookup.being_written is None:
                self._last = None
                with self.bus.as_caller():
                    lookup.being_written, lookup.unwritten = lookup.find(), sum(region.size for region in lookup.boxes)
            gradient = lookup.being_written
        yield gradient.regions[number][1]
        with self._lock:
            lookup.unwritten -= box.size
            if not lookup.unwritten:
                lookup.being_written = None
                if gradient.store:
                    with self.bus.as_caller():
                        gradient.store()
                if (grad := lookup.local.owner.grad) is not None:
                    setattr(grad, _EDITED, lookup.local.owner._version)
