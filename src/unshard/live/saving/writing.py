"""Carrying out a planned save: the snapshot, the files, the commit, and the pruning of the run."""

from contextlib import closing

from unshard.engine import write_files
from unshard.formats.base import OutputPlan
from unshard.formats.sharded.writer import ShardFiles
from unshard.live.saving import background, sharded
from unshard.live.saving.overlap import Overlap, changed_only_by_steps
from unshard.live.saving.planning import Export
from unshard.live.saving.reads import reads_of_own_memory
from unshard.live.saving.request import SaveRequest
from unshard.live.saving.reservation import Reservation
from unshard.live.saving.reuse import Assignment
from unshard.live.transfer.memory import RankMemory
from unshard.storage import Storage


class Writer:
    """One rank's work in a save. All ranks call its methods."""

    def __init__(
        self,
        request: SaveRequest,
        plan: Assignment | Export,
        memory: RankMemory,
        storage: Storage,
        reservation: Reservation,
    ) -> None:
        self._request, self._plan, self._memory = request, plan, memory
        self._storage, self._reservation = storage, reservation
        uploads = request.destination.location.is_remote
        self._reader = memory.reader(request.options.memory, uploads=uploads, background=bool(request.background))
        self._output = ShardFiles(plan.share) if isinstance(plan, Assignment) else plan.output
        self._overlap: Overlap | None = None

    def snapshot(self) -> Overlap | None:
        """Copies all of this rank's memory that any rank will read. With overlap, it returns what is left to copy."""
        memory, request = self._memory, self._request
        clients = self._plan.clients if isinstance(self._plan, Assignment) else {0}
        wanted = reads_of_own_memory(memory, self._output.files if self._output else (), clients)

        def take() -> Overlap | None:
            later = changed_only_by_steps(request.contents.values()) if request.background == "overlap" else []
            return background.snapshot(memory, wanted, later)

        self._overlap = memory.team.run(take)
        return self._overlap

    def write(self) -> None:
        """Writes the files, commits them, and removes the checkpoints that `keep` no longer wants."""
        memory, plan, output, reservation = self._memory, self._plan, self._output, self._reservation
        try:
            if self._request.background == "overlap":
                memory.team.run(lambda: self._overlap.run() if self._overlap else None)
            if isinstance(output, ShardFiles):
                assert isinstance(plan, Assignment)
                destination = self._request.destination
                sharded.write(memory, self._reader, output, plan.plan, plan.clients, destination, reservation)
            else:
                memory.run(lambda: self._write_export(output) if output else None)
        finally:
            reservation.release()
            self._storage.close()
        # No rank returns before the claims are released, so that its next call finds the run at rest.
        with closing(self._storage):
            memory.team.run(reservation.prune)

    def _write_export(self, output: OutputPlan) -> None:
        reservation = self._reservation
        if claim := reservation.claim:
            reservation.guarded(lambda: write_files(output.files, lambda _, size: claim.create(size), self._reader))
        else:
            self._request.destination.write(output, self._reader)
