"""`convert`"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

from unshard.api.source import PathLike, ReadOptions, Source, Sources
from unshard.catalog.collector import collector_paused
from unshard.edits.options import parse_size
from unshard.edits.parts import Part, checked_part, mention_left_out, only
from unshard.engine import Budget, Reader
from unshard.errors import UnshardError
from unshard.formats.layout import Layout
from unshard.notices import reported
from unshard.output.destination import Destination, Format, format_for
from unshard.output.resume import Provenance
from unshard.storage import File, Location
from unshard.storage.union import Union


@dataclass(frozen=True)
class Conversion:
    """What was written, or would be in a dry run."""

    dest: str
    format: str
    tensors: int
    nbytes: int
    files: list[str]
    notices: list[str]


def convert(
    source: Sources,
    dest: PathLike,
    *,
    to: Format | None = None,
    part: Part = "model",
    max_shard_size: int | str | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    sync: bool = True,
    **options: Unpack[ReadOptions],
) -> Conversion:
    """Writes the plain model in `source` to `dest`: all of it or nothing, in memory that does not grow with it.

    The options are those of `unshard convert`.
    """
    with reported() as notices:
        job = prepare(source, dest, to, part, max_shard_size, memory, overwrite, sync, **options)
        if not dry_run:
            job.destination.write(job.layout, job.reader, provenance=lambda: job.provenance)
    return job.result(notices)


@dataclass(frozen=True)
class Job:
    """A conversion that is checked and planned."""

    destination: Destination
    layout: Layout
    reader: Reader
    tensors: int
    opened: list[File]  # those whose metadata was read
    choices: object

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.of(self.layout.files, self.opened, self.choices)

    def result(self, notices: list[str]) -> Conversion:
        dest, nbytes = self.destination, sum(file.size for file in self.layout.files)
        return Conversion(str(dest.location), dest.format, self.tensors, nbytes, self.layout.names, notices)


@collector_paused()
def prepare(
    source: Sources,
    dest: PathLike,
    to: Format | None = None,
    part: Part = "model",
    max_shard_size: int | str | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    sync: bool = True,
    **options: Unpack[ReadOptions],
) -> Job:
    """Reads only metadata, and writes nothing."""
    checked_part(part)
    origin = Source.of(source, options)
    location = origin.storage.locate(dest)
    shard_size = parse_size("--max-shard-size", max_shard_size)
    destination = Destination(location, format_for(location, to, "hf"), overwrite, sync, shard_size)
    _protect(origin.locations, [location])
    destination.require_free()
    destination.mention_surprises()
    budget = parse_size("--memory", memory)
    reader = Reader(Budget.of(budget, remote=origin.is_remote or location.is_remote))

    found = origin.find()
    everything = origin.plain(found)
    catalog = only(everything, part)
    mention_left_out(everything, part)
    reader.prove(catalog.tensors())
    beside = origin.beside(found) if destination.format == "hf" else []
    layout = destination.layout(catalog, part, beside)
    choices = (destination.format, part, _choices(origin, options))
    job = Job(destination, layout, reader, len(dict(catalog.tensors())), origin.storage.files(), choices)
    if location.stat():
        folders = found.folder.folders if isinstance(found.folder, Union) else [found.folder]
        sources = [*folders] * origin.locations[0].is_folder() + [file.location for file in job.provenance.files]
        _protect(sources, destination.replaced(layout))
    return job


def _choices(origin: Source, options: Mapping[str, Any]) -> object:
    """All that the user said about what to read. The order of the sources matters too."""
    given = {name: value for name, value in options.items() if value and name != "storage_options"}
    for name, value in given.items():
        if isinstance(value, os.PathLike) or (isinstance(value, str) and "://" in value):
            given[name] = str(origin.storage.locate(value))  # without credentials
    return [*map(str, origin.locations)], sorted(given.items())


def _protect(sources: list[Location], replaced: list[Location]) -> None:
    identities = {source.identity() for source in sources}
    for location in replaced:
        if location.identity() in identities:
            raise UnshardError(f"{location} is a source, and is never replaced. Choose another destination.")
