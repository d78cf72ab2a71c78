"""From the user's sources and options to a catalog of the plain model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unshard.catalog import Catalog
from unshard.edits.options import EditOptions, Edits, refuse_unknown
from unshard.edits.pipeline import Reference, plain_model
from unshard.errors import UnshardError
from unshard.formats.discover import Found, discover
from unshard.formats.request import Request
from unshard.notices import held_notices
from unshard.storage import Location, Storage

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]


class ReadOptions(EditOptions, total=False):
    """How to read a source. Each is the command's option of the same name; docs/commands.md describes them."""

    key: str | None
    like: Any  # a checkpoint; for the live verbs also a module, or a function that builds one
    storage_options: Mapping[str, Any] | None


@dataclass
class Source:
    """Nothing is read before `find`."""

    storage: Storage
    locations: list[Location]
    edits: Edits
    key: str | None = None
    reference: Reference | None = None
    reference_folder: Location | None = None

    @staticmethod
    def of(sources: Sources, options: Mapping[str, Any]) -> "Source":
        refuse_unknown(options, ReadOptions.__annotations__)
        storage = Storage(options.get("storage_options"))
        paths: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
        if not paths:
            raise UnshardError("No source is given.")
        source = Source(storage, [storage.locate(path) for path in paths], Edits.parse(options), options.get("key"))
        if options.get("like") is not None:
            source.reference, source.reference_folder = read_reference(storage.locate(options["like"]))
        return source

    def find(self, problems: list[str] | None = None) -> Found:
        return discover(self.locations, Request(self.key, self.reference is not None, problems))

    def plain(self, found: Found) -> Catalog:
        return plain_model(found.parts, self.edits, self.reference)

    @property
    def is_remote(self) -> bool:
        return any(location.is_remote for location in self.locations)


def read_reference(location: Location) -> tuple[Reference, Location]:
    """The names, shapes and ties of a checkpoint, and its folder."""
    with held_notices():
        try:
            found = discover([location], Request(has_reference=True))
            reference = plain_model(found.parts, Edits()).model
        except UnshardError as error:
            raise UnshardError(f"The reference in --like cannot be read. {error.args[0]}") from error
    if not reference:
        raise UnshardError(f"The reference {location} holds no model. Give a checkpoint of the plain model.")
    return reference, found.folder
