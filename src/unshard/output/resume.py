"""Picking up a conversion to a folder after it was killed.

Each writer keeps a note of the files that it has finished. The note also has the source's checksums that were only
partly read at that time, since one may span several files, and a later attempt checks those before its commit. A file
is kept only if the note has this conversion's fingerprint, and the file is still the version that was noted.
"""

import hashlib
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Tensor
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.engine import Reader
from unshard.engine.execute import PendingChecks
from unshard.errors import UnshardError
from unshard.messages import counted, notice
from unshard.storage import File, Location
from unshard.version import __version__

_BYTES_PER_NOTED_BYTE = 50  # notes grow, so one is written only when that much has been finished since the last


class Provenance(NamedTuple):
    """What the bytes of an output depend on."""

    fingerprint: str
    files: list[File]  # in an order that the fingerprint fixes

    @staticmethod
    def of(outputs: Sequence[OutputFile], opened: Iterable[File], options: object) -> "Provenance":
        """Fingerprints an output by its plan, options and source files. `opened` are those whose metadata was read."""
        digest = hashlib.sha256(repr((__version__, options)).encode())
        files = set(opened)
        for output in outputs:
            digest.update(repr((output.name, output.size)).encode())
            for segment in output.segments:
                if isinstance(segment, Tensor):
                    files.update(file for file in segment.files() if isinstance(file, File))
                elif isinstance(segment, bytes):
                    digest.update(segment)
        ordered = sorted(files, key=lambda file: file.version or str(file))
        digest.update(repr([file.version or (str(file), file.size) for file in ordered]).encode())
        return Provenance(digest.hexdigest(), ordered)

    @property
    def is_certain(self) -> bool:
        """Whether a change to the source would show in the fingerprint."""
        return all(file.version for file in self.files)


class Finished(NamedTuple):
    """A file that has been written, with the version that it had then."""

    version: str | None
    checksums: FileChecksums


class ResumeLog:
    """One writer's record of the files that it has put in `folder`. It is kept in `note`."""

    def __init__(self, folder: Location, note: Location, provenance: Provenance, reader: Reader, *, sync: bool) -> None:
        self.folder, self._note, self._provenance, self._reader = folder, note, provenance, reader
        self.finished: dict[str, Finished] = {}
        # A crash of the machine may empty files that were not synced, so those count only until it restarts.
        self._boot = "" if sync or folder.is_remote else _boot_id()
        self._unnoted = self._note_size = 0
        self._lock = threading.Lock()

    def pick_up(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Takes over the notes of all earlier writers. Returns the files that are still to be written."""
        notes, wanted = self._note.parent, {file.name for file in files}
        names = [name for name, stat in notes.children().items() if not stat.is_folder]
        for content in filter(None, (self._read(notes / name) for name in names)):
            self._reader.absorb(PendingChecks(*content["findings"]), self._provenance.files)
            for name, (version, checksums) in content["finished"].items():
                if name in wanted and version and (self.folder / name).version() == version:
                    self.finished[name] = Finished(version, {int(index): crcs for index, crcs in checksums.items()})
            self._boot = self._boot or content["boot"]
        if self.finished:
            notice(f"Picking up a killed conversion, with {counted(len(self.finished), 'file')} of {len(files)} done.")
            self._write()
        notes.remove([name for name in names if name != self._note.name or not self.finished], sync=False)
        return [file for file in files if file.name not in self.finished]

    def record(self, file: OutputFile, checksums: FileChecksums) -> None:
        """Notes that a file is finished. Call it from any thread, once the file is committed."""
        finished = Finished(self.folder.at((self.folder / file.name).path).version(), checksums)
        with self._lock:
            self.finished[file.name] = finished
            self._unnoted += file.size
            if self._unnoted >= _BYTES_PER_NOTED_BYTE * self._note_size:
                self._write()

    def checksums(self) -> dict[str, FileChecksums]:
        return {name: finished.checksums for name, finished in self.finished.items()}

    def _write(self) -> None:
        """Writes the note, unless a later attempt could not tell whether it still holds."""
        if self._boot is None or not self._provenance.is_certain:
            return
        pending_checks = self._reader.pending_checks(self._provenance.files)
        content = {"of": self._provenance.fingerprint, "boot": self._boot, "finished": self.finished}
        text = json.dumps({**content, "findings": pending_checks}).encode()
        self._note.write(b"%08x" % crc32(text) + text, sync=False)
        self._unnoted, self._note_size = 0, len(text)

    def _read(self, note: Location) -> Mapping[str, Any] | None:
        """Returns a note's content, or None if it is torn or is of another conversion."""
        with suppress(UnshardError):
            data = note.open().read_all()
            if data[8:] and data[:8] == b"%08x" % crc32(data[8:]):
                content = json.loads(data[8:])
                if content["of"] == self._provenance.fingerprint and content["boot"] in ("", _boot_id()):
                    return content
        return None


def _boot_id() -> str | None:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return None
