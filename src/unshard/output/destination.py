"""Putting a catalog at a destination: in which format, what it may replace, and atomically."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import prod

from unshard import limits
from unshard.catalog import Catalog
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.edits.configs import CONFIG
from unshard.edits.settings import Edits, Purpose
from unshard.engine import Reader, write_files
from unshard.engine.write import Committed
from unshard.errors import StorageError, UnsupportedError, UsageError
from unshard.formats.base import Beside, FolderFormat, Format, Order, OutputPlan, Target
from unshard.formats.registry import file_formats, folder_formats, writable_formats
from unshard.formats.sharded.reader import SHARD_FILE, STATE_FOLDER
from unshard.messages import notice
from unshard.options import Options, Part, flag
from unshard.output.resume import Provenance, ResumeLog
from unshard.storage import Location, Sink, Staging
from unshard.storage.base import ANYONE
from unshard.storage.local.durable import PARTIAL

_FILE_ENDING = re.compile(r"\.(tar|gz|zip|pkl|pickle|npz|h5|onnx|gguf|safetensor|sft)$", re.IGNORECASE)


def require_within_limits(catalog: Catalog) -> None:
    """Refuses to write what unshard would refuse to read."""
    for count, (name, tensor) in enumerate(catalog.tensors()):
        if len(tensor.shape) > limits.DIMENSIONS or prod(size or 1 for size in tensor.shape) > limits.TENSOR_ELEMENTS:
            raise UnsupportedError(
                f"{name!r} has {len(tensor.shape)} dimensions, of {list(tensor.shape)}. A checkpoint's tensors have at "
                f"most {limits.DIMENSIONS}, and {limits.TENSOR_ELEMENTS:,} elements. Reshape it, or leave it out."
            )
        if count == limits.TENSORS:
            raise UnsupportedError(f"A checkpoint holds at most {limits.TENSORS:,} tensors. Stack the small ones.")


def earlier_output(folder: Location) -> list[str]:
    """Lists the files in a folder that are named as those of some writer, the index last."""
    names = [*folder.children(), *(f"{STATE_FOLDER}/{name}" for name in (folder / STATE_FOLDER).children())]
    patterns = [kind.own_files for kind in folder_formats() if kind.own_files]
    indexes = tuple(kind.index for kind in folder_formats() if kind.index)
    outputs = [name for name in names if any(pattern.fullmatch(name) for pattern in patterns)]
    return sorted(outputs, key=lambda name: name.endswith(indexes))


@dataclass(frozen=True, eq=False)
class Destination:
    """A file or folder to write, with its format and the options of writing."""

    location: Location
    format: Format
    overwrite: bool = False
    sync: bool = True
    max_shard_size: int | None = None
    max_mode: int = ANYONE  # the widest permissions that a file may get

    @staticmethod
    def of(location: Location, options: Options, folder_format: str) -> "Destination":
        """Returns the destination in the format that `to=` or the name's ending asks for, or else `folder_format`."""
        writable, suffix = writable_formats(), os.path.splitext(location.name)[1].lower()
        if options.to is not None and options.to not in list(writable):
            raise UsageError(f"{flag('to')} takes one of {', '.join(writable)}, and got {options.to!r}.")
        by_suffix = (kind.name for kind in file_formats() if kind.plan_files and suffix in kind.suffixes)
        chosen = writable[options.to or next(by_suffix, folder_format)]
        if chosen.name == "dcp" and options.part == "model":  # a framework's loader wants its own kind of DCP folder
            chosen = next((kind for kind in writable.values() if kind.recipe and kind.recipe == options.recipe), chosen)
        return Destination(location, chosen, options.overwrite, options.sync, options.max_shard_size)

    @property
    def is_folder(self) -> bool:
        return isinstance(self.format, FolderFormat)

    def needs_of(self, edits: Edits) -> Edits:
        """Returns `edits`, extended to lead to the layout that this format needs."""
        if self.format.recipe:
            return edits.towards(Purpose.MEGATRON)
        return edits.towards(Purpose.HF) if self.format.takes_config else edits

    def no_more_readable_than(self, others: Iterable[Location]) -> "Destination":
        """Returns a copy whose files get no permission that one of `others` withholds."""
        max_mode = self.max_mode
        for location in others:
            max_mode &= location.readable_by()
        return replace(self, max_mode=max_mode)

    def as_private_as_before(self) -> "Destination":
        """Limits a folder's files to the permissions of the output that they replace, whose names may differ."""
        if not (self.is_folder and self.overwrite) or self.location.is_remote:
            return self
        return self.no_more_readable_than(self.location / name for name in earlier_output(self.location))

    def mention_surprises(self) -> None:
        """Gives a notice where a folder is named like a file, or `max_shard_size` has no effect."""
        if self.is_folder and _FILE_ENDING.search(self.location.name):
            notice(
                f"{self.location.name} is a folder in the format {self.format.name!r}. {flag('to')} chooses a file's "
                "format."
            )
        if self.max_shard_size and not self.is_folder:
            notice(f"{flag('max_shard_size')} applies to folders, and this is one file.")

    def require_free(self) -> None:
        """Refuses a path that is taken, unless `overwrite` may replace it. What a killed attempt left is ignored."""
        stat = self.location.stat()
        if stat is None:
            return
        if stat.is_folder != self.is_folder:
            actual, needed = ("a folder", "one file") if stat.is_folder else ("a file", "a folder")
            raise UsageError(
                f"{self.location} exists and is {actual}, but the result is {needed}. Choose another path.",
                path=self.location,
            )
        if not self.overwrite and (not stat.is_folder or self._is_occupied()):
            raise UsageError(
                f"{self.location} exists. Choose another path, or pass {flag('overwrite')} to replace it.",
                path=self.location,
            )

    def _is_occupied(self) -> bool:
        """Says whether the folder holds anything but temporary files and uncommitted shards."""
        names = [name for name in self.location.children() if not name.endswith(PARTIAL) and name != ".DS_Store"]
        return any(name != STATE_FOLDER and not SHARD_FILE.fullmatch(name) for name in names)

    def plan_files(
        self, catalog: Catalog, part: Part, config_folders: Sequence[Beside] = (), order: Order | None = None
    ) -> OutputPlan:
        assert self.format.plan_files is not None
        require_within_limits(catalog)
        target = Target(self.location.name, part, self.max_shard_size, config_folders, order)
        return self.format.plan_files(catalog, target)

    def require_no_config_lost(self, output: OutputPlan) -> None:
        """Refuses to overwrite a folder that has a config with an output that has none."""
        if self.overwrite and self.format.takes_config and CONFIG not in output.names and CONFIG in self._earlier():
            raise UsageError(
                f"{self.location} has a {CONFIG}, and the result has none to replace it. If it is this model's too, "
                f"pass {flag('config', str(self.location))}. Otherwise choose another path.",
                path=self.location,
            )

    def _earlier(self) -> list[str]:
        """Lists the files that a new output replaces, the index last."""
        folder = self.location.at(self.location.path)
        outputs = earlier_output(folder)
        if not (self.overwrite and isinstance(self.format, FolderFormat)):
            return outputs
        companions = self.format.companions(folder.afresh())  # so that what is read there counts as no source
        return [name for name in companions if name not in outputs] + outputs

    def replaced(self, output: OutputPlan) -> list[Location]:
        """Returns every path that writing this output may replace or remove."""
        if not self.is_folder:
            return [self.location]
        return [self.location, *(self.location / name for name in (*self._earlier(), *output.names))]

    def write(
        self,
        output: OutputPlan,
        reader: Reader,
        finish: Callable[[], None] | None = None,
        provenance: Callable[[], Provenance] | None = None,
    ) -> None:
        """Writes the output and commits it. With a `provenance`, the files that a killed attempt finished are kept.

        `finish` is as for `write_files`: the last chance to fail before anything is visible.
        """
        if not self.is_folder:
            write_files(output.files, lambda _, size: self._create(self.location, size), reader, finish)
            return
        with closing(self.staging(output)) as staging:
            folder = self.location.at(staging.path)
            if provenance is None or len(output.files) == 1:
                checksums = self.fill(folder, output.files, reader, finish)
            else:
                log = ResumeLog(folder, self.location.at(staging.notes) / "0", provenance(), reader, sync=self.sync)
                files = log.pick_up(output.files)
                self.fill(folder, files, reader, finish, log.record)
                checksums = log.checksums()
            self.commit(staging, output, checksums)

    def _create(self, file: Location, size: int) -> Sink:
        return file.create(size, sync=self.sync, max_mode=self.max_mode)

    # The phases of writing a folder. Any number of processes can fill it.

    def staging(self, output: OutputPlan) -> Staging:
        """Opens the place where the folder's files are written before the commit."""
        return self.location.at(self.location.path).stage(output.names, self._earlier(), sync=self.sync)

    def fill(
        self,
        folder: Location,
        files: Sequence[OutputFile],
        reader: Reader,
        finish: Callable[[], None] | None = None,
        committed: Committed | None = None,
    ) -> Mapping[str, FileChecksums]:
        """Writes these files into the staging folder, and returns their checksums by name."""
        return write_files(files, lambda name, size: self._create(folder / name, size), reader, finish, committed)

    def commit(self, staging: Staging, output: OutputPlan, checksums: Mapping[str, FileChecksums]) -> None:
        """Checks that all staged files are there, writes the index or manifest, and puts the folder in place."""
        staging.require_own()
        folder = self.location.at(staging.path)
        for file in output.files:
            if (stat := (folder / file.name).stat()) is None or stat.size != file.size:
                raise StorageError(
                    f"{folder / file.name} was written, and is gone or changed. Run the command again.",
                    path=folder / file.name,
                )
        if output.last:
            (folder / output.last[0]).write(output.last[1](checksums), sync=self.sync, max_mode=self.max_mode)
        staging.commit(output.names, self._earlier())
