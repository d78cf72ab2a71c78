"""The checkpoints that `save` left in a run's folder: finding the latest, and pruning the oldest."""

import json
from contextlib import suppress
from typing import NamedTuple

from unshard.catalog.names import natural_order
from unshard.containers.safetensors import read_safetensors
from unshard.containers.torch_file import OWN_RECORD
from unshard.containers.zip_reader import Archive
from unshard.discovery.numbering import series_of
from unshard.errors import DamageError, parsing
from unshard.formats.files import OWN_METADATA, Kind, sniff
from unshard.formats.sharded.reader import MANIFEST, commit_time
from unshard.formats.sharded.writer import SHARD_FILE, STATE_FOLDER
from unshard.output.destination import earlier_output
from unshard.storage import Location, Stat
from unshard.storage.local.durable import PARTIAL


class Commit(NamedTuple):
    """Sorts from the first to resume from to the last."""

    resumable: bool  # false for a file of weights alone
    saved: bool  # false for a conversion, which may be of any step
    time: float
    order: list[tuple[int, str]]  # for a clock that is too coarse
    name: str


def commits(folder: Location, series: str | None = None) -> list[Commit]:
    """The sharded folders and single files that unshard wrote there."""
    found = []
    for name, stat in folder.children().items():
        if not name.startswith(".") and series in (None, series_of(name)):
            with suppress(DamageError):  # not ours, or pruned meanwhile
                found += [commit] if (commit := _commit(folder / name, stat)) else []
    return sorted(found)


def _commit(location: Location, stat: Stat) -> Commit | None:
    order = natural_order(location.name)
    if stat.is_folder:
        if (manifest := (location / MANIFEST).stat()) is None:
            return None
        time = commit_time(location)
        return Commit(True, time is not None, time or manifest.modified, order, location.name)
    file = location.open()
    with parsing(file):
        kind = sniff(file)
        if kind is Kind.SAFETENSORS:
            own = json.loads(read_safetensors(file).metadata.get(OWN_METADATA, "{}"))
            return Commit(False, True, stat.modified, order, location.name) if own.get("saved") else None
        if kind is Kind.TORCH and file.read(0, 2) == b"PK":
            archive = Archive(file, 0, file.size)
            if OWN_RECORD.encode() in archive.records:
                own = json.loads(archive.read(OWN_RECORD.encode()))
                resumable = bool(own["optimizers"] or own["rng"])
                return Commit(resumable, bool(own["saved"]), stat.modified, order, location.name)
    return None


def prune(newest: Location, keep: int, *, sync: bool) -> None:
    """Keeps `newest` and the `keep - 1` latest of those whose names differ from it only in the step."""
    folder, series = newest.at(newest.parent.path), series_of(newest.name)
    others = [commit for commit in commits(folder, series) if commit.saved and commit.name != newest.name]
    others.sort(key=lambda commit: (commit.time, commit.order))
    for commit in others[: max(len(others) - keep + 1, 0)]:
        old = folder / commit.name
        if old.is_folder():
            # The manifest goes first, so that what a kill leaves is not taken for a checkpoint.
            old.remove([MANIFEST], sync=sync)
        else:
            folder.remove([commit.name], sync=sync)
    # Shards without a manifest: those just pruned, and what killed saves left.
    for name, stat in folder.at(folder.path).children().items():
        old = folder.at((folder / name).path)
        if stat.is_folder and name != newest.name and series_of(name) == series and not (old / MANIFEST).stat():
            remove_shards(old, keep=set(), sync=False)


def remove_shards(folder: Location, keep: set[str], *, sync: bool) -> None:
    """All but `keep`, with the temporary files of killed saves. The folder goes too if that empties it."""
    names = [*folder.children(), *(f"{STATE_FOLDER}/{name}" for name in (folder / STATE_FOLDER).children())]
    doomed = [name for name in names if (SHARD_FILE.fullmatch(name) and name not in keep) or name.endswith(PARTIAL)]
    folder.remove([name for name in doomed if not (folder / name).is_folder()], sync=sync)
    if doomed:
        folder.remove_if_empty()


def remove_outdated(folder: Location, keep: set[str], *, sync: bool) -> None:
    """After a commit: the files of whatever it replaced."""
    folder.remove([name for name in reversed(earlier_output(folder)) if name not in keep], sync=sync)
    remove_shards(folder, keep, sync=sync)
