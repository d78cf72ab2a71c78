"""A Hugging Face folder: safetensors shards with their index, the catalog's configs, and the model's other files."""

import re
from collections.abc import Collection

from unshard.catalog import Catalog
from unshard.catalog.output import OutputFile
from unshard.containers.safetensors import checked_file, read_safetensors
from unshard.edits.adapters.peft import has_adapters
from unshard.edits.configs import ADAPTER, CONFIG, is_diffusers
from unshard.errors import UnsupportedError, parsing, tolerating_errors
from unshard.formats.base import OutputPlan, Target
from unshard.formats.hf.companions import as_json, companions_of
from unshard.formats.hf.documents import PRETRAINED
from unshard.formats.hf.side_files import DOCUMENTS, PROCESSOR, SENTENCE_SETTINGS, TOKENIZER, TOKENIZER_CONFIG, led_to
from unshard.formats.safetensors import OWN_METADATA, mention_values_left_out, own_metadata
from unshard.formats.writing import in_shards
from unshard.messages import notice
from unshard.options import flag
from unshard.schema import decode_json
from unshard.storage import Location
from unshard.storage.base import stays_inside

INDEX = "model.safetensors.index.json"
_DIFFUSERS, _ADAPTER = "diffusion_pytorch_", "adapter_"  # in front of the names that transformers gives its files
OWN_FILES = re.compile(
    rf"({_DIFFUSERS}|{_ADAPTER})?model((-[0-9]+-of-[0-9]+)?\.safetensors|\.safetensors\.index\.json)|{re.escape(ADAPTER)}"
)


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    if catalog.optimizers or not catalog.model:
        raise UnsupportedError(
            "A Hugging Face folder holds only a model. For optimizer state, write a torch file or DCP."
        )
    mention_values_left_out(catalog)
    companions = companions_of(catalog, target.config_folders)
    _mention_absent(catalog, companions)
    files = [OutputFile(name, [contents]) for name, contents in companions.items()]
    model = {name: tensor for name, tensor in catalog.model.items() if name not in catalog.omitted}
    if ADAPTER in catalog.configs or has_adapters(model):  # PEFT reads no shards
        prefix, shards = _ADAPTER, [model]
    else:
        prefix = _DIFFUSERS if is_diffusers(catalog.configs.get(CONFIG, {})) else ""
        shards = in_shards(model, target.max_shard_size)
    metadata = own_metadata(catalog, omitted=catalog.omitted, files=list(companions))
    if len(shards) == 1:
        return OutputPlan([*files, checked_file(f"{prefix}model.safetensors", shards[0], metadata)])
    names = [f"{prefix}model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files += [checked_file(name, shard, metadata) for name, shard in zip(names, shards, strict=True)]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in model.values())},
        "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
    }
    return OutputPlan(files, (prefix + INDEX, lambda _: as_json(index)))


def _mention_absent(catalog: Catalog, companions: Collection[str]) -> None:
    """Gives a notice if the folder will lack a config, or both a tokenizer and token ids."""
    if ADAPTER in companions:
        return
    if CONFIG not in companions:
        notice(f"There is no {CONFIG} to carry over, and from_pretrained needs one. {flag('config')} supplies it.")
    elif catalog.configs.get(CONFIG, {}).get("eos_token_id", 0) is None and TOKENIZER_CONFIG not in companions:
        notice("The checkpoint has no tokenizer for transformers, and no token ids. Copy the model's into the folder.")


def earlier_companions(folder: Location) -> list[str]:
    """Lists the files that the model in a folder was written with, and any other that its loaders would read."""
    names = [name for name, stat in folder.children().items() if not stat.is_folder]
    weights = sorted(name for name in names if name.endswith(".safetensors") and OWN_FILES.fullmatch(name))
    if not weights and not (CONFIG in names and any(map(PRETRAINED.fullmatch, names))):
        return []
    patterns = (PRETRAINED, TOKENIZER, PROCESSOR)
    files = [n for n in names if n in (*DOCUMENTS, *SENTENCE_SETTINGS) or any(kind.fullmatch(n) for kind in patterns)]
    with tolerating_errors():  # a damaged model may be replaced too
        files += led_to(folder, names)
    for name in weights[:1]:
        with tolerating_errors(), parsing(folder / name):
            record = decode_json(
                read_safetensors((folder / name).open()).metadata.get(OWN_METADATA, "{}"), {"files?": [str]}
            )
            files += [file for file in record.get("files") or () if stays_inside(file) and (folder / file).is_file()]
    return list(dict.fromkeys(files))
