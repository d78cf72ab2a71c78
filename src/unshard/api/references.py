"""The models that options point to, and what the folders around a checkpoint say about its own."""

import json
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unshard.catalog import Skeleton, Tensor, Trait
from unshard.discovery.discover import discover
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.apply import apply_edits
from unshard.edits.comparisons import Comparisons
from unshard.edits.configs import ADAPTER, CONFIG, Config, Configs, Documents, Running, model_config
from unshard.edits.settings import Edits, Purpose
from unshard.engine.compare import are_equal
from unshard.errors import UnshardError, UsageError, reworded, tolerating_errors
from unshard.formats.base import Beside, Request
from unshard.formats.files import read_json
from unshard.formats.hf.documents import PRETRAINED, FolderDocuments, pretrained_weights
from unshard.messages import emit_notices, held_notices
from unshard.options import flag
from unshard.storage import Location, Storage
from unshard.storage.base import absent

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """What an option such as `like` says about a model, apart from its weights."""

    skeleton: Skeleton | None = None
    documents: Documents = field(default_factory=dict)
    folders: Sequence[Location] = ()  # where its tokenizer may be
    running: Running | None = None
    is_a_checkpoint: bool = False  # it is in files that `from_pretrained` would not read


def read_config(config: Any, storage: Storage) -> Reference:
    """Reads `config`: the folder of a model, an adapter or a tokenizer, the config in it, a config object or a dict."""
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
        is_pipeline = (folder / "model_index.json").is_file()
        wanted = "the subfolder of the component that was trained" if is_pipeline else "a Hugging Face model's folder"
        raise UsageError(f"{folder} has no {CONFIG}. Give {flag('config')} {wanted}.", path=folder)
    return Reference(None, documents, [folder])


def read_reference(like: Any, storage: Storage) -> Reference:
    """Reads the names, shapes, ties and documents of the checkpoint in `like`."""
    return read_model(storage.locate(like), "like", Request(has_reference=True, wants_base=True))[1]


def read_model(location: Location, option: str, request: Request) -> tuple[Mapping[str, Tensor], Reference]:
    """Reads the checkpoint that `option` points to, and returns its plain tensors and its `Reference`."""
    with held_notices():
        try:
            checkpoint = discover([location], request)
            documents, comparisons = documents_of(checkpoint), Comparisons()
            edits = Edits(configs=Configs(source=documents), purpose=Purpose.REFERENCE, comparisons=comparisons)
            model = with_true_comparisons([comparisons], lambda: apply_edits(checkpoint.parts, edits)).model
        except UnshardError as error:
            raise reworded(error, f"The checkpoint in {flag(option)} cannot be read. {error.message}") from error
    if not model:
        raise UsageError(
            f"{location} holds no model. Give {flag(option)} a checkpoint of the plain model.", path=location
        )
    # Only one torch file keeps a module's order, and not if it was made from a format that sorts its names.
    is_ordered = len(checkpoint.parts) == 1 and Trait.IN_MODULE_ORDER in checkpoint.parts[0].traits
    skeleton = Skeleton.of(model, ordered=is_ordered and list(model) != sorted(model))
    return model, Reference(skeleton, documents, [checkpoint.folder], is_a_checkpoint=not is_pretrained(checkpoint))


def with_true_comparisons(comparisons: Sequence[Comparisons], run_edits: Callable[[], T]) -> T:
    """Runs edits until all that they have assumed about equal tensors is true."""

    def were_right() -> bool:
        return all([guesses.check(_are_equal) for guesses in comparisons])  # noqa: C419, each must be checked

    while True:
        try:
            with held_notices() as notices:
                result = run_edits()
        except UnshardError:
            if were_right():
                raise
            continue
        if were_right():
            emit_notices(notices)
            return result


def _are_equal(question: str, first: Tensor, second: Tensor) -> bool:
    return are_equal(question, first, second)


def models_beside(references: Iterable[Reference]) -> list[tuple[Config, Skeleton]]:
    """Returns each config that lies beside weights, with their names and shapes."""
    models = []
    for reference in references:
        with tolerating_errors():  # they are only evidence, and a clone may not have fetched them
            if (config := model_config(reference.documents)) is None:
                continue
            if reference.skeleton is not None:
                models.append((config, reference.skeleton))
            elif weights := next(filter(None, map(pretrained_weights, reference.folders)), None):
                model = read_model(weights.afresh(), "config", Request(has_reference=True))[0]
                models.append((config, Skeleton.of(model)))
    return models


def places_beside(given: Reference, beside_source: Sequence[Beside], others: Iterable[Reference]) -> list[Beside]:
    """Returns the folders that may have a tokenizer, the preferred first.

    A folder in `config` that has no model's config goes before the checkpoint's own, since it can have been given only
    for its tokenizer.
    """
    is_chosen = not model_config(given.documents)
    named = [Beside(folder, is_trained=is_chosen) for folder in given.folders]
    first = [*named, *beside_source] if is_chosen else [*beside_source, *named]
    return first + [Beside(folder) for reference in others for folder in reference.folders]


def own_folders(checkpoint: FoundCheckpoint) -> Iterator[Location]:
    """Yields the folders in which a checkpoint's own config and tokenizer may lie."""
    yield from (
        checkpoint.folder,
        checkpoint.folder / "model",
        checkpoint.folder / "modeling",
    )  # ColossalAI has a subfolder
    with tolerating_errors():  # credentials may cover only the checkpoint
        above = checkpoint.folder.parent
        # It may be inside a Trainer's checkpoint, or one of OLMo-core.
        if (
            checkpoint.folder.name == "model_and_optim"
            or (above / "latest").is_file()
            or (above / "trainer_state.json").is_file()
        ):
            yield above


def documents_of(checkpoint: FoundCheckpoint) -> Documents:
    """Returns what a checkpoint has recorded, and after that the files that lie beside it."""
    beside: Any = FolderDocuments(own_folders(checkpoint))
    return ChainMap(dict(checkpoint.parts[0].configs), beside)


def is_pretrained(checkpoint: FoundCheckpoint) -> bool:
    """Says whether a checkpoint is the weights that `from_pretrained` would read in its folder."""
    if len(checkpoint.parts) > 1 or not PRETRAINED.fullmatch(checkpoint.parts[0].origin.label):
        return False
    documents = documents_of(checkpoint)
    return ADAPTER in documents or model_config(documents) is not None


def is_with_config(checkpoint: FoundCheckpoint) -> bool:
    """Says whether one program wrote a checkpoint's weights and its config. Some trainers copy their base's config."""
    if CONFIG in checkpoint.parts[0].configs or is_pretrained(checkpoint):
        return True
    with tolerating_errors():
        return any(
            (folder / name).stat()
            for folder in own_folders(checkpoint)
            for name in ("trainer_state.json", "huggingface")
        )
    return False
