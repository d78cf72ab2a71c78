"""A TorchRec model with a table of each sharding type, trained for a step and saved in every way."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor

from tests.support.converted import flat_state

TABLES = ("table", "row", "column", "replica")


class Recommender(nn.Module):
    def __init__(self):
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__()
        tables = [EmbeddingBagConfig(name=n, num_embeddings=23, embedding_dim=16, feature_names=[n]) for n in TABLES]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.dense = nn.Linear(16 * len(TABLES), 1)

    def forward(self, features):
        return self.dense(self.sparse(features).values()).square().mean()


def trained(dtensors):
    from torchrec import KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingEnv, ShardingPlan
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    torch.manual_seed(0)
    world = dist.get_world_size()
    model, sharder = Recommender(), EmbeddingBagCollectionSharder()
    for name, kind in (("table", RowWiseAdagrad), ("row", RowWiseAdagrad), ("column", torch.optim.Adagrad)):
        _apply_optimizer_in_backward(kind, model.sparse.embedding_bags[name].parameters(), {"lr": 0.1})
    types = {
        "table": sharding_plan.table_wise(rank=1),
        "row": sharding_plan.row_wise(),
        "column": sharding_plan.column_wise(ranks=[2, 0, 2, 0]),  # out of order, two on a rank, none on another
        "replica": sharding_plan.data_parallel(),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.sparse, types, sharder=sharder, local_size=world, world_size=world, device_type="cpu"
    )
    env = ShardingEnv(world, dist.get_rank(), dist.group.WORLD, output_dtensor=dtensors)
    env.device_mesh = init_device_mesh("cpu", (world,))
    model = DistributedModelParallel(model, env, torch.device("cpu"), ShardingPlan({"sparse": plan}), [sharder])
    dense = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.AdamW)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    torch.manual_seed(dist.get_rank())
    model(KeyedJaggedTensor(list(TABLES), torch.randint(23, (32,)), lengths=torch.full((16,), 2))).backward()
    optimizer.step()
    return model, optimizer


def live_shards(tensor):
    if isinstance(tensor, ShardedTensor):
        return [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    if isinstance(tensor, DTensor):
        local = tensor.to_local()
        return list(zip(local.local_offsets(), local.local_shards(), strict=False))
    return [([0] * tensor.dim(), tensor)]


def gathered(tensors):
    own = {
        name: (tuple(t.size()), [(at, s.detach().clone()) for at, s in live_shards(t)]) for name, t in tensors.items()
    }
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    whole = {}
    for name, (shape, shards) in (item for rank in ranks for item in rank.items()):
        target = whole.setdefault(name, torch.full(shape, torch.nan))
        for offsets, shard in shards:
            target[tuple(slice(at, at + n) for at, n in zip(offsets, shard.shape, strict=True))] = shard
    return whole


def save_all(root):
    from torchsnapshot import Snapshot

    truth = {}
    for kind in ("sharded", "dtensor"):
        model, optimizer = trained(dtensors=kind == "dtensor")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert isinstance(state["model"]["sparse.embedding_bags.row.weight"], DTensor) == (kind == "dtensor")
        truth[kind] = gathered(state["model"]), gathered(flat_state(state["optimizer"]["state"]))
        dcp.save(state, checkpoint_id=root / f"{kind}-dcp")
        (root / f"{kind}-ranks").mkdir(exist_ok=True)
        torch.save(state, root / f"{kind}-ranks" / f"rank_{dist.get_rank()}.pt")
        if kind == "sharded":
            Snapshot.take(str(root / "sharded-snapshot"), {"model": model, "optimizer": optimizer})
    return truth
