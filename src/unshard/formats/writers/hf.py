"""A Hugging Face folder: safetensors shards with their index, and the config and tokenizer where there are any."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from unshard.catalog import Catalog
from unshard.catalog.output import OutputFile
from unshard.errors import UnshardError, parsing
from unshard.formats.writers.layout import Layout, in_shards
from unshard.formats.writers.safetensors_file import mention_values_left_out, safetensors_file
from unshard.notices import notice
from unshard.storage import Location

INDEX = "model.safetensors.index.json"
OWN_FILES = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors|model\.safetensors\.index\.json")
_CONFIG = "config.json"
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
    found: dict[str, Location] = {}
    for folder in folders:
        names = [name for name, stat in folder.children().items() if _COMPANIONS.fullmatch(name) and stat.size]
        found = {name: folder / name for name in names} | found
    companions = {name: location.open().read_all() for name, location in sorted(found.items())}
    if _CONFIG in companions:
        with parsing(found[_CONFIG]):
            companions[_CONFIG] = _matching_config(companions[_CONFIG], catalog)
    else:
        notice("There is no config.json to carry over, and from_pretrained needs one. --like takes it from a folder.")
    return companions


def _matching_config(text: bytes, catalog: Catalog) -> bytes:
    config = json.loads(text)
    sizes: Counter[str] = Counter()
    for tensor in catalog.model.values():
        if tensor.dtype.is_floating and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype.name] += tensor.box.size
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    changed = config | {key: name for key in keys for name, _ in sizes.most_common(1)}
    return _as_json(changed)
