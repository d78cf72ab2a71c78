"""What people pass to torch.save."""

import argparse
import dataclasses
import os
import pickle
import zipfile
from pathlib import Path, PurePosixPath

import numpy
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, cut_in_half, flip_a_bit_of, not_converted, prefixed, saved, state, succeeds
from tests.support.models import Net

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@dataclasses.dataclass
class Snapshot:
    model_state: dict
    epoch: int


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-pickle",)


class HasAChildNamedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)
        self.register_buffer("cache", torch.ones(2), persistent=False)


@both_formats
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: {"model": model, "epoch": 3},
        lambda model: {"net_g": model.state_dict(), "loss": torch.tensor(0.5), "val.loss": torch.tensor(0.6)},
        lambda model: {"state_dict": model.state_dict(), "rng": torch.get_rng_state(), "hook": MakesAFolder()},
        lambda model: {**model.state_dict(), "epoch": 3},
        lambda model: (model.state_dict(), torch.optim.Adam(model.parameters()).state_dict(), 3),
        lambda model: Snapshot(model.state_dict(), 3),
        lambda model: nn.DataParallel(model),
        lambda model: prefixed("_orig_mod.module._fsdp_wrapped_module.", model.state_dict()),
    ],
)
def test_the_model_is_found(wrap, is_zip):
    source = saved("checkpoint.tar", wrap(Net()), _use_new_zipfile_serialization=is_zip)
    assert_same_tensors(converted(source), Net().state_dict())
    assert not os.path.exists("made-by-a-pickle")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickle_protocols(protocol):
    assert_same_tensors(converted(saved("model.pt", Net(), pickle_protocol=protocol)), Net().state_dict())


def test_a_real_child_named_module_stays():
    model = HasAChildNamedModule()
    assert_same_tensors(converted(saved("whole.pt", model)), model.state_dict())
    assert_same_tensors(converted(saved("wrapped.pt", nn.DataParallel(model).state_dict())), model.state_dict())
    assert_same_tensors(converted(saved("bare.pt", model.state_dict()), "--like", "whole.pt"), model.state_dict())
    mixed = nn.ModuleDict({"module": nn.Linear(2, 2), "head": nn.Linear(2, 2)}).state_dict()
    assert_same_tensors(converted(saved("mixed.pt", mixed)), mixed)


@pytest.mark.parametrize("to", ["safetensors", "torch", "hf", "dcp", "sharded"])
def test_our_own_output_is_not_stripped_again(to):
    model = HasAChildNamedModule()
    succeeds("convert", saved("whole.pt", model), "output", "--to", to)
    assert_same_tensors(converted("output"), model.state_dict())


def test_several_entries_that_could_be_the_model():
    assert_same_tensors(converted(saved("a.pt", {"ema": state(1), "model": state(2)}), notice="ema"), state(2))
    assert_same_tensors(converted("a.pt", "--key", "ema"), state(1))
    not_converted("names no entry.*'ema'", "a.pt", "--key", "emma")
    not_converted("several entries.*--key", saved("gan.pt", {"generator": state(1), "critic": state(2)}))
    assert_same_tensors(
        converted("gan.pt", "--key", "."), prefixed("generator.", state(1)) | prefixed("critic.", state(2))
    )


def test_other_entries_survive():
    extra = {"epoch": 3, "best": float("inf"), "seen": {1: (2, "x")}, "blob": b"\0\xff", "empty": None}
    odd = {"args": argparse.Namespace(lr=0.1), "mean": numpy.arange(3.0), "hook": MakesAFolder()}
    outcome = succeeds("convert", saved("a.pt", {"model": state(), **extra, **odd}), "b.pt", "--part", "all")
    written = torch.load("b.pt", weights_only=True)
    assert {key: written[key] for key in extra} == extra
    assert (written["args"], written["mean"].tolist(), written["hook"]) == ({"lr": 0.1}, [0, 1, 2], None)
    assert "mkdir" in outcome.err
    assert unshard.open("b.pt").extra["args"] == odd["args"]
    converted("a.pt", notice="Left out.*'epoch'")


@both_formats
def test_views_and_ties(is_zip):
    base = torch.arange(60.0).reshape(3, 4, 5)
    views = {"a.whole": base, "a.tied": base, "a.turned": base.permute(2, 0, 1), "a.part": base[1:, ::2, 3]}
    views |= {"a.expanded": base[0, 0].expand(4, 5), "a.empty": torch.empty(0), "a.void": torch.empty(0)}
    views["a.conjugate"] = torch.complex(base, base).conj()
    succeeds("convert", saved("views.pt", views, _use_new_zipfile_serialization=is_zip), "out.pt")
    written = torch.load("out.pt", weights_only=True)
    assert_same_tensors(written, views)
    assert written["a.tied"].data_ptr() == written["a.whole"].data_ptr() != written["a.turned"].data_ptr()


@pytest.mark.parametrize(
    "tensor, reason",
    [(torch.empty(2, device="meta"), "meta"), (torch.eye(2).to_sparse(), "sparse")],
)
def test_tensors_without_plain_values(tensor, reason):
    source = saved("model.pt", {**state(), "odd.weight": tensor})
    not_converted(f"odd.weight.*{reason}", source)
    assert_same_tensors(converted(source, "--exclude", "odd.*"), state())


def test_zero3_placeholders_are_not_weights():
    not_converted("ZeRO-3", saved("model.pt", {name: torch.empty(0) for name in state()}))


def test_names_that_collide():
    not_converted("collide", saved("model.pt", {"a._orig_mod.weight": torch.ones(1), "a.weight": torch.zeros(1)}))
    assert len(converted("model.pt", "--keep-names")) == 2


def test_a_flipped_bit():
    flip_a_bit_of(state()["head.weight"], saved("model.pt", state()))
    not_converted("model.pt.*CRC", "model.pt")
    not_converted("model.pt.*CRC", "model.pt", "--dtype", "bfloat16")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_every_truncation_is_refused(kind):
    tensors = {"a.weight": torch.ones(3), "b.weight": torch.zeros(2)}
    if kind == "safetensors":
        save_file(tensors, "whole")
    else:
        saved("whole", tensors, _use_new_zipfile_serialization=kind == "zip")
    data = Path("whole").read_bytes()
    for length in range(0, len(data), 7):
        Path("cut").write_bytes(data[:length])
        with pytest.raises(unshard.DamageError):
            unshard.convert("cut", "out.pt", sync=False)
    cut_in_half("whole")
    not_converted("truncated", "whole")


def test_files_that_are_something_else():
    Path("page.pt").write_text("<!DOCTYPE html>" * 10)
    not_converted("not a checkpoint", "page.pt")
    Path("plain.pkl").write_bytes(pickle.dumps(list(range(99))))
    not_converted("not one from torch.save", "plain.pkl")
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.write(saved("model.pt", state()))
    not_converted("unpack", "archive.zip")
    torch.jit.script(nn.Linear(2, 2)).save("script.pt")
    not_converted("TorchScript", "script.pt")
    not_converted("no tensors", saved("numbers.pt", {"epoch": 3}))


def test_a_path_keeps_its_class():
    torch.save({"model": {"fc.weight": torch.ones(2, 2)}, "data": Path("a/b"), "key": PurePosixPath("c")}, "last.pt")
    extra = unshard.open("last.pt").extra
    assert [(type(path), str(path)) for path in extra.values()] == [(type(Path()), "a/b"), (PurePosixPath, "c")]
