"""Writing a sharded folder from all ranks at once.

1. Each rank writes its files, under names that no earlier checkpoint in the folder has.
2. When all have, the manifest is put in place. That is the commit. Where nodes have their own disks, each gets one.
3. Only then go the files that it replaced.

So at any moment the manifest that a reader finds describes files that are all there.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from unshard.catalog import Box, Catalog, Held, Source, Tensor
from unshard.catalog.collector import collector_paused
from unshard.discovery.run import remove_outdated
from unshard.engine import Reader, write_files
from unshard.errors import UnshardError
from unshard.formats.sharded.reader import MANIFEST
from unshard.formats.sharded.writer import STATE_FOLDER, Plan, Receipt, ShardFiles
from unshard.live.ranks.memory import Holdings
from unshard.live.ranks.team import Team
from unshard.output.destination import Destination
from unshard.storage import Location


def plan(catalog: Catalog, ranks: int, max_shard_size: int | None) -> Plan:
    generation = int.from_bytes(os.urandom(4))  # not from `random`, whose state is being saved
    return Plan(catalog, _by_writer, ranks, generation, max_shard_size)


def _by_writer(tensor: Tensor) -> Iterator[tuple[int, Box, Source]]:
    """Each piece goes to the rank that has it; or to rank 0, which can read from all."""
    for box, source in tensor.pieces:
        if isinstance(source, Held):
            yield source.rank, box, source
        else:
            origins = Tensor.of(box.shape, tensor.dtype, source).sources()
            ranks = {origin.rank for origin in origins if isinstance(origin, Held)}
            yield ranks.pop() if len(ranks) == 1 else 0, box, source


def write(
    holdings: Holdings, own: ShardFiles, planned: Plan | None, destination: Destination, memory: int | None
) -> bool:
    """`planned` is rank 0's. Returns whether this rank looks after the folder that it sees."""
    team, folder, sync = holdings.team, destination.location, destination.sync

    def write_own(reader: Reader) -> Receipt:
        return own.receipt(write_files(own.files, lambda name, size: (folder / name).create(size, sync=sync), reader))

    def manifest(receipts: list[Receipt]) -> list[tuple[bytes, set[str]] | None]:
        assert planned is not None
        names = {MANIFEST, *(file["name"] for receipt in receipts for file in receipt.files)}
        commit = planned.manifest(receipts, time.time()), names
        return [commit if keeper else None for keeper in keepers]

    try:
        receipt = holdings.pulling(write_own, memory, remote=folder.is_remote)
        keepers = _keepers(team, folder, planned)
        with collector_paused():
            commit = team.exchange(lambda: receipt, manifest)
    except BaseException:
        with suppress(UnshardError):
            folder.remove([file.name for file in own.files], sync=False)
            folder.remove_if_empty()
        raise
    team.step(lambda: (folder / MANIFEST).write(commit[0], sync=sync) if commit else None)
    team.step(lambda: remove_outdated(folder.at(folder.path), commit[1], sync=sync) if commit else None)
    return commit is not None


def _keepers(team: Team, folder: Location, planned: Plan | None) -> list[bool]:
    """For rank 0: which ranks are the lowest that write to their disk. Every rank has a file in the state folder."""

    def seen(marks: list[str]) -> list[int]:
        present = (folder.at(folder.path) / STATE_FOLDER).children()
        return [rank for rank, mark in enumerate(marks) if mark in present]

    def ask() -> list[list[str] | None]:
        assert planned is not None
        marks = [share.file_name(0, is_weight=False).removeprefix(f"{STATE_FOLDER}/") for share in planned.shares]
        shared = {0, *seen(marks)}  # on a shared disk, no other rank has to list it
        return [None if rank in shared else marks for rank in range(team.size)]

    marks = team.scatter(ask)
    return team.gather(
        lambda: team.rank == 0 or (marks is not None and min(seen(marks), default=team.rank) == team.rank)
    )
