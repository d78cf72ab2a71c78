"""All formats. A new one is a module in this folder that defines `FORMAT`, and a line here."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module

from unshard.formats.base import FileFormat, FolderFormat, Format

# The first that recognises a file or a folder reads it. They are imported by name, since some read files of others.
_MODULES = (
    "torch_save",
    "safetensors",
    "sharded",
    "deepspeed",
    "megatron",
    "meta",
    "torch_checkpointing",
    "torchsnapshot",
    "dcp",
    "colossalai",
    "hf",
)


@cache
def formats() -> list[Format]:
    return [import_module(f"unshard.formats.{module}").FORMAT for module in _MODULES]


def file_formats() -> Iterator[FileFormat]:
    return (kind for kind in formats() if isinstance(kind, FileFormat))


def folder_formats() -> Iterator[FolderFormat]:
    return (kind for kind in formats() if isinstance(kind, FolderFormat))


def writable_formats() -> dict[str, Format]:
    return {kind.name: kind for kind in formats() if kind.plan_files}


def weight_suffixes() -> tuple[str, ...]:
    return tuple(suffix for kind in file_formats() for suffix in kind.suffixes)
