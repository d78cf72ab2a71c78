"""Writing a sharded folder from all ranks at once.

1. The manifest is claimed, as `reservation` describes.
2. Each rank writes its files, under names that no earlier checkpoint in the folder has.
3. When all have, the manifest is put in place. That is the commit. Where nodes have their own disks, each gets one.
4. Only then go the files that it replaced.

So at any moment the manifest that a reader finds describes files that are all there.
"""

import os
from contextlib import suppress

from unshard.catalog import Box, Catalog, Held, Piece, PieceSource, Tensor
from unshard.catalog.collector import collector_paused
from unshard.catalog.held import HeldPieces
from unshard.engine import Reader
from unshard.engine.plan import bytes_by_rank
from unshard.errors import RankError, UnshardError
from unshard.formats.sharded.places import WrittenShare
from unshard.formats.sharded.reader import MANIFEST, OWN_FILES
from unshard.formats.sharded.removal import sweep
from unshard.formats.sharded.writer import Division, Plan, ShardFiles
from unshard.live.saving.reservation import Reservation
from unshard.live.transfer.memory import RankMemory
from unshard.output.destination import Destination, earlier_output


def plan(catalog: Catalog, ranks: int, max_shard_size: int | None) -> tuple[Plan, set[int]]:
    """Returns which rank writes what, and the ranks that must read from others to do so."""
    clients = set()

    def divide(tensor: Tensor) -> Division:
        if isinstance(tensor.pieces, HeldPieces):
            return Division(tensor.pieces.ranks, tensor.tiling.boxes, tensor.pieces.keys)
        return Division.of(by_writer(tensor, piece) for piece in tensor.pieces if piece.box.size)

    def by_writer(tensor: Tensor, piece: Piece) -> tuple[int, Box, PieceSource | int]:
        """Gives a piece to the rank that has it, or most of what it is computed from."""
        box, source = piece
        if isinstance(source, Held):
            return source.rank, box, source if source.corner else source.key
        sizes = bytes_by_rank(tensor.alone(piece))
        writer = max(sorted(sizes), key=sizes.__getitem__, default=0)
        if len(sizes) > 1:
            clients.add(writer)
        return writer, box, source

    return Plan(catalog, divide, ranks, new_generation(), max_shard_size), clients


def new_generation() -> int:
    """Returns a random number that sets one save's files apart from those of any other."""
    return int.from_bytes(os.urandom(4))  # not from `random`, whose state is being saved


def write(
    memory: RankMemory,
    reader: Reader,
    shard_files: ShardFiles,
    planned: Plan | None,
    clients: set[int],
    destination: Destination,
    reservation: Reservation,
) -> None:
    """Writes this rank's files, commits the folder, and removes what it replaced.

    All ranks call it. `planned` is None except on rank 0.
    """
    team, folder, sync = memory.team, destination.location, destination.sync

    def write_own() -> WrittenShare:
        replaced = [folder / MANIFEST] if reservation.destination.overwrite else []  # only rank 0 has listed the folder
        return shard_files.written(destination.no_more_readable_than(replaced).fill(folder, shard_files.files, reader))

    def manifest(results: list[tuple[WrittenShare, bool]]) -> list[bytes | None]:
        assert planned is not None
        text = planned.manifest([written for written, _ in results], reservation.order)
        return [text if commits else None for _, commits in results]

    def commit() -> None:
        if reservation.claim and text:
            reservation.claim.write(text)

    def remove_replaced() -> None:
        if reservation.claim and reservation.destination.overwrite:
            of_other_formats = [name for name in earlier_output(folder.afresh()) if not OWN_FILES.fullmatch(name)]
            folder.remove(reversed(of_other_formats), sync=sync)
            sweep(folder, sync=sync, committed=shard_files.generation)

    try:
        reservation.begin_together(team, shard_files.generation, planned.step if planned else None)
        written = reservation.guarded(lambda: memory.run(write_own, clients))
    except BaseException as error:
        if team.size > 1 and (isinstance(error, RankError) or not isinstance(error, UnshardError)):
            reservation.abandon()  # other ranks may leave files
        with suppress(UnshardError):
            folder.remove([file.name for file in shard_files.files], sync=False)
            folder.remove_if_empty()
        raise
    # Once a rank has reported its files, they may be committed without it, so it no longer removes them by itself.
    try:
        with collector_paused():
            text = team.exchange(lambda: (written, reservation.claim is not None), manifest)
        team.run(lambda: reservation.guarded(commit))
    except UnshardError:
        # Only the manifest tells whether the commit happened after all, and on another disk it may have.
        if reservation.claim and reservation.has_one_disk:
            reservation.release()
            with suppress(UnshardError):
                sweep(folder, sync=False, only=shard_files.generation if reservation.may_be_copy else None)
        reservation.abandon()
        raise
    team.run(remove_replaced)
