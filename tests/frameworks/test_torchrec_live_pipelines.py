"""Detaching from TorchRec's train pipelines, swapping their model, and switching between them."""

from contextlib import chdir
from functools import partial

import pytest
import torch
from torchrec.distributed.train_pipeline.train_pipelines import (
    TrainPipelineBase,
    TrainPipelineSemiSync,
    TrainPipelineSparseDist,
    TrainPipelineSparseDistLite,
)
from torchrec.optim import RowWiseAdagrad

import unshard
from tests.frameworks.torchrec_live_jobs import CPU, Model, batch, sharded, start, weights_of
from tests.support.compare import assert_same_tensors
from tests.support.docs import run_example
from tests.support.ranks import run_ranks

KINDS = (TrainPipelineBase, TrainPipelineSparseDist, TrainPipelineSemiSync)
STALE = partial(TrainPipelineSemiSync, start_batch=1)  # looks embeddings up before the previous update


def undisturbed(pipeline, **options):
    run = start(pipeline, **options)
    return run.progress(), weights_of(run.model)


def fused_steps(run, path):
    unshard.save(path, run.pipeline, run.optimizer, overwrite=True)
    model = Model()
    optimizers = [RowWiseAdagrad(model.bags.parameters())]
    unshard.load(path, model, optimizers)
    return int(optimizers[0].state[model.bags.embedding_bags["a"].weight]["step"])


def evaluate(run):
    plain = Model()
    plain.load_state_dict(weights_of(run.model))
    with unshard.detached(run.pipeline) as model:
        with unshard.detached(run.pipeline):
            assert not model.training
        torch.testing.assert_close(model(batch(50, own=True))[0], plain(batch(50, own=True))[0])


def evaluating(root):
    for kind in (*KINDS, TrainPipelineSparseDistLite, STALE):
        # TorchRec cannot train a data-parallel table from stale lookups.
        options = {"kind": RowWiseAdagrad, "plan": "fused" if kind is STALE else "first"}
        expected, weights = undisturbed(kind, **options)
        run = start(kind, **options)
        evaluate(run)
        seen = run.progress(2)
        if kind is not TrainPipelineBase:
            with pytest.raises(unshard.UsageError, match="attached to a train pipeline"):
                unshard.detach(run.model)
        with (
            unshard.detached(run.pipeline),
            pytest.raises(unshard.UsageError, match="would use up the training batches"),
        ):
            run.pipeline.progress(iter([batch(50)]))
        assert unshard.detach(run.pipeline) is unshard.detach(run.pipeline) is run.model
        unshard.attach(run.pipeline)
        unshard.attach(run.pipeline)
        evaluate(run)
        assert fused_steps(run, root / "steps") == 2
        seen += run.progress(1)
        with pytest.raises(KeyError), unshard.detached(run.pipeline) as model:
            model(batch(51))
            raise KeyError
        seen += run.progress(3)
        evaluate(run)
        seen += run.progress()
        evaluate(run)
        assert seen == expected and len(seen) == 7
        assert_same_tensors(weights_of(run.model), weights)


def switching(root):
    expected, weights = undisturbed(TrainPipelineSparseDist)
    base, sparse_dist, semi_sync = KINDS
    for kinds in [
        (sparse_dist, semi_sync, base),
        (sparse_dist, base, semi_sync),
        (semi_sync, sparse_dist, sparse_dist),
    ]:
        run, seen, drawn = start(kinds[0]), [], []
        run.batches = (drawn.append(one.number) or one for one in run.batches)
        for kind in kinds[1:]:
            seen += run.progress(2)
            new = kind(run.model, run.optimizer, CPU)
            with pytest.raises(unshard.UsageError, match="first batch again"):
                unshard.switch(run.pipeline, new, [])
            for index in range(2):  # the count is right before and after the switch
                unshard.save(root / "flight", run.pipeline, overwrite=True)
                assert unshard.open(root / "flight").info.batches_in_flight == len(drawn) - len(seen) > 0
                if index == 0:
                    run.batches, run.pipeline = unshard.switch(run.pipeline, new, run.batches), new
        assert seen + run.progress() == expected
        assert_same_tensors(weights_of(run.model), weights)

    run = start(sparse_dist)
    run.progress(1)
    with pytest.raises(unshard.UsageError, match="same model"):
        unshard.switch(run.pipeline, start(base).pipeline, run.batches)
    report = unshard.load(root / "flight", run.pipeline)
    assert report.saved_with.batches_in_flight and "pipeline.reset()" in " ".join(report.notices)


def as_in_the_docs(root):
    run = start(TrainPipelineSparseDist)
    run.progress(2)
    weights = weights_of(run.model)
    names = {"unshard": unshard, "TrainPipelineSemiSync": TrainPipelineSemiSync, "device": CPU, **vars(run)}
    with chdir(root):
        assert run_example("TorchRec", **names, validation_batch=batch(50, own=True))["behind"] > 0
    assert_same_tensors(weights_of(run.model), weights)


def swapping(root):
    for kind in KINDS:
        expected, weights = undisturbed(kind)
        run = start(kind)
        seen = run.progress(2)
        with pytest.raises(unshard.MismatchError, match=r"does not fit.*\[24, 8\]"):
            unshard.attach(run.pipeline, sharded(rows=24)[0])
        other, optimizer = sharded("third", seed=1)
        with pytest.raises(unshard.MismatchError, match="Pass optimizer="):
            unshard.attach(run.pipeline, other)
        unshard.save(root / "swap", run.pipeline, run.optimizer, overwrite=True)
        unshard.load(root / "swap", other, optimizer)
        original = weights_of(run.model)
        unshard.attach(run.pipeline, other, optimizer=optimizer)
        torch.testing.assert_close(seen + run.progress(), expected, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(weights_of(other), weights, rtol=1e-4, atol=1e-5)
        assert_same_tensors(weights_of(run.model), original)

        # The pipeline's own optimizer follows the model, there and back.
        run = start(kind)
        seen = run.progress(2)
        twin, optimizer = sharded(seed=1)
        unshard.load(root / "swap", twin, optimizer)
        unshard.attach(run.pipeline, twin)
        unshard.attach(run.pipeline, twin)
        assert seen + run.progress(2) == expected[:4]
        unshard.attach(run.pipeline)
        assert_same_tensors(weights_of(run.model), original)
        frozen = weights_of(twin)
        assert [number for number, _ in run.progress(1)] == [4]
        assert not torch.equal(weights_of(run.model)["dense.weight"], original["dense.weight"])
        assert_same_tensors(weights_of(twin), frozen)

        # A plain model's weights go into the shards, and count for the batch that is already under way.
        torch.manual_seed(3)
        plain = Model()
        unshard.attach(run.pipeline, plain)
        assert_same_tensors(weights_of(run.model), plain.state_dict())
        assert run.progress(1) == [(5, pytest.approx(plain(batch(5, own=True))[0].item()))]


@pytest.mark.parametrize("job", [evaluating, switching, as_in_the_docs, swapping])
def test_on_two_ranks(job, tmp_path):
    run_ranks(2, job, tmp_path)
