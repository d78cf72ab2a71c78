"""What earlier releases of unshard and other releases of torch saved. tests/data/make.py wrote it."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.data.make import EXTRA, counting, model, step
from tests.support.compare import assert_same_tensors
from tests.support.folders import DATA
from tests.support.ranks import run_ranks
from unshard.containers.document import VERSION
from unshard.formats.sharded.reader import sealed


def resume(path):
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=9)
    report = unshard.load(path, net, optimizer)
    step(net, optimizer)
    assert (report.extra, report.per_rank, report.inexact) == (EXTRA, {"rank": dist.get_rank()}, [])
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(dist.get_rank()))
    return net.state_dict()


def after(distance):
    return {
        name: tensor - distance * name.endswith(("weight", "bias")) for name, tensor in model().state_dict().items()
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_version_opens_whole(version):
    folder = DATA / f"version-{version}"
    for name in ("sharded", "checkpoint.pt", "model.safetensors"):
        assert_same_tensors({key: t.torch() for key, t in unshard.open(folder / name).model.items()}, after(0.5))
        assert unshard.inspect(folder / name)["model"]["1.weight"]["tied_to"] == "0.weight"
    for name in ("sharded", "checkpoint.pt"):
        assert_same_tensors(run_ranks(2, resume, folder / name)[1], after(0.5 + 0.75))


def test_a_later_version_is_refused_and_a_reformatted_manifest_is_not(tmp_path):
    folder = shutil.copytree(DATA / "version-1/sharded", tmp_path / "copy")
    manifest = json.loads((folder / "unshard.json").read_text())
    (folder / "unshard.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert unshard.verify(folder).ok
    del manifest["crc32"]
    (folder / "unshard.json").write_bytes(sealed(manifest | {"version": VERSION + 1}))
    with pytest.raises(unshard.UnsupportedError, match="Upgrade unshard"):
        unshard.open(folder)


@pytest.mark.parametrize("kind", ["dcp", "per-rank"])
@pytest.mark.parametrize("release", ["2.7", "2.16"])
def test_other_releases_of_torch(release, kind):
    checkpoint = unshard.open(DATA / f"torch-{release}" / kind)
    want = dict.fromkeys(("grid.weight", "copies.weight", "slice.weight"), counting(5, 3))
    assert_same_tensors({name: tensor.torch() for name, tensor in checkpoint.model.items()}, want)
    assert checkpoint.info.world_size == 4
