"""Writing small checkpoints into the working folder, and running the command on them."""

import os
import re
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load

from tests.support.command import command
from tests.support.models import Net


def state(seed=0, **options):
    """The weights of a `Net` without ties, so that they can be cut into stages."""
    return Net(seed, tied=False, **options).state_dict()


def stages(count, seed=0):
    return [Net(seed, tied=False).as_stage(index, count).state_dict() for index in range(count)]


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def saved(path, value, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def saved_dcp(path, value):
    dcp.save(value, checkpoint_id=path, no_dist=True)
    return Path(path)


def succeeds(*arguments):
    outcome = command(*arguments)
    assert outcome.code == 0, outcome.err
    return outcome


def converted(source, *options, notice=None):
    """The tensors that `convert` makes of one source or a list, as the safetensors library reads them."""
    sources = source if isinstance(source, list) else [source]
    outcome = succeeds("convert", *sources, "-o", "converted.safetensors", "--no-sync", *options)
    assert notice is None or re.search(notice, outcome.err), outcome.err
    tensors = load(Path("converted.safetensors").read_bytes())
    os.remove("converted.safetensors")
    return tensors


def files_here():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(message, *arguments):
    """The command exits 2 with one line, and changes nothing in the working folder."""
    before = files_here()
    outcome = command(*arguments)
    assert (outcome.code, outcome.out) == (2, ""), outcome
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1, outcome.err
    assert re.search(message, outcome.err), outcome.err
    assert files_here() == before


def not_converted(message, source, *options):
    sources = source if isinstance(source, list) else [source]
    refused(message, "convert", *sources, "-o", "new/converted.safetensors", *options)


def flip_a_bit_of(tensor, path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(tensor.numpy().tobytes()) + 1] ^= 1
    Path(path).write_bytes(data)


def cut_in_half(path):
    os.truncate(path, os.path.getsize(path) // 2)
