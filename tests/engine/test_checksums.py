"""The checksums in unshard's safetensors files, and that no reader gives a value before its checksum holds."""

import json
import struct
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks
from unshard.storage.local.files import LocalFile


def tied():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    net.register_buffer("nothing", torch.empty(0))
    net.register_buffer("flags", torch.ones(3, dtype=torch.bool))
    return net


def flip(path, at, mask=1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= mask
    Path(path).write_bytes(data)


def test_every_flipped_bit_in_a_safetensors_file_is_refused():
    unshard.save("m.safetensors", net := tied())
    assert_same_tensors(load_file("m.safetensors"), net.state_dict())
    assert unshard.verify("m.safetensors").unchecked == []
    for at in range(Path("m.safetensors").stat().st_size):
        flip("m.safetensors", at, 1 << at % 8)
        with pytest.raises((unshard.DamageError, unshard.UnsupportedError)):
            unshard.convert("m.safetensors", "out.pt", sync=False)
        flip("m.safetensors", at, 1 << at % 8)


def with_the_library(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


def with_json(path, **style):
    data = Path(path).read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.dumps(json.loads(data[8:end]), **style).encode()
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + data[end:])


@pytest.mark.parametrize("rewrite", [with_the_library, with_json, lambda path: with_json(path, separators=(",", ":"))])
@pytest.mark.parametrize(("path", "file"), [("m.safetensors", "m.safetensors"), ("hf", "hf/model.safetensors")])
def test_a_file_that_another_tool_has_changed_is_not_damaged(rewrite, path, file):
    unshard.save(path, net := tied(), to="hf" if path == "hf" else None)
    rewrite(file)
    flip(file, Path(file).read_bytes().index(net[0].weight.detach().numpy().tobytes()))  # one of two tied names
    result = unshard.verify(path)
    assert result.ok and result.unchecked == [file]
    assert_same_tensors({name: t.torch() for name, t in unshard.open(path).model.items()}, load_file(file))


def test_a_stream_to_a_store_gets_the_same_header():
    torch.save({"a.weight": torch.randn(1500, 1500), "a.bias": torch.randn(3)}, "m.pt")
    for dest in ("m.safetensors", "memory://checksums.safetensors"):
        unshard.convert("m.pt", dest)
    assert fsspec.filesystem("memory").cat("/checksums.safetensors") == Path("m.safetensors").read_bytes()
    fsspec.filesystem("memory").rm("/checksums.safetensors")


@pytest.fixture
def damaged_views():
    """Four views of one storage, which has one checksum. The first value of the first is wrong."""
    flat = torch.randn(4, 1 << 21, generator=torch.Generator().manual_seed(0))
    torch.save({f"{index}.weight": row for index, row in enumerate(flat)}, "m.pt")
    flip("m.pt", Path("m.pt").read_bytes().index(flat[0, :16].numpy().tobytes()))
    return Path("m.pt").absolute()


def load_first(path, **options):
    net = nn.Sequential(nn.LayerNorm(1 << 21, bias=False))
    unshard.load(path, net, strict=False, **options)


@pytest.mark.parametrize(
    "read",
    [
        lambda path, **options: unshard.open(path, **options).model["0.weight"][:10].torch(),
        lambda path, **options: next(unshard.stream(path, **options)),
        load_first,
    ],
    ids=["slice", "stream", "load"],
)
def test_a_part_waits_for_the_checksum_of_the_whole(damaged_views, read):
    with pytest.raises(unshard.DamageError, match="CRC mismatch"):
        read(damaged_views)
    read(damaged_views, check_slices=False)


def load_and_tell(path):
    with pytest.raises(unshard.DamageError, match="CRC mismatch"):
        load_first(path)
    return True


def test_what_no_rank_wants_is_read_for_the_checksum(damaged_views):
    assert run_ranks(2, load_and_tell, damaged_views) == [True, True]


def test_a_checksum_is_read_once_for_all_slices(monkeypatch):
    torch.save({"w": torch.zeros(100, 50_000)}, "m.pt")
    weight, sizes, read_into = unshard.open("m.pt").model["w"], [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda f, at, out: sizes.append(len(out)) or read_into(f, at, out))
    for row in range(10):
        weight[row].numpy()
    assert 20_000_000 <= sum(sizes) < 23_000_000
