"""Which files of a folder belong with a model, apart from its weights and its config."""

import re
from collections.abc import Iterator, Mapping
from posixpath import basename
from typing import Any

from unshard.catalog import Tensor
from unshard.catalog.values import leaves
from unshard.edits.configs import ADAPTER, CONFIG, GENERATION, META, QUANTIZERS, model_config
from unshard.errors import tolerating_errors
from unshard.formats.files import Kind, read_file, read_json, sniff
from unshard.formats.hf.documents import PRETRAINED, FolderDocuments
from unshard.messages import notice
from unshard.storage import Location
from unshard.storage.base import stays_inside

TOKENIZER_CONFIG, MODULES = "tokenizer_config.json", "modules.json"
DOCUMENTS = (CONFIG, GENERATION, ADAPTER, META, *QUANTIZERS)  # the edits decide about these
# All the names that transformers' tokenizers give their files.
TOKENIZER = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|tekken|normalizer|byte_maps|emoji|(entity|target)_vocab)\.json"
    r"|word_(pronunciation|shape)\.json|tokenizer\.(json|model(\.v\w+)?)|vocab[\w-]*\.(json|txt)|(merges|dict)\.txt"
    r"|bpe\.codes|prophetnet\.tokenizer|(spiece|spm|sentencepiece|tiktoken)[\w.]*\.model|.*\.(tiktoken|spm)"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.*"
)
PROCESSOR = re.compile(r"((video_)?preprocessor|processor|audio_tokenizer)_config\.json")
PROCESSOR_TEMPLATE = "chat_template.json"  # only a processor reads it
SENTENCE_SETTINGS = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_OF_TRAINING = re.compile(
    r"(?i)(.*[_.-])?(optim(izer)?|(lr_)?scheduler|scaler|sampler|dataloader|rng|random|trainer|train(ing)?|recipe|extra"
    r"|args|arguments|hparams|hyperparam(eter)?s|results|predictions|metrics|logs?|custom_checkpoint|ds|deepspeed|accelerate|fsdp)"
    r"([_.-].*)?|latest.*|zero_to_fp32\.py|unshard\.json|.*tfevents.*|.*\.(out|err|jsonl|[ct]sv|parquet|arrow|sh|ipynb|db|sqlite3?)"
)
# A bare key has no mark in its text, so only its file's name shows it.
_OF_A_LOGIN = re.compile(
    r"(?i)(.*[_.-])?((api)?key|token|secrets?|credentials?|passwords?|kaggle|cookies)(\.\w+)?|.*\.pem"
)
_OTHER_WEIGHTS = re.compile(
    r"(?i).*\.(gguf|ggml|onnx(_data|\.data)?|h5|msgpack|tflite|ot|pb|engine|nemo|distcp|mlmodel|ckpt|index\.json)"
    r"|consolidated.*|openvino_model.*|.*\.(tar|gz|zip)|.*(~|\.(tmp|temp|bak|old|orig|part|partial|incomplete|lock))"
)
_OTHER_FOLDER = re.compile(
    r"(?i)original|metal|onnx|openvino|coreml|gguf|huggingface|wandb|mlruns|runs|tb|tensorboard|.*(cache|venv).*|__.*"
    r"|data(sets?)?|samples?|eval\w*|state|(.*[_-])?(checkpoints?|ckpts?|(global_?)?step|epoch|iter)([_=-]?\d.*)?"
)
_IMPORT = re.compile(r"(?m)^\s*from\s+\.(\w*)\s+import\s+\(?([\w, ]*)")
_MOST_DEPTH, _MOST_FILES = 3, 256  # of a subfolder


def whole_folder(folder: Location, model: Mapping[str, Tensor]) -> list[str]:
    """Lists a model's folder, but for training state, arguments, logs, hidden files and copies of its weights."""
    return [name for name in _walk(folder, model, 0) if name not in DOCUMENTS]


def _walk(folder: Location, model: Mapping[str, Tensor], depth: int) -> Iterator[str]:
    """Yields the relative path of each file in and below a folder that belongs with the model."""
    for name, stat in folder.children().items():
        is_known = bool(TOKENIZER.fullmatch(name) or re.match(r"(modeling|configuration|tokenization)_", name))
        is_left = any(kind.fullmatch(name) for kind in (_OF_TRAINING, _OF_A_LOGIN, _OTHER_WEIGHTS))
        if name.startswith(".") or (is_left and not is_known):
            continue
        if not stat.is_folder:
            if is_known or not ((depth == 0 and PRETRAINED.fullmatch(name)) or _is_copy(folder / name, model)):
                yield name
        elif depth < _MOST_DEPTH and not _OTHER_FOLDER.fullmatch(name) and not (folder / name).is_link():
            yield from (f"{name}/{inner}" for inner in _subfolder(folder / name, model, depth + 1))


def _subfolder(folder: Location, model: Mapping[str, Tensor], depth: int) -> list[str]:
    """Lists a subfolder's files that belong with the model: none if it looks like data or another checkpoint."""
    with tolerating_errors():  # what may not be read is not the model's
        children = folder.children()
        if len(children) > _MOST_FILES:
            notice(f"{folder} is not copied. With {len(children):,} files, it is taken for data.")
            return []
        is_checkpoint = not {ADAPTER, ".metadata", "unshard.json", "trainer_state.json"}.isdisjoint(children)
        weights = (folder / name for name in children if PRETRAINED.fullmatch(name) and not name.endswith(".json"))
        if not is_checkpoint and not any(_is_copy(file, model) for file in weights):
            return list(_walk(folder, model, depth))
    return []


def _is_copy(file: Location, model: Mapping[str, Tensor]) -> bool:
    """Says whether a file holds the model's weights, some of them or their state, and not others such as voices."""
    kind = sniff(file.open())
    if kind is not Kind.TENSORS:
        return kind is Kind.LFS_POINTER
    with tolerating_errors():
        tensors = dict(leaves(read_file(file).tree, Tensor))
        endings = {_ending(name) for name in model}
        size, whole = (sum(tensor.box.size for tensor in set(group.values())) for group in (tensors, model))
        return any(_ending(path) in endings for path in tensors) or (len(tensors) > 4 and size > whole / 2) or not size
    return True


def _ending(name: str) -> tuple[str, ...]:
    """Returns the last three words of a name, which wrappers leave alone."""
    return tuple(re.findall(r"\w+", name)[-3:])


def led_to(folder: Location, names: list[str]) -> list[str]:
    """Lists the files that a folder's tokenizer and processor need. `names` are those at its top."""
    configs = [name for name in names if name == TOKENIZER_CONFIG or PROCESSOR.fullmatch(name)]
    has_tokenizer = not {TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model"}.isdisjoint(names) or (
        CONFIG in names and model_config(FolderDocuments([folder])) is not None
    )
    needed = configs + [name for name in names if has_tokenizer and TOKENIZER.fullmatch(name)]
    for name in configs:
        with tolerating_errors():  # a damaged one is refused where it is copied
            settings = read_json(folder / name, dict)
            files = [basename(value) for key, value in settings.items() if key.endswith("_file") and type(value) is str]
            needed += [file for file in files if file in names] + code_for(settings, folder, names)
    subfolders = ["additional_chat_templates"] if has_tokenizer else []
    if MODULES in names:
        needed += [name for name in SENTENCE_SETTINGS if name in names]
        with tolerating_errors():  # the name is common, so the file may be another program's
            subfolders += [module["path"] for module in read_json(folder / MODULES, [{"path": str}]) if module["path"]]
    for subfolder in filter(stays_inside, subfolders):
        children = (folder / subfolder).children()
        needed += [f"{subfolder}/{name}" for name, stat in children.items() if not stat.is_folder and name[0] != "."]
    return list(dict.fromkeys(needed))


def named_code(settings: Mapping[str, Any]) -> list[str]:
    """Lists the files that a config's `auto_map` names in its own folder. One with `--` is in another repository."""
    entries = settings.get("auto_map") or ()
    values = entries.values() if isinstance(entries, dict) else [entries]
    classes = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return sorted({f"{name.partition('.')[0]}.py" for name in classes if isinstance(name, str) and "--" not in name})


def code_for(settings: Mapping[str, Any], folder: Location, names: list[str]) -> list[str]:
    """Lists the code that a config names, and all that it imports from beside it."""
    needed = [name for name in named_code(settings) if name in names]
    for name in needed:  # which grows meanwhile
        imports = _IMPORT.findall((folder / name).open().read_all().decode(errors="replace"))
        files = (f"{word}.py" for module, members in imports for word in re.findall(r"\w+", module or members))
        needed += [file for file in dict.fromkeys(files) if file in names and file not in needed]
    return needed
