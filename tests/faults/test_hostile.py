"""Files made to do harm."""

import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

import unshard
from tests.support.command import command
from unshard.formats.sharded.reader import sealed


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_no_pickled_code_runs(tmp_path, zipped, protocol):
    mark = tmp_path / "ran"
    calls = [Runs(os.mkdir, (str(mark),)), Runs(exec, (f"open({str(mark)!r}, 'w')",)), Runs(__import__, ("this",))]
    state = {"model": {"fc.weight": torch.ones(2)}, "hooks": calls}
    torch.save(state, tmp_path / "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    unshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", part="all")
    out = torch.load(tmp_path / "out.pt", weights_only=False)
    assert out["model_state_dict"]["fc.weight"].tolist() == [1, 1] and out["hooks"] == [None] * 3
    assert not mark.exists() and "this" not in sys.modules


@pytest.mark.parametrize("escape", ["../{}", "sub/../../{}", "{absolute}"])
def test_no_name_reaches_outside_the_folder(samples, tmp_path, escape):
    def moved_out(folder, name):
        shutil.move(folder / name, tmp_path / name)
        return escape.format(name, absolute=tmp_path / name)

    hf, own, dcp = (shutil.copytree(samples / name, tmp_path / name) for name in ("hf", "unshard", "dcp"))
    index, name = hf / "model.safetensors.index.json", min(hf.glob("*.safetensors")).name
    index.write_text(index.read_text().replace(name, moved_out(hf, name)))
    manifest = json.loads((own / "unshard.json").read_text())
    del manifest["crc32"]
    manifest["files"][0]["name"] = moved_out(own, manifest["files"][0]["name"])
    (own / "unshard.json").write_bytes(sealed(manifest))
    metadata, outside = pickle.loads((dcp / ".metadata").read_bytes()), moved_out(dcp, "__0_0.distcp")
    for place in metadata.storage_data.values():
        place.relative_path = outside if place.relative_path == "__0_0.distcp" else place.relative_path
    (dcp / ".metadata").write_bytes(pickle.dumps(metadata))
    for folder in (hf, own, dcp):
        with pytest.raises(unshard.DamageError, match="outside its folder"):
            unshard.open(folder)


def test_symlinks_as_in_the_hugging_face_cache_work(samples, tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for number, path in enumerate((samples / "hf").iterdir()):
        shutil.copy(path, tmp_path / f"blobs/{number}")
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{number}")
    assert unshard.diff(tmp_path / "snapshot", samples / "zip.pt").equal


def test_names_print_as_text(tmp_path):
    name = "[red]a\x1b[2J\x07\nerror: forged\u202e.weight"
    torch.save({name: torch.tensor(float("nan"))}, tmp_path / "a.pt")
    torch.save({"b.weight": torch.ones(1)}, tmp_path / "b.pt")
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    for arguments in (["inspect", a], ["verify", a], ["diff", a, b], ["convert", a, tmp_path / "c.pt", "--like", b]):
        outcome = command(*arguments)
        said = outcome.out + outcome.err
        assert "[red]a\\x1b[2J" in said and said.replace("\n", "").isprintable() and "\nerror: forged" not in said


def zipped(data):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x02" + data + b".")

    return write


def safetensors(header, declared=None):
    return lambda path: path.write_bytes(struct.pack("<Q", declared or len(header)) + header)


def sparse_metadata(path):
    path.mkdir()
    with (path / ".metadata").open("wb") as file:
        file.truncate(5 << 30)


def repeated_chunks(path):
    """Two hundred million chunks in a few megabytes: every entry refers to one list, which is read in bulk."""
    chunks = [ChunkStorageMetadata(torch.Size([0]), torch.Size([1])) for _ in range(10_000)]
    entry = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size([1]), chunks)
    entries = {f"w{number}": entry for number in range(20_000)}
    places = {MetadataIndex(key, [0]): _StorageInfo("__0_0.distcp", start, 1) for start, key in enumerate(entries)}
    path.mkdir()
    (path / ".metadata").write_bytes(pickle.dumps(Metadata(entries, None, places)))
    (path / "__0_0.distcp").write_bytes(bytes(len(entries)))


def doubling(times):
    """A tuple that holds the one before it twice, and so on."""
    return b"K\x01" + b"q\x00h\x00\x86" * times


BOMBS = {
    "memo index": zipped(b"Nr\xff\xff\xff\xff"),
    "declared bytes": zipped(b"\x8e" + struct.pack("<Q", 1 << 50)),
    "deep lists": zipped(b"]" * 200_000 + b"a" * 199_999),
    "deep marks": zipped(b"(" * 200_000),
    "deep key": zipped(b"}N" + b"\x85" * 500_000 + b"Ns"),
    "doubling value": zipped(doubling(60)),
    "doubling key": zipped(b"}" + doubling(60) + b"Ns"),
    "bytearray of a size": zipped(b"cbuiltins\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R"),
    "metadata size": sparse_metadata,
    "repeated chunks": repeated_chunks,
    "header size": safetensors(b"{" + b" " * 64, 1 << 39),
    "header nesting": safetensors(b'{"a":' + b"[" * 200_000),
    "shape": safetensors(json.dumps({"a": {"dtype": "U8", "shape": [1 << 40] * 8, "data_offsets": [0, 0]}}).encode()),
    "dimensions": safetensors(json.dumps({"a": {"dtype": "U8", "shape": [0] * 99, "data_offsets": [0, 0]}}).encode()),
    "expansion": lambda path: torch.save({"a.weight": torch.zeros(1).expand(1 << 40)}, path),
}
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from unshard.cli.main import main
main()
"""


@pytest.mark.parametrize("name", BOMBS)
def test_what_is_past_the_limits_is_refused_under_a_cap_on_memory_and_time(tmp_path, name):
    BOMBS[name](tmp_path / "bomb")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "convert", tmp_path / "bomb", tmp_path / "out.pt"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stderr.startswith("error: ") and "Out of memory" not in done.stderr, (
        done.stderr[-500:]
    )
    assert os.listdir(tmp_path) == ["bomb"]
