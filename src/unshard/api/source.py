"""From the user's sources and options to a catalog of the plain model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from unshard.catalog import Catalog, Reference
from unshard.catalog.collector import collector_paused
from unshard.discovery.discover import discover
from unshard.discovery.steps import Found
from unshard.edits import peft
from unshard.edits.options import EditOptions, Edits, refuse_unknown
from unshard.edits.steps import plain_model
from unshard.errors import UnshardError
from unshard.formats.base import Request
from unshard.formats.files import read_json
from unshard.formats.hf.reader import with_omitted_head
from unshard.notices import held_notices
from unshard.storage import Location, Storage

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]


class ReadOptions(EditOptions, total=False):
    """How to read a source. Each is the command's option of the same name; docs/commands.md describes them."""

    key: str | None
    like: Any  # a checkpoint; for the live verbs also a module, or a function that builds one
    fill_from: PathLike | None
    storage_options: Mapping[str, Any] | None


@dataclass
class Source:
    """The source is not read before `find`, which also completes `edits` from the files beside it."""

    storage: Storage
    locations: list[Location]
    edits: Edits
    key: str | None = None
    reference: Reference | None = None
    reference_folder: Location | None = None
    base_folder: Location | None = None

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
        if options.get("fill_from") is not None:
            base, source.base_folder = _read_model(storage.locate(options["fill_from"]), "--fill-from", Request())
            source.edits = replace(source.edits, base=base)
        return source

    @collector_paused()
    def find(self, problems: list[str] | None = None) -> Found:
        # A reference proves that no part is missing, unless a base would fill the gap.
        has_proof = self.reference is not None and self.edits.base is None
        found = discover(self.locations, Request(self.key, has_proof, problems))
        if self.edits.merge_lora and (config := found.folder / peft.CONFIG).is_file():
            self.edits = replace(self.edits, lora=peft.LoraConfig.parse(read_json(config), config))
        return found

    def beside(self, found: Found) -> list[Location]:
        """Where a config and a tokenizer may be, the first that has one winning."""
        own = [found.folder, found.folder / "model", found.folder / "modeling"]  # ColossalAI has a subfolder
        with suppress(UnshardError):  # credentials may cover only the checkpoint
            if (found.folder.parent / "latest").is_file():  # a DeepSpeed tag, inside a Trainer's checkpoint
                own.append(found.folder.parent)
        return [folder for folder in (self.reference_folder, *own, self.base_folder) if folder]

    @collector_paused()
    def plain(self, found: Found) -> Catalog:
        return plain_model(found.parts, self.edits, self.reference)

    @property
    def is_remote(self) -> bool:
        return any(location.is_remote for location in self.locations)


def read_reference(location: Location) -> tuple[Reference, Location]:
    """The names, shapes and ties of a checkpoint, and its folder."""
    return _read_model(location, "--like", Request(has_reference=True))


def _read_model(location: Location, option: str, request: Request) -> tuple[Reference, Location]:
    with held_notices():
        try:
            found = discover([location], request)
            model = with_omitted_head(plain_model(found.parts, Edits()).model, found.folder)
        except UnshardError as error:
            raise UnshardError(f"The checkpoint in {option} cannot be read. {error.args[0]}") from error
    if not model:
        raise UnshardError(f"{location} holds no model. Give {option} a checkpoint of the plain model.")
    return model, found.folder
