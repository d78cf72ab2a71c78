"""In every layout, training with edited gradients is what one process trains with the same edit."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.editing import assert_close, edit, edit_plain, noisy, plain_gradients
from tests.support.folders import ROOT
from tests.support.layouts import LAYOUTS, layouts_for, start
from tests.support.ranks import run_ranks

CASES = [(layout, size) for layout, (sizes, _) in LAYOUTS.items() for size in sizes]
STEPS = range(2)


def weights(job):
    return unshard.state_dict(job.model, exclude="nothing")


def trained(layout, between):
    job = start(layout)
    job.train(STEPS, lambda: between(job.model))
    return weights(job)


def edit_nothing(model):
    with unshard.gradients(model):
        pass
    unshard.map_gradients(model, lambda name, grad: None)


def run_layout(layout):
    seen, calls = [], []

    def edit_and_record(model):
        with unshard.gradients(model) as grads:
            seen.append({name: grad.clone() for name, grad in grads.items()})
            edit(grads)
        unshard.map_gradients(model, lambda name, grad: calls.append(name) or noisy(name, grad))

    torch.manual_seed(dist.get_rank())  # so that noise from another rank would show
    return {
        "edited": trained(layout, edit_and_record),  # which also proves that replicas are still equal
        "seen": seen,
        "calls": calls,
        "untouched": trained(layout, lambda model: None),
        "empty": trained(layout, edit_nothing),
    }


def run_layouts():
    return {layout: run_layout(layout) for layout in layouts_for(dist.get_world_size())}


@pytest.fixture(scope="module")
def results():
    return {size: run_ranks(size, run_layouts) for size in (1, 2, 3, 4)}


def single_process(layout):
    job, seen = start("plain"), []
    net = job.model.requires_grad_(True) if layout == "fsdp1_flat" else job.model

    def between():
        seen.append({name: grad.clone() for name, grad in plain_gradients(net).items()})
        edit_plain(net)
        for name, grad in plain_gradients(net).items():
            grad.copy_(noisy(name, grad))

    if layout == "fsdp1_tp":  # tensor parallelism thaws what it shards
        net.requires_grad_(True)
    torch.manual_seed(0)
    job.train(STEPS, between)
    return {name: tensor for name, tensor in net.state_dict().items() if name != "nothing"}, seen


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_an_edit_trains_as_in_one_process(results, layout, size):
    got, (want, gradients) = results[size][0][layout], single_process(layout)
    for step in STEPS:
        assert_close(got["seen"][step], gradients[step])
    assert_close(got["edited"], want)
    assert not torch.allclose(got["edited"]["head.weight"], got["untouched"]["head.weight"], atol=1e-3)


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_only_rank_0_sees_each_gradient_and_once(results, layout, size):
    first, *others = (result[layout] for result in results[size])
    assert sorted(first["calls"]) == sorted([*first["seen"][0], *first["seen"][1]])
    assert all(other["seen"] == [{}, {}] and other["calls"] == [] for other in others)


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_an_empty_edit_changes_no_bit(results, layout, size):
    result = results[size][0][layout]
    assert_same_tensors(result["empty"], result["untouched"])


def test_without_a_process_group():
    job, plain = start("plain", tied=True), start("plain", tied=True)

    def between():
        with unshard.gradients(job.model) as grads:
            assert list(grads) == list(plain_gradients(job.model))
            edit(grads)

    job.train(STEPS, between)
    plain.train(STEPS, lambda: edit_plain(plain.model))
    assert_same_tensors(job.model.state_dict(), plain.model.state_dict())


@pytest.mark.slow
def test_the_example():
    script = ROOT / "examples" / "edit_gradients.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "first layer unchanged: True; last layer unchanged: False" in result.stdout
