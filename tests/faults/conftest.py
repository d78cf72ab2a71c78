import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import unshard
from tests.support.layouts import new_net, start
from tests.support.ranks import run_ranks


def _save_from_ranks(folder):
    job = start("fsdp2", layers=1)
    job.train(range(1))
    state = job.model.state_dict()
    dcp.save({"model": state}, checkpoint_id=folder / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "sharded-safetensors"), save_distributed=True)
    dcp.save({name: tensor for name, tensor in state.items() if tensor.numel()}, storage_writer=writer)
    torch.save(state, folder / f"per-rank/rank{dist.get_rank()}.pt")
    unshard.save(folder / "unshard", job.model, job.optimizer, extra={"step": 1})


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder with one small checkpoint of each format."""
    folder = tmp_path_factory.mktemp("samples")
    for name in ("per-rank", "stages"):
        (folder / name).mkdir()
    run_ranks(2, _save_from_ranks, folder)
    net = new_net(layers=2)
    torch.save(net.state_dict(), folder / "zip.pt")
    torch.save(net, folder / "module.pt")
    torch.save(net.state_dict(), folder / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(net.state_dict(), folder / "plain.safetensors")
    for stage in range(2):
        torch.save(new_net(layers=2).as_stage(stage, 2).state_dict(), folder / f"stages/stage_{stage}.pt")
    unshard.convert(folder / "zip.pt", folder / "hf", max_shard_size=3000)
    unshard.convert(folder / "unshard", folder / "own.pt", part="all")
    return folder
