"""DistributedModelParallel as a layout of state_dict, gather, save and load."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim import RowWiseAdagrad, WarmupOptimizer, WarmupPolicy, WarmupStage

import unshard
from tests.frameworks.torchrec_jobs import gathered
from tests.frameworks.torchrec_live_jobs import CPU, ROWS, Model, sharded, train, unsharded, weights_of
from tests.support.compare import assert_same_tensors
from tests.support.converted import flat_state
from tests.support.ranks import run_ranks

KINDS = {"adagrad": torch.optim.Adagrad, "row_wise": RowWiseAdagrad, "sgd": torch.optim.SGD}
COLUMN_STATE = "bags.embedding_bags.c.weight.c.momentum1"


def warming(optimizer):
    return WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, max_iters=10, value=0.1)], lr=0.1)


def saving(root):
    truth = {}
    for name, kind in KINDS.items():
        model, optimizer = sharded("first", kind, dtensors=name == "adagrad")
        train(model, optimizer, range(2))
        before = weights_of(model)
        assert_same_tensors(unshard.state_dict(model, everywhere=True), before)
        assert_same_tensors(dict(unshard.stream(model, everywhere=True)), before)
        assert_same_tensors(unshard.gather(model, into=Model, everywhere=True).state_dict(), before)
        unshard.save(root / f"{name}-ours", model, optimizer)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        dcp.save(state, checkpoint_id=root / f"{name}-dcp")
        moments = gathered(flat_state(state["optimizer"]["state"]))
        train(model, optimizer, range(2, 4))
        truth[name] = before, moments, weights_of(model)
    unshard.save(root / "trainable", model, trainable_only=True)
    assert sorted(unshard.open(root / "trainable").model) == sorted(before)
    return truth


def loading(root, truth):
    """Training goes on as in the job that saved. Another world size sums in another order."""
    for name, plan, source in [
        ("adagrad", "second", "ours"),
        ("adagrad", "third", "ours"),
        ("adagrad", "third", "dcp"),
        ("row_wise", "second", "ours"),
        ("row_wise", "second", "dcp"),
        ("sgd", "third", "ours"),
    ]:
        model, optimizer = sharded(plan, KINDS[name], seed=1)
        unshard.load(root / f"{name}-{source}", model, optimizer)
        assert_same_tensors(weights_of(model), truth[name][0])
        train(model, optimizer, range(2, 4))
        torch.testing.assert_close({(name, plan, source): weights_of(model)}, {(name, plan, source): truth[name][2]})

    for source in ("ours", "dcp"):
        model, optimizer = sharded("third", RowWiseAdagrad)
        report = unshard.load(root / f"row_wise-{source}", model, optimizer)
        assert any("column shards" in notice for notice in report.notices)
        state, saved = gathered(flat_state(optimizer.state_dict()["state"])), truth["row_wise"][1]
        torch.testing.assert_close(state[COLUMN_STATE], saved[COLUMN_STATE].view(2, ROWS).mean(0))
        split = "bags.embedding_bags.b.weight.b.momentum1"
        assert torch.equal(state[split], saved[split].repeat(2))

    before = weights_of(model)
    for source in ("adagrad-ours", "adagrad-dcp", "sgd-ours"):
        with pytest.raises(unshard.MismatchError, match="same kind"):
            unshard.load(root / source, model, optimizer)
    with pytest.raises(unshard.UsageError, match="alone=True is refused"):
        unshard.state_dict(model, alone=True)
    assert_same_tensors(weights_of(model), before)


def resuming(root):
    """A dense kernel under a warmup, an optimizer that lists TorchRec's placeholders, and fused dense layers."""

    def warmed(seed):
        model, optimizer = sharded("dense", seed=seed)
        return model, warming(optimizer)

    def listing_all(seed):
        model, _ = sharded("first", RowWiseAdagrad, seed=seed)
        return model, torch.optim.Adam(model.parameters())

    def in_backward(seed):
        return sharded(seed=seed, in_backward=True)

    for make in (warmed, listing_all, in_backward):
        first, second = make(0), make(1)
        train(*first, range(2))
        unshard.save(root / make.__name__, *first)
        assert unshard.load(root / make.__name__, *second).inexact == []
        train(*first, range(2, 4))
        train(*second, range(2, 4))
        assert_same_tensors(weights_of(second[0]), weights_of(first[0]))
        unshard.save(root / f"{make.__name__}-again.pt", *second)


def emptying(root):
    plain, optimizers = unsharded()
    optimizers[1].state.clear()
    unshard.save(root / "stateless", plain, optimizers)
    model, optimizer = sharded()

    def names_a_fused_table():
        return any("embedding_bags.a." in line for line in unshard.load(root / "stateless", model, optimizer).inexact)

    assert not names_a_fused_table()
    train(model, optimizer, range(2))
    assert names_a_fused_table()
    moments = gathered(flat_state(model.fused_optimizer.state_dict()["state"]))
    assert moments and not any(moment.any() for moment in moments.values())


def test_a_load_says_when_it_empties_the_state_of_fused_tables(tmp_path):
    run_ranks(2, emptying, tmp_path)


def other_modules():
    def build(device="cpu"):
        table = EmbeddingBagConfig(name="t", num_embeddings=ROWS, embedding_dim=4, feature_names=["f"])
        bags = EmbeddingBagCollection([table], is_weighted=True, device=torch.device(device))
        return nn.Sequential(FeatureProcessedEmbeddingBagCollection(bags, {"f": PositionWeightedModule(3)}))

    model = DistributedModelParallel(build("meta"), device=CPU)
    assert_same_tensors(unshard.gather(model, into=build, everywhere=True).state_dict(), weights_of(model))

    table = EmbeddingBagConfig(name="t", num_embeddings=24, embedding_dim=4, feature_names=["f"])
    remapping = MCHManagedCollisionModule(24, CPU, LFU_EvictionPolicy(), eviction_interval=2)
    managed = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection([table], device=torch.device("meta")),
        ManagedCollisionCollection({"t": remapping}, [table]),
    )
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    plan = construct_module_sharding_plan(managed, {"t": row_wise()}, sharder, 2, 2, device_type="cpu")
    model = DistributedModelParallel(nn.Sequential(managed), None, CPU, ShardingPlan({"0": plan}), [sharder])
    with pytest.raises(unshard.UnsupportedError, match="ShardedManagedCollisionEmbeddingBagCollection is sharded"):
        unshard.state_dict(model)


def on_two_ranks(root):
    truth = saving(root)
    resuming(root)
    other_modules()
    return truth if dist.get_rank() == 0 else None


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchrec-live")
    return root, run_ranks(2, on_two_ranks, root)[0]


def test_another_plan_and_world_size_train_on(saved):
    run_ranks(3, loading, *saved)


@pytest.mark.parametrize("source", ["ours", "dcp"])
def test_the_unsharded_model_trains_on(saved, source):
    root, truth = saved
    model, optimizers = unsharded()
    unshard.load(root / f"adagrad-{source}", model, optimizers)
    assert_same_tensors(model.state_dict(), truth["adagrad"][0])
    train(model, optimizers, range(2, 4))
    torch.testing.assert_close(dict(model.state_dict()), truth["adagrad"][2])


@pytest.mark.parametrize("source", ["ours", "dcp"])
def test_the_unsharded_model_takes_row_wise_state(saved, source):
    root, truth = saved
    model, optimizers = unsharded(RowWiseAdagrad)
    unshard.load(root / f"row_wise-{source}", model, optimizers)
    state, moments = optimizers[1].state, truth["row_wise"][1]
    tables = model.bags.embedding_bags
    assert torch.equal(state[tables["b"].weight]["sum"][:, 0], moments["bags.embedding_bags.b.weight.b.momentum1"])
    torch.testing.assert_close(state[tables["c"].weight]["sum"][:, 0], moments[COLUMN_STATE].view(2, ROWS).mean(0))
    train(model, optimizers, [2])
