"""Fails unless two outputs hold the same model, by torch's and safetensors' own readers."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def load(path):
    if path.is_dir():
        return {name: tensor for file in path.glob("*.safetensors") for name, tensor in load_file(file).items()}
    if path.suffix == ".safetensors":
        return load_file(path)
    state = torch.load(path, mmap=True)
    return state.get("model", state)


if __name__ == "__main__":
    ours, theirs = (load(Path(path)) for path in sys.argv[1:])
    if ours.keys() != theirs.keys() or not all(torch.equal(t, theirs[name].to(t.dtype)) for name, t in ours.items()):
        sys.exit(f"{sys.argv[1]} and {sys.argv[2]} differ")
