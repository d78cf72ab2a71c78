"""Which files of a folder are the model: parts, steps, variants and strays."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.compare import assert_same_tensors
from tests.support.files import converted, cut_in_half, not_converted, saved, saved_dcp, stages, state, succeeds
from tests.support.models import Net

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 4096\n"


def save_each(names, values):
    return [saved(f"run/{name}", value) for name, value in zip(names, values, strict=True)]


@pytest.mark.parametrize(
    "names",
    [
        ("stage_0.pt", "stage_1.pt"),
        ("model_0.pt", "model_1.pt"),
        ("0", "1"),
        ("part1.ckpt", "part2.ckpt"),
        ("stage1_of_2.pt", "stage2_of_2.pt"),
        ("model-00001-of-00002.bin", "model-00002-of-00002.bin"),
        ("stage0_layers0-1.pt", "stage1_layers2-3.pt"),
        ("stage0_port29500.pt", "stage1_port29501.pt"),
        ("pp0_ep0.pt", "pp0_ep1.pt"),
        ("epoch3_rank0.pt", "epoch3_rank1.pt"),
        ("rank0/model.pt", "rank1/model.pt"),
    ],
)
def test_names_of_stage_files(names):
    save_each(names, stages(2))
    assert_same_tensors(converted("run"), state())


def test_what_cannot_be_proven_is_mentioned():
    files = save_each(["stage_0.pt", "stage_1.pt", "stage_2.pt", "stage_3.pt"], stages(4))
    converted("run", notice="proves that 'stage_3.pt' is the last stage")
    files[3].unlink()
    not_converted("lacks.*layers.3", "run", "--like", saved("like.pt", state()))


@pytest.mark.parametrize("count, lost", [(4, 0), (4, 2), (2, 0)])
def test_a_missing_stage_is_named(count, lost):
    files = save_each([f"stage_{index}.pt" for index in range(count)], stages(count))
    files[lost].unlink()
    not_converted(f"lacks stage {lost}", "run")


def test_stages_in_folders_of_their_own():
    for index, stage in enumerate(stages(4)):
        saved_dcp(f"run/stage{index}", stage)
    assert_same_tensors(converted("run"), state())
    os.rename("run/stage1", "elsewhere")
    not_converted("lacks stage 1", "run")


def test_one_stage_instead_of_its_folder():
    first, _ = save_each(["stage_0.pt", "stage_1.pt"], [torch.nn.Linear(2, 2).state_dict() for _ in range(2)])
    not_converted("only one shard", first)
    assert converted(first, "--like", first).keys() == {"weight", "bias"}


def test_the_second_stage_of_a_training_is_a_whole_model():
    _, second = save_each(["stage1.pt", "stage2.pt"], [state(1), state(2)])
    assert_same_tensors(converted(second, notice="Only stage2.pt"), state(2))


def test_parts_with_any_names_are_given_as_sources():
    files = save_each(["encoder.pt", "decoder.pt"], stages(2))
    not_converted("several models", "run")
    assert_same_tensors(converted(files), state())
    assert_same_tensors(converted("run", "--key", "decoder"), stages(2)[1])


@pytest.mark.parametrize("name", ["rank{}.pt", "layers_{}.pt"])
def test_rank10_comes_after_rank2(name):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(12)))
    save_each(map(name.format, range(12)), [torch.nn.Sequential(layer).state_dict() for layer in model])
    assert_same_tensors(converted("run", "--like", saved("like.pt", model)), model.state_dict())


@pytest.mark.parametrize(
    "names",
    [
        ("epoch_9.pt", "epoch_10.pt"),
        ("model_500.pt", "model_1000.pt"),
        ("epoch=1-step=20-loss=0.91.ckpt", "epoch=2-step=30-loss=0.45.ckpt"),
        ("epoch=1-step=20.ckpt", "last.ckpt"),
        ("best.pt", "last.pt"),
        ("epoch=1.ckpt/model.pt", "last.ckpt/model.pt"),
        ("checkpoint-900/model.pt", "checkpoint-1000/model.pt"),
        ("900/model.pt", "1000/model.pt"),
        ("version_0/checkpoints/epoch=7.ckpt", "version_1/checkpoints/epoch=2.ckpt"),
        ("ep1-ba10-rank0.pt", "ep2-ba20-rank0.pt"),
    ],
)
def test_the_newest_step(names):
    save_each(reversed(names), [state(2), state(1)])
    assert_same_tensors(converted("run", notice=names[1].split("/")[0]), state(2))


def test_steps_that_count_like_ranks_are_told_by_their_contents():
    save_each(["ckpt_0.pt", "ckpt_1.pt"], [{"model": state(epoch), "epoch": epoch} for epoch in (0, 1)])
    assert_same_tensors(converted("run"), state(1))
    save_each(["ckpt_0.pt", "ckpt_1.pt"], [state(0), state(1)])
    not_converted("differ", "run")


@pytest.mark.parametrize(
    "names",
    [
        ("seed1/model.pt", "seed2/model.pt"),
        ("model_seed42.pt", "model_seed43.pt"),
        ("model_fp16.pt", "model_fp32.pt"),
        ("actor/model.pt", "critic/model.pt"),
    ],
)
def test_variants_are_not_steps(names):
    save_each(names, [state(1), state(2)])
    not_converted("several", "run")


def test_different_models_are_not_steps():
    save_each(["resnet18.pt", "resnet50.pt"], [state(layers=1), state(layers=2)])
    not_converted("lacks|several", "run")


def test_steps_that_are_not_complete_are_skipped():
    save_each(["step1_stage0.pt", "step1_stage1.pt"], stages(2, seed=1))
    save_each(["step2_stage0.pt"], stages(2, seed=2)[:1])
    save_each(["step3_stage1.pt"], stages(2, seed=3)[1:])
    cut_in_half(save_each(["step4_stage0.pt", "step4_stage1.pt"], stages(2, seed=4))[1])
    assert_same_tensors(converted("run", notice="Skipping 'step2"), state(1))


def test_a_step_that_has_only_its_optimizer_is_skipped():
    optimizer = torch.optim.SGD(Net().parameters()).state_dict()
    save_each(["step-1/model.pt", "step-1/optimizer.pt", "step-2/optimizer.pt"], [state(), optimizer, optimizer])
    assert_same_tensors(converted("run", notice="Skipping 'step-2'"), state())


@pytest.mark.parametrize("old, new", [("best", "last"), ("100", "200"), ("step100", "step200")])
def test_an_optimizer_file_goes_with_its_own_model(old, new):
    for tag, rate in ((old, 0.1), (new, 0.2)):
        optimizer = torch.optim.SGD(Net().parameters(), lr=rate)
        save_each([f"model_{tag}.pt", f"optim_{tag}.pt"], [state(), optimizer.state_dict()])
    succeeds("convert", "run", "all.pt", "--part", "all")
    assert torch.load("all.pt")["optimizer_state_dict"]["param_groups"][0]["lr"] == 0.2


def test_stray_tensors_beside_the_steps_are_not_the_model():
    save_each(["statistics.pt", "step-1/model.pt"], [{"mean": torch.ones(3)}, state()])
    assert_same_tensors(converted("run"), state())


def test_final_weights_beside_the_steps_must_be_those_of_one():
    save_each(["checkpoint-1/model.pt", "checkpoint-2/model.pt"], [state(1), state(2)])
    for step in (1, 2):
        saved("run/model.pt", {name: tensor.half() for name, tensor in state(step).items()})
        assert_same_tensors(converted("run"), state(2))
    saved("run/model.pt", state(3))
    not_converted("may be newer.*run/checkpoint-2.*run/model.pt", "run")
    part = saved("part.pt", stages(2, seed=4)[0])
    assert_same_tensors(converted(part, "--fill-from", "run"), state(3) | stages(2, seed=4)[0])


def test_state_and_foreign_files_are_no_rivals_of_the_model():
    optimizer = torch.optim.SGD(Net().parameters()).state_dict()
    trainer = {"steps_done": 20, "generators": [torch.get_rng_state()]}
    names = ["20/net/a/weights.pt", "20/solver/a/state.pt", "20/trainer/rank_0.pt", "20/reader/position.pt"]
    save_each(names, [state(), optimizer, trainer, {"position": 3}])
    assert_same_tensors(converted("run/20"), state())
    Path("run/20/net/a/model.bin").write_bytes(bytes(range(256)) * 2)
    Path("run/20/net/a/model.pth").write_bytes(b"GGUF" + bytes(300))
    assert_same_tensors(converted("run/20", notice="model.bin"), state())
    damaged = b"x" + Path("run/20/net/a/weights.pt").read_bytes()[1:]
    Path("run/20/net/a/model.bin").write_bytes(damaged)
    not_converted("model.bin.*damaged", "run/20")


def test_an_earlier_conversion_beside_its_source_is_not_read():
    succeeds("convert", saved("old.pt", state(1)), "run/model.safetensors")
    save_each(["stage_0.pt", "stage_1.pt"], stages(2))
    assert_same_tensors(converted("run"), state())


def test_git_lfs_pointers():
    succeeds("convert", saved("model.pt", state()), "clone/model.safetensors")
    for name in ("pytorch_model.bin", "optimizer.pt", "training_args.bin"):
        Path("clone", name).write_text(LFS_POINTER)
    assert_same_tensors(converted("clone"), state())
    Path("clone/model.safetensors").write_text(LFS_POINTER)
    for source in ("clone", "clone/model.safetensors"):
        not_converted("Git LFS pointer.*git lfs pull", source)


def test_nothing_to_read():
    Path("empty").mkdir()
    not_converted("holds no checkpoint", "empty")
    not_converted("does not exist", "typo")
    not_converted("given twice", [saved("model.pt", state()), "./model.pt"])
