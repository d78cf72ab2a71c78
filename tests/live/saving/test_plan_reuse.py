"""A save that uses the last one's plan writes what a fresh plan would, and notices every change that matters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.support.folders import contents_of_save
from tests.support.layouts import start
from tests.support.ranks import run_ranks
from unshard.live.saving import reuse, sharded


class Saves:
    def __init__(self, folder):
        self.folder, self.count, self.plans, plan = folder, 0, 0, sharded.plan

        def counted(*arguments):
            self.plans += 1
            return plan(*arguments)

        sharded.plan = counted

    def check(self, job, *, reuses, background=False, **arguments):
        self.count, before = self.count + 1, self.plans
        path, fresh = self.folder / f"save-{self.count}", self.folder / f"fresh-{self.count}"
        saving = unshard.save(path, job.model, job.optimizer, background=background, sync=False, **arguments)
        if background:
            saving.result()
        planned, reuse._last = self.plans > before, None
        unshard.save(fresh, job.model, job.optimizer, sync=False, **arguments)
        if dist.get_rank() == 0:
            assert planned != reuses, self.count
            assert contents_of_save(path) == contents_of_save(fresh), self.count


def saves_of_a_changing_job(folder):
    saves, rank = Saves(folder), dist.get_rank()

    def state(step):
        position = {"seen": list(range(step + rank)), "order": torch.full((3,), step + rank)}
        return {"extra": {"step": step, "mean": torch.full((2,), step)}, "per_rank": {"loader": position}}

    for layout in ("fsdp2", "zero", "interleaved", "ddp"):
        job = start(layout)
        job.train([0, 1])
        saves.check(job, reuses=False, **state(0))
        for step in (2, 3):
            job.train([step])
            for optimizer in job.optimizers:
                optimizer.param_groups[0]["lr"] /= 2
            saves.check(job, reuses=True, background=step == 3, **state(step))

    job.optimizer.param_groups[0]["lr"] += rank
    saves.check(job, reuses=False, **state(4))
    saves.check(job, reuses=False, dtype="bfloat16", **state(4))
    saves.check(job, reuses=True, dtype="bfloat16", **state(5))
    saves.check(job, reuses=False, per_rank={"queue": torch.ones(1 + rank)})
    saves.check(job, reuses=False, per_rank={"queue": torch.ones(1 + 2 * rank)})  # only rank 1 has changed
    saves.check(job, reuses=False)
    job.modules[0].module.scale += rank  # a buffer, for which rank 0's value counts
    saves.check(job, reuses=False)
    saves.check(job, reuses=True)
    torch.manual_seed(rank)
    job.modules[0].module.head = nn.Linear(3, 3)
    job.optimizer = None
    with pytest.raises(unshard.DamageError, match=r"head\.weight"):
        saves.check(job, reuses=False)
    job = start("ddp")
    saves.check(job, reuses=False)
    job.modules[0].module.head.weight.data[0, 0] += rank
    with pytest.raises(unshard.DamageError, match=r"head\.weight"):
        saves.check(job, reuses=False)


def test_a_plan_is_used_again_while_it_holds(tmp_path):
    run_ranks(2, saves_of_a_changing_job, tmp_path)
