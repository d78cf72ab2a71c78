"""Bytes: where they are, reading ranges of them, and writing them so that they appear whole or not at all."""

from unshard.storage.base import File, Location, Sink, Staging, Stat
from unshard.storage.session import Storage, files_closed

__all__ = ["File", "Location", "Sink", "Staging", "Stat", "Storage", "files_closed"]
