"""`Net` in every layout that torch offers, each with an optimizer and a way to train it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.device import KIND, device
from tests.support.models import WIDTH, Block, Net, batch, loss_of, train
from tests.support.old_torch import IS_OLD

CPU = torch.device("cpu")
# Tensor parallelism needs even shards to train; FSDP then cuts them unevenly, where it can. Stages cannot keep a tie.
new_net = partial(Net, tied=False, hidden=12 if IS_OLD else 18, batch_norm=False)


def adam(parameters, kind=torch.optim.AdamW):
    return kind(list(parameters), lr=0.02, foreach=False)


@dataclass
class Job:
    model: Any  # what the user passes to unshard
    optimizer: Any
    modules: list[nn.Module]
    backward: Callable[[int], float | None]  # computes the gradients of a step, and returns the loss where it is known

    @property
    def optimizers(self):
        return self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]

    def train(self, steps, between=lambda: None):
        losses = []
        for step in steps:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            losses.append(self.backward(step))
            between()
            for optimizer in self.optimizers:
                optimizer.step()
        return losses


def _job(model, optimizer=None):
    def backward(step):
        tokens, targets = batch(step)
        loss = loss_of(model(tokens), targets)
        loss.backward()
        return loss.item()

    return Job(model, optimizer or adam(model.parameters()), [model], backward)


def shard(net, mesh=None):
    mesh = _world() if mesh is None else mesh  # by default it would be on a GPU wherever there is one
    for layer in net.layers.values():
        fully_shard(layer, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def split_blocks(net, mesh):
    for layer in net.layers.values():
        trains = layer.fc.bias.requires_grad
        parallelize_module(layer, mesh, {"fc": ColwiseParallel(), "proj": RowwiseParallel()})
        layer.fc.bias.requires_grad_(trains)  # torch 2.7 forgets
    return net


def _mesh(*names):
    return init_device_mesh(device().type, (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def _world():
    return init_device_mesh(device().type, (dist.get_world_size(),))


def _compiled(net):
    net.layers["0"] = checkpoint_wrapper(torch.compile(net.layers["0"], backend="eager"))
    net.layers["1"] = torch.compile(checkpoint_wrapper(net.layers["1"]), backend="eager")
    model = torch.compile(DistributedDataParallel(net), backend="eager")
    job = _job(model)
    # The wrappers are what matters here, and compiling takes seconds.
    job.backward = torch.compiler.set_stance("force_eager")(job.backward)
    return job


def _fsdp1(net, **options):
    if not options.get("use_orig_params"):  # a flat parameter is frozen as a whole or not at all
        net.requires_grad_(True)
    policy = ModuleWrapPolicy({Block})
    return _job(FullyShardedDataParallel(net, device_id=device(), auto_wrap_policy=policy, **options))


def _fsdp2_tp(net):
    mesh = _mesh("dp", "tp")
    return _job(shard(split_blocks(net, mesh["tp"]), mesh["dp"]))


def _fsdp1_tp(net):
    mesh = _mesh("dp", "tp")
    return _fsdp1(split_blocks(net, mesh["tp"]), device_mesh=mesh["dp"], use_orig_params=True)


def _zero(net):
    model = DistributedDataParallel(net)
    return _job(model, adam(model.parameters(), partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)))


def scheduled(schedule, stages, optimizer):
    def backward(step):
        tokens, targets = batch(step)
        losses = []
        last = {"target": targets, "losses": losses} if any(stage.is_last for stage in stages) else {}
        job.model.step(*[tokens] * any(stage.is_first for stage in stages), **last)
        return sum(loss.item() for loss in losses) / len(losses) if losses else None

    job = Job(schedule, optimizer, [stage.submod for stage in stages], backward)
    return job


def pipeline(build, schedule=pipelining.ScheduleGPipe, per_rank=1, wrap=None):
    """Manual stages. With `wrap`, the world is two stages, each data-parallel."""
    shape = (2, dist.get_world_size() // 2)
    mesh = init_device_mesh(device().type, shape, mesh_dim_names=("pp", "dp")) if wrap else None
    group = mesh["pp"].get_group() if wrap else None
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    stages = []
    for index in range(rank, size * per_rank, size):
        module = build().as_stage(index, size * per_rank)
        # A stage that infers its shapes runs a pass of its own, which DDP does not survive.
        example = batch(0)[0][:4] if index == 0 else torch.zeros(4, WIDTH, device=device(), requires_grad=True)
        shapes = {"input_args": example, "output_args": copy.deepcopy(module)(example)} if wrap is _ddp else {}
        module = wrap(module, mesh["dp"]) if wrap else module
        stages.append(pipelining.PipelineStage(module, index, size * per_rank, device(), group=group, **shapes))
    optimizers = [adam(stage.submod.parameters()) for stage in stages]
    several, microbatches = per_rank > 1, size if IS_OLD else 2  # torch 2.7 wants one for each rank
    return scheduled(
        schedule(stages if several else stages[0], microbatches, loss_fn=loss_of),
        stages,
        optimizers if several else optimizers[0],
    )


def traced(net):
    split = {"layers.2": pipelining.SplitPoint.BEGINNING}
    stage = pipelining.pipeline(net, (batch(0)[0][:4],), split_spec=split).build_stage(dist.get_rank(), device())
    return scheduled(pipelining.ScheduleGPipe(stage, 2, loss_fn=loss_of), [stage], adam(stage.submod.parameters()))


def _ddp(module, mesh):
    return DistributedDataParallel(module, process_group=mesh.get_group())


# For each layout: the world sizes that it runs on, and how to make it from a function that builds the plain model.
LAYOUTS = {
    "plain": ((1, 2), lambda build: _job(build())),
    "data_parallel": ((1,), lambda build: _job(nn.DataParallel(build(), device_ids=[device().index]))),
    "ddp": ((2, 3), lambda build: _job(DistributedDataParallel(build()))),
    "compiled": ((2,), lambda build: _compiled(build())),
    "zero": ((2, 3), lambda build: _zero(build())),
    "fsdp1": ((2, 3), lambda build: _fsdp1(build(), use_orig_params=True)),
    "fsdp1_flat": ((1, 3), lambda build: _fsdp1(build())),
    "fsdp1_no_shard": (
        (2,),
        lambda build: _fsdp1(build(), use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD),
    ),
    "fsdp1_tp": ((4,), lambda build: _fsdp1_tp(build())),
    "fsdp2": ((1, 2, 3, 4), lambda build: _job(shard(build(), _world()))),
    "hsdp": ((4,), lambda build: _job(shard(build(), _mesh("replicate", "shard")))),
    "tp": ((2, 3), lambda build: _job(split_blocks(build(), _world()))),
    "fsdp2_tp": ((4,), lambda build: _fsdp2_tp(build())),
    "gpipe": ((2, 4), pipeline),
    "traced": ((2,), lambda build: traced(build())),
    "interleaved": ((2,), partial(pipeline, schedule=pipelining.ScheduleInterleaved1F1B, per_rank=2)),
    "pipeline_ddp": ((4,), partial(pipeline, wrap=_ddp)),
    "pipeline_fsdp2": ((4,), partial(pipeline, schedule=pipelining.Schedule1F1B, wrap=shard)),
}
if IS_OLD:
    del LAYOUTS["hsdp"]  # its backward pass needs a GPU
if KIND == "sim":
    del LAYOUTS["data_parallel"]  # it is written for CUDA


def layouts_for(world_size):
    return [name for name, (sizes, _) in LAYOUTS.items() if world_size in sizes]


def start(layout, seed=0, **options):
    return LAYOUTS[layout][1](partial(new_net, seed, **options))


def single_process(steps, seed=0, frozen=True, **options):
    """The independent answer: the plain model and its optimizer after the same training."""
    net = new_net(seed, **options)
    if not frozen:
        net.requires_grad_(True)
    optimizer = adam(net.parameters())
    train(net, optimizer, steps)
    return net, optimizer
