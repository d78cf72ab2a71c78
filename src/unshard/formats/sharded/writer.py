"""unshard's own folder: each rank's pieces in safetensors files, and a manifest. See docs/sharded-format.md.

The `Plan` only deals out the pieces. Each rank plans its own files and says where its pieces went, so that rank 0
does as little as possible for each of a large job's million pieces.
"""

import copy
import json
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Box, Catalog, Held, PieceSource, Shape, Tensor
from unshard.catalog.collector import collector_paused
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import FileChecksums, OutputFile, segment_size
from unshard.containers.document import to_document
from unshard.containers.safetensors import CHECKSUM_BLOCK, safetensors_segments
from unshard.edits.parts import without_stand_ins
from unshard.formats.base import Order, OutputPlan, SaveRecord, Target
from unshard.formats.safetensors import OWN_METADATA
from unshard.formats.sharded.places import Regrouping, WrittenShare
from unshard.formats.sharded.reader import MANIFEST, STATE_FOLDER, sealed
from unshard.formats.sharded_safetensors import SHARDING_METADATA
from unshard.formats.writing import DEFAULT_SHARD_BYTES

_ENTRY = b'{"dtype":"%b","tiling":%d,"files":[%b],"starts":[%b],"checksums":[%b]}'

_Content = PieceSource | Tensor | int  # a number is a key in the writer's own memory
_Label = tuple[str, bool, str]  # a tensor's name, whether it is a weight, and its dtype; plain tuples pickle faster


class Division(NamedTuple):
    """A tensor's regions, as columns."""

    writers: Sequence[int]
    boxes: tuple[Box, ...]
    contents: Sequence[_Content]

    @staticmethod
    def of(regions: Iterable[tuple[int, Box, _Content]]) -> "Division":
        return Division(*zip(*regions, strict=True))


class Share(NamedTuple):
    """What one rank writes. `generation` keeps its files' names apart from those that they will replace."""

    rank: int
    generation: int
    most_bytes: int
    pieces: list[tuple[_Label, Box, _Content]]

    def file_name(self, number: int, *, is_weight: bool) -> str:
        folder = "" if is_weight else f"{STATE_FOLDER}/"
        return f"{folder}shard-{self.rank:05}-{number:03}-v{self.generation}.safetensors"


class Plan:
    """Which rank writes which pieces."""

    def __init__(
        self,
        catalog: Catalog,
        divide: Callable[[Tensor], Division],
        ranks: int,
        generation: int,
        most_bytes: int | None,
    ) -> None:
        self.shares = [Share(rank, generation, most_bytes or DEFAULT_SHARD_BYTES, []) for rank in range(ranks)]
        numbers: dict[Tensor, int] = {}
        self._document = to_document(catalog, lambda tensor: numbers.setdefault(tensor, len(numbers)))
        self._tensors, self.catalog = list(numbers), catalog
        self._copies: dict[str, int] = {}  # torch's reader knows no ties, so each further name gets a copy
        self._tilings: dict[tuple[Shape, tuple[Box, ...]], int] = {}
        self._dealt: list[tuple[int, int]] = []  # each tensor's number and its tiling's, in the order of the shares
        all_writers = []
        for index, (name, tensor) in enumerate(catalog.tensors()):
            is_weight = index < len(catalog.model)
            if is_weight and tensor not in numbers:
                numbers[tensor] = self._copies[name] = len(self._tensors)
                self._tensors.append(tensor)
            if tensor in numbers:
                writers, boxes, contents = divide(tensor) if tensor.box.size else _as_one(tensor)
                label = (name, is_weight, tensor.dtype.name)
                for rank, box, content in zip(writers, boxes, contents, strict=True):
                    self.shares[rank].pieces.append((label, box, content))
                tiling = self._tilings.setdefault((tensor.shape, boxes if tensor.box.size else ()), len(self._tilings))
                self._dealt.append((numbers.pop(tensor), tiling))
                all_writers.append(writers)
        self._regrouping = Regrouping(all_writers)

    def again(self, catalog: Catalog, generation: int) -> "Plan":
        """Returns this plan for a catalog with the same `Tensor` objects, and other plain values."""
        plan, numbers = copy.copy(self), {tensor: number for number, tensor in reversed(list(enumerate(self._tensors)))}
        plan.shares = [share._replace(generation=generation) for share in self.shares]
        plan.catalog, plan._document = catalog, to_document(catalog, numbers.__getitem__)
        return plan

    @property
    def step(self) -> int | None:
        return self.catalog.info.step

    @collector_paused()
    def manifest(self, written_shares: Sequence[WrittenShare], order: Order | None = None) -> bytes:
        """Returns the manifest's bytes, from each rank's report of where it has put its share."""
        files = [file for written in written_shares for file in written.files]
        listing = {"checksum_block": CHECKSUM_BLOCK, "files": files, "tilings": list(self._tilings)}
        head: dict[str, Any] = {"format": "unshard", "committed": None}
        if order:
            head |= {"committed": time.time(), "run": SaveRecord.of_save(self.catalog, order).record()}
        document = {**head, **self._document, "copies": self._copies, **listing}
        return sealed(document, b',"tensors":[%b]' % b",".join(self._spell_tensors(written_shares)))

    def _spell_tensors(self, written_shares: Sequence[WrittenShare]) -> list[bytes]:
        """Returns the JSON of each tensor's entry in the manifest."""
        entries = [b""] * len(self._tensors)
        for (number, tiling), places in zip(self._dealt, self._regrouping.places(written_shares), strict=True):
            tensor = self._tensors[number]
            entries[number] = _ENTRY % (tensor.dtype.name.encode(), tiling, *(places if tensor.box.size else [b""] * 3))
        return entries


def _as_one(tensor: Tensor) -> Division:
    """Returns the division in which rank 0 writes the whole tensor."""
    return Division([0], (tensor.box,), [tensor])


@dataclass(eq=False)
class _Shard:
    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    corners: dict[str, Any] = field(default_factory=dict)
    size: int = 0


class ShardFiles:
    """The files of one share. A file has one box per name, so several boxes of a tensor take several files."""

    def __init__(self, share: Share) -> None:
        shards: dict[bool, list[_Shard]] = {True: [], False: []}
        self._rank, self.generation = share.rank, share.generation
        self._homes: list[tuple[str, str]] = []  # each piece's file, and its name in there
        for (name, is_weight, dtype), box, given in share.pieces:
            source = Held(share.rank, given) if isinstance(given, int) else given
            content = source if isinstance(source, Tensor) else Tensor.of(box.shape, DTYPES[dtype], source)
            alike, room = shards[is_weight], share.most_bytes - content.nbytes
            shard = next((shard for shard in alike if name not in shard.tensors and shard.size <= room), None)
            if shard is None:
                alike.append(shard := _Shard(share.file_name(len(alike), is_weight=is_weight)))
            shard.tensors[name], shard.corners[name] = content, {"saved_offsets": box.offset}
            shard.size += content.nbytes
            self._homes.append((shard.name, name))
        self._laid_out = [_as_file(shard) for alike in shards.values() for shard in alike]
        self.files = [file for file, _ in self._laid_out]

    def written(self, checksums: Mapping[str, FileChecksums]) -> WrittenShare:
        """Returns the report for rank 0: these files, and where each piece is with its checksums."""
        files, places = [], dict[tuple[str, str], Any]()
        for number, (file, names) in enumerate(self._laid_out):
            header = file.segments[0]
            assert isinstance(header, bytes)
            seal = [len(header), f"{crc32(header):08x}"]
            files.append({"name": file.name, "size": file.size, "rank": self._rank, "header": seal})
            starts = accumulate(map(segment_size, file.segments))
            for segment, (name, start) in enumerate(zip(names, starts, strict=False), 1):
                digits = b"".join(b"%08x" % crc for crc in checksums[file.name].get(segment, ()))
                places[file.name, name] = (number, b"%d," % start, b'"%b",' % digits)
        numbers, first_bytes, crcs = ([places[home][column] for home in self._homes] for column in range(3))
        return WrittenShare(files, array("I", numbers), b"".join(first_bytes), b"".join(crcs))


def _as_file(shard: _Shard) -> tuple[OutputFile, list[str]]:
    """Returns the file, and the names of its tensors in their order."""
    metadata = {"DCP_VERSION": "1.0", SHARDING_METADATA: json.dumps(shard.corners), OWN_METADATA: "{}"}
    # The manifest has the true dtype, so one that safetensors lacks can be declared as bytes.
    declared = {
        name: t if t.dtype.safetensors else Tensor((*t.shape, t.dtype.itemsize), DTYPES["uint8"], [])
        for name, t in shard.tensors.items()
    }
    (header, *_), names = safetensors_segments(declared, metadata)
    return OutputFile(shard.name, [header, *(shard.tensors[name] for name in names)], CHECKSUM_BLOCK), names


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    """Plans the folder's files as a job of one rank would."""
    plan = Plan(without_stand_ins(catalog), _as_one, 1, 1, target.max_shard_size)
    shard_files = ShardFiles(plan.shares[0])
    return OutputPlan(shard_files.files, (MANIFEST, lambda checksums: plan.manifest([shard_files.written(checksums)])))
