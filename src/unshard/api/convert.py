"""`convert`: plans and writes the plain model that a checkpoint holds."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Unpack
from uuid import uuid4

from unshard.api.source import Source
from unshard.catalog import Catalog
from unshard.catalog.collector import collector_paused
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.parts import mention_left_out, take_part
from unshard.edits.recipes.routes import is_custom
from unshard.edits.several import require_one_model
from unshard.engine import Budget, Reader
from unshard.errors import UsageError
from unshard.formats.base import OutputPlan
from unshard.messages import notices_on_success
from unshard.options import ConvertOptions, Options, PathLike, ReadOptions, Sources, declared
from unshard.output.destination import Destination
from unshard.output.resume import Provenance
from unshard.results import Conversion
from unshard.storage import File, Location, files_closed
from unshard.storage.union import Union


@files_closed()
def convert(source: Sources, dest: PathLike, **options: Unpack[ConvertOptions]) -> Conversion:
    """Writes the plain model in any checkpoint to a file or a folder: all of it, or nothing. It needs no torch.

        unshard.convert("run/step-1000", "model.safetensors", dtype="bfloat16")

    Args:
        source: A checkpoint's file, folder or URL; a run's folder, for its highest step; or a list of the files or
            folders that a checkpoint's ranks and stages saved.
        dest: A path or a URL. Its ending chooses the format, unless `to` does. Without one it is a Hugging Face folder.
        **options: Those of `unshard convert --help`, such as `part`, `overwrite`, `like` and `dtype`. A repeated
            option is a list, and a rule may be a mapping. `storage_options` goes to the driver of a URL.

    Returns:
        What was written, and the notices that were given.

    Raises:
        UnshardError: The source is damaged, ambiguous or unsupported, or the destination is taken or cannot be
            written. The subclass says which, and the message says what to do.
    """
    checked = Options(ConvertOptions, options).check()
    with notices_on_success() as notices:
        plan = plan_conversion(source, dest, checked)
        plan.write()
    return plan.result(notices)


@dataclass(frozen=True, eq=False)
class ConversionPlan:
    """A conversion that has been checked, and of which nothing is written yet."""

    destination: Destination
    output: OutputPlan
    reader: Reader
    tensors: int
    opened: list[File]  # those whose metadata was read
    choices: object  # what the user asked for, which a resumed conversion must share
    dry_run: bool

    @cached_property
    def provenance(self) -> Provenance:
        """What the output is made from, by which an interrupted conversion is recognised and resumed."""
        return Provenance.of(self.output.files, self.opened, self.choices)

    def write(self) -> None:
        if not self.dry_run:
            self.destination.write(self.output, self.reader, provenance=lambda: self.provenance)

    def result(self, notices: list[str]) -> Conversion:
        dest, nbytes = self.destination, sum(file.size for file in self.output.files)
        return Conversion(str(dest.location), dest.format.name, self.tensors, nbytes, self.output.names, notices)


@collector_paused()
def plan_conversion(source: Sources, dest: PathLike, options: Options) -> ConversionPlan:
    """Checks a conversion and plans its files. It reads metadata, and writes nothing."""

    def read(origin: Source) -> tuple[Catalog, list[FoundCheckpoint]]:
        return origin.plain(checkpoint := origin.find()), [checkpoint]

    return plan_output(Source.of(source, options), dest, read)


@collector_paused()
def plan_output(
    origin: Source,
    dest: PathLike,
    read: Callable[[Source], tuple[Catalog, list[FoundCheckpoint]]],
    settings: object = None,
) -> ConversionPlan:
    """Checks the destination, and plans the files for the catalog that `read` returns.

    `read` also returns the checkpoints that it read, the first of which has the tokenizer. `settings` are any further
    choices that its result depends on, such as the weights of a mean.
    """
    options, location = origin.edits.options, origin.storage.locate(dest)
    destination = Destination.of(location, options, "hf")
    _protect(origin.locations, [location])
    destination.require_free()
    destination.mention_surprises()
    reader = Reader(Budget.of(options.memory, remote=origin.is_remote or location.is_remote))

    origin = replace(origin, edits=destination.needs_of(origin.edits))
    everything, checkpoints = read(origin)
    if options.part != "all":
        require_one_model(everything, options.key)
    catalog = take_part(everything, options.part)
    mention_left_out(everything, options.part)
    reader.prove(catalog.tensors())
    beside = origin.beside(checkpoints[0]) if destination.format.takes_config else []
    output = destination.plan_files(catalog, options.part, beside)
    destination.require_no_config_lost(output)
    given_folder = any(map(Location.is_folder, origin.locations))
    holders = _holders(catalog, checkpoints, given_folder)
    destination = destination.no_more_readable_than(holders).as_private_as_before()
    choices = (destination.format.name, options.part, _reading_choices(origin), settings)
    count = len(dict(catalog.tensors()))
    plan = ConversionPlan(destination, output, reader, count, origin.storage.files(), choices, options.dry_run)
    if location.stat():
        sources = [file.location for file in plan.provenance.files]
        if any(folder.identity() == location.identity() for folder in origin.given.folders):  # its files are rewritten
            sources = list(_holders(catalog, [], given_folder=False))
        for folder in (checkpoint.folder for checkpoint in checkpoints) if given_folder else ():
            sources += folder.folders if isinstance(folder, Union) else [folder]
        _protect(sources, destination.replaced(output))
    return plan


def _holders(catalog: Catalog, checkpoints: list[FoundCheckpoint], given_folder: bool) -> Iterator[Location]:
    """Gives the files that the tensors are read from, and the checkpoints' folders if the user named folders."""
    files = {file for _, tensor in catalog.tensors() for file in tensor.files()}
    yield from (file.location for file in files if isinstance(file, File))
    yield from (checkpoint.folder for checkpoint in checkpoints if given_folder)


def _reading_choices(origin: Source) -> object:
    """Returns all that the user said about what to read. The order of the sources matters too."""
    reading = declared(ReadOptions).keys() - {"storage_options"} | {"quantize"}
    given = {name: value for name, value in origin.edits.options.given.items() if value and name in reading}
    for name, value in given.items():
        if isinstance(value, os.PathLike) or (isinstance(value, str) and "://" in value):
            given[name] = str(origin.storage.locate(value))  # without credentials
    if "recipe" in given and is_custom(origin.edits):  # it may have been edited, so no earlier attempt is picked up
        given["recipe"] = uuid4().hex
    return [*map(str, origin.locations)], sorted(given.items())


def _protect(sources: list[Location], replaced: list[Location]) -> None:
    """Raises `UsageError` if a file or folder that would be replaced is one of the sources."""
    identities = {source.identity() for source in sources}
    for location in replaced:
        if location.identity() in identities:
            raise UsageError(
                f"{location} is a source, and is never replaced. Choose another destination.", path=location
            )
