"""Checkpoints of real DeepSpeed jobs, compared with what the running engines held."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import unshard
from tests.frameworks import deepspeed_jobs as jobs
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.damage import unnoticed
from tests.support.models import Net, train
from tests.support.ranks import run_ranks

TAG = f"global_step{jobs.STEPS}"
FROZEN = "layers.0.fc.bias"
WITH_NAMED_STATE = [
    *(case for case, (stage, _, _) in jobs.DENSE.items() if stage and case != "zero2-round-robin"),
    *("zero3-hpz", "zero2-shared-module", "zero2-bf16-universal", "zero3-universal", "last.ckpt", "trainer"),
    *("moe-zero2", "moe-zero1-adjacent", "pipeline-bf16", "pipeline-zero1", "pipeline-forward-fn"),
    *("ulysses-zero2", "ulysses-zero3"),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module", autouse=True)
def truths(root):
    sizes = {jobs.three_rank_jobs: 3, jobs.four_rank_jobs: 4, jobs.trainer_job: 2}
    truths = {case: truth for job, size in sizes.items() for case, truth in run_ranks(size, job, root)[0].items()}
    return truths | {f"{case}-universal": truths[case] for case in ("zero2-bf16", "zero3")}


@pytest.fixture
def convert(tmp_path):
    def convert(source, *options, mentions=""):
        outcome = command("convert", source, tmp_path / "out.safetensors", "--overwrite", *options)
        assert outcome.code == 0, outcome.err
        assert mentions in " ".join(outcome.err.split())
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "out.safetensors").items()}

    return convert


@pytest.fixture
def refusal(tmp_path):
    def refusal(source, *options):
        outcome = command("convert", source, tmp_path / "refused.safetensors", *options)
        assert outcome.code == 2 and not (tmp_path / "refused.safetensors").exists()
        return " ".join(outcome.err.split())

    return refusal


@pytest.fixture
def copy(root, tmp_path):
    return lambda case: shutil.copytree(root / case, tmp_path / case)


def rewrite(file, change):
    os.environ["DS_ACCELERATOR"] = "cpu"  # the files pickle DeepSpeed's classes
    saved = torch.load(file, weights_only=False)
    change(saved)
    torch.save(saved, file)


def moments(state):
    return {name: tensor for name, tensor in state.items() if not name.endswith(".step")}


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.mark.parametrize("case", [*WITH_NAMED_STATE, "zero0", "zero0-fp16", "moe", "pipeline"])
def test_model_is_the_engines(case, root, truths, convert):
    assert_same_tensors(convert(root / case), truths[case].model)
    assert unshard.verify(root / case).problems == []


@pytest.mark.parametrize("case", [*WITH_NAMED_STATE, "zero0", "zero0-fp16"])
def test_optimizer_state_is_the_engines(case, root, truths, convert):
    state = convert(root / case, "--part", "optimizer")
    assert_same_tensors(moments(state), truths[case].moments)
    steps = jobs.STEPS + (case == "zero0-fp16")  # DeepSpeed's fp16 wrapper takes an empty step to create the state
    assert {state[name.rpartition(".")[0] + ".step"].item() for name in state} == {steps}


@pytest.mark.parametrize("case", ["zero0", "zero1", "zero3", "zero3-universal"])
def test_stock_optimizer_resumes_as_a_single_process_would(case, root, tmp_path):
    alone = Net()
    train(alone, jobs.adam(jobs.grouped(alone)), range(jobs.STEPS + 1))

    unshard.convert(root / case, tmp_path / "all.pt", part="all")
    saved = torch.load(tmp_path / "all.pt", weights_only=False)
    model = Net(seed=1)
    optimizer = torch.optim.AdamW([{"params": group["params"]} for group in jobs.grouped(model)], lr=1)
    model.load_state_dict(saved["model_state_dict"])
    optimizer.load_state_dict(saved["optimizer_state_dict"])
    train(model, optimizer, [jobs.STEPS])

    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-4)
    assert {state["step"].item() for state in optimizer.state.values()} == {jobs.STEPS + 1}
    assert saved["model_state_dict"]["head.weight"].is_set_to(saved["model_state_dict"]["embed.weight"])
    assert (saved["epoch"], saved["global_steps"]) == (7, jobs.STEPS)
    assert unshard.open(root / case).extra["args"].lr == 0.01


def test_round_robin(root, truths, tmp_path, convert):
    """DeepSpeed's accessors ignore the shuffle, so the answer is the same job without it."""
    state = convert(root / "zero2-round-robin", "--part", "optimizer")
    torch.testing.assert_close(convert(root / "zero2-round-robin"), truths["zero1"].model)
    torch.testing.assert_close(moments(state), truths["zero1"].moments)
    # A stock optimizer would match the shuffled groups by position, so the state must stay keyed by name.
    unshard.convert(root / "zero2-round-robin", tmp_path / "all.pt", part="all")
    assert "embed.weight" in torch.load(tmp_path / "all.pt", weights_only=False)["optimizer_state_dict"]["state"]


def test_universal_checkpoint_that_deepspeed_mixed_up_is_refused(root, truths, refusal):
    [file] = (root / "zero2-round-robin-universal").glob("*/zero/layers.0.fc.weight/fp32.pt")
    assert not torch.allclose(torch.load(file)["param"], truths["zero1"].model["layers.0.fc.weight"])
    assert "round_robin_gradients" in refusal(root / "zero2-round-robin-universal")


@pytest.mark.parametrize("case", ["zero2-bf16", "zero3-sub-groups"])
def test_slices_across_ranks(case, root, truths):
    weight = unshard.open(root / case).model["embed.weight"]
    for index in ((slice(5, 19),), (slice(2, 22), slice(3, 7)), (slice(22, 23),)):
        assert torch.equal(weight[index].torch(), truths[case].model["embed.weight"][index])


def test_info(root):
    info = unshard.open(root / "pipeline-zero1").info
    assert (info.world_size, info.step, dict(info.mesh)) == (4, jobs.STEPS, {"pp": 2, "dp": 2})
    assert unshard.open(root / "zero3").info.format == "DeepSpeed ZeRO-3"


def test_key_chooses_a_model_in_the_client_state(root, convert):
    assert_same_tensors(convert(root / "zero3", "--key", "ema"), {"fc.weight": torch.arange(3.0)})


def test_checkpoint_from_before_the_first_step(root, convert):
    assert torch.equal(convert(root / "zero2-no-step")["gate.weight"], Net().gate.weight.bfloat16().float())


def test_latest_chooses_the_tag(copy, truths, convert, refusal):
    folder = copy("zero3")
    assert_same_tensors(convert(folder / "latest"), truths["zero3"].model)
    assert unshard.open(folder / "global_step1").info.step == 1
    (folder / "global_step1").rename(folder / "best")
    (folder / "latest").write_text("best\n")
    assert unshard.open(folder).info.step == 1
    (folder / "latest").write_text("gone")
    assert "'gone', which is not there" in refusal(folder)


def test_without_latest_the_newest_complete_tag_is_read(copy):
    folder = copy("zero3")
    (folder / "latest").unlink()
    assert unshard.open(folder).info.step == 2
    (folder / TAG / "zero_pp_rank_2_mp_rank_00_optim_states.pt").unlink()
    assert unshard.open(folder).info.step == 1


def test_latest_may_name_another_format(tmp_path, convert):
    for step in (1, 2):
        (tmp_path / "run" / f"step{step}").mkdir(parents=True)
        torch.save(Net(seed=step).state_dict(), tmp_path / "run" / f"step{step}" / "model.pt")
    (tmp_path / "run" / "latest").write_text("step1")
    assert_same_tensors(convert(tmp_path / "run"), Net(seed=1).state_dict())


def test_trainer_folder_whose_tag_was_deleted(copy, convert):
    folder = copy("trainer") / f"checkpoint-{jobs.STEPS}"
    shutil.rmtree(folder / TAG)
    assert_same_tensors(convert(folder), load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    ("case", "file", "named"),
    [
        ("zero1", "zero_pp_rank_0_mp_rank_00_optim_states.pt", "rank 0 of 3"),
        ("zero2-bf16", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", "rank 2 of 3"),
        ("zero1", "mp_rank_00_model_states.pt", "mp_rank_00_model_states.pt"),
        ("zero3", "zero_pp_rank_2_mp_rank_00_optim_states.pt", "rank 2 of 3"),
        ("zero3", "zero_pp_rank_0_mp_rank_00_model_states.pt", "rank 0 of 3"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_model_states.pt", "rank 1 of 3"),
        ("ulysses-zero2", "zero_pp_rank_3_mp_rank_01_optim_states.pt", "rank 3 of 4"),
        ("ulysses-zero3", "zero_pp_rank_1_mp_rank_01_optim_states.pt", "rank 1 of 4"),
        ("moe", "layer_1_expert_3_mp_rank_00_model_states.pt", "expert 3 of 4"),
        ("pipeline", "mp_rank_01_model_states.pt", "model-parallel rank 1 of 2"),
        ("pipeline", "layer_04-model_states.pt", "layer 4"),
        ("pipeline-zero1", "layer_01-model_states.pt", "layer 1"),
        ("zero3-universal", "zero/gate.weight/fp32.pt", "gate.weight/fp32.pt"),
    ],
)
def test_truncated_or_missing_file_is_named(case, file, named, copy, refusal):
    folder = copy(case)
    [path] = folder.glob(f"{TAG}*/{file}")
    path.write_bytes(path.read_bytes()[:-100])
    assert path.name in refusal(folder)
    path.unlink()
    assert named in refusal(folder)


def test_lone_shard_points_to_its_folder(root, refusal):
    for case in ("zero3", "moe", "pipeline"):
        for file in (root / case / TAG).iterdir():
            assert "only one shard" in refusal(file)


@pytest.mark.parametrize("case", ["zero1", "zero3"])
def test_rank_from_another_step_is_refused(case, copy, refusal):
    folder = copy(case)
    shutil.copy(folder / "global_step1" / "zero_pp_rank_1_mp_rank_00_optim_states.pt", folder / TAG)
    assert "mixes the files of different saves" in refusal(folder)


def test_without_optimizer_files_only_a_whole_module_is_read(copy, truths, convert, refusal):
    whole, partitioned = copy("zero2-bf16"), copy("zero3")
    for file in (*whole.glob("*/*optim_states.pt"), *partitioned.glob("*/*optim_states.pt")):
        file.unlink()
    weights = convert(whole, mentions="not the fp32 masters")
    assert torch.equal(weights["head.weight"], truths["zero2-bf16"].model["head.weight"].bfloat16())
    assert "optim_states.pt" in refusal(whole, "--part", "optimizer")
    assert "ranks 0, 1, 2" in refusal(partitioned)


@pytest.mark.parametrize("case", ["zero1", "zero2-bf16", "zero3"])
def test_excluded_frozen_parameters_are_mentioned(case, root, truths, convert):
    weights = convert(root / f"{case}-without-frozen", mentions="exclude_frozen_parameters")
    assert_same_tensors(weights, without(truths[case].model, FROZEN))


def test_placeholder_is_never_a_weight(root, convert, refusal):
    assert "'gate.weight' cannot be read: it is an empty ZeRO-3 placeholder" in refusal(root / "zero3-untrained")
    weights = convert(root / "zero3-untrained", "--exclude", "gate.weight")
    assert_same_tensors(weights, without(Net().state_dict(), "gate.weight"))


@pytest.mark.parametrize("case", ["moe", "pipeline"])
def test_state_by_position_on_several_ranks_is_refused(case, root, refusal):
    assert "numbered from zero on each rank" in refusal(root / case, "--part", "optimizer")


def test_tensor_parallel_shards_need_a_reference(root, truths, tmp_path, convert, refusal):
    assert "tensor parallelism over 2 ranks" in refusal(root / "tp-zero1")
    torch.save(jobs.split_layers(hidden=14).state_dict(), like := tmp_path / "like.pt")
    assert_same_tensors(convert(root / "tp-zero1", "--like", like), truths["tp-zero1"].model)
    state = convert(root / "tp-zero1", "--like", like, "--part", "optimizer")
    assert_same_tensors(moments(state), truths["tp-zero1"].moments)


def test_experts_are_checked_when_the_config_is_only_a_path(copy, truths, convert, refusal):
    usual, adjacent = copy("moe-zero2"), copy("moe-zero1-adjacent")
    for folder in (usual, adjacent):
        rewrite(folder / TAG / "mp_rank_00_model_states.pt", lambda saved: saved.update(ds_config="ds.json"))
    assert_same_tensors(convert(usual), truths["moe-zero2"].model)
    assert "use_data_before_expert_parallelism" in refusal(adjacent)


def test_nvme_offload_is_refused_by_name(copy, refusal):
    folder = copy("zero3")
    (folder / TAG / "offloaded_tensors").mkdir()
    assert "NVMe offload" in refusal(folder)


def test_blockwise_state_does_not_block_the_model(copy, truths, convert, refusal):
    def add_scales(saved):
        for state in saved["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["absmax"] = torch.ones(2)

    folder = copy("zero1")
    for file in (folder / TAG).glob("*optim_states.pt"):
        rewrite(file, add_scales)
    assert_same_tensors(convert(folder), truths["zero1"].model)
    assert "'absmax' does not have one value per element" in refusal(folder, "--part", "optimizer")


@pytest.mark.parametrize("case", ["zero2-bf16", "zero3", "zero3-universal", "moe-zero2"])
def test_any_damage_gives_the_exact_model_or_a_refusal(case, root, tmp_path, record_property):
    assert not unnoticed(root / case, tmp_path, record_property)


def test_only_a_reference_shows_that_the_file_of_a_tied_layer_is_missing(root, tmp_path, record_property):
    source, plain = root / "pipeline-zero1", tmp_path / "plain.pt"
    tied = {(f"layer_0{number}-model_states.pt", "removed") for number in (0, 5)}
    assert unnoticed(source, tmp_path, lambda *_: None) == tied
    assert any("do not list its layers" in notice for notice in unshard.convert(source, plain).notices)
    assert not unnoticed(source, tmp_path, record_property, like=plain)
