"""The live memory that a rank has described to the others, and rank 0's way of reading it from them."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import torch
from zlib_ng.zlib_ng import crc32

from unshard import limits
from unshard.catalog import Array, Box, Held, Piece, Tensor
from unshard.engine import Budget, Reader
from unshard.errors import UnshardError
from unshard.live.model.local import Local, as_array, as_bytes, as_tensor, copy_out, on_cpu
from unshard.live.ranks.team import LostRank, Team

T = TypeVar("T")
_BLOCK = 4 << 20  # a round trip to another rank costs more than a read from a file
_REQUEST = 2 + 2 * limits.DIMENSIONS  # the key, or -1 to stop; the number of dimensions; the box
_TAG = 1
_UPLOADING = 192 << 20


class Holdings:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.views: dict[int, torch.Tensor] = {}
        self._tensors: dict[Local, Tensor] = {}
        self._boxes: dict[Box, Box] = {}  # layers are cut alike, and one object is pickled once
        self._locks = [threading.Lock() for _ in range(team.size if team.rank == 0 else 0)]

    def describe(self, name: str, local: Local) -> Tensor:
        if local not in self._tensors:
            pieces = []
            for box, view in local.regions:
                if view.is_meta:
                    raise UnshardError(
                        f"{name!r} is on the meta device, and has no values. Load or initialise it first."
                    )
                pieces.append(Piece(self._boxes.setdefault(box, box), Held(self.team.rank, len(self.views))))
                self.views[len(self.views)] = view
            self._tensors[local] = Tensor(local.shape, local.dtype, pieces)
        return self._tensors[local]

    def fingerprints(self, keys: Iterable[int]) -> dict[int, int]:
        """CRC32s, so that replicas are compared without being sent."""
        found = {}
        for key in keys:
            view, crc = self.views[key], 0
            for box in Box.whole(tuple(view.shape)).blocks(_BLOCK // view.element_size()):
                crc = crc32(as_bytes(on_cpu(view[box.slices])).numpy(), crc)
            found[key] = crc
        return found

    def pulling(self, work: Callable[[Reader], T], memory: int | None = None, *, remote: bool = False) -> T:
        """A step in which every rank can read its own memory, and rank 0 that of all ranks, a block at a time."""

        def run() -> T:
            try:
                # The memory is at hand, so only what is written may be remote.
                budget = Budget.of(memory or (_UPLOADING if remote else None), threads=2)
                block = min(_BLOCK, (memory or 16 * _BLOCK) // 16)
                return work(Reader(budget._replace(block=block, large_block=block), self._fetch, self._lend))
            finally:
                self._stop_all() if self.team.rank == 0 else self._serve()

        return self.team.step(run)

    def _lend(self, held: Held) -> "Array | None":
        return as_array(self.views[held.key]) if held.rank == self.team.rank else None

    def _fetch(self, held: Held, box: Box, out: Array) -> None:
        if held.rank == self.team.rank:
            copy_out(self.views[held.key][box.slices], out)
            return
        data = out if out.flags.c_contiguous else out.copy(order="C")
        status = torch.zeros(1, dtype=torch.uint8, device="cpu")
        with self._locks[held.rank]:
            self._request(held.rank, [held.key, len(box.shape), *box.offset, *box.shape])
            self.team.receive(held.rank, status, _TAG)
            if status:
                raise UnshardError(f"Rank {self.team.ranks[held.rank]} could not read its own tensor. See its log.")
            self.team.receive(held.rank, as_tensor(data.reshape(-1).view("u1"), torch.uint8), _TAG)
        if data is not out:
            out[...] = data

    def _request(self, rank: int, numbers: list[int]) -> None:
        self.team.send(rank, torch.tensor(numbers + [0] * (_REQUEST - len(numbers)), device="cpu"), _TAG)

    def _stop_all(self) -> None:
        for rank in range(1, self.team.size):
            with suppress(LostRank):  # the end of the step reports it
                self._request(rank, [-1])

    def _serve(self) -> None:
        request = torch.zeros(_REQUEST, dtype=torch.int64, device="cpu")
        failure = None
        while True:
            self.team.receive(0, request, _TAG)
            key, dims, *numbers = request.tolist()
            if key < 0:
                break
            try:
                box = Box(tuple(numbers[:dims]), tuple(numbers[dims : 2 * dims]))
                data = as_bytes(on_cpu(self.views[key][box.slices]))
            except Exception as error:
                failure = error
            self.team.send(0, torch.tensor([failure is not None], dtype=torch.uint8, device="cpu"), _TAG)
            if failure is None:
                self.team.send(0, data, _TAG)
        if failure:
            raise failure
