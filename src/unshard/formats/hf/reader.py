"""An index of shards. Discovery reads it like any other file of a folder."""

from unshard.catalog import Tensor, Trait
from unshard.containers.safetensors import SafetensorsFile
from unshard.errors import DamageError, parsing
from unshard.formats.base import Saved
from unshard.formats.files import read_file, read_json
from unshard.formats.safetensors import own_catalog
from unshard.messages import listed
from unshard.schema import expect
from unshard.storage import Location

INDEX_SUFFIX = ".index.json"


def read_index(location: Location) -> Saved:
    """Reads an index and the shards that it lists as one checkpoint, and checks that they agree on every name."""
    index = read_json(location, {"weight_map": {str: str}})
    with parsing(location):
        names: dict[str, list[str]] = {}
        for name, shard in index["weight_map"].items():
            names.setdefault(shard, []).append(name)
        if missing := [shard for shard in names if not (location.parent / shard).is_file()]:
            raise DamageError(
                f"{location} lists {listed(missing)}, which are missing. Copy or download all shards.", path=location
            )
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        is_rewritten = False
        for shard, wanted in names.items():
            saved = read_file(location.parent / shard)
            expect(saved.tree, dict)
            if lacking := [name for name in wanted if name not in saved.tree]:
                raise DamageError(
                    f"{location} places {listed(lacking)} in {shard}, which lacks them. Copy both again.", path=location
                )
            if unlisted := [name for name in saved.tree if name not in index["weight_map"]]:
                raise DamageError(
                    f"{shard} holds {listed(unlisted)}, which {location} does not list. Copy both again.", path=location
                )
            tensors |= {name: saved.tree[name] for name in wanted}
            metadata |= saved.metadata
            is_rewritten |= saved.is_rewritten
        tensors = {name: tensors[name] for name in index["weight_map"]}
        catalog = own_catalog(SafetensorsFile(tensors, metadata, is_rewritten), location)
        return Saved(
            location,
            "Hugging Face folder",
            tensors,
            recorded=catalog,
            metadata=metadata,
            traits=Trait.SORTED | Trait.OMITS_TIES,
        )
