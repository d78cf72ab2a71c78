"""Reads each kind of output with the library that users will read it with."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file


def _with_dcp(reader):
    entries = reader.read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


ORACLES = {
    "safetensors": load_file,
    "torch": lambda path: torch.load(path, weights_only=True),
    "hf": lambda path: {name: t for file in Path(path).glob("*.safetensors") for name, t in load_file(file).items()},
    "dcp": lambda path: _with_dcp(dcp.FileSystemReader(path)),
    "sharded": lambda path: _with_dcp(dcp.HuggingFaceStorageReader(str(path))),
}
