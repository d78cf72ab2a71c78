"""Each pair of ranks is a node that sees only its own folder."""

import os
import shutil

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import unshard
from tests.support.layouts import single_process, start
from tests.support.models import train
from tests.support.ranks import run_ranks


def move_to_node(root, ranks_per_node):
    node = dist.get_rank() // ranks_per_node
    (root / f"node{node}").mkdir(exist_ok=True)
    os.chdir(root / f"node{node}")
    os.environ["GROUP_RANK"] = str(node)


def train_and_save(root):
    move_to_node(root, 2)
    job = start("fsdp2")
    for step in range(2):
        job.train([step])
        unshard.save(f"run/step-{step}", job.model, job.optimizer, per_rank={"rank": dist.get_rank()}, keep=1)
    unshard.save("model.pt", job.model, job.optimizer)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(job.model, job.optimizer), strict=True)), checkpoint_id="dcp"
    )


def resume(root, ranks_per_node, layout):
    move_to_node(root, ranks_per_node)
    assert unshard.latest("run") == "run/step-1"
    losses = []
    for path in ("run/step-1", "dcp", "model.pt", "run"):
        job = start(layout, seed=1)
        unshard.load(path, job.model, job.optimizer)
        losses.append(job.train(range(2, 4)))
    return losses


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    run_ranks(4, train_and_save, root)
    return root


def test_each_node_has_its_own_files_and_the_manifest(nodes):
    for node in range(2):
        (folder,) = (nodes / f"node{node}/run").iterdir()
        assert {path.name[:11] for path in folder.glob("*.safetensors")} == {
            f"shard-0000{2 * node + n}" for n in (0, 1)
        }
        assert unshard.inspect(folder)["nodes"] == 2
    with pytest.raises(unshard.DamageError, match="ranks 2, 3"):
        unshard.open(nodes / "node0/run/step-1")


@pytest.mark.parametrize(("size", "ranks_per_node", "layout"), [(4, 2, "fsdp2_tp"), (3, 1, "ddp")])
def test_ranks_get_from_others_what_they_cannot_see(nodes, size, ranks_per_node, layout):
    want = train(*single_process(range(2)), range(2, 4))
    for losses in run_ranks(size, resume, nodes, ranks_per_node, layout)[-1]:
        assert losses == pytest.approx(want, rel=1e-4)


def load_without_a_node(root):
    move_to_node(root, 1)
    with pytest.raises(unshard.DamageError, match="ranks 2, 3"):
        unshard.load("run/step-1", start("fsdp2").model)


def test_a_missing_node_is_named(nodes, tmp_path):
    shutil.copytree(nodes / "node0", tmp_path / "node0")
    run_ranks(2, load_without_a_node, tmp_path)
