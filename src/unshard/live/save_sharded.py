"""Writing a sharded folder from all ranks at once.

1. Each rank writes its files, under names that no earlier checkpoint in the folder has.
2. When all have, the manifest is put in place. That is the commit. Where nodes have their own disks, each gets one.
3. Only then go the files that it replaced.

So at any moment the manifest that a reader finds describes files that are all there.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from unshard.catalog import Box, Catalog, Held, Tensor
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.engine import Reader, write_files
from unshard.errors import UnshardError
from unshard.formats.history import remove_outdated
from unshard.formats.output import Destination
from unshard.formats.readers.manifest import MANIFEST
from unshard.formats.writers.sharded import STATE_FOLDER, Plan
from unshard.live.holdings import Holdings
from unshard.live.team import Team
from unshard.storage import Location


class Assignment(NamedTuple):
    files: list[OutputFile]
    lent: set[int]  # keys of the holdings that will be read, by this rank or by rank 0


def plan(catalog: Catalog, destination: Destination) -> Plan:
    def divide(tensor: Tensor) -> list[tuple[int, Box, Tensor]]:
        contents = [(piece.box, tensor.alone(piece)) for piece in tensor.pieces]
        return [(_writer(content), box, content) for box, content in contents]

    generation = int.from_bytes(os.urandom(4))  # not from `random`, whose state is being saved
    return Plan(catalog, divide, generation, destination.max_shard_size)


def _writer(content: Tensor) -> int:
    """The rank that has it; or rank 0, which can read from all."""
    ranks = {source.rank for source in content.sources() if isinstance(source, Held)}
    return ranks.pop() if len(ranks) == 1 else 0


def write(
    holdings: Holdings, files: list[OutputFile], planned: Plan | None, destination: Destination, memory: int | None
) -> bool:
    """`planned` is rank 0's. Returns whether this rank looks after the folder that it sees."""
    team, folder, sync = holdings.team, destination.location, destination.sync
    checksums: dict[str, FileChecksums] = {}

    def write_own(reader: Reader) -> None:
        checksums.update(write_files(files, lambda name, size: (folder / name).create(size, sync=sync), reader))

    def manifest(results: list[Mapping[str, FileChecksums]]) -> list[tuple[bytes, set[str]] | None]:
        assert planned is not None
        text = planned.manifest({name: sums for result in results for name, sums in result.items()}, time.time())
        names = {MANIFEST, *(file.name for own in planned.files.values() for file in own)}
        return [(text, names) if keeper else None for keeper in keepers]

    try:
        holdings.pulling(write_own, memory, remote=folder.is_remote)
        keepers = _keepers(team, folder, planned)
        commit = team.exchange(lambda: checksums, manifest)
    except BaseException:
        with suppress(UnshardError):
            folder.remove([file.name for file in files], sync=False)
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
        marks = [planned.files[rank][-1].name.removeprefix(f"{STATE_FOLDER}/") for rank in range(team.size)]
        shared = {0, *seen(marks)}  # on a shared disk, no other rank has to list it
        return [None if rank in shared else marks for rank in range(team.size)]

    marks = team.scatter(ask)
    return team.gather(
        lambda: team.rank == 0 or (marks is not None and min(seen(marks), default=team.rank) == team.rank)
    )
