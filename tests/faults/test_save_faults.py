"""A kill or an error at every file operation of `save`, on each rank, also when it overwrites and prunes."""

import os
import shutil
import signal
from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.faults.interception import KILLED, contents, fault_at
from tests.support.ranks import Died, run_ranks
from unshard.formats.sharded.writer import Plan

# What is there before, what is saved, and which versions of the model `latest` may find afterwards.
SCENARIOS = {
    "pruning": ({"step-1": 1, "step-2": 2}, "step-3"),
    "overwriting": ({"step-3": 2}, "step-3"),
    "one file": ({"step-1.pt": 1, "step-2.pt": 2}, "step-3.pt"),
}
OLD, NEW = 2, 3


def model(version):
    torch.manual_seed(version)
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))  # one for each rank to write


def version_at(path):
    (version,) = (
        v for v in (1, 2, 3) if model(v)[1].weight.detach().numpy().tobytes() == contents(path)["1.weight"][2]
    )
    assert contents(path)["0.weight"][2] == model(version)[0].weight.detach().numpy().tobytes()
    return version


def set_up(folder, scenario):
    shutil.rmtree(folder, ignore_errors=True)
    for name, version in SCENARIOS[scenario][0].items():
        unshard.save(folder / name, model(version), sync=False, alone=True)


def attempt(folder, scenario, victim, number, fault):
    """Whether the fault was reached, and whether the save raised."""
    with fault_at(number if dist.get_rank() == victim else None, fault) as seen:
        try:
            unshard.save(folder / SCENARIOS[scenario][1], model(NEW), keep=2, overwrite=scenario == "overwriting")
        except (unshard.StorageError, unshard.RankError):
            return len(seen) > number, True
    return len(seen) > number, False


def check(folder, scenario, succeeded):
    found = version_at(unshard.latest(folder, alone=True))
    assert found in ((NEW,) if succeeded else (OLD, NEW))
    name = SCENARIOS[scenario][1]
    overwrite = scenario == "overwriting" or found == NEW
    unshard.save(folder / name, model(NEW), keep=2, overwrite=overwrite, sync=False, alone=True)
    assert unshard.latest(folder, alone=True) == str(folder / name) and version_at(folder / name) == NEW
    with_files = {path.relative_to(folder).parts[0] for path in folder.rglob("*") if path.is_file()}
    assert with_files == {*list(SCENARIOS[scenario][0])[-1:], name}
    assert name.endswith(".pt") or len([path for path in (folder / name).rglob("*") if path.is_file()]) == 3


def fail_each_operation(folder, scenario, victim, fault):
    for number in count():
        if dist.get_rank() == 0:
            set_up(folder, scenario)
        outcomes = [None, None]
        dist.all_gather_object(outcomes, attempt(folder, scenario, victim, number, fault))
        assert outcomes[0][1] == outcomes[1][1], "the ranks disagree on whether the save failed"
        if dist.get_rank() == 0:
            check(folder, scenario, not outcomes[0][1])
        if not outcomes[victim][0]:
            break
    return number


# Rank 1 touches no file when rank 0 streams one.
CASES = [(scenario, victim) for scenario in SCENARIOS for victim in (0, 1) if (scenario, victim) != ("one file", 1)]


@pytest.mark.parametrize("fault", ["ENOSPC", "EIO"])
@pytest.mark.parametrize(("scenario", "victim"), CASES)
def test_an_error_at_every_operation(tmp_path, scenario, victim, fault, record_property):
    number = run_ranks(2, fail_each_operation, tmp_path / "run", scenario, victim, fault)[0]
    assert number > 5
    record_property("faults", number)


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "victim"), CASES)
def test_a_kill_at_every_operation(tmp_path, scenario, victim, record_property):
    for number in count():
        set_up(tmp_path / "run", scenario)
        results = run_ranks(2, attempt, tmp_path / "run", scenario, victim, number, "kill", may_die=True, timeout=60)
        killed = results[victim] == Died(KILLED)
        assert results[1 - victim][1] == killed, "the other rank must raise"
        check(tmp_path / "run", scenario, not killed)
        if not killed:
            break
    assert number > 5
    record_property("faults", number)


def interrupt_rank_1_before_the_commit(folder):
    def manifest(*arguments, manifest=Plan.manifest):
        os.kill(processes[1], signal.SIGINT)  # it has reported its files, and is waiting for the answer
        return manifest(*arguments)

    processes = [None, None]
    dist.all_gather_object(processes, os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Plan.manifest = manifest
    try:
        unshard.save(folder / "step-3", model(NEW), overwrite=True)
    except KeyboardInterrupt:
        os._exit(KILLED)
    except unshard.RankError as error:
        return error.ranks


def test_a_rank_that_is_interrupted_after_its_report_leaves_its_files_to_the_commit(tmp_path):
    set_up(tmp_path / "run", "overwriting")
    results = run_ranks(2, interrupt_rank_1_before_the_commit, tmp_path / "run", may_die=True, timeout=60)
    assert list(results[0]) == [1] and results[1] == Died(KILLED)
    assert version_at(tmp_path / "run/step-3") in (OLD, NEW)
