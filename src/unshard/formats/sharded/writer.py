"""unshard's own folder: each rank's pieces in safetensors files, and a manifest. See docs/sharded-format.md.

The `Plan` only deals out the pieces. Each rank lays out its own files and says where its pieces went, so that rank 0
does as little as possible for each of a large job's million pieces.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Box, Catalog, Source, Tensor
from unshard.catalog.collector import collector_paused
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import FileChecksums, OutputFile, segment_size
from unshard.containers.document import to_document
from unshard.containers.safetensors import safetensors_segments
from unshard.formats.files import OWN_METADATA, SHARDING_METADATA
from unshard.formats.layout import DEFAULT_SHARD_BYTES, Layout
from unshard.formats.sharded.reader import MANIFEST, sealed

CHECKSUM_BLOCK = 4 << 20
STATE_FOLDER = "state"  # out of sight of PyTorch's reader, which takes every top-level file for weights
SHARD_FILE = re.compile(rf"({STATE_FOLDER}/)?shard-[0-9]+-[0-9]+-v(?P<generation>[0-9]+)\.safetensors")
OWN_FILES = re.compile(f"{SHARD_FILE.pattern}|{re.escape(MANIFEST)}")

# A tensor's regions, each with the rank that writes it and its content.
Division = Callable[[Tensor], Iterable[tuple[int, Box, Source | Tensor]]]
# A tensor's name, whether it is a weight, its dtype and its number in the manifest. Plain tuples pickle much faster.
_Label = tuple[str, bool, str, int]


class Share(NamedTuple):
    """What one rank writes. `generation` keeps its files' names apart from those that they will replace."""

    rank: int
    generation: int
    most_bytes: int
    pieces: list[tuple[_Label, Box, Source | Tensor]]

    def file_name(self, number: int, *, is_weight: bool) -> str:
        folder = "" if is_weight else f"{STATE_FOLDER}/"
        return f"{folder}shard-{self.rank:05}-{number:03}-v{self.generation}.safetensors"


class Receipt(NamedTuple):
    """Where a rank has put its share."""

    files: list[dict[str, Any]]  # as the manifest lists them
    places: list[tuple[int, int, str]]  # for each piece: which of those files, the first byte, and the checksums


class Plan:
    """Which rank writes which pieces."""

    def __init__(self, catalog: Catalog, divide: Division, ranks: int, generation: int, most_bytes: int | None) -> None:
        self.shares = [Share(rank, generation, most_bytes or DEFAULT_SHARD_BYTES, []) for rank in range(ranks)]
        numbers: dict[Tensor, int] = {}
        self._document = to_document(catalog, lambda tensor: numbers.setdefault(tensor, len(numbers)))
        self._tensors = list(numbers)
        self._copies: dict[str, int] = {}  # torch's reader knows no ties, so each further name gets a copy
        for index, (name, tensor) in enumerate(catalog.tensors()):
            is_weight = index < len(catalog.model)
            if is_weight and tensor not in numbers:
                numbers[tensor] = self._copies[name] = len(self._tensors)
                self._tensors.append(tensor)
            if tensor in numbers:
                label = (name, is_weight, tensor.dtype.name, numbers.pop(tensor))
                for rank, box, content in divide(tensor) if tensor.box.size else _as_one(tensor):
                    self.shares[rank].pieces.append((label, box, content))

    @collector_paused()
    def manifest(self, receipts: Sequence[Receipt], committed: float | None = None) -> bytes:
        files: list[dict[str, Any]] = []
        rows: list[list[tuple[Box, int, int, str]]] = [[] for _ in self._tensors]
        for share, receipt in zip(self.shares, receipts, strict=True):
            for ((_, _, _, number), box, _), (file, start, checksums) in zip(share.pieces, receipt.places, strict=True):
                if checksums:
                    rows[number].append((box, len(files) + file, start, checksums))
            files += receipt.files
        tilings: dict[object, int] = {}
        tensors = []
        for tensor, own in zip(self._tensors, rows, strict=True):
            boxes, *columns = zip(*own, strict=True) if own else [()] * 4
            tiling = tilings.setdefault((tensor.shape, boxes), len(tilings))
            places = dict(zip(("files", "starts", "checksums"), columns, strict=True))
            tensors.append({"dtype": tensor.dtype.name, "tiling": tiling, **places})
        listing = {"checksum_block": CHECKSUM_BLOCK, "files": files, "tilings": list(tilings), "tensors": tensors}
        head = {"format": "unshard", "committed": committed}
        return sealed({**head, **self._document, "copies": self._copies, **listing})


def _as_one(tensor: Tensor) -> list[tuple[int, Box, Tensor]]:
    return [(0, tensor.box, tensor)]


@dataclass
class _Shard:
    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    corners: dict[str, Any] = field(default_factory=dict)
    size: int = 0


class ShardFiles:
    """The files of one share. A file has one box per name, so several boxes of a tensor take several files."""

    def __init__(self, share: Share) -> None:
        shards: dict[bool, list[_Shard]] = {True: [], False: []}
        self._rank = share.rank
        self._homes: list[tuple[str, str]] = []  # each piece's file, and its name in there
        for (name, is_weight, dtype, _), box, source in share.pieces:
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

    def receipt(self, checksums: Mapping[str, FileChecksums]) -> Receipt:
        files, places = [], {}
        for number, (file, names) in enumerate(self._laid_out):
            header = file.segments[0]
            assert isinstance(header, bytes)
            seal = [len(header), f"{crc32(header):08x}"]
            files.append({"name": file.name, "size": file.size, "rank": self._rank, "header": seal})
            starts = accumulate(map(segment_size, file.segments))
            for segment, (name, start) in enumerate(zip(names, starts, strict=False), 1):
                digits = "".join(f"{crc:08x}" for crc in checksums[file.name].get(segment, ()))
                places[file.name, name] = (number, start, digits)
        return Receipt(files, [places[home] for home in self._homes])


def _as_file(shard: _Shard) -> tuple[OutputFile, list[str]]:
    """The file, and the names of its tensors in their order."""
    metadata = {"DCP_VERSION": "1.0", SHARDING_METADATA: json.dumps(shard.corners), OWN_METADATA: "{}"}
    # The manifest has the true dtype, so one that safetensors lacks can be declared as bytes.
    declared = {
        name: t if t.dtype.safetensors else Tensor((*t.shape, t.dtype.itemsize), DTYPES["uint8"], [])
        for name, t in shard.tensors.items()
    }
    (header, *_), names = safetensors_segments(declared, metadata)
    return OutputFile(shard.name, [header, *(shard.tensors[name] for name in names)], CHECKSUM_BLOCK), names


def layout(catalog: Catalog, max_shard_size: int | None) -> Layout:
    """As a job of one rank would save it."""
    plan = Plan(catalog, _as_one, 1, 1, max_shard_size)
    own = ShardFiles(plan.shares[0])
    return Layout(own.files, (MANIFEST, lambda checksums: plan.manifest([own.receipt(checksums)])))
