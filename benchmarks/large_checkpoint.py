"""Writes a DCP checkpoint with a large job's metadata: `python -m benchmarks.large_checkpoint RANKS FOLDER`.

One process writes it, with torch's own classes. The data is tiny: each rank has one row of each tensor, and the rows
count up from tensor to tensor.
"""

import io
import pickle
import struct
import sys
import zlib
from pathlib import Path

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from unshard.catalog.collector import collector_paused

TENSORS, WIDTH = 1100, 16


def names_of(tensors):
    return [f"layers.{number // 9}.projection_{number % 9}.weight" for number in range(tensors)]


def _chunks():
    """Returns a function that gives what `torch.save` writes for a row of one value, without its cost."""

    def data_and_crc(value):
        data = struct.pack("<f", value) * WIDTH
        return data, struct.pack("<I", zlib.crc32(data))

    torch.save(torch.full((1, WIDTH), 0.1), saved := io.BytesIO())
    sample, sample_crc = data_and_crc(0.1)
    head, rest = saved.getvalue().split(sample)
    between = rest.split(sample_crc)

    def chunk(value):
        data, crc = data_and_crc(value)
        return head + data + crc.join(between)

    return chunk


@collector_paused()
def write_dcp(folder, ranks, tensors, adam=False):
    """Adam's moments are described, and are holes in the files."""
    names, chunk = names_of(tensors), _chunks()
    paths = [("model", name) for name in names]
    paths += [("optimizer", "state", name, kind) for name in names for kind in ("exp_avg", "exp_avg_sq") if adam]
    keys, size, shape = [".".join(path) for path in paths], len(chunk(0)), torch.Size((ranks, WIDTH))
    entries = {key: TensorStorageMetadata(TensorProperties(torch.float32), shape, []) for key in keys}
    places = {}
    folder.mkdir(parents=True)
    for rank in range(ranks):
        name = f"__{rank}_0.distcp"
        for number, path in enumerate(paths):
            key = ".".join(path)  # each rank sends strings of its own, which the pickle therefore spells out again
            entries[key].chunks.append(ChunkStorageMetadata(torch.Size((rank, 0)), torch.Size((1, WIDTH))))
            places[MetadataIndex(key, (rank, 0), rank)] = _StorageInfo(name, number * size, size)
        with (folder / name).open("wb") as file:
            file.writelines(chunk(number * ranks + rank) for number in range(tensors))
            file.truncate(len(keys) * size)
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(Metadata(entries, dict(zip(keys, paths, strict=True)), places), file)


if __name__ == "__main__":
    write_dcp(Path(sys.argv[2]), int(sys.argv[1]), TENSORS, adam=True)
