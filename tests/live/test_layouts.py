"""Every layout saves what a single process would have trained, and loads what any other saved."""

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import LAYOUTS, adam, layouts_for, new_net, single_process, start
from tests.support.models import train
from tests.support.ranks import run_ranks

CASES = [(layout, size) for layout, (sizes, _) in LAYOUTS.items() for size in sizes]
# The tracer drops a buffer that the model never uses.
EVERYWHERE = {"exclude": "nothing"}


def read(path):
    checkpoint = unshard.open(path)
    tensors = {name: tensor.torch() for name, tensor in (checkpoint.model | checkpoint.optimizer).items()}
    tensors.pop("nothing", None)
    return tensors


def as_tensors(net, optimizer):
    state = {
        f"{name}.{kind}": value for name, p in net.named_parameters() for kind, value in optimizer.state[p].items()
    }
    return {name: tensor for name, tensor in (net.state_dict() | state).items() if name != "nothing"}


def assert_close(got, want):
    assert sorted(got) == sorted(want)
    for name in want:
        torch.testing.assert_close(got[name], want[name], atol=2e-4, rtol=1e-3, msg=lambda text, n=name: f"{n}: {text}")


def train_and_save(folder):
    size, results = dist.get_world_size(), {}
    for layout in layouts_for(size):
        job = start(layout)
        job.train(range(2))
        path = folder / f"{layout}-{size}"
        unshard.save(path, job.model, job.optimizer, sync=False)
        unshard.save(f"{path}.pt", job.model, job.optimizer, sync=False)
        state = unshard.state_dict(job.model)
        unbroken = job.train(range(2, 5))
        resumed = start(layout, seed=1)
        unshard.load(path, resumed.model, resumed.optimizer)
        results[layout] = state, unbroken, resumed.train(range(2, 5))
        unshard.save(f"{path}-resumed", resumed.model, resumed.optimizer, sync=False)
        unshard.save(f"{path}-unbroken", job.model, job.optimizer, sync=False)
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, {size: run_ranks(size, train_and_save, folder) for size in (1, 2, 3, 4)}


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_what_is_saved_is_what_one_process_trains(saved, layout, size):
    folder, results = saved
    got = read(folder / f"{layout}-{size}")
    assert_close(got, as_tensors(*single_process(range(2), frozen=layout not in ("fsdp1_flat", "fsdp1_tp"))))
    assert_same_tensors(read(folder / f"{layout}-{size}.pt"), got)
    state = results[size][0][layout][0]
    state.pop("nothing", None)
    assert_same_tensors(state, {name: got[name] for name in new_net().state_dict() if name != "nothing"})
    assert all(result[layout][0] is None for result in results[size][1:])


@pytest.mark.parametrize(("layout", "size"), CASES)
def test_losses_after_a_resume_are_those_of_an_unbroken_run(saved, layout, size):
    for result in saved[1][size]:
        _, unbroken, resumed = result[layout]
        assert resumed == unbroken
    assert_same_tensors(*(read(saved[0] / f"{layout}-{size}-{run}") for run in ("resumed", "unbroken")))
    assert None not in saved[1][size][-1][layout][1]


def load_all_and_save_again(folder, again):
    size = dist.get_world_size()
    for layout in layouts_for(size):
        job = start(layout, seed=1)
        for other, other_size in sources_for(layout, size):
            unshard.load(folder / f"{other}-{other_size}", job.model, job.optimizer, **EVERYWHERE)
            unshard.save(again / f"{other}-{other_size}-in-{layout}-{size}", job.model, job.optimizer, sync=False)


def sources_for(layout, size):
    """Each layout, at another world size if it has one. A flat parameter needs state for all of its parts."""
    sources = dict(sorted(CASES, key=lambda case: case[1] != size))
    return [("fsdp1_flat", 3)] if layout == "fsdp1_flat" else list(sources.items())


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_layout_loads_every_other_bit_for_bit(saved, tmp_path, size):
    folder = saved[0]
    run_ranks(size, load_all_and_save_again, folder, tmp_path)
    for other, other_size in CASES:
        copies = list(tmp_path.glob(f"{other}-{other_size}-in-*"))
        want = read(folder / f"{other}-{other_size}") if copies else None
        for path in copies:
            assert_same_tensors(read(path), want)


def resume_from_stock_file(path):
    results = {}
    for layout in ("fsdp1", "fsdp1_flat", "fsdp2", "zero", "tp"):
        job = start(layout, seed=1)
        unshard.load(path, job.model, job.optimizer)
        results[layout] = job.train(range(2, 5))
    return results


def test_a_stock_checkpoint_keyed_by_position_resumes_in_sharded_layouts(tmp_path):
    net, optimizer = single_process(range(2), frozen=False)
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "stock.pt")
    all_training = train(net, optimizer, range(2, 5))
    net, optimizer = single_process(range(2), frozen=False)
    net.layers["0"].fc.bias.requires_grad_(False)
    one_frozen = train(net, optimizer, range(2, 5))
    for layout, losses in run_ranks(3, resume_from_stock_file, tmp_path / "stock.pt")[0].items():
        assert losses == pytest.approx(all_training if layout == "fsdp1_flat" else one_frozen, rel=1e-5), layout


@pytest.mark.parametrize(
    ("layout", "size"), [("fsdp2_tp", 4), ("zero", 3), ("fsdp1_flat", 3), ("fsdp1_flat", 1), ("compiled", 2)]
)
def test_a_stock_optimizer_resumes_from_the_single_file(saved, layout, size):
    folder, results = saved
    checkpoint = torch.load(folder / f"{layout}-{size}.pt", weights_only=True)
    net = new_net(seed=1).requires_grad_(True) if layout == "fsdp1_flat" else new_net(seed=1)
    optimizer = adam(net.parameters())
    net.load_state_dict(checkpoint["model_state_dict"])
    optimizer.load_state_dict(checkpoint["optimizer_state_dict"])
    assert train(net, optimizer, range(2, 5)) == pytest.approx(results[size][0][layout][1], rel=1e-5)
