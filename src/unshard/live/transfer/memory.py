"""The ranks' live tensors as the engine's `Memory`: any rank can read and write a region of any other's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate, count
from typing import Any, NamedTuple, TypeVar

import numpy
import torch

from unshard.catalog import Array, Box, DType, Held, Piece, PieceSource, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.held import HeldCopies
from unshard.engine import Budget, Reader
from unshard.engine.budget import own_cores
from unshard.engine.plan import Transfer
from unshard.errors import UsageError
from unshard.live.model import device
from unshard.live.model.local import Local, Regions, torch_dtype
from unshard.live.ranks.requests import Requests
from unshard.live.ranks.team import Team
from unshard.live.transfer.bus import SMALL, Bus, aligned, cast_on_host, to_host
from unshard.live.transfer.fingerprints import TINY, checksum, fingerprints
from unshard.live.transfer.pinned import pinned

T = TypeVar("T")
U = TypeVar("U")

BLOCK = 4 << 20  # of a message to another rank
_UPLOADING = 192 << 20
_BACKGROUND_CORES = 2  # each further thread would make training wait longer for Python's lock


class _Wanted(NamedTuple):
    """A `Transfer`, as far as the rank that holds its source needs to know."""

    key: int
    box: Box
    dtype: DType
    cast: str | None


class _Read(NamedTuple):
    """A request for some regions of a rank's memory."""

    regions: list[_Wanted]

    @property
    def purpose(self) -> str:
        return "read its tensor"

    def new_reply(self) -> tuple[Array, list[Array]]:
        """Returns the bytes of a reply, and each region's array in them."""
        sizes = [aligned(region.box.size * region.dtype.itemsize) for region in self.regions]
        data, starts = numpy.empty(sum(sizes), "u1"), accumulate(sizes, initial=0)
        arrays = [
            numpy.ndarray(r.box.shape, r.dtype.raw, data, at) for r, at in zip(self.regions, starts, strict=False)
        ]
        return data[: len(data) - sizes[-1] + arrays[-1].nbytes], arrays


class _Write(NamedTuple):
    """A request to write the payload to a box of a rank's memory."""

    key: int
    box: Box

    @property
    def purpose(self) -> str:
        return "write to its tensor"


class RankMemory:
    """This rank's tensors, by the keys of the `Held` sources that it has handed out."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.views: dict[int, torch.Tensor] = {}
        self.bus = Bus()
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
        """The protocol that serves this memory, made by the first `run`.

        It refers back to this object, so from then on only the garbage collector frees the tensors.
        """
        return Requests(self.team, self._handle)

    def add(self, local: Local) -> Tensor:
        """Registers a tensor's memory, and returns a `Tensor` whose pieces are what this rank has.

        It is the same object each time, so ties show.
        """
        if local not in self._tensors:
            pieces = []
            for box, view in local.regions:
                self.views[key := next(self._keys)] = view
                pieces.append(Piece(self._boxes.setdefault(box, box), Held(self.team.rank, key)))
            self.bus.follow(view.device for _, view in local.regions)
            self._tensors[local] = Tensor(local.shape, local.dtype, pieces)
        return self._tensors[local]

    def add_source(self, name: str, local: Local) -> Tensor:
        """Registers a tensor as `add` does, and refuses one on the meta device, which has no values to read."""
        if any(view.is_meta for _, view in local.regions):
            raise UsageError(f"{name!r} is on the meta device, and has no values. Load or initialise it first.")
        return self.add(local)

    def keys_of(self, owners: Collection[int]) -> set[int]:
        """Returns the keys of the memory of some tensors, which are given by their ids."""
        tensors = (tensor for local, tensor in self._tensors.items() if id(local.owner) in owners)
        return {held.key for tensor in tensors for held in tensor.sources() if isinstance(held, Held)}

    def replace_by(self, copies: Mapping[int, Regions]) -> None:
        """Replaces the live views by a snapshot's copies. From now on only the keys of those can be read."""
        self.views, self.bus = {}, Bus()  # a thread that calls a device would break the capture of a CUDA graph
        for key, regions in copies.items():
            if len(regions) == 1:
                self.views[key] = regions[0][1]
            if len(regions) <= 1:
                continue
            by_key = {next(self._keys): region for region in regions}
            self.views |= {piece_key: view for piece_key, (_, view) in by_key.items()}
            pieces = [Piece(box, Held(self.team.rank, piece_key)) for piece_key, (box, _) in by_key.items()]
            self._in_parts[key] = Tensor(regions[-1][0].end, dtype_named(regions[0][1].dtype), pieces)

    def read_nearest(self, equal_copies: Iterable[HeldCopies]) -> None:
        """Makes this rank read its own copy of equal replicas. Ranks without one spread evenly over the holders."""
        rank, size = self.team.rank, self.team.size
        for copies in equal_copies:
            ranks, keys = copies.ranks, copies.keys
            place = ranks.index(rank) if rank in ranks else rank * len(ranks) // size
            self._nearer[Held(ranks[0], keys[0])] = Held(ranks[place], keys[place])

    def checksums(self, keys: Iterable[int]) -> dict[int, int]:
        """Returns a checksum for each key, computed where the memory is. Call it inside the `work` of `compare`."""
        crcs = {}

        def for_fingerprints() -> Iterator[tuple[int, torch.Tensor]]:
            for key in keys:
                view = self._view(key)
                is_on_device = device.has_streams(view.device)
                if view.nbytes > TINY:
                    self._compared[is_on_device].add(view.nbytes)
                if is_on_device or view.nbytes in self.mixed_sizes:
                    yield key, view
                else:
                    crcs[key] = checksum(view)

        self.last_checksums = fingerprints(for_fingerprints()) | crcs
        return self.last_checksums

    def compare(self, work: Callable[[], T], answer: Callable[[list[T]], Sequence[U]]) -> U:
        """Runs a `Team.exchange` whose `work` calls `checksums`.

        Where a CRC32 might be compared with a device's fingerprint, `work` is run again, with fingerprints for both.
        """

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

    def reader(self, memory: int | None = None, *, uploads: bool = False, background: bool = False) -> Reader:
        """Returns a reader of the ranks' memory, within a budget of `memory` bytes.

        Its blocks are large, since each request to another rank passes through several threads on each side.
        """
        cores = min(own_cores(), _BACKGROUND_CORES) if background else None
        budget = Budget.of(
            memory or (_UPLOADING if uploads else None), waits=not background, cores=cores, block=2 * BLOCK
        )
        return Reader(budget._replace(large_block=budget.block), self)

    def run(self, work: Callable[[], T], clients: Collection[int] = (0,)) -> T:
        """Runs `work` as `Team.run` does, while the ranks in `clients` can reach the memory of all others."""
        self.bus.follow()
        return self._requests.run(work, clients)

    def lend(self, held: Held) -> "Array | None":
        view = self.views.get(held.key) if held.rank == self.team.rank else None
        return None if view is None else device.as_array(view)

    def buffer(self, size: int) -> AbstractContextManager[memoryview] | None:
        return _pinned_bytes(size, devices[0]) if (devices := self.bus.devices) else None

    def has_on_device(self, source: PieceSource) -> bool:
        """Says whether this rank has a source, or an equal copy of it, on a device."""
        held = self._nearest(source) if isinstance(source, Held) else None
        view = self.views.get(held.key) if held and held.rank == self.team.rank else None
        return view is not None and device.has_streams(view.device)

    def own_region(self, transfer: Transfer) -> torch.Tensor:
        """Returns the memory that a transfer reads, of which this rank has a copy."""
        assert isinstance(transfer.source, Held)
        return self._view(self._nearest(transfer.source).key)[transfer.box.slices]

    def _nearest(self, held: Held) -> Held:
        """Returns the copy that this rank reads in place of a source."""
        return self._nearer.get(Held(held.rank, held.key), held)

    def read(self, transfers: Sequence[tuple[Transfer, Array]]) -> None:
        by_rank: dict[int, list[tuple[_Wanted, Array]]] = {}
        for (source, box, dtype, _, cast), out in transfers:
            assert isinstance(source, Held)
            rank, key, _ = self._nearest(source)
            by_rank.setdefault(rank, []).append((_Wanted(key, box, dtype, cast), out))
        self._read_own(by_rank.pop(self.team.rank, []))
        for rank, reads in by_rank.items():
            large, small = ([read for read in reads if (read[1].nbytes > SMALL) is kind] for kind in (True, False))
            for together in filter(None, (*([read] for read in large), small)):
                self._ask(rank, together)

    def _ask(self, rank: int, reads: Sequence[tuple[_Wanted, Array]]) -> None:
        """Fills the arrays from another rank's memory, with one request."""
        request = _Read([wanted for wanted, _ in reads])
        if len(reads) == 1 and reads[0][1].flags.c_contiguous:
            self._requests.ask(rank, request, reply=_as_bytes(reads[0][1]))
            return
        reply, arrays = request.new_reply()
        self._requests.ask(rank, request, reply=torch.from_numpy(reply))
        for (_, out), array in zip(reads, arrays, strict=True):
            out[...] = array

    def write(self, held: Held, box: Box, data: Array) -> None:
        request = _Write(held.key, box)
        if held.rank == self.team.rank:
            self._handle(request, _as_bytes(data))
        else:
            self._requests.ask(held.rank, request, payload=_as_bytes(data))

    def _handle(self, request: _Read | _Write, payload: torch.Tensor) -> torch.Tensor | None:
        """Serves a request to read or write this rank's memory, and returns any reply."""
        if isinstance(request, _Write):
            with self._writing(*request) as view:
                self.bus.write(view[request.box.slices], payload.view(view.dtype).view(request.box.shape))
            return None
        (key, box, _, cast), *others = request.regions
        if not others and cast is None and key not in self._in_parts and (view := self._view(key)).is_cpu:
            return device.as_bytes(to_host(view[box.slices]))
        reply, arrays = request.new_reply()
        self._read_own(list(zip(request.regions, arrays, strict=True)))
        return torch.from_numpy(reply)

    def _read_own(self, reads: Sequence[tuple[_Wanted, Array]]) -> None:
        """Fills the arrays from this rank's memory, with any casts."""
        plain, casts, outs = [], [], []
        for (key, box, dtype, name), out in (piece for read in reads for piece in self._parts(*read)):
            view = self._view(key)[box.slices]
            if name is None or view.dtype == torch_dtype(dtype):  # a snapshot may have cast it already
                plain.append((view, out))
            elif device.has_streams(view.device):
                casts.append((view, torch_dtype(dtype), name))
                outs.append(out)
            else:
                cast_on_host(name, view, out, torch_dtype(dtype))
        self.bus.read([*plain, *zip(self.bus.narrowed(casts), outs, strict=True)])

    def _parts(self, wanted: _Wanted, out: Array) -> Iterator[tuple[_Wanted, Array]]:
        """Splits a read of a snapshot's copy that is in several pieces into one read for each."""
        if wanted.key not in self._in_parts:
            yield wanted, out
            return
        for (place, held), overlap in self._in_parts[wanted.key].overlapping(wanted.box):
            assert isinstance(held, Held)
            yield wanted._replace(key=held.key, box=overlap.within(place)), out[overlap.within(wanted.box).slices]

    def _view(self, key: int) -> torch.Tensor:
        return self.views[key]

    @contextmanager
    def _writing(self, key: int, box: Box) -> Iterator[torch.Tensor]:
        """Yields the memory that a write to a box of this key goes to."""
        yield self._view(key)


@contextmanager
def _pinned_bytes(size: int, near: torch.device) -> Iterator[memoryview]:
    with pinned(size, near) as buffer:
        yield buffer.data[:size]


def _as_bytes(array: Array) -> torch.Tensor:
    """Returns an array as a tensor of bytes: the same memory if it is contiguous, and otherwise a copy."""
    return torch.from_numpy((array if array.flags.c_contiguous else array.copy()).reshape(-1).view("u1"))
