"""Real Ray Train runs, each in a Ray of its own on loopback. The answer is one process that trains without a stop."""

import inspect

import pytest
import torch
from ray.train import Checkpoint

import unshard
from examples import ray_train as example
from tests.frameworks.integration_examples import python
from tests.frameworks.ray_jobs import fresh
from tests.support.command import command
from tests.support.converted import converted
from tests.support.models import train
from unshard.integrations.ray import report, restore

EXAMPLE = "examples/ray_train.py"


def test_the_example_on_two_workers_and_then_one(tmp_path):
    assert "epoch 1, 2 workers" in python(EXAMPLE, tmp_path / "run", "--workers", 2, "--epochs", 2)
    assert "epoch 2, 1 workers" in python(EXAMPLE, tmp_path / "run", "--workers", 1, "--epochs", 3)
    kept = sorted((tmp_path / "run").glob("checkpoint_*/"))
    assert [unshard.open(folder).info.world_size for folder in kept] == [2, 1], "epoch 1 is not trained again"
    torch.manual_seed(0)
    model = example.build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        example.train_one_epoch(model, optimizer, epoch)
    torch.testing.assert_close(converted(kept[-1]), dict(model.state_dict()))


def test_one_worker_then_two_then_a_sharded_retry(tmp_path):
    python("-m", "tests.frameworks.ray_jobs", tmp_path)
    model, optimizer = fresh(seed=0)
    train(model, optimizer, range(6))
    torch.testing.assert_close(converted(tmp_path / "second/step-6"), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert command("verify", tmp_path / "second/step-4").code == 0


def test_optimizer_state_follows_a_model_that_moves_after_the_restore(tmp_path):
    """A change of dtype stands for one of device: the same line of torch handles both."""
    model, optimizer = fresh(seed=0)
    train(model, optimizer, range(2))
    unshard.save(tmp_path / "saved", model, optimizer)
    other, its_optimizer = fresh(seed=1)
    restore(other, its_optimizer, checkpoint=Checkpoint.from_directory(tmp_path / "saved"))
    losses = train(other.double(), its_optimizer, range(2, 5))
    assert {state["exp_avg"].dtype for state in its_optimizer.state.values()} == {torch.float64}
    assert losses == pytest.approx(train(model, optimizer, range(2, 5)), abs=1e-4)


def test_report_refuses_what_ray_decides():
    with pytest.raises(unshard.UsageError, match="'background', 'keep'"):
        report({}, *fresh(seed=0), keep=2, background=True)


def test_the_public_arguments():
    assert " ".join(inspect.signature(report).parameters) == "metrics model optimizer checkpoint_dir_name options"
    assert " ".join(inspect.signature(restore).parameters) == "model optimizer checkpoint options"
