"""Moves the bytes that a catalog describes: block by block, on threads, within a memory budget, checking checksums."""

from unshard.engine.budget import Budget
from unshard.engine.read import Reader
from unshard.engine.workers import for_each_block
from unshard.engine.write import write_files

__all__ = ["Budget", "Reader", "for_each_block", "write_files"]
