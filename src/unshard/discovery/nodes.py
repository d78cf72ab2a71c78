"""Folders that the nodes of one job each saved to their own disk, and that only together are a checkpoint."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from unshard.catalog import Catalog, Tensor
from unshard.discovery.steps import refuse_mixed_steps
from unshard.engine import Budget, Reader
from unshard.errors import AccessDenied, DamageError
from unshard.formats.base import Request
from unshard.formats.dcp.metadata import DATA_FILE, METADATA
from unshard.formats.sharded.reader import MANIFEST, SHARD_FILE, STATE_FOLDER
from unshard.messages import notice, numbered
from unshard.storage import File, Location
from unshard.storage.threads import at_once
from unshard.storage.union import Union

_MOST_COUNTS = 64


class _Node(NamedTuple):
    """One node's folder, with the names of its indexes and data files."""

    folder: Location
    indexes: list[str]
    data: set[str]

    @staticmethod
    def of(folder: Location) -> "_Node":
        names = []
        with suppress(AccessDenied):  # such as lost+found. If it is a node's, its files are missed later.
            names = [*folder.children()]
        if STATE_FOLDER in names:
            names += [f"{STATE_FOLDER}/{name}" for name in (folder / STATE_FOLDER).children()]
        data = {name for name in names if DATA_FILE.fullmatch(name) or SHARD_FILE.fullmatch(name)}
        return _Node(folder, [name for name in (MANIFEST, METADATA) if name in names], data)


def joined_nodes(folders: Sequence[Location], *, named: bool) -> Union | None:
    """Returns the folders as one, if no data file is in two of them and all their indexes are the same.

    Where the user has not `named` them, those with no file of a checkpoint are passed over.
    """
    nodes: list[_Node] = []
    data: set[str] = set()
    for node in at_once(folders, _Node.of):
        if node.data & data:
            return None
        if node.data or node.indexes:
            nodes.append(node)
            data |= node.data
        elif named and node.folder.children():
            return None
    indexes = [node.folder / name for node in nodes for name in node.indexes]
    if len(folders if named else nodes) < 2 or not data or not _are_equal(indexes):
        return None
    union = Union([node.folder for node in nodes])
    is_dcp = {bool(DATA_FILE.fullmatch(name)) for name in data} | {index.name == METADATA for index in indexes}
    if len(is_dcp) > 1:
        return None
    if not indexes:
        raise _without_index(union, data, METADATA if True in is_dcp else MANIFEST)
    if True in is_dcp and len(indexes) < len(nodes):
        notice(f"{union} are read as one checkpoint. Nothing in DCP's files proves that they are of the same step.")
    return union


def require_nodes_of_one_step(catalog: Catalog, request: Request) -> None:
    """Refuses DCP's node folders if their optimizer state shows different steps. Nothing else in them tells."""
    reader, counts = Reader(Budget.of()), dict[str, list[int]]()
    for state in (state for optimizer in catalog.optimizers for state in optimizer.state.values()):
        if isinstance(count := state.get("step"), Tensor) and count.box.size == 1:
            for node in {str(file.location.parent) for file in count.files() if isinstance(file, File)}:
                if len(counts.setdefault(node, [])) < _MOST_COUNTS:
                    counts[node].append(int(reader.read_whole("step", count).item()))
    # A parameter that is not used in every step has a lower count.
    refuse_mixed_steps("the optimizer's step", {node: max(steps) for node, steps in counts.items()}, request)


def _are_equal(files: Sequence[Location]) -> bool:
    first = files[0].open().read_all() if len(files) > 1 else b""
    return all(file.open().size == len(first) and file.open().read_all() == first for file in files[1:])


def _without_index(union: Union, data: set[str], index: str) -> DamageError:
    """Returns the error for nodes' folders of which none has the manifest or the metadata."""
    ranks = {int(re.findall("[0-9]+", name)[0]) for name in data}
    missing = set(range(min(max(ranks), 100_000))) - ranks
    lacking = f" and the files of {numbered('rank', missing)}" if missing else ""
    return DamageError(
        f"{union} lacks {index}{lacking}. Give the folders of all nodes. If none has it, the save did not finish.",
        ranks=missing,
        path=union,
    )
