"""The files that go into a Hugging Face folder with its weights: whose they are, and that none holds a credential."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unshard.catalog import Catalog, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import Segment
from unshard.catalog.tensor import Span, Stored
from unshard.edits.configs import ADAPTER, CODE, CONFIG, HEADER, Config, model_config, vocabulary_size
from unshard.edits.secrets import holds_secret, without_secrets
from unshard.errors import MismatchError, UnsupportedError, parsing, tolerating_errors
from unshard.formats.base import Beside
from unshard.formats.hf.documents import PRETRAINED, FolderDocuments, with_subfolders
from unshard.formats.hf.side_files import (
    PROCESSOR,
    PROCESSOR_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    code_for,
    led_to,
    named_code,
    whole_folder,
)
from unshard.formats.hf.tokenizer import count_tokens
from unshard.messages import listed, notice
from unshard.options import flag
from unshard.schema import decode_json
from unshard.storage import Location

_MODULE = re.compile(r"\w+\.py")
_MOST_READ = 4 << 20  # a larger file is streamed, and is no list of settings
_COMPARED = (TOKENIZER_CONFIG, "chat_template.jinja")


class _Place(NamedTuple):
    """A folder that supplies files, with their names."""

    folder: Location
    is_trained: bool
    needed: list[str]  # a config leads to these
    others: list[str]

    @property
    def has_tokenizer(self) -> bool:
        return TOKENIZER_CONFIG in self.needed


def companions_of(catalog: Catalog, beside: Sequence[Beside]) -> dict[str, Segment]:
    """Returns the contents of each file of the folder that is not the weights."""
    places = list(_places(catalog, beside))
    _require_trained_tokenizer(catalog, places)
    documents = {name: config for name, config in catalog.configs.items() if name not in (HEADER, CODE)}
    files: dict[str, Segment] = {name: as_json(without_secrets(config, name)) for name, config in documents.items()}
    for name, text in catalog.configs.get(CODE, {}).items():
        if _MODULE.fullmatch(name):
            files[name] = _without_secret(name, str(text).encode(), is_needed=True) or b""
    for place in places:
        has_tokenizer = TOKENIZER_CONFIG in files  # the files of two tokenizers must not be mixed
        has_processor = any(map(PROCESSOR.fullmatch, files))
        for name in dict.fromkeys(place.needed + place.others):
            is_settled = has_processor if name == PROCESSOR_TEMPLATE else has_tokenizer and TOKENIZER.fullmatch(name)
            if name not in files and not is_settled:
                contents = _contents(place.folder / name, is_needed=name in place.needed)
                files |= {} if contents is None else {name: contents}
    if absent := [name for name in named_code(documents.get(CONFIG, {})) if name not in files]:
        raise UnsupportedError(
            f"{CONFIG} names the code in {listed(absent)}, which is not beside the checkpoint. Give {flag('config')} "
            "the model's folder, with that code."
        )
    return dict(sorted(files.items()))


def as_json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _places(catalog: Catalog, beside: Sequence[Beside]) -> Iterator[_Place]:
    """Yields each folder that may supply files, in the order in which they count."""
    seen = set()
    for source in beside:
        for folder, names in with_subfolders([source.folder]):
            if not names or str(folder) in seen:
                continue
            seen.add(str(folder))
            needed = led_to(folder, names) + code_for(catalog.configs.get(CONFIG, {}), folder, names)
            is_whole = (
                not source.is_run and any(map(PRETRAINED.fullmatch, names)) and _is_of_model(folder, names, catalog)
            )
            others = whole_folder(folder, catalog.model) if is_whole else []
            yield _Place(folder, source.is_trained, needed, others + [CONFIG] * (is_whole and CONFIG in names))


def _is_of_model(folder: Location, names: list[str], catalog: Catalog) -> bool:
    """Says whether a folder with weights is that of a model of the result's kind."""
    if ADAPTER in catalog.configs or CONFIG not in names:
        return ADAPTER in catalog.configs and ADAPTER in names and CONFIG not in names
    folder_config = FolderDocuments([folder])[CONFIG]
    if result_config := model_config(catalog.configs):
        return _kind(folder_config) == _kind(result_config)
    # timm and huggingface_hub's mixin have configs of their own form, which a training script's must not pass for.
    has_card = "README.md" in names and b"model_hub_mixin" in (folder / "README.md").open().read_all()
    return has_card or "pretrained_cfg" in folder_config


def _kind(config: Config) -> object:
    return config.get("model_type"), config.get("_class_name")


def _contents(location: Location, *, is_needed: bool) -> Segment | None:
    """Returns a file's contents for the output, without credentials or a byte order mark. None leaves it out."""
    file, name = location.open(), location.name
    if file.size > _MOST_READ and name != TOKENIZER_CONFIG:
        has_mark = name.endswith(".json") and file.read(0, 3) == codecs.BOM_UTF8
        span = Span(file, 3 * has_mark, file.size - 3 * has_mark)
        return Tensor.of((span.size,), DTYPES["uint8"], Stored(span, 0, (1,)))
    data = bytes(file.read_all())
    if name.endswith((".json", ".jinja")):  # transformers cannot read behind the mark that Windows' editors write
        data = data.removeprefix(codecs.BOM_UTF8)
    if name in (TOKENIZER_CONFIG, CONFIG) or PROCESSOR.fullmatch(name):
        with parsing(location):
            settings = decode_json(data, dict)
        return data if (kept := without_secrets(settings, name)) == settings else as_json(kept)
    return data if TOKENIZER.fullmatch(name) else _without_secret(location, data, is_needed=is_needed)


def _without_secret(where: object, data: bytes, *, is_needed: bool) -> bytes | None:
    """Returns the data if it holds no credential. Otherwise it refuses a needed file, and returns None for another."""
    if not holds_secret(data.decode(errors="replace")):
        return data
    if is_needed:
        raise UnsupportedError(f"{where} holds a credential, and the model needs that file. Take the credential out.")
    notice(f"{where} is not copied, since it holds a credential.")
    return None


def _require_trained_tokenizer(catalog: Catalog, places: list[_Place]) -> None:
    """Refuses a base's tokenizer for a model that has grown. Added tokens that took spare rows show in no shape."""
    if not (holders := [place for place in places if place.has_tokenizer]):
        return
    taken, *others = holders
    tokens, rows, before = count_tokens(taken.folder), vocabulary_size(catalog.configs.get(CONFIG, {})), None
    with tolerating_errors():
        before = vocabulary_size(FolderDocuments([taken.folder]).get(CONFIG, {}))
    if not taken.is_trained and rows and before and tokens <= before < rows:
        raise MismatchError(
            f"The only tokenizer is that of {taken.folder}, whose model has {before:,} tokens, and this one has "
            f"{rows:,}. Save the tokenizer that training used into the checkpoint's folder, or give {flag('config')} a "
            f"folder that has only that. If the rows are padding, pass {flag('trim_padding')} and "
            f"{flag('like', str(taken.folder))}."
        )
    taken_files = _compared(taken)
    for rival in others:
        if changed := [name for name, data in _compared(rival).items() if data != taken_files.get(name)]:
            notice(f"The tokenizer is that of {taken.folder}. The one in {rival.folder} has another {listed(changed)}.")


def _compared(place: _Place) -> dict[str, bytes]:
    """Returns the contents of the files by which two tokenizers are compared."""
    return {name: (place.folder / name).open().read_all() for name in _COMPARED if name in place.needed}
