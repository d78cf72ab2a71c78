import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import unshard
from tests.frameworks.megatron_jobs import OnTheCpu
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, copied, cut_short, flat_state, refusal
from tests.support.damage import unnoticed
from tests.support.models import Net, train
from tests.support.ranks import run_ranks


def whole(tensors):
    return {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in tensors.items()}


def save(folder, state, **items):
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = CheckpointManager.Config.with_sync_save()
    config.items, config.storage_config = items, LocalFileSystemStorageConfig(use_direct_io=False)
    manager = config.build()
    with OnTheCpu():  # it exchanges metadata through CUDA tensors
        manager.save(str(folder), state)
    manager.close()


def save_all(root):
    from torch_checkpointing import ItemSpec
    from torch_checkpointing.checkpoint_layout import LayoutInfo, SafetensorsSerialization
    from torch_checkpointing.default_resharder import DefaultResharder

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = Net(hidden=14)
    for layer in model.layers.values():
        parallelize_module(layer, mesh["tp"], {"fc": ColwiseParallel(), "proj": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    train(model, optimizer, range(2))
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer), "step": 2}
    described = ItemSpec(resharder=DefaultResharder())
    layout = LayoutInfo("weights_{rank}.safetensors", SafetensorsSerialization())
    untied = {name: tensor.clone() for name, tensor in state["model"].items()}  # safetensors refuses shared storage
    save(root / "default", state)
    save(root / "described", state, model=described, optimizer=described)
    save(root / "safetensors", state | {"model": untied}, model=ItemSpec(layout=layout, resharder=DefaultResharder()))
    return whole(state["model"]), whole(flat_state(state["optimizer"]["state"]))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("torch-checkpointing")
    return root, *run_ranks(4, save_all, root)[0]


@pytest.mark.parametrize("name", ["default", "described", "safetensors"])
def test_fsdp_over_tensor_parallelism(job, name):
    root, weights, state = job
    assert (root / name / "metadata.pkl").exists() == (name != "default")
    assert_same_tensors(converted(root / name), weights)
    assert_same_tensors(converted(root / name, "--part", "optimizer"), state)
    info = unshard.open(root / name).info
    assert (info.world_size, info.step) == (4, 2)


@pytest.mark.parametrize("damage", [cut_short, lambda file: file.unlink()], ids=["truncated", "missing"])
@pytest.mark.parametrize("path", ["described/model_3.pt", "described/model_0.pt", "safetensors/weights_3.safetensors"])
def test_damage_is_refused_by_name(job, tmp_path, path, damage):
    name, file = path.split("/")
    folder = copied(job[0] / name, tmp_path)
    damage(folder / file)
    assert file in refusal(folder)


def edit_metadata(folder, edit):
    document = pickle.loads((folder / "metadata.pkl").read_bytes())
    edit(document)
    (folder / "metadata.pkl").write_bytes(pickle.dumps(document))


def test_unknown_resharders_and_versions_are_refused(job, tmp_path):
    def with_own_resharder(document):
        for group in document["metadata"]["model"]["nested_path_to_metadata"]['["embed.weight"]']:
            group["sharding_metadata"] = {"type": "Mine", "data": {}}

    folder = copied(job[0] / "safetensors", tmp_path)
    edit_metadata(folder, with_own_resharder)
    assert "'Mine'" in refusal(folder)
    edit_metadata(folder, lambda document: document.update(version="3.0"))
    assert "'3.0'" in refusal(folder)


def test_plain_shards_with_offsets(tmp_path):
    from torch_checkpointing.default_metadata import DefaultShardingMetadata
    from torch_checkpointing.distributed_metadata import (
        DistributedItemMetadata,
        DistributedMetadata,
        GlobalObjectMetadata,
    )

    weight, groups = torch.randn(5, 3), []
    for rank, (start, rows) in enumerate([(2, 3), (0, 2)]):
        padded = torch.cat([torch.zeros(1, 3), weight[start : start + rows]])
        torch.save({"fc.weight": padded}, tmp_path / f"model_{rank}.pt")
        sharding = DefaultShardingMetadata((5, 3), [(start, 0)], [(1, 0)], [(rows, 3)], "torch.float32")
        groups.append(GlobalObjectMetadata(sharding, (rank,)))
    item = DistributedItemMetadata({("fc.weight",): groups}, {0: None, 1: None})
    (tmp_path / "metadata.pkl").write_bytes(pickle.dumps(DistributedMetadata({"model": item}, 2).to_dict()))
    assert_same_tensors(converted(tmp_path), {"fc.weight": weight})


@pytest.mark.parametrize("name", ["model.pt", "model_0.pt"])
def test_a_metadata_file_of_the_user_changes_nothing(tmp_path, name):
    torch.save(Net().state_dict(), tmp_path / name)
    (tmp_path / "metadata.pkl").write_bytes(pickle.dumps({"vocabulary": 23}))
    assert_same_tensors(converted(tmp_path), Net().state_dict())


@pytest.mark.parametrize("name", ["default", "described"])
def test_any_damage_gives_the_exact_model_or_a_refusal(job, name, tmp_path, record_property):
    assert not unnoticed(job[0] / name, tmp_path, record_property)


def test_one_ranks_file_is_not_taken_for_the_model(job):
    assert "only one shard" in refusal(job[0] / "safetensors/weights_0.safetensors")
