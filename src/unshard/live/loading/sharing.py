"""Replicas on several machines read a checkpoint once between them, and then pass their shares to each other.

The ranks of one machine read the same share, which its page cache holds. A store has no cache, so there each rank
counts as a machine.
"""

import hashlib
import os
import socket
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from unshard.catalog import Box, Deferred, Held, Stored, Tensor
from unshard.live.model.local import whole
from unshard.live.ranks.team import Team
from unshard.live.transfer.collective import Collective, backend_device
from unshard.live.transfer.fill import Target, fill_targets
from unshard.live.transfer.memory import RankMemory

_LEAST_TENSOR = 4 << 10  # a smaller one takes longer to pass on than to read
_LEAST_TOTAL = 1 << 20
_MOST_MACHINES = 32  # over gloo, each takes a connection to every other


class Replica(NamedTuple):
    """What a rank tells the others about some of its targets."""

    digest: bytes  # is equal where ranks want the same bytes
    machine: Hashable
    has_backend: bool


class Replicas(NamedTuple):
    """For each digest that several machines have, the ranks on each of them."""

    machines: dict[bytes, list[list[int]]]
    over_backend: bool  # all ranks are replicas, and the job's backend can move their memory


def is_worth_sharing(target: Target) -> bool:
    return target.view.nbytes >= _LEAST_TENSOR and isinstance(next(target.tensor.sources(), None), Stored | Deferred)


def describe(team: Team, targets: Sequence[Target], *, is_remote: bool) -> Replica | None:
    """Returns what the other ranks need to tell whether they want the same bytes. None means too few to share."""
    if sum(target.view.nbytes for target in targets) < _LEAST_TOTAL:
        return None
    digest = hashlib.sha256()
    for name, tensor, box, _ in targets:
        source = next(tensor.sources())
        assert isinstance(source, Stored | Deferred)
        span = source.span if isinstance(source, Stored) else source.around
        digest.update(repr((name, str(tensor), box, str(span.file), span.start)).encode())
    machine = team.rank if is_remote else (socket.gethostname(), os.environ.get("GROUP_RANK", ""))
    devices = {target.view.device for target in targets}
    return Replica(digest.digest(), machine, len(devices) == 1 and backend_device(team, devices) is not None)


def find_replicas(everyone: Sequence[Replica | None]) -> Replicas:
    """Groups the ranks that want the same bytes, by machine."""
    ranks: dict[bytes, dict[Hashable, list[int]]] = {}
    for rank, replica in enumerate(everyone):
        if replica:
            ranks.setdefault(replica.digest, {}).setdefault(replica.machine, []).append(rank)
    machines = {digest: list(by_machine.values()) for digest, by_machine in ranks.items() if len(by_machine) > 1}
    return Replicas(
        machines, len(ranks) == len(machines) == 1 and all(replica and replica.has_backend for replica in everyone)
    )


class SharedReading:
    """One rank's side of a read that replicas share.

    All ranks make one, and call `exchange` once each has filled its `to_read`.
    """

    def __init__(self, team: Team, targets: Sequence[Target], replica: Replica | None, replicas: Replicas) -> None:
        self._team, self._replicas = team, replicas
        machines = replicas.machines.get(replica.digest) if replica else None
        readers = range(team.size) if replicas.over_backend else _peers(team.rank, machines or [[team.rank]])
        self._pieces = [(readers[share], piece) for share, piece in _cut(targets, len(readers))]
        self.to_read = [piece for reader, piece in self._pieces if reader == team.rank]

    def exchange(self) -> None:
        """Fetches the shares that other ranks have read. All ranks call it."""
        if not self._replicas.machines:
            return
        team, memory, fetched = self._team, RankMemory(self._team), []
        for key, (reader, piece) in enumerate(self._pieces):  # replicas come to the same keys
            memory.add(whole(piece.view))
            tensor = Tensor.of(piece.box.shape, piece.tensor.dtype, Held(reader, key))
            if reader != team.rank or self._replicas.over_backend:
                fetched.append(Target(piece.name, tensor, tensor.box, piece.view))
        if self._replicas.over_backend:
            tensors = [(target.name, target.tensor) for target in fetched]
            Collective(memory, range(team.size)).fill(tensors, [target.view for target in fetched])
            return
        # Each rank starts with the share after its own, so that they do not all ask the same rank at once.
        first = next((place for place, (reader, _) in enumerate(self._pieces) if reader == team.rank), 0)
        memory.run(lambda: fill_targets(fetched[first:] + fetched[:first], memory.reader()), range(team.size))


def _peers(rank: int, machines: list[list[int]]) -> list[int]:
    """Returns one rank from each of the machines that share the reading with this rank's, itself included."""
    home = next(place for place, ranks in enumerate(machines) if rank in ranks)
    first, place = home - home % _MOST_MACHINES, machines[home].index(rank)
    return [ranks[place % len(ranks)] for ranks in machines[first : first + _MOST_MACHINES]]


def _cut(targets: Sequence[Target], count: int) -> Iterator[tuple[int, Target]]:
    """Cuts the targets, end to end, into `count` shares of whole rows. Yields each piece with its share's number."""
    total, done = sum(target.view.nbytes for target in targets), 0
    for target in targets:
        rows, row = len(target.view), 0
        width = target.view.nbytes // rows
        while row < rows:
            share = done * count // total
            length = min(rows - row, (total * (share + 1) // count - done) // width + 1)
            box = Box.whole(target.box.shape).along(0, row, length)
            yield share, target._replace(box=box.moved(target.box.offset), view=target.view[box.slices])
            row, done = row + length, done + length * width
