"""The checkout's folders, and whole folders as values."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_byte(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)
        file.seek(at)
        file.write(bytes([byte[0] ^ 1]))


def contents_of_save(folder):
    """Returns a sharded folder's manifest and shards, without what two saves of one state differ in."""
    manifest = json.loads((folder / "unshard.json").read_text())
    manifest = {key: value for key, value in manifest.items() if key not in ("crc32", "committed", "run")}
    shards = {re.sub(r"-v\d+", "", str(p.relative_to(folder))): p.read_bytes() for p in folder.rglob("*.safetensors")}
    return re.sub(r"-v\d+", "", json.dumps(manifest)), shards
