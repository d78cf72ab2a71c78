"""What `keep=` removes: only what is provably replaced."""

import gc
import json
import math
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import unshard
from tests.data.make import model as model_of_the_samples
from tests.support.command import command
from tests.support.folders import DATA
from tests.support.ranks import run_ranks
from unshard import Keep

each_form = pytest.mark.parametrize("ending", ["", ".pt"])


class Job:
    def __init__(self, ending="", resume=None, keep=2, build=lambda: nn.Linear(2, 2)):
        self.model, self.ending, self.keep = build(), ending, keep
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if resume:
            unshard.load(resume, self.model, self.optimizer)

    def save(self, *steps, full=True, name="step-{}", **extra):
        for step in steps:
            path, optimizer = f"run/{name.format(step)}{self.ending}", self.optimizer if full else None
            unshard.save(path, self.model, optimizer, extra={"step": step, **extra}, keep=self.keep, sync=False)
        return self


def steps():
    return sorted(int(name.removesuffix(".pt").split("-")[1]) for name in os.listdir("run"))


@each_form
def test_a_job_that_never_loaded_leaves_the_higher_steps_even_after_a_requeue(ending):
    Job(ending, keep=3).save(70000, 80000, 90000)
    Job(ending, keep=1).save(10, 20)
    Job(ending, unshard.latest("run"), keep=1).save(30, 40)
    assert steps() == [40, 70000, 80000, 90000]
    Job(ending, unshard.latest("run"), keep=1).save(85000)
    assert steps() == [85000, 90000]


@each_form
def test_a_rollback_prunes_what_it_abandoned_even_after_a_requeue(ending):
    Job(ending, keep=3).save(100, 800, 900)
    Job(ending, f"run/step-100{ending}", keep=3).save(200)
    assert steps() == [200, 800, 900]
    Job(ending, "run").save(300)
    assert steps() == [200, 300]


def test_neither_a_new_count_nor_a_load_from_elsewhere_is_a_rollback():
    Job().save(100, 900)
    Job(resume="run/step-900", keep=1).save(1, 2)
    shutil.copytree("run/step-100", "base")
    Job(resume="base", keep=1).save(101, 102)
    assert steps() == [102, 900]
    teacher, student = Job(), Job(keep=1)
    unshard.load("run/step-900", teacher.model)
    student.save(103)
    assert steps() == [103, 900]


def roll_back_in_wrappers(folder):
    os.chdir(folder)
    job = Job(resume="run/step-100", keep=1)
    unshard.save(
        "run/step-200", nn.parallel.DistributedDataParallel(job.model), job.optimizer, extra={"step": 200}, keep=1
    )


def test_a_model_keeps_its_lineage_inside_later_wrappers():
    Job().save(100, 900)
    run_ranks(2, roll_back_in_wrappers, os.getcwd())
    assert steps() == [200]


@each_form
def test_weights_alone_do_not_replace_the_last_step_that_resumes(ending):
    job = Job(ending).save(90, 100).save(110, 120, 130, full=False)
    assert steps() == [100, 120, 130] and unshard.latest("run") == f"run/step-100{ending}"
    job.save(140)
    assert steps() == [130, 140]


def test_another_model_replaces_nothing():
    Job().save(1, 2)
    Job(build=lambda: nn.Linear(2, 3)).save(3, 4, 5)
    Job(keep=1).save(500, name="model_0")
    Job(keep=1).save(500, name="model_1")
    assert sorted(os.listdir("run")) == ["model_0", "model_1", "step-1", "step-2", "step-4", "step-5"]


@pytest.mark.parametrize("lost", ["unshard.json", "shard-*"])
def test_a_copy_in_progress_loses_nothing_and_replaces_nothing(lost):
    Job(keep=1).save(1000)
    Job(resume="run", keep=None).save(2000, 3000)
    for file in [*Path("run").glob(f"step-[23]000/{lost}")]:
        file.rename(file.parent.name + file.name)
    arrived = {*Path("run").rglob("*")}
    Job(resume="run", keep=2).save(1100)
    assert arrived <= {*Path("run").rglob("*")} or lost != "unshard.json"
    assert unshard.verify("run/step-1000").ok


def test_a_lone_step_without_its_manifest_is_no_first_launch_and_survives_a_save_to_its_path():
    Job().save(1000)
    os.rename("run/step-1000/unshard.json", "late")
    with pytest.raises(unshard.DamageError, match="No checkpoint in run is complete"):
        unshard.latest("run")
    Job().save(1000)
    os.replace("late", "run/step-1000/unshard.json")
    assert unshard.verify("run").ok


@each_form
def test_what_could_not_be_read_is_not_saved(ending):
    job = Job(ending, keep=1).save(1, x=torch.zeros(1))
    with pytest.raises(unshard.UnsupportedError, match="33 dimensions"):
        job.save(2, x=torch.zeros([1] * 33))
    assert steps() == [1]


@pytest.mark.parametrize("seed", range(8))
def test_a_policy_keeps_the_last_the_milestones_and_the_best(seed):
    chance = random.Random(seed)
    last, every, best, mode = (
        chance.choice((1, 2)),
        chance.choice((None, 4)),
        chance.choice((1, 2)),
        chance.choice(("min", "max")),
    )
    keep, ending, losses = Keep(last=last, every=every, best=best, by="loss", mode=mode), chance.choice(("", ".pt")), {}
    job = Job(ending, keep=None)  # these first saves record no score
    for step in range(1, 14):
        loss = losses[step] = chance.choice((None, math.nan, *(chance.randrange(10**6) for _ in range(4))))
        if step == 4 or chance.random() < 0.2 < step - 4:
            job = Job(ending, "run", keep)
        job.save(step, loss=torch.tensor(float(loss)) if loss and step % 2 else loss)
        ranked = sorted((s for s, value in losses.items() if value is not None and value == value), key=losses.get)
        wanted = {*range(step - last + 1, step + 1), *(ranked if mode == "min" else ranked[::-1])[:best]}
        wanted |= {s for s in losses if every and s % every == 0}
        assert step < 4 or steps() == sorted(wanted)


@pytest.mark.parametrize(
    "fields", [{"last": 0}, {"every": 1.5}, {"best": 1}, {"by": "loss"}, {"best": 1, "by": "loss", "mode": "high"}]
)
def test_a_policy_that_makes_no_sense(fields):
    with pytest.raises(unshard.UsageError, match="Keep takes"):
        Keep(**fields)


@pytest.mark.parametrize("extra", [{"los": 1}, {"loss": [1, 2]}, {"loss": torch.ones(2)}])
def test_a_score_that_is_missing_or_no_number(extra):
    with pytest.raises(unshard.UsageError, match="Keep goes by"):
        Job(keep=Keep(best=1, by="loss")).save(1, **extra)
    assert not os.path.exists("run")


@pytest.mark.parametrize("release", ["version-1", "ordered-run"])
@pytest.mark.parametrize(("sample", "ending"), [("sharded", ""), ("checkpoint.pt", ".pt")])
def test_what_earlier_releases_saved_goes_only_when_it_is_passed(release, sample, ending):
    os.mkdir("run")
    for step in (10, 900):
        (shutil.copy if ending else shutil.copytree)(DATA / release / sample, f"run/step-{step}{ending}")
    assert unshard.latest("run") == f"run/step-900{ending}" and unshard.verify("run", all=True).ok
    net = model_of_the_samples()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step, with_optimizer, left in ((20, False, [10, 20, 900]), (30, True, [30, 900]), (1000, True, [1000])):
        unshard.save(f"run/step-{step}{ending}", net, optimizer if with_optimizer else None, keep=1)
        assert steps() == left


def open_files():
    paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return [path for path in paths if path.startswith(os.getcwd())]


@each_form
def test_every_verb_closes_its_files(ending):
    job = Job(ending)

    def read_lazily():
        with unshard.open("run") as checkpoint:
            checkpoint.model["weight"].numpy()
        return checkpoint

    def fail():
        with pytest.raises(unshard.MismatchError) as caught:
            unshard.load("run", nn.Linear(3, 3))
        return caught

    calls = [
        lambda: job.save(1, 2, 3),
        lambda: unshard.save(f"run/step-4{ending}", job.model, job.optimizer, keep=2, background=True).result(),
        lambda: unshard.load(unshard.latest("run"), job.model, job.optimizer),
        lambda: unshard.checkpoints("run"),
        lambda: unshard.inspect("run"),
        lambda: unshard.verify("run", all=True),
        lambda: unshard.diff("run", "run"),
        lambda: unshard.convert("run", "out", like="run"),
        lambda: unshard.average("run", "mean.pt", last=2),
        lambda: unshard.state_dict(job.model, like="run"),
        lambda: list(unshard.stream("run")),
        lambda: unshard.open("run").model["weight"].numpy(),
        read_lazily,
        fail,
    ]
    gc.disable()
    try:
        for number, call in enumerate(calls):
            result = call()
            assert not open_files(), (number, result)
    finally:
        gc.enable()


def test_a_run_of_more_steps_than_files_may_be_open():
    Job(".pt").save(0)
    for step in range(1, 300):
        os.link("run/step-0.pt", f"run/step-{step}.pt")
    done = subprocess.run(
        [sys.executable, "-m", "unshard", "list", "run", "--json"],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert sum(row["complete"] for row in json.loads(done.stdout)) == 300


@each_form
@pytest.mark.parametrize("source", ["run", "run/step-1"])
@pytest.mark.parametrize("operation", ["listdir", "stat", "open"])
def test_a_reader_beside_a_pruning_job_gets_a_result_or_a_storage_error(operation, source, ending, monkeypatch):
    original = getattr(os, operation)
    for moment in range(1, 1000, 3 if operation == "stat" else 1):
        shutil.rmtree("run", ignore_errors=True)
        job, calls = Job(ending, keep=1).save(1), []

        def interrupted(*arguments, job=job, calls=calls, moment=moment, **options):
            calls.append(None)
            if len(calls) == moment:
                job.save(2)
            return original(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, operation, interrupted)
            try:
                assert unshard.verify(source + ending * (source != "run")).ok
            except unshard.StorageError as error:
                assert "changed while" in str(error) or "does not exist" in str(error)
        if len(calls) < moment:
            break
    assert moment > 1 or (operation, ending) == ("listdir", ".pt")


def test_verify_names_the_first_step_and_layer_that_is_not_finite():
    job = Job(keep=None, build=lambda: nn.Sequential(*(nn.Linear(1, 1) for _ in range(11))))
    for step, layers in ((100, ()), (900, (10, 2)), (1000, (0,))):
        for layer in layers:
            job.model[layer].bias.data.fill_(math.nan)
        job.save(step)
    Job(keep=None).save(1100)
    next(Path("run/step-1100").glob("shard-*")).unlink()
    code, out, _ = command("verify", "run", "--all", "--json")
    rows = [(row["path"], row["step"], row["ok"], len(row["problems"]), row["non_finite"]) for row in json.loads(out)]
    assert code == 1 and rows == [
        ("run/step-100", 100, True, 0, None),
        ("run/step-900", 900, False, 2, "2.bias"),
        ("run/step-1000", 1000, False, 3, "0.bias"),
        ("run/step-1100", 1100, False, 1, None),
    ]
    lines = command("verify", *sorted(Path("run").iterdir())).out.splitlines()
    assert (
        lines[0].startswith("run/step-100: Sound")
        and lines[-1] == "The first NaN or Inf is in run/step-900, in '2.bias'."
    )


def test_verify_tells_steps_from_parts():
    for step in (1, 2):
        for stage in (0, 1):
            torch.save({f"{stage}.weight": torch.full((2, 2), step)}, f"step{step}_stage{stage}.pt")
    result = unshard.verify(sorted(os.listdir()))
    assert result.ok and [(one.step, one.tensors) for one in result.checkpoints] == [(1, 2), (2, 2)]
    assert [(one.step, one.tensors) for one in unshard.verify(".", all=True).checkpoints] == [(1, 2), (2, 2)]


@each_form
def test_a_job_comes_again_to_the_steps_that_it_went_back_from(ending):
    Job(ending, keep=5).save(100).save(200, 300, full=False)
    job = Job(ending, "run", keep=5).save(200)
    assert unshard.average("run", "mean.pt", last=2).notices[0].endswith(f"'step-300{ending}'.")
    job.save(300)
    assert steps() == [100, 200, 300] and unshard.diff("run", f"run/step-300{ending}", part="all").equal
    for other in (job, Job(ending), Job(ending, f"run/step-100{ending}", keep=None)):
        with pytest.raises(unshard.UsageError, match="exists"):
            other.save(300)


def test_a_step_that_is_saved_again_as_the_best_is_no_rollback():
    Job(keep=None).save(300, 500)
    Job(resume="run/step-300", keep=None).save(300, name="best")
    assert unshard.latest("run") == "run/step-500"
