import json
import subprocess
import sys
import threading
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import adam, new_net, shard, single_process, start
from tests.support.models import Net, train
from tests.support.old_torch import IS_OLD
from tests.support.ranks import run_ranks

VALUES = {
    "tuple": (1, (2.5, None), [True]),
    "set": {1, "a", (2, 3)},
    "frozen": frozenset({4}),
    "integer keys": {1: "a", (2, 3): "b"},
    "counter": Counter({5: 2}),
    "ordered": OrderedDict(b=1, a=2),
    "bytes": b"\x00\xff",
    "large": -(2**100),
    "infinite": float("-inf"),
    "complex": 1 + 2j,
    "arguments": Namespace(lr=0.1, data=Path("a/b"), dtype=torch.bfloat16, device=torch.device("cpu")),
    "scalar": numpy.float32(0.1),
    "looks tagged": {"tuple": [1]},
}


@pytest.mark.parametrize("name", ["folder", "file.pt"])
def test_types_survive(tmp_path, name):
    array, tensor = numpy.arange(6, dtype="uint16").reshape(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16)
    extra = VALUES | {"nan": float("nan"), "array": array, "tensors": [tensor, torch.empty(0, 2)]}
    unshard.save(tmp_path / name, Net(), extra=extra, per_rank={"own": VALUES})
    report = unshard.load(tmp_path / name, Net(1))
    for got in (report.extra, report.per_rank["own"]):
        assert {key: (type(got[key]), got[key]) for key in VALUES} == {key: (type(v), v) for key, v in VALUES.items()}
    assert report.extra["nan"] != report.extra["nan"]
    assert report.extra["array"].dtype == array.dtype and (report.extra["array"] == array).all()
    assert_same_tensors(dict(enumerate(report.extra["tensors"])), dict(enumerate(extra["tensors"])))


@pytest.mark.parametrize("value", [object(), {"deep": [len]}, numpy.array([None]), torch.Generator(), {object(): 1}])
def test_other_types_are_refused_before_anything_is_written(tmp_path, value):
    with pytest.raises(unshard.UnsupportedError, match=r"extra\['bad'\].*cannot be saved"):
        unshard.save(tmp_path / "run/step", Net(), extra={"bad": value})
    assert not list(tmp_path.iterdir())


def save_plain_files(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    job = start("fsdp2", tied=True)
    loss = torch.tensor(job.train(range(2))[-1])
    unshard.save(folder / "all.pt", job.model, job.optimizer, extra={"epoch": 3, "loss": loss})
    unshard.save(folder / "model.pt", job.model)
    unshard.save(folder / "model.safetensors", job.model, dtype="bfloat16", keep_dtype="gate.*", memory="2MB")
    unshard.save(folder / "dcp", job.model, to="dcp")
    unshard.save(folder / "sharded", job.model, job.optimizer, max_shard_size="2kB")
    with pytest.raises(unshard.UsageError, match="holds only a model"):
        unshard.save(folder / "no.safetensors", job.model, job.optimizer)

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))
    logits = llama(torch.arange(5)[None]).logits.detach()
    torch.distributed.fsdp.fully_shard(llama)
    unshard.save(folder / "hf", llama, to="hf", max_shard_size=1000)
    return {
        name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in job.model.state_dict().items()
    }, logits


def test_stock_readers_open_what_is_saved(tmp_path):
    from transformers import AutoModelForCausalLM

    want, logits = run_ranks(3, save_plain_files, tmp_path)[0]
    everything = torch.load(tmp_path / "all.pt", weights_only=True)
    assert list(everything) == ["model_state_dict", "optimizer_state_dict", "epoch", "loss"]
    assert_same_tensors(everything["model_state_dict"], want)
    model = torch.load(tmp_path / "model.pt", weights_only=True, mmap=True)
    assert_same_tensors(model, want)
    assert model["head.weight"].data_ptr() == model["embed.weight"].data_ptr()
    cast = {name: tensor if name == "gate.weight" else tensor.bfloat16() for name, tensor in want.items()}
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), cast)
    readers = [dcp.FileSystemReader(tmp_path / "dcp")]
    readers += [] if IS_OLD else [dcp.HuggingFaceStorageReader(str(tmp_path / "sharded"))]
    for reader in readers:
        state = new_net(1).state_dict()
        dcp.load(state, storage_reader=reader, no_dist=True)
        assert_same_tensors(state, want)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(torch.arange(5)[None]).logits, logits)
    unshard.convert(tmp_path / "sharded", tmp_path / "converted.pt", part="all")
    assert unshard.diff(tmp_path / "converted.pt", tmp_path / "all.pt", part="optimizer").equal
    assert unshard.verify(tmp_path / "sharded").ok


def save_replicated(folder):
    torch.manual_seed(0)
    unshard.save(folder, DistributedDataParallel(nn.Sequential(*(nn.Linear(100, 100) for _ in range(9)))))


def test_replicas_are_written_once_and_spread(tmp_path):
    run_ranks(3, save_replicated, tmp_path / "saved")
    files = [load_file(path) for path in (tmp_path / "saved").glob("*.safetensors")]
    assert sum(map(len, files)) == 18
    assert [sum(name.endswith("weight") for name in file) for file in files] == [3, 3, 3]
    info = unshard.open(tmp_path / "saved").info
    assert (info.world_size, info.nodes, info.versions["torch"]) == (3, 1, torch.__version__)


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_keep_prunes_only_our_own_of_the_same_series(tmp_path, suffix):
    assert unshard.latest(tmp_path / "absent") is None and unshard.latest(tmp_path) is None
    unshard.save(tmp_path / "best", Net())
    unshard.convert(tmp_path / "best", tmp_path / "step-0", to="sharded")
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1/notes.txt").write_text("mine")
    torch.save(Net().state_dict(), tmp_path / "step-2.pt")
    net = Net()
    for step in (30, 100, 40, 50):  # the order of commits counts, not the number
        if step == 40:
            unshard.load(tmp_path / f"step-30{suffix}", net)
        unshard.save(tmp_path / f"step-{step}{suffix}", net, extra={"step": step}, keep=2)
        assert unshard.latest(tmp_path) == str(tmp_path / f"step-{step}{suffix}")
    unshard.save(tmp_path / "export.safetensors", Net())
    assert unshard.latest(tmp_path) == str(tmp_path / f"step-50{suffix}")
    kept = {"best", "step-0", "step-1", "step-2.pt", f"step-40{suffix}", f"step-50{suffix}", "export.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_an_unfinished_checkpoint_is_skipped_and_can_be_saved_again(tmp_path):
    for step in (1, 2):
        unshard.save(tmp_path / f"step-{step}", Net(step))
    (tmp_path / "step-2/unshard.json").unlink()
    assert unshard.latest(tmp_path) == str(tmp_path / "step-1")
    with pytest.raises(unshard.DamageError, match="did not finish"):
        unshard.load(tmp_path / "step-2", Net())
    unshard.save(tmp_path / "step-2", Net(3))
    assert_same_tensors(
        *(
            unshard.gather(Net(3), into=Net).state_dict(),
            {n: t.torch() for n, t in unshard.open(tmp_path).model.items()},
        )
    )
    assert len(list((tmp_path / "step-2").glob("*.safetensors"))) == 2  # the first one's manifest may be on its way
    unshard.save(tmp_path / "step-2", Net(3), overwrite=True)
    assert len(list((tmp_path / "step-2").glob("*.safetensors"))) == 1


def test_overwriting_is_asked_for_and_leaves_other_files(tmp_path):
    unshard.save(tmp_path, Net())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(unshard.UsageError, match="overwrite=True"):
        unshard.save(tmp_path, Net(1))
    unshard.save(tmp_path, Net(1), overwrite=True)
    net = Net(2)
    unshard.load(tmp_path, net)
    assert_same_tensors(net.state_dict(), Net(1).state_dict())
    listed = {entry["name"] for entry in json.loads((tmp_path / "unshard.json").read_text())["files"]}
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*.*")} == listed | {"notes.txt", "unshard.json"}


def train_during_background_saves(folder):
    import os

    release, write = threading.Event(), os.pwrite
    os.pwrite = lambda *arguments: release.wait() and write(*arguments)
    for name in ("folder", "file.pt"):
        job, history = start("fsdp2"), [1]
        job.train(range(2))
        release.clear()
        future = unshard.save(folder / name, job.model, job.optimizer, extra={"history": history}, background=True)
        history.append(2)
        job.train(range(2, 4))
        assert unshard.state_dict(job.model, everywhere=True) and not future.done()
        dist.barrier()
        release.set()
        unshard.save(folder / f"later-{name}", job.model, job.optimizer, background=True).result()
        assert future.done() and future.result() is None


def test_a_background_save_writes_the_moment_of_the_call(tmp_path):
    run_ranks(2, train_during_background_saves, tmp_path)
    for name, steps in {"folder": 2, "file.pt": 2, "later-folder": 4, "later-file.pt": 4}.items():
        net = new_net(1)
        optimizer = adam(net.parameters())
        report = unshard.load(tmp_path / name, net, optimizer)
        assert report.extra == ({"history": [1]} if steps == 2 else {})
        assert train(net, optimizer, [7, 8]) == pytest.approx(train(*single_process(range(steps)), [7, 8]), rel=1e-5)


def fail_in_the_background(folder):
    import os

    def full(*_):
        raise OSError(28, "No space left on device")

    model, write = shard(Net()), os.pwrite
    os.pwrite = full if dist.get_rank() == 1 else write
    with pytest.raises(unshard.StorageError, match="No space left"):
        unshard.save(folder / "seen", model, background=True).result()
    unshard.save(folder / "unseen", model, background=True)
    with pytest.raises(unshard.StorageError, match=r"background save before this call failed.*No space left"):
        unshard.save(folder / "next", model)
    os.pwrite = write
    unshard.save(folder / "next", model)


def test_a_background_failure_is_raised_by_the_future_or_the_next_save(tmp_path):
    run_ranks(2, fail_in_the_background, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


EXITING = """
import os, sys, time, torch, unshard
write = os.pwrite
os.pwrite = lambda *arguments: time.sleep(0.1) or write(*arguments)
unshard.save(sys.argv[1], torch.nn.Linear(2000, 2000), background=True)
if len(sys.argv) > 2:
    os.fsync = lambda _: os.stat("/absent/file")
"""


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_for_a_background_save(tmp_path, fails):
    done = subprocess.run(
        [sys.executable, "-c", EXITING, tmp_path / "step", *["fail"] * fails], capture_output=True, text=True
    )
    assert (done.returncode, "background save failed" in done.stderr) == (int(fails), fails), done.stderr
    assert (unshard.latest(tmp_path) is None) == fails


def test_trainable_only_saves_and_loads_what_trains(tmp_path):
    def lora(seed):
        net = Net(seed).requires_grad_(False)
        net.gate.requires_grad_(True)
        return net

    unshard.save(tmp_path / "adapter", lora(0), trainable_only=True)
    saved = lora(0).state_dict(keep_vars=True)
    kept = {name: one for name, one in saved.items() if one.requires_grad or not isinstance(one, torch.nn.Parameter)}
    assert unshard.open(tmp_path / "adapter").model.keys() == kept.keys()
    unshard.save(tmp_path / "whole", lora(0))
    for name in ("adapter", "whole"):
        net = lora(1)
        unshard.load(tmp_path / name, net, trainable_only=True)
        assert_same_tensors(net.state_dict(), Net(1).state_dict() | kept)
    with pytest.raises(unshard.MismatchError, match="checkpoint lacks"):
        unshard.load(tmp_path / "adapter", lora(1))


def test_files_of_weights_alone_are_found_and_pruned_but_conversions_are_not(tmp_path):
    for step in range(3):
        unshard.save(tmp_path / f"step-{step}.safetensors", Net(step), keep=1)
    assert unshard.latest(tmp_path) == str(tmp_path / "step-2.safetensors")
    unshard.convert(tmp_path / "step-2.safetensors", tmp_path / "step-0.safetensors")
    unshard.save(tmp_path / "step-3.safetensors", Net(), keep=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-0.safetensors", "step-3.safetensors"]
