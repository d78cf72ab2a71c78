"""Models and optimizers that Accelerate or Fabric has prepared."""

import os
from functools import partial

import pytest
import torch

import unshard
from tests.support.editing import assert_close, edit_plain, edit_with_unshard
from tests.support.layouts import Job, adam, new_net, shard, start
from tests.support.models import batch, loss_of
from tests.support.ranks import run_ranks


def prepared_job(model, optimizer, run_backward):
    def backward(step):
        loss = loss_of(model(batch(step)[0]), batch(step)[1])
        run_backward(loss)
        return loss.item()

    return Job(model, optimizer, [model], backward)


def with_accelerate(seed):
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), new_net(seed)
    model, optimizer = accelerator.prepare(net, adam(net.parameters()))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return prepared_job(model, optimizer, accelerator.backward)


def with_fabric(seed, sharded=False):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.strategies import ModelParallelStrategy

    os.environ["GROUP_RANK"] = "0"
    strategy = ModelParallelStrategy(lambda net, mesh: shard(net, mesh["data_parallel"]), 2, 1) if sharded else "ddp"
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=TorchElasticEnvironment())
    fabric.launch()
    model = fabric.setup_module(new_net(seed))
    return prepared_job(model, fabric.setup_optimizers(adam(model.parameters())), fabric.backward)


PREPARERS = {"accelerate": with_accelerate, "fabric": with_fabric, "fabric_fsdp2": partial(with_fabric, sharded=True)}


def run_all(folder):
    results = {}
    for name, prepare in PREPARERS.items():
        job, fresh = prepare(0), prepare(1)
        job.train(range(2), partial(edit_with_unshard, job.model))
        plain = unshard.gather(job.model, into=new_net)
        unshard.save(folder / name, job.model, job.optimizer, sync=False)
        unshard.load(folder / name, fresh.model, fresh.optimizer)
        results[name] = plain and plain.state_dict(), job.train(range(2, 4)), fresh.train(range(2, 4))
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(2, run_all, tmp_path_factory.mktemp("prepared"))[0]


@pytest.mark.parametrize("name", PREPARERS)
def test_edits_saves_and_resumes_as_one_process(results, name):
    state, unbroken, resumed = results[name]
    plain = start("plain")
    plain.train(range(2), lambda: edit_plain(plain.model))
    assert_close(state, plain.model.state_dict())
    assert resumed == unbroken == pytest.approx(plain.train(range(2, 4)), rel=1e-4)


def test_weights_that_accelerate_has_offloaded_are_refused():
    import accelerate

    model = accelerate.cpu_offload(new_net(), execution_device="cpu")
    with pytest.raises(unshard.UsageError, match=r"offloaded.*remove_hook_from_submodules"):
        unshard.state_dict(model)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(unshard.state_dict(model), new_net().state_dict(), atol=0, rtol=0)
