"""The command under torchrun."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir

import pytest
import torch.distributed as dist

import unshard
from tests.support.folders import files_of, flip_byte
from tests.support.ranks import Died, run_ranks
from unshard import DamageError, RankError, StorageError, UsageError
from unshard.catalog.output import OutputFile
from unshard.live.convert import convert as convert_together
from unshard.output import spread


def two_nodes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with ExitStack() as stack:
        nodes = []
        for rank in range(2):
            line = [*torchrun, f"--node-rank={rank}", "-m", "unshard", *map(str, arguments)]
            nodes.append(stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True)))
            stack.callback(nodes[-1].terminate)
        printed = [node.communicate(timeout=240)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    return printed


@pytest.mark.slow
def test_two_nodes_write_what_one_process_does(bucket, dcp_folder, tmp_path):
    flags = ["--to", "sharded", "--part", "all", "--max-shard-size", "2MB"]
    printed = two_nodes("convert", dcp_folder, f"{bucket.url}/out", *flags)
    assert "Wrote" in printed[0] and printed[1] == ""
    unshard.convert(dcp_folder, tmp_path / "want", to="sharded", part="all", max_shard_size="2MB")
    assert bucket.files("out") == files_of(tmp_path / "want")
    written = [request.path.rpartition("/")[2] for request in bucket.proxy.of_kind("put")]
    assert {"0", "1"} <= set(written)  # each rank's note
    assert len([name for name in written if "shard" in name]) == len(files_of(tmp_path / "want"))
    assert written[-1] == "unshard.json"


def test_a_jobs_own_call_of_the_command_stays_local(flat_file, tmp_path):
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", "RANK": "1"}
    subprocess.run(
        [sys.executable, "-m", "unshard", "convert", flat_file, tmp_path / "out"], env=environment, check=True
    )
    assert unshard.diff(flat_file, tmp_path / "out").equal


def test_a_rank_without_torch_says_what_it_needs(flat_file, tmp_path):
    program = """
import sys, unshard.cli.main
sys.path[:] = [path for path in sys.path if "site-packages" not in path]
unshard.cli.main.main()
"""
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", "RANK": "0"}
    command = [sys.executable, "-c", program, "convert", flat_file, tmp_path / "out"]
    done = subprocess.run(command, env=environment, start_new_session=True, capture_output=True, text=True)
    assert done.returncode == 2 and "install torch" in done.stderr


def test_files_are_dealt_by_bytes():
    sizes = {"a": 10, "b": 90, "c": 50, "d": 40, "e": 5, "f": 45, "g": 45}
    shares = spread.dealt([OutputFile(name, [bytes(size)]) for name, size in sizes.items()], 3)
    assert sorted(name for share in shares for name in share) == sorted(sizes)
    assert [sum(sizes[name] for name in share) for share in shares] == [100, 95, 90]


def attempt(source, dest, **options):
    try:
        result = convert_together(source, dest, **{"max_shard_size": "200kB"} | options)
    except (DamageError, RankError, StorageError, UsageError) as error:
        return str(error)
    return result and result.notices


def conversions(folder):
    rank, source = dist.get_rank(), folder / "flat.pt"
    outcomes = {to: attempt(source, folder / to, to=to) for to in ("hf", "dcp", "sharded", "torch")}
    outcomes["one file"] = attempt(source, folder / "one", max_shard_size=None)
    outcomes["exists"] = attempt(source, folder / "hf")
    outcomes["damaged"] = attempt(folder / "damaged.pt", folder / "bad")
    outcomes["options"] = attempt(source, folder / "bad", dtype="float16" if rank == 2 else None)
    outcomes["dests"] = attempt(source, folder / f"bad{rank}")
    with tempfile.TemporaryDirectory() as own_disk, chdir(own_disk):
        outcomes["unshared"] = attempt(source, "out")
    return outcomes


def test_three_ranks(flat_file, tmp_path):
    (tmp_path / "damaged.pt").write_bytes(flat_file.read_bytes())
    flip_byte(tmp_path / "damaged.pt", 300_000)
    outcomes = run_ranks(3, conversions, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["damaged.pt", "dcp", "flat.pt", "hf", "one", "sharded", "torch"]
    for to in ("hf", "dcp", "sharded"):
        unshard.convert(flat_file, tmp_path / "want" / to, to=to, max_shard_size="200kB")
        assert files_of(tmp_path / to) == files_of(tmp_path / "want" / to)
    assert all(unshard.diff(flat_file, tmp_path / name).equal for name in ("torch", "one"))
    assert "no config.json" in outcomes[0]["hf"][0] and outcomes[1]["hf"] is None
    for outcome in outcomes:
        assert "exists" in outcome["exists"]
        assert "CRC mismatch" in outcome["damaged"]  # no rank has read all that the checksum covers
        assert "on rank 2 are not those" in outcome["options"]
        assert "on ranks 1, 2 are not those" in outcome["dests"]
        assert "not the folder that rank 0 writes to" in outcome["unshared"]


def stopped(source, dest, number):
    """Rank 1 gets a signal in its third file."""
    if dist.get_rank() == 1:
        from unshard.engine.progress import Meter

        calls = iter(range(100))
        Meter.advance = lambda *_: next(calls) == 2 and os.kill(os.getpid(), number)
    try:
        return attempt(source, dest, memory="1MiB")
    except KeyboardInterrupt:
        return "interrupted"


def test_a_killed_rank_is_picked_up_by_any_number(flat_file, tmp_path):
    outcomes = run_ranks(2, stopped, flat_file, tmp_path / "out", signal.SIGKILL, may_die=True)
    assert "rank 1 is lost" in outcomes[0] and outcomes[1] == Died(-signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    notices = run_ranks(3, attempt, flat_file, tmp_path / "out")[0]
    assert any("6 files of 8 done" in notice for notice in notices)
    unshard.convert(flat_file, tmp_path / "want", max_shard_size="200kB")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "want")


def test_an_interrupted_rank_leaves_nothing(flat_file, tmp_path):
    outcomes = run_ranks(2, stopped, flat_file, tmp_path / "out", signal.SIGINT)
    assert outcomes == ["On rank 1: KeyboardInterrupt: ", "interrupted"]
    assert os.listdir(tmp_path) == ["flat.pt"]
