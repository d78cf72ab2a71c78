"""`background="overlap"` saves the state at the call, or nothing."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.support.layouts import layouts_for, new_net, start
from tests.support.ranks import run_ranks
from unshard.live.transfer.snapshot import Snapshot


@contextmanager
def snapshot_held_back():
    """Gives an event. Until that is set, no thread but this one copies anything."""
    release, take, caller = threading.Event(), Snapshot.take, threading.current_thread()

    def late(snapshot, keys):
        assert threading.current_thread() is caller or release.wait(60)
        take(snapshot, keys)

    with patch.object(Snapshot, "take", late):
        try:
            yield release
        finally:
            release.set()


def beside_training(folder):
    for layout in layouts_for(dist.get_world_size()):
        job = start(layout, batch_norm=layout in ("plain", "ddp"))
        job.train([0])
        unshard.save(folder / layout / "blocking", job.model, job.optimizer, sync=False)
        with snapshot_held_back() as release:
            saving = unshard.save(folder / layout / "late", job.model, job.optimizer, sync=False, background="overlap")
            # Forward and backward are over before the snapshot starts, and the step is called before it does.
            job.train([1], between=threading.Timer(0.05, release.set).start)
            job.train([2])
            saving.result()
        assert unshard.diff(folder / layout / "blocking", folder / layout / "late", part="all").equal, layout


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_next_step_waits_for_the_snapshot(tmp_path, world_size):
    run_ranks(world_size, beside_training, tmp_path)


def with_another_change(folder):
    for layout, name in (("fsdp2", "step"), ("fsdp1", "step"), ("ddp", "step.pt")):
        job = start(layout)
        with snapshot_held_back() as release:
            saving = unshard.save(folder / name, job.model, background="overlap")
            with torch.no_grad():
                for parameter in job.modules[0].parameters() if dist.get_rank() else ():
                    parameter.mul_(2)
            release.set()
            with pytest.raises(unshard.UsageError, match="changed while the snapshot was taken"):
                saving.result()
        dist.barrier()
        assert not list(folder.iterdir())


def test_any_other_change_fails_the_save(tmp_path):
    run_ranks(2, with_another_change, tmp_path)


class Unannounced(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def perturb(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(1)


def test_an_optimizer_that_may_change_weights_unseen_gets_its_snapshot_at_once(tmp_path):
    optimizer = Unannounced((net := new_net()).parameters())
    with snapshot_held_back():
        saving = unshard.save(tmp_path / "late", net, optimizer, background="overlap")
        optimizer.perturb()
        saving.result()
    unshard.save(tmp_path / "want", new_net())
    assert unshard.diff(tmp_path / "late", tmp_path / "want").equal


def test_another_word_is_refused(tmp_path):
    with pytest.raises(unshard.UsageError, match="True, False or 'overlap'"):
        unshard.save(tmp_path / "step", new_net(), background="later")
