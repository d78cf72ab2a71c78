"""What keeps unshard fast, counted and not timed."""

import subprocess
import sys

import torch

import unshard
from benchmarks import large_job
from tests.files.helpers import saved
from unshard.catalog import LazyPieces


def test_a_plain_copy_imports_neither_numpy_nor_torch():
    program = "import sys, unshard; unshard.convert(*sys.argv[1:]); print({'numpy', 'torch'} & sys.modules.keys())"
    source = saved("model.pt", {"fc.weight": torch.ones(3, 2)})
    assert subprocess.check_output([sys.executable, "-c", program, source, "out.safetensors"], text=True) == "set()\n"


def test_a_slice_of_a_large_job_makes_only_its_own_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(large_job, "NAMES", large_job.NAMES[:3])
    large_job.save(tmp_path, 200, {})
    made, make = [], LazyPieces.__getitem__
    monkeypatch.setattr(LazyPieces, "__getitem__", lambda self, number: made.append(number) or make(self, number))
    rows = unshard.open(tmp_path).model[large_job.NAMES[2]][150:152].numpy().view("u4")
    assert rows[:, 0].tolist() == [150 * large_job.TENSORS + 2, 151 * large_job.TENSORS + 2]
    assert set(made) <= {0, 150, 151}  # the first tells whether the tensor is remote
