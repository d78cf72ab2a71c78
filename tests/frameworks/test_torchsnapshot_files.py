import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, copied, cut_short, flat_state, refusal
from tests.support.damage import unnoticed
from tests.support.models import Net, train
from tests.support.ranks import run_ranks

ODD = {
    "a/b%2F.weight": torch.arange(6.0).reshape(2, 3).t(),
    "half.weight": torch.arange(4.0).bfloat16(),
    "complex.weight": torch.arange(3.0) * (1 + 2j),
    "mask": torch.tensor([True, False, True]),
}
PROGRESS = {"step": 2, "loss": 0.1, "done": False, "name": "a/b", "raw": b"\xff", "none": None, 3: [1, (2, 3)]}


def net(seed=0):
    model = Net(seed)
    model.nothing = None  # TorchSnapshot cannot save an empty tensor
    return model


def take_all(root):
    from torchsnapshot import Snapshot, StateDict, knobs

    model = nn.parallel.DistributedDataParallel(net())
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, range(2))
    state = {"model": model, "optimizer": optimizer, "progress": StateDict(PROGRESS)}
    Snapshot.take(str(root / "replicated"), state, replicated=["**"])
    Snapshot.take(str(root / "each-rank"), state | {"loader": StateDict(position=dist.get_rank())})
    Snapshot.take(str(root / "differing"), {"model": net(seed=dist.get_rank())})
    Snapshot.take(str(root / "odd"), {"model": StateDict(ODD)})
    quantized = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    Snapshot.take(str(root / "quantized"), {"model": StateDict({"fc.weight": quantized, "fc.bias": torch.ones(4)})})
    os.environ["TORCHSNAPSHOT_DISABLE_BATCHING"] = "1"
    with knobs.override_max_chunk_size_bytes(200):
        Snapshot.take(str(root / "chunked"), state, replicated=["**"])
    return model.module.state_dict(), optimizer.state_dict()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchsnapshot")
    return root, *run_ranks(2, take_all, root)[0]


@pytest.mark.parametrize("name", ["replicated", "each-rank", "chunked"])
def test_model_optimizer_and_values(job, name):
    root, weights, optimizer = job
    assert ("ChunkedTensor" in (root / name / ".snapshot_metadata").read_text()) == (name == "chunked")
    assert_same_tensors(converted(root / name), weights)
    assert_same_tensors(converted(root / name, "--part", "optimizer"), flat_state(optimizer["state"]))
    checkpoint = unshard.open(root / name)
    assert checkpoint.param_groups == optimizer["param_groups"]
    assert checkpoint.extra["progress"] == PROGRESS
    assert (checkpoint.info.format, checkpoint.info.world_size, checkpoint.info.step) == ("TorchSnapshot", 2, 2)


def test_escaped_names_and_other_dtypes(job):
    assert_same_tensors(converted(job[0] / "odd"), ODD)


def test_ranks_that_differ_are_refused(job):
    assert "rank 0 and rank 1 differ" in refusal(job[0] / "differing")
    assert_same_tensors(converted(job[0] / "differing", "--replicas", "*=last"), net(seed=1).state_dict())


def test_a_quantized_tensor_is_refused_by_name(job):
    assert "'fc.weight' cannot be read" in refusal(job[0] / "quantized")


@pytest.mark.parametrize("damage", [cut_short, lambda file: file.unlink()], ids=["truncated", "missing"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [("replicated", "batched/*"), ("chunked", "replicated/model/module.embed*"), ("odd", ".snapshot_metadata")],
)
def test_damage_is_refused_by_name(job, tmp_path, name, pattern, damage):
    folder = copied(job[0] / name, tmp_path)
    file = next(folder.glob(pattern))
    damage(file)
    assert file.name in refusal(folder)


def test_a_byte_range_that_does_not_fit_is_refused(job, tmp_path):
    file = copied(job[0] / "replicated", tmp_path) / ".snapshot_metadata"
    document = json.loads(file.read_text())
    document["manifest"]["0/model/module.embed.weight"]["byte_range"][0] += 4
    file.write_text(json.dumps(document))
    assert "does not fit" in refusal(file.parent)


def test_only_flipped_bits_go_unnoticed_and_verify_says_so(job, tmp_path, record_property):
    assert {damage for _, damage in unnoticed(job[0] / "replicated", tmp_path, record_property)} == {"flipped"}
    assert unshard.verify(job[0] / "replicated").unchecked
