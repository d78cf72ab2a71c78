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
    return (one for one in formats() if isinstance(one, FileFormat))


def folder_formats() -> Iterator[FolderFormat]:
    return (one for one in formats() if isinstance(one, FolderFormat))


def writable_formats() -> dict[str, Format]:
    return {one.name: one for one in formats() if one.plan_files}


def weight_suffixes() -> tuple[str, ...]:
    return tuple(suffix for one in file_formats() for suffix in one.suffixes)
