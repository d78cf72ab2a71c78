"""The ranks' live tensors as the engine's `Memory`: any rank can read and write a region of any other's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch

from unshard.catalog import Array, Box, Held, Piece, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.held import HeldCopies
from unshard.engine import Budget, Reader
from unshard.errors import UsageError
from unshard.live.model import device
from unshard.live.model.checksums import TINY, checksum, fingerprints
from unshard.live.model.local import Local, Regions, torch_dtype
from unshard.live.ranks.requests import Requests
from unshard.live.ranks.team import Team

T = TypeVar("T")
U = TypeVar("U")

BLOCK = 4 << 20  # a round trip to another rank costs more than a read from a file
_UPLOADING = 192 << 20


class _Access(NamedTuple):
    key: int
    box: Box
    writes: bool

    @property
    def purpose(self) -> str:
        return "write to its tensor" if self.writes else "read its tensor"


class RankMemory:
    """This rank's tensors, by the keys of the `Held` sources that it has handed out."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.views: dict[int, torch.Tensor] = {}
        self.bus = device.Bus()
        self.mixed_sizes = frozenset[int]()  # of tensors that may have one replica on the CPU and another on a device
        self.last_checksums: dict[int, int] = {}
        self._compared: dict[bool, set[int]] = {False: set(), True: set()}  # sizes, by whether they are on a device
        self._in_parts: dict[int, Tensor] = {}  # copies that are not in one run of memory
        self._nearer: dict[Held, Held] = {}  # equal copies, which are read in place of the first
        self._keys = count()
        self._tensors: dict[Local, Tensor] = {}
        self._boxes: dict[Box, Box] = {}  # layers are cut alike, and one object is pickled once

    @cached_property
    def _requests(self) -> Requests:
        """Is made by the first `step`. It refers back, so that only the garbage collector then frees the tensors."""
        return Requests(self.team, self._handle)

    def add(self, local: Local) -> Tensor:
        """Returns the tensor, with the pieces that this rank has. It is the same object each time, so ties show."""
        if local not in self._tensors:
            pieces = []
            for box, view in local.regions:
                self.views[key := next(self._keys)] = view
                pieces.append(Piece(self._boxes.setdefault(box, box), Held(self.team.rank, key)))
            self.bus.follow(view.device for _, view in local.regions)
            self._tensors[local] = Tensor(local.shape, local.dtype, pieces)
        return self._tensors[local]

    def add_source(self, name: str, local: Local) -> Tensor:
        """Works like `add`, for a tensor whose values will be read."""
        if any(view.is_meta for _, view in local.regions):
            raise UsageError(f"{name!r} is on the meta device, and has no values. Load or initialise it first.")
        return self.add(local)

    def replace_by(self, copies: Mapping[int, Regions]) -> None:
        """From now on only these keys can be read, and give the copies."""
        self.views = {}
        for key, regions in copies.items():
            if len(regions) == 1:
                self.views[key] = regions[0][1]
            if len(regions) <= 1:
                continue
            parts = {next(self._keys): region for region in regions}
            self.views |= {part: view for part, (_, view) in parts.items()}
            pieces = [Piece(box, Held(self.team.rank, part)) for part, (box, _) in parts.items()]
            self._in_parts[key] = Tensor(regions[-1][0].end, dtype_named(regions[0][1].dtype), pieces)

    def read_nearest(self, equal_copies: Iterable[HeldCopies]) -> None:
        """From now on this rank reads its own copies. Ranks without one are dealt out evenly among the holders."""
        rank, size = self.team.rank, self.team.size
        for copies in equal_copies:
            ranks, keys = copies.ranks, copies.keys
            place = ranks.index(rank) if rank in ranks else rank * len(ranks) // size
            self._nearer[Held(ranks[0], keys[0])] = Held(ranks[place], keys[place])

    def checksums(self, keys: Iterable[int]) -> dict[int, int]:
        """Lets replicas be compared without being sent, or leaving their devices. It is for the work of `compare`."""
        found = {}

        def for_fingerprints() -> Iterator[tuple[int, torch.Tensor]]:
            for key in keys:
                view = self._view(key)
                is_on_device = device.has_streams(view.device)
                if view.nbytes > TINY:
                    self._compared[is_on_device].add(view.nbytes)
                if is_on_device or view.nbytes in self.mixed_sizes:
                    yield key, view
                else:
                    found[key] = checksum(view)

        self.last_checksums = fingerprints(for_fingerprints()) | found
        return self.last_checksums

    def compare(self, work: Callable[[], T], answer: Callable[[list[T]], Sequence[U]]) -> U:
        """Works like `Team.exchange`. Where a CRC32 might meet a device's fingerprint, `work` is run again."""

        def answer_if_comparable(results: list[tuple[T, dict[bool, set[int]]]]) -> list[tuple[frozenset[int], Any]]:
            on_cpu, on_device = ({size for _, sizes in results for size in sizes[kind]} for kind in (False, True))
            if mixed := frozenset(on_cpu & on_device) - self.mixed_sizes:
                return [(mixed, None)] * len(results)
            return [(mixed, reply) for reply in answer([result for result, _ in results])]

        while True:
            mixed, reply = self.team.exchange(lambda: (work(), self._compared), answer_if_comparable)
            if not mixed:
                return reply
            self.mixed_sizes |= mixed

    def reader(self, memory: int | None = None, *, uploads: bool = False) -> Reader:
        """Its blocks are large, since each request to another rank passes through several threads on each side."""
        budget = Budget.of(memory or (_UPLOADING if uploads else None), threads=2)
        block = min(2 * BLOCK, memory // 16) if memory else 2 * BLOCK
        return Reader(budget._replace(block=block, large_block=block), self)

    def step(self, work: Callable[[], T], clients: Collection[int] = (0,)) -> T:
        """Works like `Team.step`, while the ranks in `clients` can reach the memory of all others."""
        self.bus.follow()
        return self._requests.step(work, clients)

    def lend(self, held: Held) -> "Array | None":
        view = self.views.get(held.key) if held.rank == self.team.rank else None
        return None if view is None else device.as_array(view)

    def read(self, held: Held, box: Box, out: Array) -> None:
        held = self._nearer.get(Held(held.rank, held.key), held)
        if held.rank == self.team.rank:
            self._read_own(held.key, box, out)
            return
        data = out if out.flags.c_contiguous else out.copy(order="C")
        self._requests.ask(held.rank, _Access(held.key, box, writes=False), reply=_as_bytes(data))
        if data is not out:
            out[...] = data

    def write(self, held: Held, box: Box, data: Array) -> None:
        request = _Access(held.key, box, writes=True)
        if held.rank == self.team.rank:
            self._handle(request, _as_bytes(data))
        else:
            self._requests.ask(held.rank, request, payload=_as_bytes(data))

    def _handle(self, request: _Access, payload: torch.Tensor) -> torch.Tensor | None:
        key, box, writes = request
        if not writes:
            return device.as_bytes(self._on_host(key, box))
        with self._writing(key, box) as view:
            self.bus.write(view[box.slices], payload.view(view.dtype).view(box.shape))
        return None

    def _read_own(self, key: int, box: Box, out: Array) -> None:
        if key not in self._in_parts:
            self.bus.read(self._view(key)[box.slices], out)
            return
        for (place, part), overlap in self._in_parts[key].overlapping(box):
            assert isinstance(part, Held)
            self._read_own(part.key, overlap.within(place), out[overlap.within(box).slices])

    def _on_host(self, key: int, box: Box) -> torch.Tensor:
        if key in self._in_parts:
            dtype = torch_dtype(self._in_parts[key].dtype)
        elif (view := self._view(key)).device.type == "cpu":
            return device.to_host(view[box.slices])
        else:
            dtype = view.dtype
        self._read_own(key, box, device.to_host_array(result := torch.empty(box.shape, dtype=dtype, device="cpu")))
        return result

    def _view(self, key: int) -> torch.Tensor:
        return self.views[key]

    @contextmanager
    def _writing(self, key: int, box: Box) -> Iterator[torch.Tensor]:
        yield self._view(key)


def _as_bytes(array: Array) -> torch.Tensor:
    """Returns the same memory if it is contiguous, and otherwise a copy."""
    return torch.from_numpy((array if array.flags.c_contiguous else array.copy()).reshape(-1).view("u1"))
