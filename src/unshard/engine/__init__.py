"""Moves the bytes that a catalog describes: block by block, on threads, within a memory budget, checking checksums."""

from unshard.engine.budget import Budget
from unshard.engine.copy import copy_into, read_array, read_through
from unshard.engine.execute import Reader
from unshard.engine.schedule import for_each_batch, for_each_block
from unshard.engine.write import write_files

__all__ = [
    "Budget",
    "Reader",
    "copy_into",
    "for_each_batch",
    "for_each_block",
    "read_array",
    "read_through",
    "write_files",
]
