"""unshard's own folder: each rank's pieces in safetensors files, and a manifest. See docs/sharded-format.md."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from unshard.catalog import Box, Catalog, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.output import FileChecksums, OutputFile, segment_size
from unshard.collector import collector_paused
from unshard.containers.safetensors import safetensors_segments
from unshard.formats.document import to_document
from unshard.formats.readers.manifest import MANIFEST, sealed
from unshard.formats.readers.single import OWN_METADATA, SHARDING_METADATA
from unshard.formats.writers.layout import DEFAULT_SHARD_BYTES, Layout

CHECKSUM_BLOCK = 4 << 20
STATE_FOLDER = "state"  # out of sight of PyTorch's reader, which takes every top-level file for weights
SHARD_FILE = re.compile(rf"({STATE_FOLDER}/)?shard-[0-9]+-[0-9]+-v(?P<generation>[0-9]+)\.safetensors")
OWN_FILES = re.compile(f"{SHARD_FILE.pattern}|{re.escape(MANIFEST)}")

# A tensor's regions, each with the rank that writes it and its content.
Division = Callable[[Tensor], list[tuple[int, Box, Tensor]]]


class _Entry(NamedTuple):
    box: Box
    content: Tensor
    tensor: int | None  # its number in the manifest; None for the copy of a tied weight, which only torch reads


@dataclass
class _Shard:
    name: str
    entries: dict[str, _Entry] = field(default_factory=dict)
    size: int = 0


class Plan:
    """Which rank writes which files. `generation` keeps their names apart from those that they will replace."""

    def __init__(
        self, catalog: Catalog, divide: Division, generation: int = 1, max_shard_size: int | None = None
    ) -> None:
        self._generation, self._most = generation, max_shard_size or DEFAULT_SHARD_BYTES
        self._shards: dict[tuple[int, str], list[_Shard]] = {}
        numbers: dict[Tensor, int] = {}
        self._document = to_document(catalog, lambda tensor: numbers.setdefault(tensor, len(numbers)))
        self._tensors = list(numbers)
        placed: set[Tensor] = set()
        for index, (name, tensor) in enumerate(catalog.tensors()):
            is_weight = index < len(catalog.model)
            if is_weight or tensor not in placed:
                number = None if tensor in placed else numbers[tensor]
                regions = divide(tensor) if tensor.box.size else [(0, tensor.box, tensor)]
                for rank, box, content in regions:
                    self._place(rank, "" if is_weight else f"{STATE_FOLDER}/", name, _Entry(box, content, number))
            placed.add(tensor)
        self.files: dict[int, list[OutputFile]] = {}
        self._listed: list[tuple[int, OutputFile, list[_Entry]]] = []
        for (rank, _), shards in sorted(self._shards.items()):
            for shard in shards:
                file, entries = _as_file(shard)
                self.files.setdefault(rank, []).append(file)
                self._listed.append((rank, file, entries))

    def _place(self, rank: int, folder: str, name: str, entry: _Entry) -> None:
        """A file has one box per name, so a rank with several boxes of a tensor writes several files."""
        shards = self._shards.setdefault((rank, folder), [])
        size = entry.content.nbytes
        shard = next((s for s in shards if name not in s.entries and s.size + size <= self._most), None)
        if shard is None:
            shard = _Shard(f"{folder}shard-{rank:05}-{len(shards):03}-v{self._generation}.safetensors")
            shards.append(shard)
        shard.entries[name] = entry
        shard.size += size

    @collector_paused()
    def manifest(self, checksums: Mapping[str, FileChecksums], committed: float | None = None) -> bytes:
        tensors: list[dict[str, Any]] = [{"dtype": t.dtype.name, "shape": t.shape, "pieces": []} for t in self._tensors]
        for number, (_, file, entries) in enumerate(self._listed):
            ends = accumulate(map(segment_size, file.segments))
            for segment, (entry, start) in enumerate(zip(entries, ends, strict=False), 1):
                if entry.tensor is not None and entry.box.size:
                    digits = "".join(f"{crc:08x}" for crc in checksums[file.name][segment])
                    tensors[entry.tensor]["pieces"].append([number, start, *entry.box, digits])
        files = [{"name": file.name, "size": file.size, "rank": rank} for rank, file, _ in self._listed]
        head = {"format": "unshard", "committed": committed}
        return sealed({**head, **self._document, "checksum_block": CHECKSUM_BLOCK, "files": files, "tensors": tensors})


def _as_file(shard: _Shard) -> tuple[OutputFile, list[_Entry]]:
    offsets = {name: {"saved_offsets": entry.box.offset} for name, entry in shard.entries.items()}
    metadata = {"DCP_VERSION": "1.0", SHARDING_METADATA: json.dumps(offsets), OWN_METADATA: "{}"}
    contents = {name: entry.content for name, entry in shard.entries.items()}
    # The manifest has the true dtype, so one that safetensors lacks can be declared as bytes.
    declared = {
        name: t if t.dtype.safetensors else Tensor((*t.shape, t.dtype.itemsize), DTYPES["uint8"], [])
        for name, t in contents.items()
    }
    (header, *_), names = safetensors_segments(declared, metadata)
    file = OutputFile(shard.name, [header, *(contents[name] for name in names)], CHECKSUM_BLOCK)
    return file, [shard.entries[name] for name in names]


def layout(catalog: Catalog, max_shard_size: int | None, generation: int = 1) -> Layout:
    """As a job of one rank would save it."""
    plan = Plan(catalog, lambda tensor: [(0, tensor.box, tensor)], generation, max_shard_size)
    return Layout(plan.files.get(0, []), (MANIFEST, plan.manifest))
