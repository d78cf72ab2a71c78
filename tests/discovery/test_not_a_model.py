"""Sound files that are not the model, or hold something unknown. They are refused by name, and never called damaged."""

import gzip
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors, raw_bytes
from tests.support.files import converted, not_converted, saved, saved_dcp, state

FLAT = torch.ones(12)


def is_unsupported(source, message):
    with pytest.raises(unshard.UnsupportedError, match=message):
        unshard.convert(source, "out.safetensors")
    assert command("verify", source).code == 2


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"model": {"flat_param_0": FLAT, "layers.0.flat_param_0": FLAT}}, "fairscale"),
        ({"model": {"fc.weight": FLAT}, "shard_metadata": {"param_metadata": []}}, "fairscale"),
        ({"model": {"_fsdp_wrapped_module._fsdp_shard_FSDP_SHARD_SEPARATOR_weight": FLAT}}, "torch_xla"),
        ({"model": {"fc.weight": FLAT}, "shard_metadata": {"shard_info": {}}}, "torch_xla"),
        ({"modules": [{"handles": [{"flat_param.data": FLAT}]}]}, "FSDP's flat parameters"),
    ],
)
def test_flat_slices(tree, message):
    for rank in range(2):
        saved(f"ckpt/rank{rank}.pt", tree)
    is_unsupported("ckpt", message)
    is_unsupported(saved("one.pt", tree), message)


def test_one_placeholder_among_gathered_weights():
    lacking = state() | {"layers.1.fc.weight": torch.empty(0)}
    is_unsupported(saved("with-bias.pt", lacking), "'layers.1.fc.weight' have no elements")
    headless = saved("head.pt", state() | {"head.weight": torch.empty(0)})
    converted(headless, notice="'head.weight' have no elements")
    for option in ("--like", "--fill-from"):
        not_converted("placeholders", headless, option, saved("plain.pt", state()))


@pytest.mark.parametrize("flat", [{"fc.weight": FLAT, "fc.bias": FLAT[:3]}, {"embed_tokens.weight": FLAT}])
def test_flattened_matrices_are_refused(flat):
    not_converted("look like flattened matrices", source := saved("flat.pt", flat))
    assert converted(source, "--like", saved("plain.pt", flat)).keys() == flat.keys()


def test_a_root_unit_that_fsdp_did_not_gather_is_refused():
    layers = {f"layers.{n}.up_proj.weight": torch.ones(4, 4) for n in range(8)}
    root = {"embed_tokens.weight": torch.ones(18), "norm.weight": torch.ones(0)}
    not_converted("an FSDP job saved them without gathering", saved("root.pt", layers | root))
    assert not unshard.convert(saved("norm.pt", torch.nn.LayerNorm(4).state_dict()), "out.pt").notices


def test_files_of_other_kinds():
    Path("model.pt.gz").write_bytes(gzip.compress(saved("model.pt", state()).read_bytes()))
    Path("plain.pt").write_bytes(pickle.dumps({"numbers": list(range(99))}))
    Path("model.gguf").write_bytes(b"GGUF" + bytes(60))
    Path("model.onnx").write_bytes(b"\x08\x07\x12\x07pytorch" + bytes(60))
    numpy.save("array.npy", numpy.ones(9))
    with zipfile.ZipFile("upload.zip", "w") as archive:
        archive.write("model.pt")
    kinds = {"model.pt.gz": "gzip", "plain.pt": "pickle", "model.gguf": "GGUF", "model.onnx": "ONNX"}
    for name, kind in (kinds | {"array.npy": "numpy", "upload.zip": "unpack"}).items():
        is_unsupported(name, kind)


def test_data_in_a_run_is_no_checkpoint():
    saved("run/step-5.pt", state())
    Path("run/tokens.bin").write_bytes(pickle.dumps(list(range(99))))
    assert [Path(checkpoint.path).name for checkpoint in unshard.checkpoints("run")] == ["step-5.pt"]


def test_a_dtype_that_dcp_knows_and_we_do_not():
    folder = saved_dcp("ckpt", state())
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["head.weight"].properties.dtype = torch.uint3
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    is_unsupported(folder, "torch.uint3")


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickle_protocol_1(is_zip):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    for value in (model, {"model": model.state_dict(), "done": True, "tokens": 10**12}):
        saved("old.pt", value, pickle_protocol=1, _use_new_zipfile_serialization=is_zip)
        assert_same_tensors(converted("old.pt"), model.state_dict())
    assert dict(unshard.open("old.pt").extra) == {"done": True, "tokens": 10**12}


def test_pickle_protocol_0():
    is_unsupported(saved("text.pt", state(), pickle_protocol=0), "pickle_protocol=0")


def test_four_bit_floats():
    packed = torch.arange(12, dtype=torch.uint8).view(4, 3).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, "in.safetensors")
    unshard.convert("in.safetensors", "out.pt")
    unshard.convert("out.pt", "out.safetensors")
    for result in (torch.load("out.pt")["w"], load_file("out.safetensors")["w"]):
        assert (result.dtype, result.shape) == (packed.dtype, packed.shape)
        assert raw_bytes(result.view(torch.uint8)) == bytes(range(12))


@pytest.mark.parametrize(
    ("line", "code"), [("verify a.pt >/dev/full", 2), ("convert a.pt b.pt >&-", 0), ("convert a.pt b.pt 2>&-", 0)]
)
def test_a_full_or_closed_stream_is_not_damage(line, code):
    saved("a.pt", {"model": state(), "step": 1})
    done = subprocess.run(f"{sys.executable} -m unshard {line}", shell=True, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr
    if code == 0:
        assert_same_tensors(torch.load("b.pt"), state())
