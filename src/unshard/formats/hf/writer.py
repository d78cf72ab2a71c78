"""A Hugging Face folder: safetensors shards with their index, and the config and tokenizer where there are any."""

import json
import re
from collections.abc import Sequence

from unshard.catalog import Catalog
from unshard.catalog.output import OutputFile
from unshard.edits.peft import has_adapters
from unshard.errors import UnshardError, parsing
from unshard.formats.files import read_json
from unshard.formats.hf.config import matching_config
from unshard.formats.hf.reader import CONFIG
from unshard.formats.layout import Layout, in_shards
from unshard.formats.safetensors import mention_values_left_out, safetensors_file
from unshard.notices import notice
from unshard.storage import Location

INDEX = "model.safetensors.index.json"
OWN_FILES = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors|model\.safetensors\.index\.json")
_TOKENIZER = re.compile(r".*(token|vocab|merges|template).*|.*\.(model|spm)")
_COMPANIONS = re.compile(
    r"(generation_|tokenizer_|preprocessor_|processor_|video_preprocessor_)?config\.json|tokenizer\.(json|model)"
    r"|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
    r"|.*\.(tiktoken|spm)|(spiece|spm|sentencepiece\.bpe)\.model|(modeling|configuration|tokenization)_\w+\.py"
)


def layout(catalog: Catalog, beside: Sequence[Location], max_shard_size: int | None) -> Layout:
    """`beside` are the folders to take companion files from, the first that has one winning."""
    if catalog.optimizers or not catalog.model:
        raise UnshardError("A Hugging Face folder holds only a model. For optimizer state, write a torch file or DCP.")
    mention_values_left_out(catalog)
    if has_adapters(catalog.model):
        notice("The names are those of a PEFT model, which from_pretrained does not know. --merge-lora restores them.")
    files = [OutputFile(name, [data]) for name, data in _companions(catalog, beside).items()]
    shards = in_shards(catalog.model, max_shard_size)
    if len(shards) == 1:
        return Layout([*files, safetensors_file("model.safetensors", shards[0], catalog)])
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files += [safetensors_file(name, shard, catalog) for name, shard in zip(names, shards, strict=True)]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in catalog.model.values())},
        "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
    }
    return Layout(files, (INDEX, lambda _: _as_json(index)))


def _as_json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _companions(catalog: Catalog, folders: Sequence[Location]) -> dict[str, bytes]:
    found = _companion_files(folders)
    companions = {name: location.open().read_all() for name, location in sorted(found.items())}
    if CONFIG in found:
        with parsing(found[CONFIG]):
            companions[CONFIG] = _as_json(matching_config(read_json(found[CONFIG]), catalog.model))
    else:
        notice("There is no config.json to carry over, and from_pretrained needs one. --like takes it from a folder.")
    return companions


def _companion_files(folders: Sequence[Location]) -> dict[str, Location]:
    found: dict[str, Location] = {}
    for folder in (place for top in folders for place in (top, top / "huggingface")):  # verl uses that subfolder
        names = [name for name, stat in folder.children().items() if _COMPANIONS.fullmatch(name) and stat.size]
        if "tokenizer_config.json" in found:  # the files of two tokenizers must not be mixed
            names = [name for name in names if not _TOKENIZER.fullmatch(name)]
        found = {name: folder / name for name in names} | found
    return found
