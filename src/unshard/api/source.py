"""From the user's sources and options to a catalog of the plain model."""

import json
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from unshard.catalog import Catalog, Skeleton, Tensor
from unshard.catalog.collector import collector_paused
from unshard.discovery.discover import discover
from unshard.discovery.found import Found
from unshard.edits.configs import ADAPTER, CONFIG, Configs, Documents, Running, model_config
from unshard.edits.hf.tied_head import PRETRAINED_FORMATS, with_omitted_head
from unshard.edits.settings import Edits
from unshard.edits.steps import apply_edits
from unshard.errors import UnshardError, UsageError, reworded, tolerating_errors
from unshard.formats.base import Request
from unshard.formats.files import read_json
from unshard.formats.hf.documents import FolderDocuments
from unshard.formats.hf.tokenizer import count_tokens
from unshard.messages import emit_notices, held_notices, notice
from unshard.options import Options, Sources, flag
from unshard.runs.entries import Entry
from unshard.storage import Location, Storage
from unshard.storage.base import absent

_TRAINED_WEIGHTS = "current_model_state"  # where Lightning has put their average in `state_dict`


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """What an option such as `like` says about a model, apart from its weights."""

    skeleton: Skeleton | None = None
    documents: Documents = field(default_factory=dict)
    folders: Sequence[Location] = ()  # where its tokenizer may be
    running: Running | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Making one reads the metadata of `like` and `fill_from`. The source itself is not read before `find`."""

    storage: Storage
    locations: list[Location]
    edits: Edits
    given: Reference = field(default_factory=Reference)  # by `config`
    reference: Reference = field(default_factory=Reference)
    base_folders: Sequence[Location] = ()
    wants_step: bool = False  # as in `Request`
    files: tuple[str, ...] = ()  # likewise

    @staticmethod
    def of(
        sources: Sources, options: Options, read_like: Callable[[Any, Storage], Reference] | None = None
    ) -> "Source":
        """`read_like` is for a caller whose `like` need not be a checkpoint."""
        storage = Storage(options.check().storage_options)
        paths: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
        if not paths:
            raise UsageError("No source is given.")
        locations, given = [storage.locate(path) for path in paths], read_config(options.config, storage)
        reference = Reference() if options.like is None else (read_like or read_reference)(options.like, storage)
        base, about_base = None, Reference()
        if options.fill_from is not None:
            base, about_base = _read_model(storage.locate(options.fill_from), "fill_from", Request(wants_base=True))
        configs = Configs(given.documents, {}, reference.documents, about_base.documents, reference.running)
        edits = Edits(options, reference.skeleton, base, configs, cache(_are_equal))  # several edits ask about one pair
        return Source(storage, locations, edits, given, reference, about_base.folders)

    def at(self, run: Location, entry: Entry) -> "Source":
        """Returns the source that one entry of a run is, with the same options."""
        return replace(self, locations=[run / entry.name if entry.name and not entry.files else run], files=entry.files)

    def with_edits(self, **changes: Any) -> "Source":
        return replace(self, edits=replace(self.edits, **changes))

    def with_configs(self, **changes: Any) -> "Source":
        return self.with_edits(configs=replace(self.edits.configs, **changes))

    @collector_paused()
    def find(self, problems: list[str] | None = None) -> Found:
        # A reference proves that no part is missing, unless a base would fill the gap.
        has_proof = self.edits.reference is not None and self.edits.base is None
        options = self.edits.options
        passed = frozenset(name for name, value in options.given.items() if value)
        wants_model, wants_step = options.part != "optimizer", self.wants_step or options.part != "model"
        request = Request(options.key, has_proof, problems, passed, wants_model, wants_step, self.files)
        with held_notices() as notices:
            found = discover(self.locations, request)
        if wants_step and options.key is None and _TRAINED_WEIGHTS in found.parts[0].extra:
            notice(
                f"The weights are those in {_TRAINED_WEIGHTS!r}, which the optimizer trained, and not their average."
            )
            return discover(self.locations, replace(request, key=_TRAINED_WEIGHTS))
        emit_notices(notices)
        return found

    @collector_paused()
    def plain(self, found: Found) -> Catalog:
        return apply_edits(found.parts, self.edits_for(found))

    def edits_for(self, found: Found) -> Edits:
        """Adds what the checkpoint's own documents say."""
        edits = self.with_configs(own=documents_of(found)).edits
        if edits.for_hf and is_saved_pretrained(found):
            edits = replace(edits, is_saved_pretrained=True)
        if edits.options.trim_padding and self.reference.folders and (tokens := count_tokens(found.folder)):
            folder = self.reference.folders[0]
            is_known = str(folder) != str(found.folder) and tokens <= count_tokens(folder)
            edits = edits if is_known else replace(edits, added_tokens=tokens)
        return edits

    def beside(self, found: Found) -> list[Location]:
        """Returns the folders where a tokenizer may be. The first that has one wins."""
        return [*self.given.folders, *_own_folders(found), *self.reference.folders, *self.base_folders]

    @property
    def label(self) -> str:
        return str(self.locations[0] / self.files[0] if self.files else self.locations[0])

    @property
    def is_remote(self) -> bool:
        return any(location.is_remote for location in self.locations)


def _are_equal(name: str, first: Tensor, second: Tensor) -> bool:
    from unshard.engine.compare import are_equal  # `inspect` otherwise needs nothing of the engine

    return are_equal(name, first, second)


def _own_folders(found: Found) -> Iterator[Location]:
    yield from (found.folder, found.folder / "model", found.folder / "modeling")  # ColossalAI has a subfolder
    with tolerating_errors():  # credentials may cover only the checkpoint
        above = found.folder.parent
        if (above / "latest").is_file() or (above / "trainer_state.json").is_file():  # inside a Trainer's checkpoint
            yield above


def documents_of(found: Found) -> Documents:
    """What a checkpoint has recorded counts for more than the files that lie beside it."""
    beside: Any = FolderDocuments(_own_folders(found))
    return ChainMap(dict(found.parts[0].configs), beside)


def is_saved_pretrained(found: Found) -> bool:
    """Says whether it is a folder that transformers wrote. An `hf` folder of unshard's may be in another layout."""
    first = found.parts[0]
    return first.info.format in PRETRAINED_FORMATS and not first.plain and bool(model_config(documents_of(found)))


def read_config(config: Any, storage: Storage) -> Reference:
    """`config` is the folder of a model, an adapter or a tokenizer, the config in it, a config object or a dict."""
    if config is None:
        return Reference()
    if hasattr(config, "to_json_string"):
        return Reference(documents={CONFIG: json.loads(config.to_json_string())})
    if isinstance(config, Mapping):
        return Reference(documents={CONFIG: dict(config)})
    if not isinstance(config, str | os.PathLike):
        raise UsageError(f"{flag('config')} takes a folder, a {CONFIG} or a config object, and got {config!r:.60}.")
    location = storage.locate(config)
    if location.stat() is None:
        raise absent(location, flag("config"))
    if location.is_file() and location.name not in (CONFIG, ADAPTER):
        return Reference(documents={CONFIG: read_json(location, {"model_type": str})})
    folder = location.parent if location.is_file() else location
    documents = FolderDocuments([folder])
    if {CONFIG, ADAPTER}.isdisjoint(documents) and not (folder / "tokenizer_config.json").is_file():
        raise UsageError(f"{folder} has no {CONFIG}. Give {flag('config')} a Hugging Face model's folder.", path=folder)
    return Reference(None, documents, [folder])


def read_reference(like: Any, storage: Storage) -> Reference:
    return _read_model(storage.locate(like), "like", Request(has_reference=True, wants_base=True))[1]


def _read_model(location: Location, option: str, request: Request) -> tuple[Mapping[str, Tensor], Reference]:
    with held_notices():
        try:
            found = discover([location], request)
            documents = documents_of(found)
            model = with_omitted_head(apply_edits(found.parts, Edits()).model, documents.get(CONFIG))
        except UnshardError as error:
            raise reworded(error, f"The checkpoint in {flag(option)} cannot be read. {error.message}") from error
    if not model:
        raise UsageError(
            f"{location} holds no model. Give {flag(option)} a checkpoint of the plain model.", path=location
        )
    # Only one torch file keeps a module's order, and not if it was made from a format that sorts its names.
    ordered = [part.info.format for part in found.parts] == ["torch.save"] and list(model) != sorted(model)
    return model, Reference(Skeleton.of(model, ordered=ordered), documents, [found.folder])
