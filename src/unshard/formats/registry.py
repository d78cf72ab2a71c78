"""The formats that own a whole folder. A new one is a module in `readers` and a line here."""

from typing import Protocol

from unshard.catalog import Catalog
from unshard.formats import deepspeed, torch_checkpointing, torchsnapshot
from unshard.formats.base import Request
from unshard.formats.colossalai import reader as colossalai
from unshard.formats.dcp import reader as dcp
from unshard.formats.megatron import reader as megatron
from unshard.formats.sharded import reader as manifest
from unshard.storage import Location, Stat


class FolderFormat(Protocol):
    def recognises(self, children: dict[str, Stat]) -> bool: ...

    def read(self, folder: Location, request: Request) -> list[Catalog] | Location | None:
        """One catalog per rank or stage, in order; or one for the whole.

        Where the names have misled, it is None, or the folder that this one only points to.
        """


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
# Of a file or folder that looks whole, these find the checkpoint that it is only one rank's part of.
ENCLOSING = [megatron.enclosing, torch_checkpointing.enclosing]
