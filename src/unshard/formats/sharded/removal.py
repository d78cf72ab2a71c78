"""Removing the shards that no manifest lists, and that none ever will."""

import re

from unshard.errors import DamageError
from unshard.formats.sharded.reader import MANIFEST, SHARD_FILE, STATE_FOLDER
from unshard.storage import Location
from unshard.storage.local.durable import PARTIAL

_TEMPORARY = re.compile(rf"(?P<folder>{STATE_FOLDER}/|)\.(?P<name>[^/]+){re.escape(PARTIAL)}")
_LISTED_GENERATION = re.compile(rb'-v([0-9]+)\.safetensors"')


def claim_name(generation: int, rank: int) -> str:
    return f"{generation}-{rank}"


def parse_claim(name: str) -> tuple[str, str]:
    """Returns the generation and the rank."""
    generation, _, rank = name.partition("-")
    return generation, rank


def sweep(folder: Location, *, sync: bool, committed: int | None = None, only: int | None = None) -> None:
    """Removes the shards of every generation that has neither a claim nor the manifest, also the unfinished ones.

    The order of the three looks makes this safe beside any other process. A claim is taken before its first shard is
    written, so a shard whose claim is gone afterwards was either committed, which the manifest then shows, or never
    will be. The generation that the caller has just `committed` is kept without a look. With `only`, no other goes.
    """
    folder = folder.afresh()
    children = folder.children()
    names = [name for name, stat in children.items() if not stat.is_folder]
    if STATE_FOLDER in children:
        names += [f"{STATE_FOLDER}/{name}" for name in (folder / STATE_FOLDER).children()]
    shards = {name: generation for name in names if (generation := _generation(name)) not in (None, str(committed))}
    shards = {name: generation for name, generation in shards.items() if only is None or generation == str(only)}
    if not shards:
        return
    folder = folder.afresh()
    folder.children()  # or an NFS client might remember that there was no folder of claims
    needed = {parse_claim(name)[0] for name in (folder / MANIFEST).claims().names()}
    folder = folder.afresh()
    if MANIFEST in folder.children():  # unlike a look-up, a listing makes an NFS client ask the server
        try:
            manifest = (folder / MANIFEST).open().read_all()
        except DamageError:  # another process has just replaced or removed it, and sweeps after that
            return
        needed |= {number.decode() for number in _LISTED_GENERATION.findall(manifest)}
    folder.remove([name for name, generation in shards.items() if generation not in needed], sync=sync)
    folder.remove_if_empty()


def _generation(name: str) -> str | None:
    """Returns the generation in a shard's name, or None for a file that no save has made.

    It is empty for the temporary manifest that earlier releases left.
    """
    if temporary := _TEMPORARY.fullmatch(name):
        name = temporary["folder"] + temporary["name"]
        if name == MANIFEST:
            return ""
    return shard["generation"] if (shard := SHARD_FILE.fullmatch(name)) else None
