"""torch.distributed.checkpoint: a pickled `.metadata`, and data files in which each chunk is a torch.save archive."""

import re
from dataclasses import replace

from unshard import limits
from unshard.catalog import Catalog, Origin, Trait
from unshard.containers.entries import DCP, as_catalog
from unshard.errors import DamageError, parsing
from unshard.formats.base import Request, Saved
from unshard.formats.dcp.metadata import DATA_FILE, METADATA, RANK_METADATA, Metadata
from unshard.formats.files import read_file
from unshard.formats.fused_parts import is_megatrons, join_sections
from unshard.info import Info
from unshard.messages import notice, numbered
from unshard.schema import expect
from unshard.storage import Location, Stat

NAME = DCP
OWN_FILES = re.compile(f"{DATA_FILE.pattern}|{re.escape(METADATA)}")
READS = re.compile(r"meta\.pt|.*\.distcp")


def recognises(children: dict[str, Stat]) -> bool:
    return METADATA in children or any(map(DATA_FILE.fullmatch, children))


def read(folder: Location, request: Request) -> list[Catalog]:
    children = folder.children()
    by_rank = {int(match[1]): name for name in children if (match := RANK_METADATA.fullmatch(name))}
    if METADATA in children or not by_rank:
        return [_read_part(folder, METADATA, request)]
    last = max([*by_rank, *(int(match[1]) for match in map(DATA_FILE.fullmatch, children) if match)])
    if missing := set(range(min(last + 1, limits.RANKS))) - by_rank.keys():
        request.refuse(
            DamageError(
                f"{folder} was saved with use_collectives=False, and lacks the __*.metadata of "
                f"{numbered('rank', missing)}. Copy the files of all ranks into one folder.",
                ranks=missing,
                path=folder,
            )
        )
    parts = [replace(_read_part(folder, name, request), origin=Origin(name)) for _, name in sorted(by_rank.items())]
    is_provable = len({frozenset(part.model) for part in parts}) == 1 and any(
        tensor.is_partial for tensor in parts[0].model.values()
    )
    if not is_provable and not request.has_reference:
        notice(f"Nothing in the files proves that rank {last} is the last.{request.advise('like', '{} checks that.')}")
    return parts


def _read_part(folder: Location, name: str, request: Request) -> Catalog:
    """Returns the catalog that the metadata file `name` describes."""
    metadata = Metadata(folder, request, name)
    tree = metadata.tree()
    if (folder / "meta.pt").is_file():  # Lightning keeps what is not sharded there
        with parsing(folder / "meta.pt"):
            tree = {**expect(read_file(folder / "meta.pt").tree, dict), **tree}
    with parsing(folder / name):
        catalog = as_catalog(tree, Info(NAME, metadata.world_size), request.key)
        if record := metadata.unshard_record:
            ties = {alias: catalog.model[first] for alias, first in record["ties"].items() if first in catalog.model}
            catalog = replace(catalog, model=catalog.model | ties, plain=bool(record["plain"]))
            for optimizer in catalog.optimizers:
                optimizer.ordered = optimizer.ordered and bool(record["ordered"])
        elif is_megatrons(tree, catalog.model):  # its format fsdp_dtensor
            catalog.model = join_sections(catalog.model)
    return replace(catalog, unsealed=name, traits=Trait.POOLS_STAGES)


def read_saved(folder: Location, request: Request) -> Saved:
    """Returns a DCP folder's tree of entries, without looking for a model in it."""
    metadata = Metadata(folder, request)
    return Saved(
        folder, NAME, metadata.tree(), world_size=metadata.world_size, unsealed=METADATA, traits=Trait.POOLS_STAGES
    )
