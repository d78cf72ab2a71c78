"""What keeps unshard fast, counted and not timed."""

import subprocess
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import unshard
from benchmarks import large_save
from benchmarks.large_checkpoint import names_of
from tests.support.deepspeed_files import write_zero3
from tests.support.files import saved
from unshard.catalog import LazyPieces
from unshard.containers.chunk import ChunkReader
from unshard.storage import Storage
from unshard.storage.local.files import LocalLocation
from unshard.storage.threads import at_once


def test_a_plain_command_loads_nothing_that_it_does_without():
    slow = ["unshard.edits.recipes.frameworks.megatron", "fsspec", "numpy", "rich", "torch"]
    program = f"""
import sys
before = set(sys.modules)
from unshard.cli.main import run
assert run(sys.argv[1:]) == 0
print(sorted((sys.modules.keys() - before) & set({slow})))
"""
    source = saved("model.pt", {"fc.weight": torch.ones(2, 2)})
    for words in (["inspect", source], ["convert", source, "out.safetensors"]):
        assert subprocess.check_output([sys.executable, "-c", program, *words], text=True).endswith("\n[]\n")


@pytest.mark.parametrize("kind", ["torch", "zero3"])
def test_a_plain_copy_imports_neither_numpy_nor_torch(kind, tmp_path):
    program = "import sys, unshard; unshard.convert(*sys.argv[1:]); print({'numpy', 'torch'} & sys.modules.keys())"
    weights = {"fc.weight": torch.arange(35.0).view(7, 5)}
    if kind == "zero3":
        (source := tmp_path / "global_step1").mkdir()
        write_zero3(source, weights, ranks=3)
    else:
        source = saved("model.pt", weights)
    assert subprocess.check_output([sys.executable, "-c", program, source, "out.safetensors"], text=True) == "set()\n"
    assert load_file("out.safetensors")["fc.weight"].equal(weights["fc.weight"])


def test_a_slice_of_a_large_job_makes_only_its_own_pieces(tmp_path, monkeypatch):
    large_save.save(tmp_path, ranks=200, tensors=3, with_files=True)
    made, make = [], LazyPieces.__getitem__
    monkeypatch.setattr(LazyPieces, "__getitem__", lambda self, number: made.append(number) or make(self, number))
    rows = unshard.open(tmp_path).model[names_of(3)[2]][150:152].numpy()
    assert rows[:, 0].tolist() == [550, 551]
    assert set(made) <= {0, 150, 151}  # the first tells whether the tensor is remote


def test_threads_that_want_one_chunk_locate_it_once(monkeypatch):
    asked = []
    monkeypatch.setattr(ChunkReader, "_locate", lambda _, *chunk: (asked.append(chunk), time.sleep(0.05)))
    reader = ChunkReader()
    at_once([0, 100] * 4, lambda start: reader.locate("file", start, 100, (2,), "float32"))
    assert len(asked) == 2


def test_threads_that_open_a_file_at_once_share_its_checksums(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"data")
    location, both = Storage().locate(str(tmp_path / "file")), threading.Barrier(2, timeout=60)

    def stat(self, stat=LocalLocation.stat):
        both.wait()
        return stat(self)

    monkeypatch.setattr(LocalLocation, "stat", stat)
    first, second = at_once([0, 1], lambda _: location.open())
    assert first is second
