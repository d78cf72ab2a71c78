"""`convert`"""

from dataclasses import dataclass
from typing import Unpack

from unshard.api.source import PathLike, ReadOptions, Source, Sources
from unshard.edits.options import parse_size
from unshard.edits.parts import Part, checked_part, mention_left_out, only
from unshard.engine import Budget, Progress, Reader
from unshard.errors import UnshardError
from unshard.formats.output import Destination, Format, format_for
from unshard.notices import reported
from unshard.storage import Location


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
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Conversion:
    """Writes the plain model in `source` to `dest`: all of it or nothing, in memory that does not grow with it.

    The options are those of `unshard convert`. `progress(done, total)` is called with counts of bytes.
    """
    checked_part(part)
    with reported() as notices:
        origin = Source.of(source, options)
        location = origin.storage.locate(dest)
        shard_size = None if max_shard_size is None else parse_size("--max-shard-size", max_shard_size)
        destination = Destination(location, format_for(location, to, "hf"), overwrite, sync, shard_size)
        _protect(origin.locations, [location])
        destination.require_free()
        budget = None if memory is None else parse_size("--memory", memory)
        reader = Reader(Budget.of(budget, remote=origin.is_remote))

        found = origin.find()
        everything = origin.plain(found)
        catalog = only(everything, part)
        mention_left_out(everything, part)
        tensors = dict(catalog.tensors())
        reader.prove(catalog.tensors())
        beside = [folder for folder in (origin.reference_folder, found.folder) if folder]
        layout = destination.layout(catalog, part, beside)
        if location.stat():
            _protect(
                [found.folder] * origin.locations[0].is_folder() + origin.storage.opened(), destination.replaced(layout)
            )
        if not dry_run:
            destination.write(layout, reader, progress)
    nbytes = sum(file.size for file in layout.files)
    return Conversion(str(location), destination.format, len(tensors), nbytes, layout.names, notices)


def _protect(sources: list[Location], replaced: list[Location]) -> None:
    identities = {source.identity() for source in sources}
    for location in replaced:
        if location.identity() in identities:
            raise UnshardError(f"{location} is a source, and is never replaced. Choose another destination.")
