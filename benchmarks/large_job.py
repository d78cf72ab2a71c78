"""The metadata of a large job, simulated in one process: `python -m benchmarks.large_job FOLDER RANKS` prints JSON.

The job has 1,000 tensors, of which each rank holds one row. Its files are real, and far more than may be open at once.
"""

import json
import pickle
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy
import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, FileSystemReader, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

import unshard
from unshard.catalog import Box, Catalog, Held, Info, Origin, Piece, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.collector import collector_paused
from unshard.catalog.dtypes import DTYPES
from unshard.edits.options import Edits
from unshard.engine import Budget, Reader, write_files
from unshard.formats.sharded.writer import ShardFiles
from unshard.live.saving import sharded as save_sharded
from unshard.live.saving.description import Description
from unshard.live.saving.job_catalog import Merger
from unshard.storage import Storage

TENSORS, WIDTH = 1000, 16
NAMES = [f"layers.{number}.weight" for number in range(TENSORS)]


def description_of(rank, ranks):
    box, dtype = Box((rank, 0), (1, WIDTH)), DTYPES["float32"]
    model = {name: Tensor((ranks, WIDTH), dtype, [Piece(box, Held(rank, key))]) for key, name in enumerate(NAMES)}
    part = Catalog(Info(RUNNING_JOB, ranks), model, plain=True, origin=Origin(f"rank {rank}"))
    return Description([part], 1, False, set(), (f"node {rank // 8}", ""), [frozenset()])


def write_dcp(folder, ranks):
    """Only the metadata, in torch's own classes, and data files that are holes of the right size."""
    entries, places, chunk_bytes = {}, {}, 1600
    for key, name in enumerate(NAMES):
        chunks = [ChunkStorageMetadata(torch.Size((rank, 0)), torch.Size((1, WIDTH))) for rank in range(ranks)]
        entries[name] = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size((ranks, WIDTH)), chunks)
        for rank, chunk in enumerate(chunks):
            place = _StorageInfo(sys.intern(f"__{rank}_0.distcp"), key * chunk_bytes, chunk_bytes)
            places[MetadataIndex(name, chunk.offsets, rank)] = place
    folder.mkdir(parents=True)
    (folder / ".metadata").write_bytes(pickle.dumps(Metadata(entries, {name: (name,) for name in NAMES}, places)))
    for rank in range(ranks):
        with (folder / f"__{rank}_0.distcp").open("wb") as file:
            file.truncate(TENSORS * chunk_bytes)


@contextmanager
def timed(seconds, label):
    started = time.perf_counter()
    yield
    seconds[label] = time.perf_counter() - started


def save(path, ranks, seconds):
    messages = [pickle.dumps(description_of(rank, ranks)) for rank in range(ranks)]
    with timed(seconds, "save: rank 0 merges and plans"), collector_paused():
        merger = Merger(Edits, lambda: None)
        merger.merge(list(map(pickle.loads, messages)))
        plan = save_sharded.plan(merger.settle([{}] * ranks).catalog, ranks, None)
        messages = list(map(pickle.dumps, plan.shares))

    folder, receipts = Storage().locate(path), []
    for message in messages:
        with timed(seconds, "save: any other rank"), collector_paused():
            own = ShardFiles(pickle.loads(message))
            reader = Reader(Budget.of(), lambda held, _, out: out.fill(held.rank * TENSORS + held.key))
            checksums = write_files(own.files, lambda name, n: (folder / name).create(n, sync=False), reader)
            receipts.append(pickle.dumps(own.receipt(checksums)))
    with timed(seconds, "save: rank 0 writes the manifest"), collector_paused():
        (folder / "unshard.json").write(plan.manifest(list(map(pickle.loads, receipts))), sync=False)


def main(path, ranks):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    seconds = {}
    save(path, ranks, seconds)
    with timed(seconds, "load: a rank opens and reads its slices"):
        checkpoint = unshard.open(path)
        rows = [checkpoint.model[name][ranks - 1].numpy() for name in NAMES]
    assert [int(row.view("u4")[0]) for row in rows] == [(ranks - 1) * TENSORS + key for key in range(TENSORS)]
    del checkpoint
    with timed(seconds, "convert"):
        unshard.convert(path, path / "plain.safetensors", sync=False)
    last = unshard.open(path / "plain.safetensors").model[NAMES[-1]].numpy().view("u4")[:, 0]
    assert (last == numpy.arange(1, ranks + 1) * TENSORS - 1).all()

    with collector_paused():
        write_dcp(path / "dcp", ranks)
    with timed(seconds, "DCP: open and plan a conversion"):
        assert unshard.convert(path / "dcp", path / "dry.safetensors", dry_run=True).tensors == TENSORS
    with timed(seconds, "DCP: torch's `read_metadata`, for comparison"):
        assert len(FileSystemReader(path / "dcp").read_metadata().storage_data) == ranks * TENSORS
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
