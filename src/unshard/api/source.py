"""From the user's sources and options to a catalog of the plain model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from unshard.api.references import (
    Reference,
    documents_of,
    is_pretrained,
    is_with_config,
    models_beside,
    own_folders,
    places_beside,
    read_config,
    read_model,
    read_reference,
    with_true_comparisons,
)
from unshard.catalog import Catalog
from unshard.catalog.collector import collector_paused
from unshard.discovery.discover import discover
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.apply import apply_edits
from unshard.edits.comparisons import Comparisons
from unshard.edits.configs import Configs, Evidence
from unshard.edits.settings import Edits, Purpose
from unshard.errors import UsageError
from unshard.formats.base import Beside, Request
from unshard.formats.hf.tokenizer import changed_token_ids, count_tokens
from unshard.messages import emit_notices, held_notices, notice
from unshard.options import Options, Sources
from unshard.runs.entries import Entry
from unshard.storage import Location, Storage

_TRAINED_WEIGHTS = "current_model_state"  # where Lightning has put their average in `state_dict`


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A checkpoint's locations, with the options and the references to read it by.

    Making one reads the metadata of `like` and `fill_from`. The checkpoint itself is not read before `find`.
    """

    storage: Storage
    locations: list[Location]
    edits: Edits
    given: Reference = field(default_factory=Reference)  # by `config`
    reference: Reference = field(default_factory=Reference)
    base: Reference = field(default_factory=Reference)  # by `fill_from`
    wants_step: bool = False  # as in `Request`
    files: tuple[str, ...] = ()  # likewise

    @staticmethod
    def of(
        sources: Sources, options: Options, read_like: Callable[[Any, Storage], Reference] | None = None
    ) -> "Source":
        """Checks the options, locates the sources, and reads what `config`, `like` and `fill_from` point to.

        `read_like` reads `like` for a caller that also takes something other than a checkpoint, such as a module.
        """
        storage = Storage(options.check().storage_options)
        paths: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
        if not paths:
            raise UsageError("No source is given.")
        locations, given = [storage.locate(path) for path in paths], read_config(options.config, storage)
        reference = Reference() if options.like is None else (read_like or read_reference)(options.like, storage)
        base, about_base = None, Reference()
        if options.fill_from is not None:
            base, about_base = read_model(storage.locate(options.fill_from), "fill_from", Request(wants_base=True))
        given_wins = not options.same_config
        configs = Configs(given.documents, {}, reference.documents, about_base.documents, reference.running, given_wins)
        return Source(
            storage, locations, Edits(options, reference.skeleton, base, configs), given, reference, about_base
        )

    def at(self, run: Location, entry: Entry) -> "Source":
        """Returns the source for one entry of a run, with the same options."""
        return replace(self, locations=[run / entry.name if entry.name and not entry.files else run], files=entry.files)

    def with_edits(self, **changes: Any) -> "Source":
        return replace(self, edits=replace(self.edits, **changes))

    def with_configs(self, **changes: Any) -> "Source":
        return self.with_edits(configs=replace(self.edits.configs, **changes))

    @collector_paused()
    def find(self, problems: list[str] | None = None) -> FoundCheckpoint:
        """Discovers the checkpoint and reads its parts' metadata.

        Given `problems`, it lists there the defects that still allow a description, instead of raising them.
        """
        # A reference proves that no part is missing, unless a base would fill the gap.
        has_proof = self.edits.reference is not None and self.edits.base is None
        options = self.edits.options
        passed = frozenset(name for name, value in options.given.items() if value)
        wants_model, wants_step = options.part != "optimizer", self.wants_step or options.part != "model"
        request = Request(options.key, has_proof, problems, passed, wants_model, wants_step, self.files)
        with held_notices() as notices:
            checkpoint = discover(self.locations, request)
        if wants_step and options.key is None and _TRAINED_WEIGHTS in checkpoint.parts[0].extra:
            notice(
                f"The weights are those in {_TRAINED_WEIGHTS!r}, which the optimizer trained, and not their average."
            )
            return discover(self.locations, replace(request, key=_TRAINED_WEIGHTS))
        emit_notices(notices)
        return checkpoint

    @collector_paused()
    def plain(self, checkpoint: FoundCheckpoint) -> Catalog:
        """Applies the edits to a checkpoint's parts, and returns the catalog of the plain model."""
        edits = self.edits_for(checkpoint)
        unchecked = [] if edits.options.dry_run else [edits.comparisons]
        return with_true_comparisons(unchecked, lambda: apply_edits(checkpoint.parts, edits))

    def edits_for(self, checkpoint: FoundCheckpoint) -> Edits:
        """Returns the edits, completed with what the checkpoint's own documents and its folder say."""
        edits = self.with_configs(source=documents_of(checkpoint)).edits
        return replace(edits, evidence=self._evidence(checkpoint), comparisons=Comparisons())

    def _evidence(self, checkpoint: FoundCheckpoint) -> Evidence:
        references, pretrained = [self.given, self.reference, self.base], is_pretrained(checkpoint)
        if not pretrained:
            references.append(Reference(None, documents_of(checkpoint), [checkpoint.folder]))
        return Evidence(
            is_pretrained=pretrained and not self.edits.options.merge_lora,
            is_reference_a_checkpoint=self.reference.is_a_checkpoint,
            is_with_config=self.edits.purpose is Purpose.HF and is_with_config(checkpoint),
            models_beside=cache(partial(models_beside, references)),
            added_tokens=self._count_added_tokens(checkpoint),
            trained_token_ids=cache(partial(self._trained_token_ids, checkpoint)),
            base_name=self.base.folders[0].name if self.base.folders else "",
        )

    def _count_added_tokens(self, checkpoint: FoundCheckpoint) -> int:
        """Returns the size of the source's tokenizer if `trim_padding` could cut off its added tokens, or else 0."""
        if not (
            self.edits.options.trim_padding and self.reference.folders and (tokens := count_tokens(checkpoint.folder))
        ):
            return 0
        folder = self.reference.folders[0]
        return 0 if str(folder) != str(checkpoint.folder) and tokens <= count_tokens(folder) else tokens

    def _trained_token_ids(self, checkpoint: FoundCheckpoint) -> dict[str, int]:
        """Returns the ids of the special tokens in which the trained tokenizer differs from the base's."""
        places = self.beside(checkpoint)
        trained, bases = ([place.folder for place in places if place.is_trained is kind] for kind in (True, False))
        return changed_token_ids(trained, bases)

    def beside(self, checkpoint: FoundCheckpoint) -> list[Beside]:
        """Returns the folders whose files may go into a Hugging Face folder. The first that has a file wins."""
        checkpoint_folders = [Beside(folder, is_trained=True) for folder in own_folders(checkpoint)]
        if checkpoint.folder.name == "lora_adapter":  # verl keeps the tokenizer in a folder beside that
            checkpoint_folders.append(Beside(checkpoint.folder.parent / "huggingface", is_trained=True))
        checkpoint_folders += [Beside(checkpoint.run, is_trained=True, is_run=True)] if checkpoint.run else []
        return places_beside(self.given, checkpoint_folders, [self.reference, self.base])

    @property
    def label(self) -> str:
        return str(self.locations[0] / self.files[0] if self.files else self.locations[0])

    @property
    def is_remote(self) -> bool:
        return any(location.is_remote for location in self.locations)
