"""A kill or an error at every file operation of `convert` leaves the whole old result or the whole new one."""

import os
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest
import torch

import unshard
from tests.faults.interception import FAULTS, KILLED, contents, fault_at, leftovers

DESTINATIONS = {"out.safetensors": None, "out.pt": None, "hf": "hf", "dcp": "dcp", "sharded": "sharded"}


def in_child(work):
    """Its exit code."""
    if (pid := os.fork()) == 0:
        code = 1
        try:
            code = work()
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate(("old.pt", "new.pt")):
        torch.manual_seed(seed)
        torch.save({"a.weight": torch.rand(20, 10), "b.weight": torch.rand(20, 10)}, folder / name)
    return folder / "old.pt", folder / "new.pt"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("overwriting", [False, True])
@pytest.mark.parametrize("name", DESTINATIONS)
def test_every_operation(tmp_path, sources, name, overwriting, fault, record_property):
    old, new = map(contents, sources)
    folder = tmp_path / "work"
    dest, options = folder / name, {"to": DESTINATIONS[name], "max_shard_size": 900}

    def attempt():
        with fault_at(number, fault) as seen:
            try:
                unshard.convert(sources[1], dest, overwrite=overwriting, **options)
            except unshard.StorageError:
                return 2
        return 0 if len(seen) <= number else 3  # 3: the failure was of an operation that may fail, as a clean-up

    for number in count():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if overwriting:
            unshard.convert(sources[0], dest, sync=False, **options)
        code = in_child(attempt) if fault == "kill" else attempt()
        assert code in (0, 2, 3, KILLED)
        found = contents(dest) if dest.exists() else None
        assert found in ([new] if code in (0, 3) else [new, old if overwriting else None]), number
        if code == 0:
            break
        if code == 2 and found != new:
            assert not leftovers(folder), number
        unshard.convert(sources[1], dest, overwrite=found is not None, sync=False, **options)
        assert contents(dest) == new and not leftovers(folder), number
    assert number > 5
    record_property("faults", number)


SIGNALLED = """
import os, signal, sys
from unshard.cli.main import main
write, number = os.pwrite, int(sys.argv.pop(1))
os.pwrite = lambda *arguments: os.kill(os.getpid(), number) or write(*arguments)
main()
"""


@pytest.mark.parametrize("name", ["out.pt", "folder"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_temporary_files(tmp_path, number, name):
    torch.save({"a.weight": torch.zeros(1).expand(3_000_000)}, tmp_path / "source.pt")
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), "convert", tmp_path / "source.pt", tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, "Interrupted.\n")
    assert os.listdir(tmp_path) == ["source.pt"]


SIGNALLED_IN_AN_IMPORT = """
import os, sys
from unshard.cli.main import main
sys.path.insert(0, sys.argv.pop(1))
write = os.pwrite
os.pwrite = lambda *arguments: __import__("late") and write(*arguments)
main()
"""
# As numpy's does, this import reports any exception as its own failure.
LATE_MODULE = """
import signal, time
try:
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.05)
except BaseException as error:
    raise ImportError("The extension failed to load.") from error
"""


def test_a_signal_waits_for_the_end_of_an_import(tmp_path):
    torch.save({"a.weight": torch.zeros(1).expand(100_000_000)}, tmp_path / "source.pt")
    (tmp_path / "late.py").write_text(LATE_MODULE)
    command = [sys.executable, "-B", "-c", SIGNALLED_IN_AN_IMPORT, tmp_path, "convert", "source.pt", "out.pt"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
    assert sorted(os.listdir(tmp_path)) == ["late.py", "source.pt"]
