"""The files of one tag: which there are, whether they are all there, and opening them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unshard.containers.torch_file import ZIP_MAGIC, read_torch_file
from unshard.containers.zip_reader import Archive
from unshard.errors import DamageError, parsing
from unshard.formats.files import read_file
from unshard.messages import numbered
from unshard.storage import Location
from unshard.storage.threads import at_once

T = TypeVar("T")
Grid = dict[int, dict[int, Location]]

_NUMBER = "[0-9]{1,7}"
_MP = rf"mp_rank_(?P<mp>{_NUMBER})"
# Each kind of file: the field of `Tag` that lists it, the two numbers that it is listed by, and its name.
_KINDS = (
    ("states", "mp", "rank", re.compile(rf"(zero_pp_rank_(?P<rank>{_NUMBER})_)?{_MP}_model_states\.pt")),
    ("partitions", "mp", "rank", re.compile(rf"(bf16_)?zero_pp_rank_(?P<rank>{_NUMBER})_{_MP}_?optim_states\.pt")),
    ("layers", "tp", "layer", re.compile(rf"layer_(?P<layer>{_NUMBER})(-model_(?P<tp>{_NUMBER}))?-model_states\.pt")),
    (
        "experts",
        "layer",
        "expert",
        re.compile(rf"(layer_(?P<layer>{_NUMBER})_)?expert_(?P<expert>{_NUMBER})_mp_rank_00_model_states\.pt"),
    ),
)
_OTHER_FILES = re.compile(rf"(expp_rank_{_NUMBER}|layer_{_NUMBER}_expert_{_NUMBER})_{_MP}_(model|optim)_states\.pt")


def is_tag_file(name: str) -> bool:
    return any(pattern.fullmatch(name) for *_, pattern in _KINDS) or bool(_OTHER_FILES.fullmatch(name))


@dataclass(eq=False)
class Tag:
    """The files of one DeepSpeed checkpoint, by kind and rank.

    A model-parallel rank (`mp`) is a pipeline stage, a tensor-parallel rank, or a pair of the two.
    """

    folder: Location
    subfolders: set[str]
    states: Grid = field(default_factory=dict)  # by mp, then by data-parallel rank under ZeRO-3
    partitions: Grid = field(default_factory=dict)  # by mp, then by data-parallel rank
    layers: Grid = field(default_factory=dict)  # by tensor-parallel rank, then by pipeline layer
    experts: Grid = field(default_factory=dict)  # by MoE layer, then by expert

    @staticmethod
    def of(folder: Location) -> "Tag":
        children = folder.children()
        tag = Tag(folder, {name for name, stat in children.items() if stat.is_folder})
        for name in children:
            for kind, outer, inner, pattern in _KINDS:
                if match := pattern.fullmatch(name):
                    row = getattr(tag, kind).setdefault(int(match[outer] or 0), {})
                    first = row.setdefault(int(match[inner] or 0), folder / name)
                    if first.name != name:
                        raise tag.mixed(f"it has both {first.name} and {name}")
        if not tag.states:
            raise DamageError(
                f"{folder} lacks DeepSpeed's model states (mp_rank_00_model_states.pt, or one such file per rank "
                "under ZeRO-3). Copy the whole folder.",
                path=folder,
            )
        return tag

    def fold_sequence_ranks(self) -> None:
        """Merges the files of sequence-parallel ranks into one model-parallel rank.

        Before 0.19.9, the `mp_rank` in a name may be the rank in Ulysses sequence parallelism, which splits nothing.

        ZeRO then counts its ranks through all of them, so no rank comes twice.
        """
        grids = [self.partitions, self.states] if self.is_zero3 else [self.partitions]
        ranks = [[rank for row in grid.values() for rank in row] for grid in grids]
        if all(len(grid) < 2 for grid in grids) or any(len(set(in_grid)) < len(in_grid) for in_grid in ranks):
            return
        for grid in filter(None, grids):
            files = {rank: file for row in grid.values() for rank, file in row.items()}
            grid.clear()
            grid[0] = files
        self.states = {0: self.states[min(self.states)]}  # below ZeRO-3, any others are copies on other nodes

    @property
    def is_zero3(self) -> bool:
        return any(file.name.startswith("zero") for row in self.states.values() for file in row.values())

    def all_of(self, present: Collection[int], count: int, noun: str, files: str) -> range:
        """Returns the numbers below `count`, and raises `DamageError` unless exactly those are present."""
        if missing := set(range(min(count, len(present) + 10_000))) - set(present):
            raise DamageError(
                f"{self.folder} lacks {numbered(noun, missing)} of {count:,} among the files {files}. "
                "Add what is missing; each node may have written to a disk of its own.",
                path=self.folder,
            )
        if len(present) > count:
            raise self.mixed(f"there should be {count:,} of the files {files}, and it has {len(present):,}")
        return range(count)

    def ranks_of(self, grid: Grid, mp: int, count: int, kind: str) -> list[Location]:
        """Returns the files of all `count` data-parallel ranks of one model-parallel rank, and refuses a gap."""
        files = grid.get(mp, {})
        ranks = self.all_of(files, count, "rank", f"*zero_pp_rank_*_mp_rank_{mp:02}_{kind}_states.pt")
        return [files[rank] for rank in ranks]

    def mixed(self, evidence: str) -> DamageError:
        """Returns the error for a folder that holds the files of different saves."""
        return DamageError(
            f"{self.folder} mixes the files of different saves: {evidence}. Keep only those of one.", path=self.folder
        )


def load(location: Location) -> Any:
    """Returns the tree that a torch file holds, with its tensors unread."""
    return read_file(location).tree


def load_partitions(location: Location) -> Any:
    """Reads a file of the ZeRO optimizer, with DeepSpeed's objects as `Instance`s."""
    return read_torch_file(location.open(), keep_objects=True).value


def require_whole(location: Location) -> None:
    """Finds truncation in a file from which nothing is needed, without the cost of its pickle."""
    file = location.open()
    if file.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        load(location)
        return
    with parsing(file):
        Archive(file, 0, file.size)


def each(read: Callable[[Location], T], files: Sequence[Location]) -> list[T]:
    """Reads the files in order. Remote files are read several at a time, since waiting is most of their cost."""
    return at_once(files, read) if any(file.is_remote for file in files) else [read(file) for file in files]
