"""A rank that does not call, raises or dies gives the others an error that names it."""

import os

import pytest
import torch.distributed as dist

import unshard
from tests.support.layouts import shard
from tests.support.models import Net
from tests.support.ranks import Died, run_ranks
from unshard.live.transfer.memory import RankMemory


def some_stay_away(folder):
    model, rank = shard(Net()), dist.get_rank()
    for absent, named in (({0}, "rank 0"), ({1, 2}, "ranks 1, 2")):
        if rank not in absent:
            with pytest.raises(unshard.RankError, match=f"{named} did not call it.*alone=True"):
                unshard.save(folder / "never", model, timeout=2)
        dist.barrier()
    with pytest.raises(
        unshard.RankError, match=r"rank 0 called unshard\.save\('a'\), and rank 2 called unshard\.save\('b'\)"
    ):
        unshard.save(folder / ("b" if rank == 2 else "a"), model)
    with pytest.raises(unshard.RankError, match="disagree"):
        unshard.latest(folder) if rank else unshard.state_dict(model)
    unshard.save(folder / "at last", model)


def test_absent_ranks_are_named_and_later_calls_work(tmp_path):
    run_ranks(3, some_stay_away, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["at last"]


class Broken:
    def state_dict(self):
        if dist.get_rank() == 1:
            raise ZeroDivisionError("no state today")
        return {}

    def load_state_dict(self, state):
        raise NotImplementedError


def one_raises(folder):
    kind, message = (ZeroDivisionError, "today") if dist.get_rank() == 1 else (unshard.RankError, "On rank 1: ZeroDiv")
    with pytest.raises(kind, match=message):
        unshard.save(folder / "never", Net(), per_rank={"loader": Broken()})
    unshard.save(folder / "saved", Net())
    with pytest.raises(unshard.MismatchError, match=r"shape of 'layers\.0\.fc\.weight' differs"):
        unshard.load(folder / "saved", Net(hidden=13 + (dist.get_rank() == 2)))


def test_one_ranks_error_is_raised_on_all(tmp_path):
    run_ranks(3, one_raises, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def one_dies(folder, victim, verb):
    model = shard(Net())
    unshard.save(folder / "first", model)
    if dist.get_rank() == victim:
        os.pwrite = os.preadv = lambda *_: os._exit(9)
        if verb == "state_dict":
            RankMemory._view = lambda *_: os._exit(9)
    calls = {
        "save": lambda: unshard.save(folder / "second", model),
        "background": lambda: unshard.save(folder / "second", model, background=True).result(),
        "load": lambda: unshard.load(folder / "first", model),
        "state_dict": lambda: unshard.state_dict(model),
    }
    with pytest.raises(unshard.RankError) as raised:
        calls[verb]()
    return str(raised.value)


@pytest.mark.parametrize("verb", ["save", "background", "load", "state_dict"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_is_named(tmp_path, victim, verb):
    results = run_ranks(3, one_dies, tmp_path, victim, verb, may_die=True, timeout=60)
    assert results.pop(victim) == Died(9)
    assert all(f"connection to rank {victim} is lost" in message for message in results), results
    assert unshard.latest(tmp_path) == str(tmp_path / "first")
