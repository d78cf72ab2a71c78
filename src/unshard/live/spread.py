"""One conversion, spread over the ranks that torchrun has started.

Every rank plans the same files, and each file is written by one rank, so the result is that of a single process. Rank 0
holds the staging folder, deals out the files, finishes the checks of source checksums that span several ranks' files,
and commits.
"""

import heapq
import signal
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from unshard.api.convert import Conversion, Job, prepare
from unshard.api.convert import convert as convert_alone
from unshard.api.source import PathLike, Sources
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.engine.read import Findings
from unshard.errors import UnshardError
from unshard.live.ranks.team import LostRank, Team
from unshard.messages import numbered
from unshard.notices import give, held_notices
from unshard.output.destination import Destination, format_for
from unshard.output.resume import Logbook
from unshard.storage import Staging, Storage


class _Share(NamedTuple):
    folder: str
    notes: str
    marker: str  # a note that shows a rank that it sees the folder that rank 0 sees
    names: set[str]


def convert(source: Sources, dest: PathLike, *, dry_run: bool = False, **options: Any) -> Conversion | None:
    """As `unshard.convert`. The result is None except on rank 0."""
    with _process_group():
        team = Team.assemble("convert")
        if dry_run or not team.step(lambda: _is_folder(dest, options)):
            result = team.broadcast(lambda: convert_alone(source, dest, dry_run=dry_run, **options))
            return result if team.rank == 0 else None
        with held_notices() as notices:
            job = team.step(lambda: prepare(source, dest, **options))
            team.reduce(lambda: f"{job.provenance.fingerprint} {job.destination.location}", _require_same_plan)
            if job.layout.last and len(job.layout.files) > 1:
                _Spread(team, job).write()
            else:  # there is only one file of tensors
                team.broadcast(lambda: job.destination.write(job.layout, job.reader))
        return job.result(give(notices)) if team.rank == 0 else None


@contextmanager
def _process_group() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise UnshardError(f"The ranks cannot connect over gloo. Check GLOO_SOCKET_IFNAME. {error}") from error
    try:
        yield
    finally:
        dist.destroy_process_group()


def _is_folder(dest: PathLike, options: dict[str, Any]) -> bool:
    location = Storage(options.get("storage_options")).locate(dest)
    return Destination(location, format_for(location, options.get("to"), "hf")).is_folder


def _require_same_plan(plans: list[str]) -> None:
    if others := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise UnshardError(
            f"The source files or the arguments on {numbered('rank', others)} are not those on rank 0. All ranks must "
            "run one command with one version of unshard, on a source that they share: not on copies of it."
        )


def dealt(files: Sequence[OutputFile], ranks: int) -> list[set[str]]:
    """Largest first, each to the rank that has the fewest bytes so far."""
    shares: list[set[str]] = [set() for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for size, name in sorted(((file.size, file.name) for file in files), key=lambda file: -file[0]):
        load, rank = loads[0]
        shares[rank].add(name)
        heapq.heapreplace(loads, (load + size, rank))
    return shares


class _Spread:
    def __init__(self, team: Team, job: Job) -> None:
        self._team, self._job = team, job
        self._location = job.destination.location
        self._staging: Staging | None = None  # on rank 0
        self._logbook: Logbook | None = None

    def write(self) -> None:
        team = self._team
        with ExitStack() as cleanup:
            try:
                share = team.scatter(lambda: self._deal(cleanup))
                team.step(lambda: self._require_shared(share))
                with ExitStack() as waiting:
                    written = team.gather(lambda: self._write_share(share, waiting))
                team.broadcast(lambda: self._commit(written, cleanup))
            except BaseException as error:
                with _signals_deferred():  # the first rank to exit makes torchrun signal the others
                    if self._staging:
                        self._staging.keep |= isinstance(error, LostRank)  # killed, so the next attempt picks it up
                    cleanup.close()
                raise

    def _open_logbook(self, folder: str, notes: str) -> Logbook:
        job, note = self._job, self._location.at(notes) / str(self._team.rank)
        return Logbook(self._location.at(folder), note, job.provenance, job.reader, sync=job.destination.sync)

    def _deal(self, cleanup: ExitStack) -> list[_Share]:
        staging = self._staging = cleanup.enter_context(closing(self._job.destination.staging(self._job.layout)))
        self._logbook = self._open_logbook(staging.path, staging.notes)
        files, marker = self._logbook.pick_up(self._job.layout.files), uuid.uuid4().hex
        (self._location.at(staging.notes) / marker).write(b"\n", sync=False)
        return [_Share(staging.path, staging.notes, marker, names) for names in dealt(files, self._team.size)]

    def _require_shared(self, share: _Share) -> None:
        if not (self._location.at(share.notes) / share.marker).is_file():
            raise UnshardError(
                f"{self._location} is not the folder that rank 0 writes to. Choose a shared disk or an object store."
            )

    def _write_share(self, share: _Share, waiting: ExitStack) -> tuple[dict[str, FileChecksums], Findings]:
        job = self._job
        logbook = self._logbook or self._open_logbook(share.folder, share.notes)
        files = [file for file in job.layout.files if file.name in share.names]
        job.destination.fill(logbook.folder, files, job.reader, lambda: None, logbook.record)
        findings = job.reader.findings(job.provenance.files)
        waiting.enter_context(_signals_deferred())  # nothing may be removed while others still write
        return logbook.checksums(), findings

    def _commit(self, written: list[tuple[dict[str, FileChecksums], Findings]], cleanup: ExitStack) -> None:
        assert self._staging is not None
        job = self._job
        with cleanup:  # before any rank can exit, at which torchrun may end the others
            for _, findings in written[1:]:
                job.reader.absorb(findings, job.provenance.files)
            job.reader.finish()
            checksums = {name: found for files, _ in written for name, found in files.items()}
            job.destination.commit(self._staging, job.layout, checksums)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """A signal that arrives inside takes effect at the end, unless an error ends the work anyway."""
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
