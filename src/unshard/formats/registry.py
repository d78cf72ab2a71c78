"""The formats that own a whole folder. A new one is a module in `readers` and a line here."""

from typing import Protocol

from unshard.catalog import Catalog
from unshard.formats.readers import colossalai, dcp, deepspeed, manifest, megatron, torch_checkpointing, torchsnapshot
from unshard.formats.request import Request
from unshard.storage import Location, Stat


class FolderFormat(Protocol):
    def recognises(self, children: dict[str, Stat]) -> bool: ...

    def read(self, folder: Location, request: Request) -> list[Catalog]:
        """One catalog per rank or stage, in order; or one for the whole."""


# The first that recognises a folder reads it. Any other folder is loose files, or holds checkpoints further down.
FOLDER_FORMATS: list[FolderFormat] = [
    manifest,
    deepspeed,
    megatron,
    torch_checkpointing,
    torchsnapshot,
    dcp,
    colossalai,
]
