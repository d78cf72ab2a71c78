"""A TorchRec model under several plans, with train pipelines and the unsharded model that it must equal."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from tests.frameworks.torchrec_jobs import gathered

CPU = torch.device("cpu")
BAGS, ROWS, WIDTH = ("a", "b", "c", "d"), 23, 8


@dataclass
class Batch(Pipelineable):
    bags: KeyedJaggedTensor
    sequence: KeyedJaggedTensor
    number: int

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


def batch(number, own=False):
    """The same on all ranks, so that training equals that of one process, unless each is to have its `own`."""
    generator = torch.Generator().manual_seed(100 * number + (dist.get_rank() if own else 0))
    ids = torch.randint(ROWS, (24 * len(BAGS),), generator=generator)
    bags = KeyedJaggedTensor(list(BAGS), ids, lengths=torch.full((4 * len(BAGS),), 6))
    sequence = KeyedJaggedTensor(
        ["s"], torch.randint(5, (4,), generator=generator), lengths=torch.ones(4, dtype=torch.long)
    )
    return Batch(bags, sequence, number)


class Model(nn.Module):
    def __init__(self, device=CPU, rows=ROWS):
        super().__init__()
        bags = [EmbeddingBagConfig(name=n, num_embeddings=rows, embedding_dim=WIDTH, feature_names=[n]) for n in BAGS]
        self.bags = EmbeddingBagCollection(bags, device=device)
        table = EmbeddingConfig(name="s", num_embeddings=5, embedding_dim=WIDTH, feature_names=["s"])
        self.sequence = EmbeddingCollection([table], device=device)
        self.dense = nn.Linear(WIDTH * (len(BAGS) + 1), 1)

    def forward(self, inputs):
        pooled = self.bags(inputs.bags)  # its order depends on the plan
        features = [*(pooled[name] for name in BAGS), self.sequence(inputs.sequence)["s"].values()]
        loss = (self.dense(torch.cat(features, dim=1)) - 1).square().mean()
        return loss, (inputs.number, loss.detach())


def _plan(name):
    last = dist.get_world_size() - 1
    table, row, replica = plans.table_wise(rank=last), plans.row_wise(), plans.data_parallel()
    column = plans.column_wise(ranks=[last, 0])
    kinds = {
        "first": (table, row, column, replica, row),
        "second": (row, plans.table_wise(rank=0), plans.column_wise(ranks=[0, 0]), replica, table),
        "third": (replica, column, row, table, row),
        "fused": (table, row, column, row, row),
        "dense": (plans.table_wise(rank=last, compute_kernel="dense"), row, column, replica, replica),
    }[name]
    return dict(zip(BAGS, kinds[:4], strict=True)), {"s": kinds[4]}


def sharded(plan="first", kind=torch.optim.Adagrad, seed=0, rows=ROWS, dtensors=False, in_backward=False):
    """A model whose tables train with `kind`, and its optimizer."""
    torch.manual_seed(seed)
    world, model = dist.get_world_size(), Model(torch.device("meta"), rows)
    sharders = {"bags": EmbeddingBagCollectionSharder(), "sequence": EmbeddingCollectionSharder()}
    layout = {}
    for (name, sharder), kinds in zip(sharders.items(), _plan(plan), strict=True):
        collection = getattr(model, name)
        _apply_optimizer_in_backward(kind, collection.parameters(), _rates(kind))
        layout[name] = plans.construct_module_sharding_plan(
            collection, kinds, sharder=sharder, local_size=world, world_size=world, device_type="cpu"
        )
    if in_backward:
        _apply_optimizer_in_backward(torch.optim.Adam, model.dense.parameters(), {"lr": 0.01})
    env = ShardingEnv(world, dist.get_rank(), dist.group.WORLD, output_dtensor=dtensors)
    env.device_mesh = init_device_mesh("cpu", (world,))
    # DDP runs optimizers in the backward pass only on an accelerator.
    model = DistributedModelParallel(
        model, env, CPU, ShardingPlan(layout), list(sharders.values()), init_data_parallel=not in_backward
    )
    stepped = dict(in_backward_optimizer_filter(model.named_parameters()))
    parts = [KeyedOptimizerWrapper(own, make) for own, make in _optimizers(stepped, kind) if own]
    return model, CombinedOptimizer([model.fused_optimizer, *parts])


def _rates(kind):
    return {"lr": 0.1} if kind is torch.optim.SGD else {"lr": 0.1, "eps": 1e-8}


def _optimizers(parameters, kind):
    dense = {name: parameter for name, parameter in parameters.items() if name.startswith("dense")}
    tables = {name: parameter for name, parameter in parameters.items() if name not in dense}
    return [(dense, lambda own: torch.optim.Adam(own, lr=0.01)), (tables, lambda own: kind(own, **_rates(kind)))]


def unsharded(kind=torch.optim.Adagrad):
    model = Model()
    return model, [make(list(own.values())) for own, make in _optimizers(dict(model.named_parameters()), kind)]


def train(model, optimizer, numbers):
    for number in numbers:
        optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
        for one in optimizers:
            one.zero_grad()
        model(batch(number))[0].backward()
        for one in optimizers:
            one.step()


def weights_of(model):
    """Through TorchRec's own state dict."""
    return gathered(model.state_dict())


@dataclass
class Run:
    pipeline: Any
    model: Any
    optimizer: Any
    batches: Any

    def progress(self, steps=None):
        """Each step's batch number and loss."""
        seen = []
        with suppress(StopIteration):
            for _ in count() if steps is None else range(steps):
                number, loss = self.pipeline.progress(self.batches)
                seen.append((number, loss.item()))
        return seen


def start(pipeline, **options):
    # SemiSync assumes CUDA streams.
    torch.Tensor.record_stream = lambda self, stream: None
    torch.cuda.current_stream = torch.cpu.current_stream
    model, optimizer = sharded(**options)
    return Run(pipeline(model, optimizer, CPU), model, optimizer, (batch(number, own=True) for number in range(7)))
