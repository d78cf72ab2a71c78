"""TorchRec's dense gradients can be edited, and those of its fused tables are named as out of reach."""

import pytest

import unshard
from tests.frameworks.torchrec_live_jobs import batch, sharded, unsharded, weights_of
from tests.support.editing import assert_close, plain_gradients
from tests.support.ranks import run_ranks

REACHABLE = [*(f"bags.embedding_bags.{table}.weight" for table in "ad"), "sequence.embeddings.s.weight"]


def edit_tables():
    model, optimizer = sharded("dense")
    plain, _ = unsharded()
    before = weights_of(model)
    plain.load_state_dict(before)
    for net in (model, plain):
        net(batch(0))[0].backward()
    with (
        pytest.raises(unshard.UsageError, match=r"'bags.embedding_bags.b.weight' is out of reach"),
        unshard.gradients(model) as grads,
    ):
        if grads:
            grads["bags.embedding_bags.b.weight"].zero_()
    with unshard.gradients(model) as grads:
        if grads:
            assert_close(
                grads, {name: plain_gradients(plain)[name] for name in [*REACHABLE, "dense.weight", "dense.bias"]}
            )
            for name in REACHABLE:
                grads[name].zero_()
    optimizer.step()
    return {name for name, weight in weights_of(model).items() if weight.equal(before[name])}


def test_tables_that_are_not_fused_are_edited():
    assert run_ranks(2, edit_tables) == [set(REACHABLE)] * 2
