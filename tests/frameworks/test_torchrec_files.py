import pytest

from tests.frameworks.torchrec_jobs import save_all
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, copied, refusal
from tests.support.damage import unnoticed
from tests.support.ranks import run_ranks


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("torchrec")
    return root, run_ranks(3, save_all, root)[0]


@pytest.mark.parametrize("name", ["sharded-dcp", "sharded-ranks", "sharded-snapshot", "dtensor-dcp", "dtensor-ranks"])
def test_tables_and_fused_state_are_whole(job, name):
    root, truth = job
    weights, state = truth[name.partition("-")[0]]
    assert state["sparse.embedding_bags.table.weight.table.momentum1"].shape == (23,)
    assert_same_tensors(converted(root / name), weights)
    assert_same_tensors(converted(root / name, "--part", "optimizer"), state)


@pytest.mark.parametrize("name", ["sharded-ranks", "dtensor-ranks"])
def test_a_missing_last_rank_is_named(job, tmp_path, name):
    folder = copied(job[0] / name, tmp_path)
    (folder / "rank_2.pt").unlink()
    assert "rank 2" in refusal(folder)


@pytest.mark.parametrize("name", ["sharded-dcp", "sharded-ranks"])
def test_any_damage_gives_the_exact_model_or_a_refusal(job, name, tmp_path, record_property):
    assert not unnoticed(job[0] / name, tmp_path, record_property)
