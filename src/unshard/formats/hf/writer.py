"""A Hugging Face folder: safetensors shards with their index, the catalog's configs, and any tokenizer."""

import codecs
import json
import re
from collections.abc import Sequence

from unshard.catalog import Catalog
from unshard.catalog.output import OutputFile
from unshard.containers.safetensors import checked_file
from unshard.edits.adapters.peft import has_adapters, is_adapter_folder
from unshard.edits.configs import ADAPTER, CONFIG, is_diffusers, vocabulary_size
from unshard.errors import UnsupportedError, tolerating_errors
from unshard.formats.base import Layout, Target
from unshard.formats.hf.documents import FolderDocuments, with_subfolders
from unshard.formats.hf.tokenizer import count_tokens
from unshard.formats.layout import in_shards
from unshard.formats.safetensors import mention_values_left_out, own_metadata
from unshard.messages import listed, notice
from unshard.options import flag
from unshard.patterns import regex
from unshard.storage import Location

INDEX = "model.safetensors.index.json"
_DIFFUSERS, _ADAPTER = "diffusion_pytorch_", "adapter_"  # in front of the names that transformers gives its files
OWN_FILES = regex(
    rf"({_DIFFUSERS}|{_ADAPTER})?model((-[0-9]+-of-[0-9]+)?\.safetensors|\.safetensors\.index\.json)|{re.escape(ADAPTER)}"
)
_TOKENIZER = regex(r".*(token|vocab|merges|template).*|.*\.(model|spm)")
_COMPANIONS = regex(
    r"(tokenizer|preprocessor|processor|video_preprocessor)_config\.json|tokenizer\.(json|model)"
    r"|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
    r"|.*\.(tiktoken|spm)|(spiece|spm|sentencepiece\.bpe)\.model|(modeling|configuration|tokenization)_\w+\.py"
)
_COMPARED = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def lay_out(catalog: Catalog, target: Target) -> Layout:
    if catalog.optimizers or not catalog.model:
        raise UnsupportedError(
            "A Hugging Face folder holds only a model. For optimizer state, write a torch file or DCP."
        )
    mention_values_left_out(catalog)
    companions = _companion_files(target.config_folders)
    _mention_absent(catalog, companions)
    _mention_other_tokenizers(companions, target.config_folders)
    _mention_smaller_tokenizer(catalog, companions)
    files = [OutputFile(name, [_contents(location)]) for name, location in sorted(companions.items())]
    files += [OutputFile(name, [_as_json(document)]) for name, document in catalog.configs.items()]
    model = {name: tensor for name, tensor in catalog.model.items() if name not in catalog.omitted}
    if has_adapters(model) and is_adapter_folder(model):  # PEFT reads no shards
        prefix, shards = _ADAPTER, [model]
    else:
        prefix = _DIFFUSERS if is_diffusers(catalog.configs.get(CONFIG, {})) else ""
        shards = in_shards(model, target.max_shard_size)
    metadata = own_metadata(catalog, omitted=catalog.omitted)
    if len(shards) == 1:
        return Layout([*files, checked_file(f"{prefix}model.safetensors", shards[0], metadata)])
    names = [f"{prefix}model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files += [checked_file(name, shard, metadata) for name, shard in zip(names, shards, strict=True)]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in model.values())},
        "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
    }
    return Layout(files, (prefix + INDEX, lambda _: _as_json(index)))


def _as_json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _contents(companion: Location) -> bytes:
    """transformers cannot read JSON behind the byte order mark that Windows' editors put in front."""
    data = bytes(companion.open().read_all())
    return data.removeprefix(codecs.BOM_UTF8) if companion.name.endswith((".json", ".jinja")) else data


def _mention_absent(catalog: Catalog, companions: dict[str, Location]) -> None:
    config = catalog.configs.get(CONFIG)
    if has_adapters(catalog.model):
        if is_adapter_folder(catalog.model) and ADAPTER not in catalog.configs:
            notice(f"There is no {ADAPTER} to carry over, and PEFT needs one. Copy the adapter's into the folder.")
    elif config is None:
        notice(f"There is no {CONFIG} to carry over, and from_pretrained needs one. {flag('config')} supplies it.")
    elif config.get("eos_token_id", 0) is None and "tokenizer_config.json" not in companions:
        notice("The checkpoint has no tokenizer for transformers, and no token ids. Copy the model's into the folder.")


def _mention_smaller_tokenizer(catalog: Catalog, companions: dict[str, Location]) -> None:
    """`save` records no tokenizer, so that of a fine-tune with added tokens is easily the base's."""
    rows, taken = vocabulary_size(catalog.configs.get(CONFIG, {})), companions.get("tokenizer_config.json")
    if not rows or not taken:
        return
    with tolerating_errors():
        before = vocabulary_size(FolderDocuments([taken.parent]).get(CONFIG, {}))
        if before and before < rows and count_tokens(taken.parent) <= before:
            notice(
                f"The tokenizer is that of {taken.parent}, whose model has {before:,} tokens, and this one has "
                f"{rows:,}. If training added tokens, copy its tokenizer into the folder."
            )


def _mention_other_tokenizers(found: dict[str, Location], folders: Sequence[Location]) -> None:
    """Tokens that training added may have taken spare rows, so that no shape gives them away."""
    if not (taken := found.get("tokenizer_config.json")):
        return
    for folder, names in with_subfolders(folders):
        if str(folder) == str(taken.parent) or "tokenizer_config.json" not in names:
            continue
        own = {name: found[name].open().read_all() for name in _COMPARED if name in found}
        if count_tokens(folder) > count_tokens(taken.parent):
            notice(
                f"The tokenizer is that of {taken.parent}, and the one in {folder} has more tokens. If the model was "
                "trained with those, copy that one over."
            )
        elif changed := [n for n in _COMPARED if n in names and (folder / n).open().read_all() != own.get(n)]:
            notice(f"The tokenizer is that of {taken.parent}. The one in {folder} has another {listed(changed)}.")


def _companion_files(folders: Sequence[Location]) -> dict[str, Location]:
    found: dict[str, Location] = {}
    for folder, children in with_subfolders(folders):
        names = list(filter(_COMPANIONS.fullmatch, children))
        if "tokenizer_config.json" in found:  # the files of two tokenizers must not be mixed
            names = [name for name in names if not _TOKENIZER.fullmatch(name)]
        found = {name: folder / name for name in names} | found
    return found
