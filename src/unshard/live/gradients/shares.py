"""What each rank has of the gradients, and rank 0's way of reading and writing that.

A rank's share of a tensor travels as one flat buffer, so nobody holds more than one share beside the tensor itself.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from unshard.catalog import Box, Shape
from unshard.catalog.names import without_wrappers
from unshard.errors import UnshardError
from unshard.live.model import adapters
from unshard.live.model.inventory import Inventory, StageContents, unwrap
from unshard.live.model.local import Gradient, Local, Regions, as_bytes, gradient_of
from unshard.live.ranks.team import LostRank, Team
from unshard.messages import numbered

_STOP, _READ, _WRITE = range(3)
_TAG = 4


class Share(NamedTuple):
    """A `Gradient`, or a rank's part of a weight, without the values."""

    rank: int
    key: int
    boxes: tuple[Box, ...]
    dtype: torch.dtype
    scale: float
    term: int
    terms: int
    is_copy: bool

    def empty(self) -> torch.Tensor:
        return torch.empty(sum(box.size for box in self.boxes), dtype=self.dtype, device="cpu")

    def regions(self, flat: torch.Tensor) -> Regions:
        runs = flat.split([box.size for box in self.boxes]) if self.boxes else ()
        return [(box, run.view(box.shape)) for box, run in zip(self.boxes, runs, strict=True)]


class Entry(NamedTuple):
    """One tensor of the model, on one rank."""

    shape: Shape
    weights: Share
    gradient: Share | None
    fused: bool
    tie: Hashable


class StageEntries(NamedTuple):
    number: int | None
    total: int
    entries: dict[str, Entry]


class Shares:
    def __init__(self, team: Team) -> None:
        self.team = team
        self._own: list[tuple[str, Share, Callable[[], Gradient | None]]] = []  # by key

    def describe(self, inventory: Inventory) -> list[StageEntries]:
        made: dict[Local, Entry] = {}
        stages = []
        for contents in inventory.stages:
            self._require_editable(contents.stage.module)
            tensors = contents.tensors | _unlisted(contents, inventory)
            for name, local in tensors.items():
                if local not in made:
                    made[local] = self._entry(name, local, id(local.owner) in inventory.fused)
            entries = {name: made[local] for name, local in tensors.items()}
            if contents.stage.traced:  # the tracer leaves a stage an unused copy of a weight that was tied
                entries = {
                    n: e for n, e in entries.items() if e.gradient or e.fused or not tensors[n].owner.requires_grad
                }
            stages.append(StageEntries(contents.stage.number, contents.stage.total, entries))
        return stages

    def _require_editable(self, stage: torch.nn.Module) -> None:
        active, present = adapters.active(), set(self.team.ranks)
        for module in stage.modules():
            for adapter in active:
                if problem := adapter.gradient_problem(module):
                    raise UnshardError(problem)
                if absent := set(adapter.gradient_ranks(module)) - present:
                    raise UnshardError(
                        f"The model is shared with {numbered('rank', absent)}, which an edit would not reach. Make the "
                        "call on all ranks that train it, without alone=True."
                    )

    def _entry(self, name: str, local: Local, fused: bool) -> Entry:
        weights = self._share(name, lambda: Gradient(local.regions, local.torch_dtype))
        assert weights is not None
        gradient = None if fused else self._share(name, partial(gradient_of, local))
        return Entry(local.shape, weights, gradient, fused, local.tie)

    def _share(self, name: str, find: Callable[[], Gradient | None]) -> Share | None:
        try:
            found = find()
        except UnshardError as error:
            raise UnshardError(f"The gradient of {name!r} cannot be used: {error.args[0]}.") from None
        if found is None:
            return None
        boxes = tuple(box for box, _ in found.regions)
        is_copy = found.store is not None
        share = Share(self.team.rank, len(self._own), boxes, found.dtype, found.scale, found.term, found.terms, is_copy)
        self._own.append((name, share, find))
        return share

    def fingerprints(self, keys: Iterable[int]) -> dict[int, int]:
        """CRC32s, so that replicas are compared without being sent."""
        return {key: crc32(as_bytes(self._read_own(key)).numpy()) for key in keys}

    def serving(self, work: Callable[[], None]) -> None:
        """A step in which rank 0 runs `work`, which can `read` and `write` the shares of all ranks."""

        def lead() -> None:
            try:
                work()
            finally:
                for rank in range(1, self.team.size):
                    with suppress(LostRank):  # the end of the step reports it
                        self._request(rank, _STOP, 0)

        self.team.step(lead if self.team.rank == 0 else self._serve)

    def read(self, share: Share) -> Regions:
        if not share.boxes:
            return []
        if share.rank == 0:
            return share.regions(self._read_own(share.key))
        self._request(share.rank, _READ, share.key)
        self._await_success(share.rank)
        flat = share.empty()
        self.team.receive(share.rank, as_bytes(flat), _TAG)
        return share.regions(flat)

    def write(self, share: Share, flat: torch.Tensor) -> None:
        if share.rank == 0:
            self._write_own(share.key, flat)
        elif share.boxes:
            self._request(share.rank, _WRITE, share.key)
            self.team.send(share.rank, as_bytes(flat), _TAG)
            self._await_success(share.rank)

    def _find(self, key: int) -> tuple[Share, Gradient]:
        name, share, find = self._own[key]
        found = find()
        if found is None or tuple(box for box, _ in found.regions) != share.boxes:
            raise UnshardError(f"The gradient of {name!r} was cleared during the edit. Step and clear after the edit.")
        return share, found

    def _read_own(self, key: int) -> torch.Tensor:
        share, found = self._find(key)
        flat = share.empty()
        for (_, target), (_, view) in zip(share.regions(flat), found.regions, strict=True):
            target.copy_(view)
        return flat

    def _write_own(self, key: int, flat: torch.Tensor) -> None:
        """In place, since DDP's buckets and FSDP's flat gradients are the same memory."""
        share, found = self._find(key)
        for (_, values), (_, view) in zip(share.regions(flat), found.regions, strict=True):
            view.copy_(values)
        if found.store:
            found.store()

    def _request(self, rank: int, action: int, key: int) -> None:
        self.team.send(rank, torch.tensor([action, key], device="cpu"), _TAG)

    def _await_success(self, rank: int) -> None:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.team.receive(rank, size, _TAG)
        if size:
            text = bytearray(int(size))
            self.team.receive(rank, torch.frombuffer(text, dtype=torch.uint8), _TAG)
            raise UnshardError(f"Rank {self.team.ranks[rank]} could not reach its gradient: {text.decode()}")

    def _requests(self) -> Iterator[list[int]]:
        request = torch.zeros(2, dtype=torch.int64, device="cpu")
        while True:
            self.team.receive(0, request, _TAG)
            if request[0] == _STOP:
                return
            yield request.tolist()

    def _serve(self) -> None:
        for action, key in self._requests():
            if action == _WRITE:
                flat = self._own[key][1].empty()
                self.team.receive(0, as_bytes(flat), _TAG)
            reply, failure = None, b""
            try:
                if action == _WRITE:
                    self._write_own(key, flat)
                else:
                    reply = as_bytes(self._read_own(key))
            except Exception as error:
                failure = (str(error) or repr(error)).encode()
                reply = torch.frombuffer(bytearray(failure), dtype=torch.uint8)
            self.team.send(0, torch.tensor([len(failure)], device="cpu"), _TAG)
            if reply is not None:
                self.team.send(0, reply, _TAG)


def _unlisted(contents: StageContents, inventory: Inventory) -> dict[str, Local]:
    """Parameters that train, and that a module's own `state_dict` leaves out or replaces."""
    known = inventory.hidden | {id(local.owner) for local in contents.tensors.values()}
    named = unwrap(contents.stage.module).named_parameters()
    strays = {without_wrappers(name): p for name, p in named if id(p) not in known and p.is_leaf and p.grad is not None}
    return {name: inventory.local(name, parameter) for name, parameter in strays.items()}
