"""Conversions to a folder that are killed or interrupted."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import unshard
from tests.support.folders import files_of, flip_byte
from unshard.engine.progress import watched

# The real command, on one thread, which sends itself a signal when it has written so many bytes.
STOPPED = """
import os, sys
from unshard.cli.main import main
from unshard.engine.progress import Meter

number, limit = int(sys.argv.pop(1)), int(sys.argv.pop(1))
advance, written = Meter.advance, []

def counting(meter, nbytes):
    advance(meter, nbytes)
    written.append(nbytes)
    if sum(written) > limit:
        os.kill(os.getpid(), number)

Meter.advance = counting
main()
"""
OPTIONS = {"max_shard_size": "200kB", "memory": "1MiB"}  # a file for each of the eight tensors


def stop(source, dest, *flags, by=signal.SIGKILL, after=700_000):
    """By default, when three files are finished."""
    arguments = [int(by), after, "convert", source, dest, "--max-shard-size", "200kB", "--memory", "1MiB", *flags]
    ended = subprocess.run([sys.executable, "-c", STOPPED, *map(str, arguments)], capture_output=True, text=True)
    assert ended.returncode == (-by if by == signal.SIGKILL else 128 + by), ended.stderr


def files_written(source, dest, **options):
    totals = [0]
    with watched(lambda done, total: totals.append(total)):
        unshard.convert(source, dest, **OPTIONS | options)
    return totals[-1] // 200_000


def wanted(source, **options):
    unshard.convert(source, source.parent / "want", **OPTIONS | options)
    return files_of(source.parent / "want")


@pytest.mark.parametrize("to", ["hf", "dcp", "sharded"])
def test_only_unfinished_files_are_written(flat_file, tmp_path, to):
    stop(flat_file, tmp_path / "out", "--to", to)
    assert not (tmp_path / "out").exists()
    assert files_written(flat_file, tmp_path / "out", to=to) == 5
    assert files_of(tmp_path / "out") == wanted(flat_file, to=to)
    assert sorted(os.listdir(tmp_path)) == ["flat.pt", "out", "want"]


def test_an_overwrite_that_is_killed_twice(flat_file, tmp_path):
    unshard.convert(flat_file, tmp_path / "out", dtype="float16")
    old = (tmp_path / "out/model.safetensors").read_bytes()
    for _ in range(2):
        stop(flat_file, tmp_path / "out", "--overwrite", "--no-sync")
    assert (tmp_path / "out/model.safetensors").read_bytes() == old
    assert files_written(flat_file, tmp_path / "out", overwrite=True, sync=False) == 2
    assert files_of(tmp_path / "out") == wanted(flat_file)


def test_nothing_is_kept_of_another_source_though_its_size_and_time_are_the_same(flat_file, tmp_path):
    stop(flat_file, tmp_path / "out")
    before = flat_file.stat()
    torch.save({f"w{index}": part for index, part in enumerate(torch.ones(400_000).chunk(8))}, flat_file)
    os.utime(flat_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert flat_file.stat().st_size == before.st_size
    assert files_written(flat_file, tmp_path / "out") == 8
    assert files_of(tmp_path / "out") == wanted(flat_file)


def test_nothing_is_kept_for_other_options_though_the_headers_are_the_same(tmp_path):
    (source := tmp_path / "run").mkdir()
    for rank in range(2):
        torch.save({f"w{index}": torch.full((50_000,), float(rank)) for index in range(8)}, source / f"rank{rank}.pt")
    stop(source, tmp_path / "out", "--replicas", "*=first")
    assert files_written(source, tmp_path / "out", replicas=["*=last"]) == 8
    assert files_of(tmp_path / "out") == wanted(source, replicas=["*=last"])


def test_a_finished_file_that_was_touched_is_written_again(flat_file, tmp_path):
    stop(flat_file, tmp_path / "out")
    flip_byte(tmp_path / ".out.unshard-partial/model-00002-of-00008.safetensors", 5000)
    assert files_written(flat_file, tmp_path / "out") == 6
    assert files_of(tmp_path / "out") == wanted(flat_file)


def test_damage_that_went_into_a_kept_file_is_still_found(tmp_path):
    """The checksum covers two files and more bytes than are wanted, so the killed attempt never came to check it."""
    first, second, _ = torch.randn(150_000).chunk(3)
    tensors = {"a": first, "b": second} | {f"w{index}": torch.randn(50_000) for index in range(6)}
    torch.save(tensors, source := tmp_path / "model.pt")
    flip_byte(source, source.read_bytes().index(first[100:110].numpy().tobytes()))
    stop(source, tmp_path / "out")
    with pytest.raises(unshard.DamageError, match="CRC mismatch"):
        files_written(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize(("by", "name"), [(signal.SIGINT, "out"), (signal.SIGTERM, "out"), (signal.SIGTERM, "out.pt")])
def test_signals_leave_no_temporary_files(flat_file, tmp_path, by, name):
    stop(flat_file, tmp_path / "new" / name, by=by)
    assert os.listdir(tmp_path) == ["flat.pt"]


def test_in_a_store(bucket, flat_file):
    dest = f"{bucket.url}/out"
    stop(flat_file, dest)
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key="out/model-00004-of-00008.safetensors")
    with pytest.raises(unshard.UsageError, match="holds no checkpoint"):
        unshard.inspect(dest)
    assert files_written(flat_file, dest) == 5
    assert bucket.files("out") == wanted(flat_file)
    assert bucket.unfinished_uploads() == []


def test_in_a_store_with_other_options(bucket, flat_file):
    stop(flat_file, f"{bucket.url}/out", "--to", "sharded")
    assert files_written(flat_file, f"{bucket.url}/out") == 8
    assert bucket.files("out") == wanted(flat_file)


def test_a_signal_aborts_an_upload(bucket, tmp_path):
    torch.save({"w": torch.zeros(4 << 20)}, tmp_path / "model.pt")
    arguments = [int(signal.SIGTERM), 12 << 20, "convert", tmp_path / "model.pt", f"{bucket.url}/out"]
    assert subprocess.run([sys.executable, "-c", STOPPED, *map(str, arguments)]).returncode == 143
    assert bucket.proxy.of_kind("abort") and bucket.names() == [] and bucket.unfinished_uploads() == []
