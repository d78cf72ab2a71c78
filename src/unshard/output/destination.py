"""Putting a catalog at a destination: in which format, what it may replace, and in one step."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal, get_args

from unshard.catalog import Catalog
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.edits.parts import Part, without_stand_ins
from unshard.engine import Reader, write_files
from unshard.engine.write import Committed
from unshard.errors import UnshardError
from unshard.formats import safetensors as safetensors_file
from unshard.formats import torch_save as torch_file
from unshard.formats.dcp import writer as dcp
from unshard.formats.dcp.reader import METADATA
from unshard.formats.hf import writer as hf
from unshard.formats.layout import Layout
from unshard.formats.sharded import writer as sharded
from unshard.formats.sharded.reader import MANIFEST
from unshard.notices import notice
from unshard.output.resume import Logbook, Provenance
from unshard.storage import Location, Staging
from unshard.storage.local.durable import PARTIAL

Format = Literal["safetensors", "torch", "hf", "dcp", "sharded"]
_BY_SUFFIX: dict[str, Format] = {
    ".safetensors": "safetensors",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".ckpt": "torch",
}
_FILE_ENDING = re.compile(r"\.(tar|gz|zip|pkl|pickle|npz|h5|onnx|gguf|safetensor|sft)$", re.IGNORECASE)
_INDEXES = (hf.INDEX, METADATA, MANIFEST)


def format_for(dest: Location, to: Format | None, folder_format: Format) -> Format:
    if to is not None and to not in get_args(Format):
        raise UnshardError(f"--to takes one of {', '.join(get_args(Format))}, and got {to!r}.")
    return to or _BY_SUFFIX.get(PurePosixPath(dest.name).suffix.lower(), folder_format)


def earlier_output(folder: Location) -> list[str]:
    """The files in a folder that are named as those of some writer, the index last."""
    names = [*folder.children(), *(f"{sharded.STATE_FOLDER}/{n}" for n in (folder / sharded.STATE_FOLDER).children())]
    own = [name for name in names if any(writer.OWN_FILES.fullmatch(name) for writer in (hf, dcp, sharded))]
    return sorted(own, key=lambda name: name in _INDEXES)


@dataclass(frozen=True)
class Destination:
    location: Location
    format: Format
    overwrite: bool = False
    sync: bool = True
    max_shard_size: int | None = None

    @property
    def is_folder(self) -> bool:
        return self.format not in ("safetensors", "torch")

    def mention_surprises(self) -> None:
        if self.is_folder and _FILE_ENDING.search(self.location.name):
            notice(f"{self.location.name} is a folder in the format {self.format!r}. --to chooses a file's format.")
        if self.max_shard_size and not self.is_folder:
            notice("--max-shard-size applies to folders, and this is one file.")

    def require_free(self) -> None:
        """What a killed attempt left does not count."""
        stat = self.location.stat()
        if stat is None:
            return
        if stat.is_folder != self.is_folder:
            found, needed = ("a folder", "one file") if stat.is_folder else ("a file", "a folder")
            raise UnshardError(
                f"{self.location} exists and is {found}, but the result is {needed}. Choose another path."
            )
        if not self.overwrite and (not stat.is_folder or self._is_occupied()):
            raise UnshardError(f"{self.location} exists. Choose another path, or pass --overwrite to replace it.")

    def _is_occupied(self) -> bool:
        names = [name for name in self.location.children() if not name.endswith(PARTIAL) and name != ".DS_Store"]
        return any(name != sharded.STATE_FOLDER and not sharded.SHARD_FILE.fullmatch(name) for name in names)

    def layout(self, catalog: Catalog, part: Part, beside: Sequence[Location] = ()) -> Layout:
        if self.format == "safetensors":
            return safetensors_file.layout(catalog, self.location.name)
        if self.format == "hf":
            return hf.layout(catalog, beside, self.max_shard_size)
        catalog = without_stand_ins(catalog)
        if self.format == "torch":
            return torch_file.layout(catalog, self.location.name, part)
        if self.format == "dcp":
            return dcp.layout(catalog, part, self.max_shard_size)
        return sharded.layout(catalog, self.max_shard_size)

    def replaced(self, layout: Layout) -> list[Location]:
        if not self.is_folder:
            return [self.location]
        return [self.location, *(self.location / name for name in (*earlier_output(self.location), *layout.names))]

    def write(
        self,
        layout: Layout,
        reader: Reader,
        finish: Callable[[], None] | None = None,
        provenance: Callable[[], Provenance] | None = None,
    ) -> None:
        """`finish` is as for `write_files`: the last chance to fail before anything is visible.

        With a `provenance`, the files that a killed attempt has finished are kept.
        """
        if not self.is_folder:
            write_files(layout.files, lambda _, size: self.location.create(size, sync=self.sync), reader, finish)
            return
        with closing(self.staging(layout)) as staging:
            folder = self.location.at(staging.path)
            if provenance is None or len(layout.files) == 1:
                checksums = self.fill(folder, layout.files, reader, finish)
            else:
                logbook = Logbook(folder, self.location.at(staging.notes) / "0", provenance(), reader, sync=self.sync)
                files = logbook.pick_up(layout.files)
                self.fill(folder, files, reader, finish, logbook.record)
                checksums = logbook.checksums()
            self.commit(staging, layout, checksums)

    # The steps of writing a folder. Any number of processes can fill it.

    def staging(self, layout: Layout) -> Staging:
        folder = self.location.at(self.location.path)
        return folder.stage(layout.names, earlier_output(folder), sync=self.sync)

    def fill(
        self,
        folder: Location,
        files: Sequence[OutputFile],
        reader: Reader,
        finish: Callable[[], None] | None = None,
        committed: Committed | None = None,
    ) -> Mapping[str, FileChecksums]:
        return write_files(
            files, lambda name, size: (folder / name).create(size, sync=self.sync), reader, finish, committed
        )

    def commit(self, staging: Staging, layout: Layout, checksums: Mapping[str, FileChecksums]) -> None:
        staging.require_own()
        folder = self.location.at(staging.path)
        for file in layout.files:
            if (stat := (folder / file.name).stat()) is None or stat.size != file.size:
                raise UnshardError(f"{folder / file.name} was written, and is gone or changed. Run the command again.")
        if layout.last:
            (folder / layout.last[0]).write(layout.last[1](checksums), sync=self.sync)
        staging.commit(layout.names, earlier_output(self.location.at(self.location.path)))
