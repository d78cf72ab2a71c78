"""Moving device memory between ranks over the job's own backend, such as NCCL.

Every rank lowers the same tensors, and so knows without a word who sends what. The blocks go in rounds. In each, the
holders pack their bytes into one buffer, an all-gather or some broadcasts complete it, and the receivers unpack it.

The ranks agree over gloo before a collective is started and before it is waited for. So one that has failed or died is
named, where the job's backend would leave the others waiting.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from unshard.catalog import Box, DType, Held, Tensor
from unshard.catalog.held import HeldCopies
from unshard.engine import Budget
from unshard.engine.plan import Plan, Transfer, batched, blocks
from unshard.live.model.device import has_streams
from unshard.live.model.local import torch_dtype
from unshard.live.ranks.team import Team
from unshard.live.transfer.bus import SMALL, Copy, aligned, copy_all
from unshard.live.transfer.fill import Target, fill_targets
from unshard.live.transfer.memory import RankMemory
from unshard.live.transfer.on_device import BATCH, footprint, is_only_moved, run_on_device

_Block = tuple[Plan, int]  # with the number of its tensor
_Sent = tuple[Held, Box, DType]


def backend_device(team: Team, devices: Iterable[torch.device]) -> torch.device | None:
    """Returns the first of the devices whose memory the job's backend moves without the host."""
    if team.group is None:
        return None
    backends = dict(pair.split(":") for pair in dist.get_backend_config(team.group).split(","))
    return next(
        (device for device in devices if has_streams(device) and backends.get(device.type, "gloo") != "gloo"), None
    )


class Collective:
    """Fills tensors on the `receivers` from all ranks' device memory, on the streams of the calling threads.

    All ranks make one, with the same `receivers` and `equal_copies`.
    """

    def __init__(self, memory: RankMemory, receivers: Collection[int], equal_copies: Sequence[HeldCopies] = ()) -> None:
        self.memory, self.receivers = memory, receivers
        memory.read_nearest(equal_copies)
        # What every receiver has for itself is not sent.
        wanted = set(receivers)
        self._at_hand = {
            Held(copies.ranks[0], copies.keys[0]) for copies in equal_copies if wanted.issubset(copies.ranks)
        }

    def must_send(self, held: Held) -> bool:
        """Says whether some receiver lacks a copy of this memory."""
        return held not in self._at_hand and (len(self.receivers) > 1 or held.rank not in self.receivers)

    def fill(self, tensors: Sequence[tuple[str, Tensor]], views: Sequence[torch.Tensor] | None) -> None:
        """Reads the tensors into `views`, which is None on a rank that wants none.

        All ranks call it, with the same tensors.
        """
        team, is_moved = self.memory.team, [is_only_moved(tensor) for _, tensor in tensors]
        last: _Round | None = None

        def next_round(local_blocks: list[_Block]) -> _Round:
            unpack_last()
            return _Round(self, local_blocks)

        def unpack_last() -> None:
            nonlocal last
            if last:
                last.unpack(views)
            last = None

        def finish() -> None:
            unpack_last()
            pairs = zip(tensors, views or (), is_moved, strict=False)
            rest = [Target(name, tensor, tensor.box, view) for (name, tensor), view, moved in pairs if not moved]
            reader = self.memory.reader()
            fill_targets(rest, reader)
            reader.finish()
            self.memory.bus.finish()

        moved = [(number, tensor) for number, (_, tensor) in enumerate(tensors) if is_moved[number]]
        for batch in batched(self._blocks(moved), lambda block: footprint(block[0]), BATCH):
            last = team.run(lambda batch=batch: next_round(batch))  # type: ignore[misc]
            if last.has_senders:
                team.run(last.start)
        self.memory.run(finish, () if all(is_moved) else self.receivers)

    def _blocks(self, tensors: Sequence[tuple[int, Tensor]]) -> Iterator[_Block]:
        """Yields the tensors' blocks from their holders in turn, so that all ranks send about as much in a round."""
        size = max(BATCH // max(self.memory.team.size, 4), SMALL)
        budget = Budget(1, 1, size, size)
        for some in batched(tensors, lambda numbered: numbered[1].nbytes, BATCH):
            taken, turns = Counter[int](), []
            for number, tensor in some:
                for plan in blocks(tensor, tensor.box, budget):
                    holder = _held(next(plan.transfers())).rank
                    turns.append((taken[holder], (plan, number)))
                    taken[holder] += plan.nbytes
            yield from (block for _, block in sorted(turns, key=lambda turn: turn[0]))


class _Round:
    """One exchange of blocks through a shared buffer. Making one packs what this rank sends."""

    def __init__(self, collective: Collective, local_blocks: list[_Block]) -> None:
        self._memory, self._blocks, team = collective.memory, local_blocks, collective.memory.team
        self._sizes, self._offsets = [0] * team.size, dict[_Sent, int]()
        self._works: list[Any] = []
        sent = {
            (_held(transfer), transfer.box, transfer.dtype): transfer
            for plan, _ in local_blocks
            for transfer in plan.transfers()
            if collective.must_send(_held(transfer))
        }
        for key, transfer in sent.items():
            self._offsets[key] = self._sizes[key[0].rank]
            self._sizes[key[0].rank] += aligned(transfer.nbytes)
        self.has_senders = bool(sent)
        # An all-gather takes as much from every rank, which is mostly padding where a few hold all, as in a pipeline.
        self._is_gathered = max(self._sizes) * team.size <= 2 * sum(self._sizes)
        rooms = [max(self._sizes)] * team.size if self._is_gathered else self._sizes
        self._starts = list(accumulate(rooms, initial=0))
        device = backend_device(team, self._memory.bus.devices)
        self._buffer = torch.empty(self._starts[-1], dtype=torch.uint8, device=device)
        outgoing = (transfer for transfer in sent.values() if _held(transfer).rank == team.rank)
        copy_all([Copy(self._values_of(send), self._memory.own_region(send), send.cast) for send in outgoing])

    def _values_of(self, transfer: Transfer) -> torch.Tensor:
        """Returns a transfer's values: in the buffer if they are sent, and otherwise in this rank's own memory."""
        held = _held(transfer)
        if (offset := self._offsets.get((held, transfer.box, transfer.dtype))) is None:
            return self._memory.own_region(transfer)
        start = self._starts[held.rank] + offset
        return self._buffer[start : start + transfer.nbytes].view(torch_dtype(transfer.dtype)).view(transfer.box.shape)

    def _room_of(self, rank: int) -> torch.Tensor:
        """Returns the stretch of the buffer that a rank sends."""
        return self._buffer[self._starts[rank] : self._starts[rank + 1]]

    def start(self) -> None:
        """Starts the all-gather or the broadcasts, without waiting."""
        team = self._memory.team
        if self._is_gathered:
            all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
            self._works = [all_gather(self._buffer, self._room_of(team.rank), team.group, async_op=True)]
            return
        for rank in (rank for rank, size in enumerate(self._sizes) if size):
            self._works.append(dist.broadcast(self._room_of(rank), team.ranks[rank], team.group, async_op=True))

    def unpack(self, views: Sequence[torch.Tensor] | None) -> None:
        """Waits for the round's collectives, and copies the blocks into `views`."""
        for work in self._works:
            work.wait()
        if views is not None:
            run_on_device(((plan, views[number][plan.box.slices]) for plan, number in self._blocks), self._values_of)


def _held(transfer: Transfer) -> Held:
    assert isinstance(transfer.source, Held)
    return transfer.source
