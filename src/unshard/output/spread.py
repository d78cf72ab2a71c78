"""One folder, written by many ranks.

Every rank has planned the same files, and each file is written by one rank, so the result is that of a single process.
Rank 0 holds the staging folder, deals out the files, finishes the checks of source checksums that span several ranks'
files, and commits.
"""

import heapq
import signal
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple, Protocol, TypeVar

from unshard.catalog.output import FileChecksums, OutputFile
from unshard.engine import Reader
from unshard.engine.execute import PendingChecks
from unshard.errors import LostRank, StorageError
from unshard.formats.base import OutputPlan
from unshard.output.destination import Destination
from unshard.output.resume import Provenance, ResumeLog
from unshard.storage import Staging

T = TypeVar("T")


class Ranks(Protocol):
    """The exchanges of `live.ranks.team.Team` that this needs."""

    rank: int
    size: int

    def run(self, work: Callable[[], T]) -> T: ...

    def gather(self, work: Callable[[], T]) -> list[T]: ...

    def scatter(self, work: Callable[[], Sequence[T]]) -> T: ...

    def broadcast(self, work: Callable[[], T]) -> T: ...


class _Share(NamedTuple):
    """The files that one rank writes, and where."""

    folder: str
    notes: str
    marker: str  # a note that shows a rank that it sees the folder that rank 0 sees
    names: set[str]


def dealt(files: Sequence[OutputFile], ranks: int) -> list[set[str]]:
    """Deals the files out: largest first, each to the rank that has the fewest bytes so far."""
    shares: list[set[str]] = [set() for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for size, name in sorted(((file.size, file.name) for file in files), key=lambda file: -file[0]):
        load, rank = loads[0]
        shares[rank].add(name)
        heapq.heapreplace(loads, (load + size, rank))
    return shares


class SpreadWriter:
    """Writes one output folder with all ranks of a team."""

    def __init__(
        self, team: Ranks, destination: Destination, output: OutputPlan, reader: Reader, provenance: Provenance
    ) -> None:
        self._team, self._destination, self._output = team, destination, output
        self._reader, self._provenance = reader, provenance
        self._location = destination.location
        self._staging: Staging | None = None  # on rank 0
        self._log: ResumeLog | None = None

    def write(self) -> None:
        team = self._team
        with ExitStack() as cleanup:
            try:
                share = team.scatter(lambda: self._deal(cleanup))
                team.run(lambda: self._require_shared(share))
                with ExitStack() as waiting:
                    written = team.gather(lambda: self._write_share(share, waiting))
                team.broadcast(lambda: self._commit(written, cleanup))
            except BaseException as error:
                with _signals_deferred():  # the first rank to exit makes torchrun signal the others
                    if self._staging:
                        self._staging.keep |= isinstance(error, LostRank)  # killed, so the next attempt picks it up
                    cleanup.close()
                raise

    def _open_log(self, folder: str, notes: str) -> ResumeLog:
        note = self._location.at(notes) / str(self._team.rank)
        return ResumeLog(self._location.at(folder), note, self._provenance, self._reader, sync=self._destination.sync)

    def _deal(self, cleanup: ExitStack) -> list[_Share]:
        """Opens the staging folder on rank 0, and returns each rank's share of the files still to be written."""
        staging = self._staging = cleanup.enter_context(closing(self._destination.staging(self._output)))
        self._log = self._open_log(staging.path, staging.notes)
        files, marker = self._log.pick_up(self._output.files), uuid.uuid4().hex
        (self._location.at(staging.notes) / marker).write(b"\n", sync=False)
        return [_Share(staging.path, staging.notes, marker, names) for names in dealt(files, self._team.size)]

    def _require_shared(self, share: _Share) -> None:
        """Refuses unless this rank sees the staging folder that rank 0 has made."""
        if not (self._location.at(share.notes) / share.marker).is_file():
            raise StorageError(
                f"{self._location} is not the folder that rank 0 writes to. Choose a shared disk or an object store."
            )

    def _write_share(self, share: _Share, waiting: ExitStack) -> tuple[dict[str, FileChecksums], PendingChecks]:
        """Writes this rank's files. Returns their checksums, and the source checks that rank 0 must finish."""
        log = self._log or self._open_log(share.folder, share.notes)
        files = [file for file in self._output.files if file.name in share.names]
        self._destination.fill(log.folder, files, self._reader, lambda: None, log.record)
        pending_checks = self._reader.pending_checks(self._provenance.files)
        waiting.enter_context(_signals_deferred())  # nothing may be removed while others still write
        return log.checksums(), pending_checks

    def _commit(self, written: list[tuple[dict[str, FileChecksums], PendingChecks]], cleanup: ExitStack) -> None:
        assert self._staging is not None
        with cleanup:  # before any rank can exit, at which torchrun may end the others
            for _, pending_checks in written[1:]:
                self._reader.absorb(pending_checks, self._provenance.files)
            self._reader.finish()
            checksums = {name: crcs for files, _ in written for name, crcs in files.items()}
            self._destination.commit(self._staging, self._output, checksums)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Puts off SIGINT, SIGTERM and SIGHUP until the block ends. If an error ends it, they are dropped."""
    arrived: list[int] = []
    before = {}
    with suppress(ValueError):  # only the main thread has signals
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            before[number] = signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])
