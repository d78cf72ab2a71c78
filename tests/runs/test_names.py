"""One table of names through every verb: a run's folder means `latest`, or every verb refuses it."""

import gzip
import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import unshard

# Each is oldest first.
RUNS = [
    "step-9 step-10 step-100",
    "checkpoint-900 checkpoint-1000",
    "model_500 model_600",
    "gpt_500 gpt_1000",
    "gpt2_500_sft gpt2_1000_sft",
    "900 1000",
    "iter_0000900 iter_0001000",
    "global_step20 global_step100",
    "epoch=1-step=20-loss=0.91 epoch=2-step=30-loss=0.45",
    "epoch1-batch9 epoch2-batch5",
    "ep1-ba900 ep2-ba1000",
    "checkpoint_1_1000 checkpoint_2_2000 checkpoint_2_3000",
    "ckpt_20250131_235900 ckpt_20250201_000100",
    "step-500 step-1k step-1.5k",
    "lr0.3-500 lr0.3-1000",
    "step-10 last",
]
NO_RUNS = [
    "llama-7b llama-13b",
    "seed1 seed2",
    "actor critic",
    "actor-step-100 critic-step-100",
    "actor-step-100 critic-step-100 actor-step-200",
    "model-v1 model-v2",
]


@pytest.fixture(autouse=True)
def _an_empty_run(tmp_path):
    os.mkdir(tmp_path / "run")


def model(value=-1):
    net = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.constant_(net[0].weight, value)
    return net


def our_folder(name, net):
    unshard.save(f"run/{name}", net, sync=False)
    return name


def our_file(name, net):
    return our_folder(f"{name}.safetensors", net)


def torch_file(name, net):
    torch.save(net.state_dict(), f"run/{name}.pt")
    return f"{name}.pt"


def torch_folder(name, net):
    os.mkdir(f"run/{name}")
    torch.save(net.state_dict(), f"run/{name}/model.pt")
    return name


def dcp_folder(name, net):
    dcp.save({"model": net.state_dict()}, checkpoint_id=f"run/{name}", no_dist=True)
    return name


def value_in(source):
    return unshard.open(source).model["0.weight"].numpy()[0, 0]


def by_load(run):
    unshard.load(run, net := model())
    return net[0].weight[0, 0]


VERBS = {
    "latest": lambda run: value_in(unshard.latest(run)),
    "open": value_in,
    "load": by_load,
    "convert": lambda run: value_in(unshard.convert(run, "out.pt", overwrite=True, sync=False).dest),
    "stream": lambda run: dict(unshard.stream(run))["0.weight"][0, 0],
    "verify": lambda run: value_in(unshard.verify(run).path),
}
each_writer = pytest.mark.parametrize("write", [our_folder, our_file, torch_file, torch_folder, dcp_folder])


@each_writer
@pytest.mark.parametrize("names", RUNS)
def test_every_verb_takes_the_same_checkpoint(names, write):
    paths = [f"run/{write(name, model(age))}" for age, name in enumerate(names.split())]
    last = len(paths) - 1
    for export in ("model.safetensors", "final", "served-99999.pt"):
        unshard.convert(paths[0], f"run/{export}", sync=False)
    assert unshard.latest("run") == paths[-1]
    assert {verb: float(read("run")) for verb, read in VERBS.items()} == dict.fromkeys(VERBS, last)
    assert unshard.diff("run", paths[-1]).equal and unshard.inspect("run")["step"] == unshard.inspect(paths[-1])["step"]
    assert [one.path for one in unshard.checkpoints("run") if one.path in paths] == paths
    assert [one.path for one in unshard.verify("run", all=True).checkpoints if one.path in paths] == paths
    if "last" not in names:
        assert value_in(unshard.average("run", "mean.pt", last=2, sync=False).dest) == last - 0.5


@each_writer
@pytest.mark.parametrize("names", NO_RUNS)
def test_every_verb_refuses_several_models(names, write):
    for value, name in enumerate(names.split()):
        write(name, model(value))
    for read in VERBS.values():
        with pytest.raises(unshard.AmbiguityError):
            read("run")


@each_writer
def test_a_second_name_for_a_step_is_no_second_model(write):
    for name in ("step-5", "best-step-5"):
        write(name, model(5))
    assert {float(read("run")) for read in VERBS.values()} == {5}


def as_zarr(step):
    Path(f"run/step-{step}/weight").mkdir(parents=True)
    Path(f"run/step-{step}/weight/0.0").write_bytes(bytes(64))


def packed(step):
    torch.save(model().state_dict(), "plain.pt")
    Path(f"run/step-{step}.pt.gz").write_bytes(gzip.compress(Path("plain.pt").read_bytes()))


def as_flax(step):
    Path(f"run/checkpoint_{step}").write_bytes(b"\x83\xa4step" + bytes(64))


@pytest.mark.parametrize("write", [as_zarr, packed, as_flax])
def test_a_step_that_cannot_be_read_is_neither_a_first_launch_nor_passed_over(write):
    write(1000)
    for known in (None, "step-500"):
        known and torch_folder(known, model(500))
        for read in VERBS.values():
            with pytest.raises(unshard.UnsupportedError, match="may be the latest checkpoint"):
                read("run")
    torch_folder("step-2000", model(2000))
    assert {float(read("run")) for read in VERBS.values()} == {2000}


def test_what_a_job_writes_beside_its_steps_is_no_step():
    for name in (
        "samples-900/grid.png",
        "step-900/eval.json",
        "predictions_epoch3.npy",
        "step-900.onnx",
        "log_900.txt",
    ):
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_bytes(b"\x93" * 64)
    assert unshard.latest("run") is None
    our_folder("step-5", model(5))
    assert {float(read("run")) for read in VERBS.values()} == {5}


def put(name, value, **entries):
    Path("run", name).parent.mkdir(parents=True, exist_ok=True)
    optimizer = torch.optim.SGD((net := model(value)).parameters())
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), **entries}, f"run/{name}")


@pytest.mark.parametrize("key", ["epoch", "global_step"])
@pytest.mark.parametrize(
    ("files", "latest"),
    [
        ({"checkpoint0199.pth": 199, "checkpoint.pth": 230}, 230),
        ({"epoch_10.pt": 10, "best.pt": 7, "last.pt": 13}, 13),
        ({"epoch_10.pt": 10, "best.pt": 7}, 10),
        ({"epoch_10.pt": 10, "last.pt": 12, "final.pt": 13}, 13),
        ({"epoch_10.pt": 10, "last.pt": 3}, None),
        ({"step=4.ckpt": 4, "last.ckpt": 4, "last-v1.ckpt": 8}, None),
    ],
)
def test_files_without_a_step_in_their_names_go_by_what_they_record(files, latest, key):
    for name, count in files.items():
        put(name, count, **{key: count})
    for read in VERBS.values():
        if latest:
            assert read("run") == latest
        else:
            with pytest.raises(unshard.AmbiguityError, match="nothing tells which was saved last"):
                read("run")
    result = unshard.verify(sorted(Path("run").iterdir()))
    assert result.ok and len(result.checkpoints) == len(files)


def test_weights_that_a_job_saves_after_its_last_step_are_not_passed_over():
    unshard.save("run/step-1", net := model(1), optimizer := torch.optim.SGD(net.parameters()))
    unshard.save("run/final", net)
    assert value_in("run") == 1
    unshard.save("run/model.safetensors", model(2))
    with pytest.raises(unshard.AmbiguityError, match="may be newer"):
        value_in("run")
    unshard.load("run", net, optimizer)


def test_steps_of_several_files_one_folder_down():
    for step in (100, 200, 300):
        optimizer = torch.optim.SGD((net := model(step)).parameters(), lr=step)
        Path("run/checkpoints").mkdir(exist_ok=True)
        files = {"model": net, "opt": optimizer, "ema_0.9999_": model(-step)}
        for start, owner in files.items():
            torch.save(owner.state_dict(), f"run/checkpoints/{start}{step:06}.pt")
    Path("run/checkpoints/train.log").write_text("loss 1.0")
    for run in ("run/checkpoints", "run"):
        unshard.load(unshard.latest(run), net := model(), optimizer := torch.optim.SGD(net.parameters()))
        assert net[0].weight[0, 0] == optimizer.param_groups[0]["lr"] == 300
        assert value_in(unshard.average(run, "mean.pt", last=2, overwrite=True).dest) == 250
        assert [one.step for one in unshard.checkpoints(run)] == [100, 200, 300]
        assert [(one.step, one.ok) for one in unshard.verify(run, all=True).checkpoints] == [
            (100, True),
            (200, True),
            (300, True),
        ]
    assert len(unshard.verify(list(Path("run/checkpoints").iterdir())).checkpoints) == 3
