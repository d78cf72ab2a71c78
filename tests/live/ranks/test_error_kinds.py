"""A program can tell errors apart by their kinds and fields, on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.support.command import command
from tests.support.folders import flip_byte
from tests.support.layouts import shard
from tests.support.models import Net
from tests.support.ranks import run_ranks


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    error = caught.value
    if not isinstance(error, unshard.UnshardError):
        return type(error).__name__
    kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in unshard.__all__)
    return kind, error.path, error.missing, error.unexpected, error.ranks


class Failing:
    def state_dict(self):
        return {"value": 1 / (dist.get_rank() - 1)}

    def load_state_dict(self, state):
        pass


def mistakes(folder):
    model, rank = shard(Net(tied=False)), dist.get_rank()
    unshard.save(folder / "saved", model)
    file = next((folder / "saved").glob("shard-00001-*"))
    if rank == 1:  # in bytes that no other rank reads
        flip_byte(file, file.stat().st_size - 1)
    dist.barrier()
    return str(file), {
        "damage": raised(lambda: unshard.load(folder / "saved", model)),
        "mismatch": raised(lambda: unshard.load(folder / "saved", model, rename={"^scale$": "size"})),
        "absent": raised(lambda: unshard.load(folder / "absent", model)),
        "usage": raised(lambda: unshard.save(folder / "new", model, keep=0 if rank else 1)),
        "own": raised(lambda: unshard.save(folder / "new", model, per_rank={"state": Failing()})),
        "late": None if rank else raised(lambda: unshard.save(folder / "new", model, timeout=0.2)),
    }


def test_all_ranks_raise_the_same_kind_with_the_same_fields(tmp_path):
    (file, first), (_, second) = run_ranks(2, mistakes, tmp_path)
    assert first.pop("own") == first.pop("late") == ("RankError", None, [], [], [1])
    assert (second.pop("own"), second.pop("late")) == ("ZeroDivisionError", None)
    assert first == second
    assert first == {
        "damage": ("DamageError", file, [], [], []),
        "mismatch": ("MismatchError", None, ["scale"], ["size"], []),
        "absent": ("StorageError", str(tmp_path / "absent"), [], [], []),
        "usage": ("UsageError", None, [], [], []),
    }


def test_an_option_is_spelled_for_its_reader_and_a_name_is_left_alone(tmp_path):
    source, state = tmp_path / "--like.pt", nn.Linear(2, 2).state_dict()
    torch.save({"teacher": state, "student": state}, source)
    assert "choose that with --key." in command("convert", source, tmp_path / "out.pt").err
    with pytest.raises(unshard.AmbiguityError, match=r"choose that with key=\."):
        unshard.convert(source, tmp_path / "out.pt")
    with pytest.raises(unshard.UsageError, match=r"--like\.pt exists.*overwrite=True"):
        unshard.convert(tmp_path, source)
