"""Copies of the folders that each node saved to its own disk."""

import shutil

import pytest
import safetensors.torch
import torch

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.folders import files_of
from tests.support.stored_weights import weights
from unshard.api.source import Source
from unshard.catalog.operations.moves import window
from unshard.edits.parts import take_part
from unshard.engine import Budget, Reader, write_files
from unshard.formats.sharded.writer import Division, Plan, ShardFiles
from unshard.options import Options


@pytest.fixture(scope="module")
def own_folder(dcp_folder, tmp_path_factory):
    """As four ranks would save it, each with some rows of every tensor."""

    def divide(tensor):
        rows = tensor.shape[0] if tensor.shape else 0
        boxes = (
            [tensor.box.along(0, rows * r // 4, rows * (r + 1) // 4 - rows * r // 4) for r in range(4)]
            if rows
            else [tensor.box]
        )
        return Division.of((rank, box, window(tensor, box)) for rank, box in enumerate(boxes) if box.size)

    path, source = tmp_path_factory.mktemp("own"), Source.of(dcp_folder, Options())
    folder, plan = source.storage.locate(path), Plan(take_part(source.plain(source.find()), "all"), divide, 4, 1, None)
    ranks = list(map(ShardFiles, plan.shares))
    files = [file for own in ranks for file in own.files]
    checksums = write_files(files, lambda name, size: (folder / name).create(size, sync=False), Reader(Budget.of()))
    (folder / "unshard.json").write(plan.manifest([own.written(checksums) for own in ranks]), sync=False)
    return path


@pytest.fixture(params=["dcp_folder", "own_folder"])
def whole(request):
    return request.getfixturevalue(request.param)


def on_nodes(whole, parent, names=("node0", "node1", "node2"), indexed=(0,)):
    """Ranks 0 and 1 are on the first node, and the others have one each."""
    for name, data in files_of(whole).items():
        is_index = name in (".metadata", "unshard.json")
        ranks = [rank for rank in range(4) if f"__{rank}_" in name or f"shard-{rank:05}" in name]
        for node in indexed if is_index else [max(ranks[0] - 1, 0)]:
            (parent / names[node] / name).parent.mkdir(parents=True, exist_ok=True)
            (parent / names[node] / name).write_bytes(data)
    return [parent / name for name in names]


@pytest.mark.parametrize("indexed", [(0,), (0, 1, 2)])
def test_folders_are_joined_in_any_order(whole, tmp_path, indexed):
    nodes = on_nodes(whole, tmp_path, indexed=indexed)
    assert command("convert", *reversed(nodes), "-o", tmp_path / "all.pt", "--part", "all").code == 0
    saved = torch.load(tmp_path / "all.pt")
    assert_same_tensors(saved["model_state_dict"], weights())
    assert unshard.diff(tmp_path / "all.pt", whole, part="optimizer").equal


@pytest.mark.parametrize("names", [("node0", "node1", "node2"), ("ip-10-0-0-7", "ip-10-0-1-3", "spare")])
def test_their_parent_stands_for_them(whole, tmp_path, names):
    on_nodes(whole, tmp_path / "run", names)
    (tmp_path / "run/logs").mkdir()
    unshard.convert(tmp_path / "run", tmp_path / "model.safetensors")
    assert_same_tensors(safetensors.torch.load_file(tmp_path / "model.safetensors"), weights())


def test_an_absent_node_is_named_by_its_ranks(whole, tmp_path):
    nodes = on_nodes(whole, tmp_path / "run")
    assert "files of rank 2" in command("convert", nodes[0], nodes[2], "-o", tmp_path / "out.pt").err
    assert "files of ranks 0, 1" in command("convert", *nodes[1:], "-o", tmp_path / "out.pt").err
    shutil.rmtree(nodes[0])
    assert "files of ranks 0, 1" in command("convert", tmp_path / "run", tmp_path / "out.pt").err


def test_folders_with_different_indexes_are_not_joined(whole, tmp_path):
    nodes = on_nodes(whole, tmp_path, indexed=(0, 1))
    index = next(path for path in nodes[1].iterdir() if path.name in (".metadata", "unshard.json"))
    index.write_bytes(index.read_bytes() + b" ")
    assert command("convert", *nodes, "-o", tmp_path / "out.pt").code == 2


def test_no_node_is_overwritten(dcp_folder, tmp_path):
    nodes = on_nodes(dcp_folder, tmp_path)
    assert "is a source" in command("convert", tmp_path, nodes[1], "--overwrite").err


def test_one_node_may_be_in_a_store(bucket, own_folder, tmp_path):
    nodes = on_nodes(own_folder, tmp_path)
    unshard.convert([nodes[0], bucket.upload(nodes[1], "node1"), nodes[2]], tmp_path / "model.pt")
    assert_same_tensors(torch.load(tmp_path / "model.pt"), weights())
