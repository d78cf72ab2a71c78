"""The configs in a folder."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from unshard.edits.configs import ADAPTER, CONFIG, GENERATION, LITGPT, META, QUANTIZERS, Config
from unshard.errors import tolerating_errors
from unshard.formats.files import read_json, read_yaml
from unshard.storage import Location

_FORMS: dict[str, Any] = {
    CONFIG: {"architectures?": [str]},
    GENERATION: dict,
    **dict.fromkeys((ADAPTER, LITGPT, META, *QUANTIZERS), dict),
}
_SUBFOLDERS = ("huggingface", "lora_adapter")  # verl's
# The names under which transformers, diffusers and PEFT look for weights.
PRETRAINED = re.compile(
    r"(diffusion_)?(pytorch_|adapter_)?model(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)*"
)


def pretrained_weights(folder: Location) -> Location | None:
    """Returns the index or the file that `from_pretrained` would open in a model's folder."""
    names = [name for name in folder.children() if PRETRAINED.fullmatch(name) and not name.startswith("adapter_")]
    names = [name for name in names if "-of-" not in name]
    return folder / min(names, key=lambda name: ("safetensors" not in name, len(name))) if names else None


def with_subfolders(folders: Iterable[Location]) -> Iterator[tuple[Location, list[str]]]:
    """Gives each place where configs and a tokenizer may be, with the names of its files that are not empty."""
    for folder in folders:
        children = {}
        with tolerating_errors():  # credentials may cover only the checkpoint
            children = folder.children()
        yield folder, [name for name, stat in children.items() if stat.size and not stat.is_folder]
        yield from with_subfolders([folder / name for name in _SUBFOLDERS if name in children])


class FolderDocuments(Mapping[str, Config]):
    """The configs in some folders, by file name. The first folder that has one wins, and each is read on demand."""

    def __init__(self, folders: Iterable[Location]) -> None:
        self._folders, self._read = folders, dict[str, Config]()

    @cached_property
    def _files(self) -> dict[str, Location]:
        places = reversed(list(with_subfolders(self._folders)))
        return {name: folder / name for folder, names in places for name in names if name in _FORMS}

    def __getitem__(self, name: str) -> Config:
        if name not in self._read:
            self._read[name] = (read_yaml if name == LITGPT else read_json)(self._files[name], _FORMS[name])
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
