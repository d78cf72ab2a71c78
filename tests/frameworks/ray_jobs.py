"""A script of two Ray Train runs that report and restore before `prepare_model`."""

import sys
from pathlib import Path

# First, since it sets what Ray reads as it is imported.
from examples.ray_train import local_ray  # isort: skip

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model
from torch.distributed.fsdp import fully_shard

from tests.support.models import Net, train
from unshard.integrations.ray import report, restore


def fresh(seed, shard=False):
    model = Net(seed, batch_norm=False)
    model = fully_shard(model) if shard else model
    return model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)


def first():
    model, optimizer = fresh(seed=0)
    assert restore(model, optimizer) is None
    train(model, optimizer, range(2))
    report({"stage": "first"}, model, optimizer, extra={"step": 2})


def second(config):
    """Starts from the first run's checkpoint and fails once. The retry shards the model."""
    rank, retry = ray.train.get_context().get_world_rank(), ray.train.get_checkpoint() is not None
    model, optimizer = fresh(seed=1 + rank, shard=retry)
    restored = restore(model, optimizer, checkpoint=None if retry else config["start"])
    step = restored.extra["step"]
    assert (step, restored.per_rank) == ((4, {"rank": rank}) if retry else (2, {}))
    train(model if retry else prepare_model(model), optimizer, range(step, step + 2))
    state = {"extra": {"step": step + 2}, "per_rank": {"rank": rank}}
    report({"stage": "second"}, model, optimizer, **state, checkpoint_dir_name=f"step-{step + 2}")
    if not retry:
        ray.train.get_all_reported_checkpoints()  # waits until the controller has it
        raise RuntimeError("a worker fails")


def fit(root, function, workers, failures=0, **options):
    retries = ray.train.FailureConfig(max_failures=failures)
    run = ray.train.RunConfig(name=function.__name__, storage_path=str(root), failure_config=retries)
    return TorchTrainer(
        function, scaling_config=ray.train.ScalingConfig(num_workers=workers), run_config=run, **options
    ).fit()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with local_ray(2):
        result = fit(root, first, 1)
        assert result.metrics == {"stage": "first"}
        fit(root, second, 2, failures=1, train_loop_config={"start": result.checkpoint})
