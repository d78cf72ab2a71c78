"""Checkpoints of real distributed jobs: sound, damaged and untidy."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, cut_in_half, flip_a_bit_of, not_converted, saved, succeeds
from tests.support.models import Net
from tests.support.saved_job import SHARDED, adam, step, stepped

EVERY_SHARDED = [f"{layout}-{form}" for layout in SHARDED for form in ("ranks", "dcp", "alone")]  # without collectives


def expected(**options):
    return stepped(Net(**options))[0].state_dict()


def copy_of(job, name, to="checkpoint"):
    return Path(shutil.copytree(job / name, to))


@pytest.mark.parametrize("name", [*EVERY_SHARDED, "ddp-ranks", "ddp-module", "ddp-module/rank0.pt"])
def test_the_plain_model_comes_back(job, name):
    assert_same_tensors(converted(job / name), expected())


@pytest.mark.parametrize("name", ["pipeline-ranks", "pipeline-dcp", "pipeline-alone"])
def test_sharded_stages(job, name):
    assert_same_tensors(converted(job / name), expected(tied=False))


def test_sharded_stages_that_count_from_zero(job):
    not_converted("--like", job / "renumbered-ranks")
    like = saved("like.pt", Net(1, tied=False).state_dict())
    assert_same_tensors(converted(job / "renumbered-ranks", "--like", like), expected(tied=False))


def test_fsdp1(job):
    wanted = {name: tensor for name, tensor in expected().items() if name not in ("scale", "nothing")}
    assert_same_tensors(converted(job / "fsdp1-ranks"), wanted)
    not_converted("flat", job / "flat-ranks")
    not_converted("slices of FSDP's flat parameters", job / "fsdp1-ranks", "--part", "optimizer")


@pytest.mark.parametrize(
    ("lost", "message"), [("__1.metadata", "rank 1"), ("__3[._]*", "gap|lacks"), ("__2_*", "rank 2")]
)
def test_a_missing_rank_of_dcp_without_collectives(job, lost, message):
    for file in copy_of(job, "fsdp2-alone").glob(lost):
        file.unlink()
    not_converted(message, "checkpoint")


def test_sharded_safetensors(job):
    got = converted(job / "safetensors")
    assert "embed.weight" in got
    assert_same_tensors(got, {name: expected()[name] for name in got})
    first = min(copy_of(job, "safetensors").glob("*.safetensors"))
    not_converted("only one shard", first)
    first.unlink()
    not_converted("lacks shard 1|gap", "checkpoint")


@pytest.mark.parametrize("name", EVERY_SHARDED)
def test_a_stock_optimizer_takes_the_right_next_step(job, name):
    succeeds("convert", job / name, "resume.pt", "--part", "all")
    checkpoint = torch.load("resume.pt", weights_only=True)
    model = Net(seed=1)
    optimizer = adam(model)
    optimizer.param_groups[1]["lr"] = 5.0
    model.load_state_dict(checkpoint["model_state_dict"])
    optimizer.load_state_dict(checkpoint["optimizer_state_dict"])
    assert_same_tensors(step(model, optimizer)[0].state_dict(), step(*stepped(Net()))[0].state_dict())


@pytest.mark.parametrize("name, first_key", [("fsdp1", "0.weight"), ("ddp", 0), ("hsdp", 0)])
def test_positions_are_given_only_where_they_are_the_plain_models(job, name, first_key):
    succeeds("convert", job / f"{name}-one-group", "resume.pt", "--part", "all")
    assert torch.load("resume.pt")["optimizer_state_dict"]["param_groups"][0]["params"][0] == first_key


def test_dcp_resumes_from_what_convert_wrote(job):
    succeeds("convert", job / "fsdp2-tp-ranks", "resume", "--to", "dcp", "--part", "all")
    model = Net(seed=1)
    optimizer = adam(model)
    tree = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(tree, checkpoint_id="resume", no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
    assert_same_tensors(step(model, optimizer)[0].state_dict(), step(*stepped(Net()))[0].state_dict())


def test_optimizer_state_follows_its_parameter(job):
    model, optimizer = stepped(Net())
    got = converted(job / "hsdp-dcp", "--part", "optimizer", "--include", "gate.*", "--rename", "^gate=door")
    assert_same_tensors(got, {f"door.weight.{kind}": t for kind, t in optimizer.state[model.gate.weight].items()})


def test_diff_across_formats_and_layouts(job):
    assert "Equal" in succeeds("diff", job / "fsdp2-tp-dcp", job / "hsdp-ranks", "--part", "all").out
    assert command("diff", job / "fsdp2-dcp", job / "pipeline-dcp").code == 1


def test_inspect(job):
    found = unshard.inspect(job / "fsdp2-dcp")
    assert (found["world_size"], found["step"], found["problems"]) == (4, 7, [])
    assert found["parts"] == ["model", "optimizer", "extra"]
    assert found["model"]["embed.weight"] == {
        "dtype": "float32",
        "shape": [23, 10],
        "nbytes": 920,
        "pieces": 4,
        "split_dims": [0],
        "replicas": 1,
        "tied_to": None,
    }
    text = succeeds("inspect", job / "hsdp-ranks").out
    assert "4 (replicate=2 x shard=2)" in text and "layers.{0..3}" in text and "2 shards on dim 0, 2 replicas" in text


@pytest.mark.parametrize("rank", [0, 2, 3])
@pytest.mark.parametrize("name, file", [("fsdp2-dcp", "__{}_0.distcp"), ("fsdp2-ranks", "model_rank{}.pt")])
def test_a_missing_rank_is_named(job, name, file, rank):
    (copy_of(job, name) / file.format(rank)).unlink()
    not_converted(f"rank {rank}", "checkpoint")
    assert f"rank {rank}" in unshard.inspect("checkpoint")["problems"][0]
    assert command("verify", "checkpoint").code == 1


def test_a_missing_last_stage_shows_in_the_mesh(job):
    for rank in (2, 3):
        (Path("checkpoint") if rank == 3 else copy_of(job, "pipeline-ranks")).joinpath(f"rank{rank}.pt").unlink()
    not_converted("ranks 2, 3", "checkpoint")


@pytest.mark.parametrize("file", ["fsdp2-dcp/__1_0.distcp", "fsdp2-ranks/model_rank0.pt", "fsdp1-ranks/rank1.pt"])
def test_one_shard_instead_of_its_folder(job, file):
    not_converted("only one shard.*folder", job / file)


def test_metadata_lost_by_cp(job):
    (copy_of(job, "fsdp2-dcp") / ".metadata").unlink()
    not_converted(r"\.metadata.*cp \*", "checkpoint")


@pytest.mark.parametrize("file", ["fsdp2-dcp/__1_0.distcp", "fsdp2-dcp/.metadata", "fsdp2-ranks/model_rank1.pt"])
def test_a_truncated_file(job, file):
    folder, name = file.split("/")
    cut_in_half(copy_of(job, folder) / name)
    not_converted(f"{name} is (truncated|damaged)", "checkpoint")


def test_a_flipped_bit_in_a_chunk(job):
    flip_a_bit_of(expected()["layers.1.fc.weight"][4:8], copy_of(job, "fsdp2-dcp") / "__1_0.distcp")
    not_converted("CRC", "checkpoint")
    assert command("verify", "checkpoint").code == 1
    assert "embed.weight" in converted("checkpoint", "--exclude", "layers.1.*")


def test_ranks_of_different_jobs_overlap(job):
    shutil.copy(job / "hsdp-ranks/model_rank1.pt", copy_of(job, "fsdp2-ranks"))
    not_converted("overlap|gap", "checkpoint")


def test_damaged_optimizer_files_do_not_hold_up_the_model(job):
    cut_in_half(copy_of(job, "fsdp2-ranks") / "optim_rank1.pt")
    assert_same_tensors(converted("checkpoint"), expected())
    not_converted("optim_rank1.pt is truncated", "checkpoint", "--part", "optimizer")


@pytest.mark.parametrize("name", ["fsdp2-dcp", "fsdp2-ranks"])
def test_untidy_folders(job, name):
    folder = Path("my run é 3")
    folder.mkdir()
    for file in (job / name).iterdir():
        (folder / file.name).symlink_to(file)
        (folder / f"._{file.name}").write_bytes(b"\0\5\x16\7" * 20)
    for stray in (".DS_Store", "rank0.log", "model_rank0.pt.tmp", "train.bin", "data.index.json"):
        (folder / stray).write_text("[1, 2]" * 20)
    (folder / "events.out.tfevents.1").write_bytes(b"\x18" + bytes(7) + b"{\xa3" + bytes(40))
    (folder / "logs").mkdir()
    os.symlink(folder, "latest")
    for source in (folder, "latest/", *folder.glob(".metadata")):
        assert_same_tensors(converted(source), expected())


@pytest.mark.parametrize("name, lost", [("fsdp2-dcp", ".metadata"), ("fsdp2-ranks", "model_rank3.pt")])
def test_the_newest_complete_step(job, name, lost):
    saved("run/step-9/model.pt", Net(1).state_dict())
    copy_of(job, name, "run/step-10")
    (copy_of(job, name, "run/step-11") / lost).unlink()
    for options in ([], ["--like", "run/step-9"]):
        got = converted("run", *options, notice="(?s)Skipping 'step-11'.*Reading 'step-10'")
        assert_same_tensors(got, expected())


@pytest.mark.parametrize("name, pattern", [("fsdp2-dcp", "__[23]_*"), ("fsdp2-ranks", "*rank[23].pt")])
def test_each_node_saved_to_its_own_disk(job, name, pattern):
    Path("run/node1").mkdir(parents=True)
    for file in copy_of(job, name, "run/node0").glob(pattern):
        shutil.move(file, "run/node1")
    assert_same_tensors(converted(["run/node0", "run/node1"]), expected())
    assert_same_tensors(converted("run"), expected())
