import json
import pickle
import shutil
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import unshard
from tests.frameworks.megatron_jobs import save_all
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, copied, cut_short, flat_state, refusal
from tests.support.damage import unnoticed
from tests.support.ranks import run_ranks

# The files name the norms as Transformer Engine does, and these models are built without it.
DENSE = ("--rename", r"mlp\.linear_fc1\.layer_norm_=pre_mlp_layernorm.")
NORMS = ("--rename", r"self_attention\.linear_qkv\.layer_norm_=input_layernorm.", *DENSE)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("megatron")
    return root, run_ranks(4, save_all, root)[0]


@pytest.mark.parametrize("layout", ["stacked", "singletons"])
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_layers_and_experts_come_out_one_by_one(job, kind, layout):
    root, truth = job
    weights, state = truth[kind]
    assert_same_tensors(converted(root / f"{kind}-{layout}", *NORMS), weights)
    assert_same_tensors(converted(root / f"{kind}-{layout}", *NORMS, "--part", "optimizer"), flat_state(state))


def test_everything_goes_into_a_torch_file(job, tmp_path):
    unshard.convert(job[0] / "dense-stacked", tmp_path / "all.pt", part="all")
    saved = torch.load(tmp_path / "all.pt")
    assert saved["iteration"] == 7
    assert saved["model_state_dict"]["decoder.layers.3.mlp.linear_fc2._extra_state"] is None
    assert saved["optimizer_state_dict"]["param_groups"][0]["betas"] == (0.9, 0.999)
    steps = [state["step"] for state in saved["optimizer_state_dict"]["state"].values()]
    assert len({step.data_ptr() for step in steps}) == len(steps)


def test_reshardable_distributed_optimizer(job):
    root, truth = job
    weights, state = truth["dense"]
    got = converted(root / "fully_reshardable", *NORMS, "--part", "optimizer")
    assert {got.pop(f"{name}.step").item() for name in weights} == {1}
    want = {name: {**state[name], "fp32_param": weights[name]} for name in weights}
    assert_same_tensors(got, {name: t for name, t in flat_state(want).items() if not name.endswith(".step")})


def test_buckets_are_refused_and_the_model_is_not(job):
    root, truth = job
    assert_same_tensors(converted(root / "dp_reshardable", *NORMS), truth["dense"][0])
    assert "distributed optimizer" in refusal(root / "dp_reshardable", "--part", "optimizer")


def save_flat(state, folder, common=True):
    dcp.save(state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    if common:
        torch.save({}, folder / "common.pt")


def test_flattened_ranges_of_older_releases(tmp_path):
    weight, moment = torch.randn(2, 4, 6)
    grid = torch.stack([shard.flatten() for shard in moment.chunk(2, dim=1)])[None]
    save_flat({"fc.weight": weight, "optimizer.state.exp_avg.fc.weight": grid}, tmp_path)
    assert "exp_avg of 'fc.weight'" in refusal(tmp_path, "--part", "optimizer")
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.mcore_data = {"optimizer.state.exp_avg.fc.weight": {"nd_reformulated_orig_global_shape": (4, 6)}}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same_tensors(converted(tmp_path, "--part", "optimizer"), {"fc.weight.exp_avg": moment})


def test_common_state_inside_the_dcp_files(tmp_path):
    save_flat({"fc.weight": torch.ones(2), "common_state/shard_0_1": [{"iteration": 5}]}, tmp_path, common=False)
    assert unshard.open(tmp_path).info.step == 5


def test_mamba_parts_are_joined_and_a_module_called_layers_stays(tmp_path):
    parts = {part: torch.randn(rows, 3) for part, rows in {"z": 4, "x": 4, "B": 2, "C": 2, "dt": 1}.items()}
    other = {"head.layers.weight": torch.randn(2, 3)}
    save_flat({f"decoder.layers.0.mixer.in_proj.weight.{part}": t for part, t in parts.items()} | other, tmp_path)
    want = {"decoder.layers.0.mixer.in_proj.weight": torch.cat(list(parts.values()))}
    assert_same_tensors(converted(tmp_path), want | other)


@pytest.mark.parametrize(
    ("whole", "order"),
    [
        ("mixer.conv1d_weight", "x B C"),
        ("self_attention.in_proj.weight", "query key value z f b w"),
        ("self_attention.in_proj.weight", "query key value g gate"),
        ("mixer.in_proj.weight", "z V0 V1 K0 K1 Q b0 b1 a"),
    ],
)
def test_the_parts_of_newer_releases_are_joined(tmp_path, whole, order):
    parts = {f"decoder.layers.0.{whole}.{part}": torch.randn(2, 3) for part in order.split()}
    save_flat(dict(sorted(parts.items())), tmp_path)
    assert_same_tensors(converted(tmp_path), {f"decoder.layers.0.{whole}": torch.cat(list(parts.values()))})


def test_parts_in_an_unknown_order_get_a_notice(tmp_path):
    save_flat({f"mixer.in_proj.weight.{part}": torch.ones(2, 3) for part in ("left", "right")}, tmp_path / "saved")
    [notice] = unshard.convert(tmp_path / "saved", tmp_path / "out.pt").notices
    assert "'mixer.in_proj.weight.left'" in notice and "stay in parts" in notice


def test_fsdp_dtensor(tmp_path):
    gate, up, name = torch.randn(2, 3), torch.randn(2, 3), "decoder.layers.0.mlp.linear_fc1.weight"
    model = {f"module.{name}_w": gate, f"module.{name}_v": up}
    optimizer = {"state": {key: {"exp_avg": value} for key, value in model.items()}}
    optimizer["param_to_group_meta"] = {key: {"lr": 0.1} for key in model}
    dcp.save({"model": model, "optimizer": optimizer, "checkpoint_version": 3.0}, checkpoint_id=tmp_path, no_dist=True)
    assert_same_tensors(converted(tmp_path), {name: torch.cat([gate, up])})
    assert "fsdp_dtensor" in refusal(tmp_path, "--part", "optimizer")


@pytest.mark.parametrize("stored_as", [torch.float32, torch.int16, None], ids=["float32", "int16", "whole"])
def test_masters_that_are_stored_as_remainders(tmp_path, stored_as):
    """Transformer Engine cuts a master into its two halves, and rounds the upper one up where the lower is negative."""
    master = torch.randn(40, 30)
    low, high = master.view(torch.int16).view(40, 30, 2).unbind(-1)
    weight = (high + (low < 0)).view(torch.bfloat16)
    stored = master if stored_as is None else low.to(stored_as).contiguous()
    save_flat({"fc.weight": weight, "optimizer.state.param.fc.weight": stored}, tmp_path)
    assert_same_tensors(converted(tmp_path, "--part", "optimizer"), {"fc.weight.fp32_param": master})


@pytest.mark.parametrize("evidence", ["args", "values", None])
def test_interleaved_state_is_refused_and_the_model_is_not(tmp_path, evidence):
    name, weight = "mlp.experts.local_experts.0.linear_fc1.weight", torch.randn(8, 3)
    master = weight.view(2, 2, 2, 3).transpose(0, 1).reshape(8, 3) if evidence == "values" else weight.clone()
    save_flat({name: weight, f"optimizer.state.param.{name}": master}, tmp_path)
    if evidence == "args":
        torch.save({"args": Namespace(moe_mlp_glu_interleave_size=2)}, tmp_path / "common.pt")
    assert_same_tensors(converted(tmp_path), {name: weight})
    if evidence:
        assert "moe_mlp_glu_interleave_size" in refusal(tmp_path, "--part", "optimizer")
    else:
        assert_same_tensors(converted(tmp_path, "--part", "optimizer"), {f"{name}.fp32_param": weight})


def test_the_tracker_chooses_the_iteration(job, tmp_path):
    root, truth = job
    shutil.copytree(root / "dense-stacked", tmp_path / "iter_0000007")
    shutil.copytree(root / "experts-stacked", tmp_path / "iter_0000009")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    assert_same_tensors(converted(tmp_path, *NORMS), truth["dense"][0])
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    assert "'release', which is missing" in refusal(tmp_path)


@pytest.mark.parametrize("damage", [cut_short, lambda file: file.unlink()], ids=["truncated", "missing"])
@pytest.mark.parametrize("name", ["__2_0.distcp", ".metadata", "common.pt", "metadata.json"])
def test_damage_is_refused_by_name(job, tmp_path, name, damage):
    folder = copied(job[0] / "dense-stacked", tmp_path)
    damage(folder / name)
    assert name in refusal(folder)


def test_zarr_is_refused_by_name(tmp_path):
    (tmp_path / "decoder.final_layernorm.weight").mkdir()
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr", "sharded_backend_version": 1}))
    assert "'zarr'" in refusal(tmp_path)


def test_legacy_files_are_read_only_from_one_rank(tmp_path):
    weights = {"fc.weight": torch.randn(2, 3)}

    def save(rank, tp):
        (tmp_path / rank).mkdir(exist_ok=True)
        optimizer = {"optimizer": {"param_groups": [{"lr": 0.1}]}}
        state = {"args": Namespace(tensor_model_parallel_size=tp), "model": weights, "optimizer": optimizer}
        torch.save(state, tmp_path / rank / "model_optim_rng.pt")

    save("mp_rank_00", tp=1)
    assert_same_tensors(converted(tmp_path), weights)
    assert "distrib_optim.pt" in refusal(tmp_path, "--part", "optimizer")
    for rank in ("mp_rank_00", "mp_rank_01"):
        save(rank, tp=2)
        assert "legacy mp_rank" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["metadata.json", "common.pt"])
def test_plain_dcp_with_a_file_of_the_same_name_is_not_megatron(tmp_path, name):
    weights = {"layers.weight": torch.randn(1, 3)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / name).write_text("{}")
    assert_same_tensors(converted(tmp_path), weights)


def test_a_tracker_beside_other_folders_is_not_megatron(tmp_path):
    weights = {"fc.weight": torch.randn(2, 3)}
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "global_step_5", no_dist=True)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    assert_same_tensors(converted(tmp_path), weights)


def test_any_damage_gives_the_exact_model_or_a_refusal(job, tmp_path, record_property):
    assert not unnoticed(job[0] / "experts-stacked", tmp_path, record_property)


@pytest.mark.parametrize("path", ["mp_rank_00", "mp_rank_01/model_optim_rng.pt"])
def test_one_legacy_rank_is_not_taken_for_the_model(tmp_path, path):
    for rank in range(2):
        (tmp_path / f"mp_rank_0{rank}").mkdir()
        torch.save({"model": {"fc.weight": torch.ones(2, 3)}}, tmp_path / f"mp_rank_0{rank}/model_optim_rng.pt")
    assert "only one shard" in refusal(tmp_path / path)
