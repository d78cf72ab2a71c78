"""A bug of ours is never taken for damage, since a damaged step of a run is passed over for an older one."""

import importlib
import os
import shutil

import pytest
from torch import nn

import unshard
from tests.support.damage import only_deliberate_errors
from unshard.formats.base import SaveRecord

# For each sample, a function that runs while it is parsed.
PARSERS = [
    ("zip.pt", "containers.torch_objects", "checked_shape"),
    ("zip.pt", "containers.unpickle", "_set_items"),
    ("legacy.pt", "containers.torch_file", "check_fits"),
    ("own.pt", "formats.torch_save", "from_document"),
    ("plain.safetensors", "containers.safetensors", "dense_strides"),
    ("hf", "formats.hf.reader", "own_catalog"),
    ("per-rank", "containers.distributed_objects", "local_places"),
    ("dcp", "formats.dcp.metadata", "checked_box"),
    ("unshard", "formats.sharded.reader", "_tiling"),
]


def run_of(sample, folder):
    folder.mkdir()
    for step in (1, 2):
        (shutil.copytree if sample.is_dir() else shutil.copyfile)(sample, folder / f"step-{step}{sample.suffix}")
    return folder


def break_once(monkeypatch, module, name, bug):
    """The newest step is read first, so an older one would get past this."""
    module = importlib.import_module(f"unshard.{module}")
    sound = getattr(module, name)

    def broken(*_):
        monkeypatch.setattr(module, name, sound)
        raise bug

    monkeypatch.setattr(module, name, broken)


@pytest.mark.parametrize("kind", [TypeError, KeyError, IndexError, ValueError])
@pytest.mark.parametrize(("sample", "module", "function"), PARSERS)
def test_a_bug_is_no_damage_and_no_older_step_is_read(samples, tmp_path, monkeypatch, sample, module, function, kind):
    run, bug = run_of(samples / sample, tmp_path / "run"), kind("injected")
    for call in (lambda: unshard.convert(run, tmp_path / "out.pt"), lambda: unshard.verify(run)):
        break_once(monkeypatch, module, function, bug)
        with pytest.raises(unshard.UnsupportedError, match="this is a bug in unshard") as caught:
            call()
        assert not isinstance(caught.value, unshard.DamageError)
        assert caught.value.__cause__ is bug and "step-" in caught.value.path
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("sample", "file"), [("zip.pt", ""), ("dcp", ".metadata"), ("hf", "model.safetensors.index.json")]
)
def test_real_damage_still_leads_to_the_older_step(samples, tmp_path, sample, file):
    run = run_of(samples / sample, tmp_path / "run")
    newest = max(run.iterdir())
    os.truncate(newest / file, (newest / file).stat().st_size // 2)
    with pytest.raises(unshard.DamageError) as caught:
        unshard.open(newest)
    assert caught.value.path == str(newest / file)
    assert any("Reading 'step-1" in notice for notice in unshard.convert(run, tmp_path / "out.pt").notices)


def test_the_oracle_of_the_fuzz_tests_sees_a_bug(samples, monkeypatch):
    break_once(monkeypatch, "containers.torch_objects", "checked_shape", KeyError("injected"))
    with pytest.raises(AssertionError, match="No check caught this"), only_deliberate_errors():
        unshard.open(samples / "zip.pt")


@pytest.mark.parametrize("call", [unshard.latest, unshard.checkpoints])
@pytest.mark.parametrize(("sample", "module", "function"), PARSERS)
def test_a_bug_gives_no_verdict_on_a_step(samples, tmp_path, monkeypatch, sample, module, function, call):
    run = run_of(samples / sample, tmp_path / "run")
    break_once(monkeypatch, module, function, KeyError("injected"))
    with pytest.raises(unshard.UnsupportedError, match="this is a bug in unshard"):
        call(run)


def test_a_bug_in_reading_a_stamp_does_not_make_a_save_another_tools(tmp_path, monkeypatch):
    for step in (2, 1):
        unshard.save(tmp_path / f"step-{step}.pt", nn.Linear(2, 2), sync=False)
    for call in (unshard.latest, unshard.checkpoints):
        with monkeypatch.context() as patch, pytest.raises(unshard.UnsupportedError, match="this is a bug in unshard"):
            patch.setattr(SaveRecord, "of_record", lambda record: record["injected"])
            call(tmp_path)
    monkeypatch.setattr(SaveRecord, "of_record", lambda record: record["injected"])
    unshard.save(tmp_path / "step-3", nn.Linear(2, 2), sync=False)
    assert (tmp_path / "step-3/unshard.json").exists()
