"""`save`, `load` and `latest` in S3."""

import pytest
import torch.distributed as dist

import unshard
from tests.support.layouts import single_process, start
from tests.support.models import Net, train
from tests.support.ranks import run_ranks
from tests.support.s3 import KEY_ID, SECRET


def train_and_save(url):
    job = start("fsdp2")
    assert unshard.latest(f"{url}/run") is None
    for step in range(2):
        job.train([step])
        pending = unshard.save(f"{url}/run/step-{step}", job.model, job.optimizer, keep=1, background=True)
    pending.result()
    unshard.save(f"{url}/all.pt", job.model, job.optimizer)


def resume(url):
    losses = []
    for path in (unshard.latest(f"{url}/run"), f"{url}/all.pt"):
        job = start("ddp", seed=1)
        unshard.load(path, job.model, job.optimizer)
        losses.append(job.train(range(2, 4)))
    return losses[dist.get_rank()]


def test_a_job_saves_on_three_ranks_and_resumes_on_two(bucket):
    run_ranks(3, train_and_save, bucket.url)
    assert {name.split("/")[1] for name in bucket.names("run/")} == {"step-1"} and not bucket.unfinished_uploads()
    manifest = bucket.get("run/step-1/unshard.json").decode()
    assert KEY_ID not in manifest and SECRET not in manifest
    for losses in run_ranks(2, resume, bucket.url):
        assert losses == pytest.approx(train(*single_process(range(2)), range(2, 4)), rel=1e-5)


@pytest.mark.parametrize("failing", ["/state/shard", "/unshard.json"])
def test_a_failed_overwrite_leaves_the_old_checkpoint(bucket, failing):
    path = f"{bucket.url}/run/step"
    unshard.save(path, Net(0))
    bucket.proxy.spoil = lambda request: 503 if request.method == "PUT" and failing in request.path else None
    with pytest.raises(unshard.StorageError):
        unshard.save(path, Net(1), overwrite=True)
    bucket.proxy.spoil = lambda request: None
    for seed in (0, 1):
        assert unshard.latest(f"{bucket.url}/run") == path
        assert unshard.open(path).model["gate.weight"].torch().equal(Net(seed).gate.weight)
        unshard.save(path, Net(1), overwrite=True)
    assert len(bucket.names()) == 3
