"""What large and unlucky jobs meet: deep trees, frozen and slow ranks, restarts, and the limit on open files."""

import ctypes
import os
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import unshard
from tests.support.layouts import shard
from tests.support.models import Net
from tests.support.ranks import Died, run_ranks
from unshard.live.ranks import c10d, interface, network, tree
from unshard.live.ranks.meeting import Meeting
from unshard.live.ranks.team import Team


@pytest.mark.parametrize("size", [1, 2, 9, 10, 64, 1000])
def test_the_tree_reaches_every_rank_in_few_hops(size):
    nodes = [tree.Node.of(rank, size) for rank in range(size)]
    assert max(len(node.neighbours) for node in nodes) <= 9
    for start in {0, size // 2, size - 1}:
        for goal in range(size):
            at, hops = start, 0
            while at != goal:
                at, hops, before = nodes[at].towards(goal), hops + 1, at
                assert before in nodes[at].neighbours and hops <= 8


def failure_of(call):
    with pytest.raises(unshard.RankError) as raised:
        call()
    return raised.value.ranks, str(raised.value)


def in_a_deep_tree(folder):
    tree.FAN_OUT = 2  # rank 0 has the children 1 and 3, rank 1 has 2, and rank 3 has 4 and 5
    rank, model, want = dist.get_rank(), shard(Net()), Net().state_dict()
    torch.testing.assert_close(unshard.state_dict(model, everywhere=True), want)
    unshard.save(folder / "saved", model, per_rank={"rank": rank})
    assert unshard.load(folder / "saved", model).per_rank == {"rank": rank}
    with pytest.raises(unshard.UsageError, match="^keep=" if rank == 5 else "^On rank 5: keep="):
        unshard.save(folder / "never", model, keep=0 if rank == 5 else 1)
    torch.manual_seed(0)
    large = nn.Sequential(nn.Linear(1100, 1000), nn.Linear(3, 3).half(), nn.Linear(2, 2).double())  # several blocks
    torch.testing.assert_close(unshard.state_dict(large, everywhere=True), large.state_dict())
    if rank == 3:
        os.pwrite = lambda *_: os._exit(9)
    return failure_of(lambda: unshard.save(folder / "never", model))[0]


def test_values_errors_and_deaths_travel_through_a_deep_tree(tmp_path):
    assert run_ranks(6, in_a_deep_tree, tmp_path, may_die=True) == [[3], [3], [3], Died(9), [3], [3]]
    assert unshard.latest(tmp_path) == str(tmp_path / "saved")


def one_is_slow_then_frozen(folder, victim):
    model, rank, processes = shard(Net()), dist.get_rank(), [None] * 3
    dist.all_gather_object(processes, os.getpid())
    others = dist.new_group([other for other in range(3) if other != victim])
    unshard.save(folder / "first", model)

    class Slow:
        def state_dict(self):
            if rank == victim:
                ctypes.PyDLL(None).sleep(5)  # holds the GIL, so no thread of Python's can give a sign
            return {}

        load_state_dict = print

    dist.barrier()
    unshard.save(folder / "slow", model, per_rank={"slow": Slow()}, timeout=3)
    if rank == victim:
        os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()
    failure = failure_of(lambda: unshard.save(folder / "never", model, timeout=3))
    dist.barrier(others)
    if rank == 1:
        os.kill(processes[victim], signal.SIGKILL)
    return failure


def test_a_frozen_rank_is_named_and_a_slow_one_is_not(tmp_path):
    def run(victim):
        return run_ranks(3, one_is_slow_then_frozen, tmp_path / str(victim), victim, may_die=True, timeout=90)

    with ThreadPoolExecutor() as pool:  # they mostly sleep
        for victim, results in zip((0, 2), pool.map(run, (0, 2)), strict=True):
            assert results.pop(victim) == Died(-signal.SIGKILL)
            assert all(ranks == [victim] and "no sign of life for 3 s" in text for ranks, text in results), results
            assert unshard.latest(tmp_path / str(victim)) == str(tmp_path / str(victim) / "slow")


def dies_in_mid_transfer(frozen_for):
    team, data = Team.assemble("test"), torch.zeros(256 << 20, dtype=torch.uint8)

    def die_at_the_first_byte():
        while not data[0]:
            pass
        os.kill(os.getpid(), signal.SIGSTOP if frozen_for else signal.SIGKILL)

    processes = team.gather(os.getpid)
    if team.rank:
        threading.Thread(target=die_at_the_first_byte).start()
    else:
        data[0] = 1
        if frozen_for:
            threading.Timer(frozen_for, os.kill, (processes[1], signal.SIGKILL)).start()
    return failure_of(lambda: team.run(lambda: team.receive(0, data) if team.rank else team.send(1, data)))[0]


@pytest.mark.parametrize("frozen_for", [0, 2.5])
def test_a_rank_that_dies_in_the_middle_of_a_transfer_is_named(frozen_for):
    """gloo itself leaves that transfer waiting. A rank that was frozen first dies while it owes a sign of life."""
    assert run_ranks(2, dies_in_mid_transfer, frozen_for, may_die=True, timeout=60) == [[1], Died(-signal.SIGKILL)]


@pytest.mark.parametrize("dead", [[0], [2], [0, 1], [0, 1, 2]])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_the_arrivals_of_a_dead_attempt_do_not_count(dead, order):
    store, began = dist.HashStore(), []
    for rank in dead:
        store.set(f"0/rank/{rank}", "save")
        store.set("0/call", "save")
        store.add("0/count", 1)

    def attend(rank):
        time.sleep(0.03 * order.index(rank))
        began.append(rank)
        arrival = Meeting(store, range(3), rank, "latest", "latest", 30).attend(connected=False)
        return len(began), arrival.number, arrival.reconnect

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(attend, range(3))
    assert first[0] == 3 and first[2] and others == [first] * 2


def with_few_files(folder):
    model, (_, hard) = Net(), resource.getrlimit(resource.RLIMIT_NOFILE)
    tight = len(os.listdir("/dev/fd")) + network._SPARE_FILES // 2
    resource.setrlimit(resource.RLIMIT_NOFILE, (tight, hard))
    unshard.save(folder / "raised", model)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (tight + 8, tight + 8))
    return failure_of(lambda: unshard.save(folder / "never", model, background=True))


def test_the_limit_on_open_files_is_raised_or_named(tmp_path):
    for ranks, text in run_ranks(3, with_few_files, tmp_path):
        assert ranks == [1] and "open files. Raise it with `ulimit -n`" in text


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({"GLOO_SOCKET_IFNAME": "ib0,eth0", "NCCL_SOCKET_IFNAME": "eth"}, {"interface": "ib0"}),
        ({"NCCL_SOCKET_IFNAME": "bond,eth"}, {"interface": "eth10"}),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, {"interface": "eth1"}),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, {"hostname": "127.0.0.1"}),
        ({}, {"hostname": "127.0.0.1"}),
    ],
)
def test_the_interface_is_the_jobs(monkeypatch, settings, chosen):
    monkeypatch.setattr(os, "environ", settings)
    monkeypatch.setattr(socket, "if_nameindex", lambda: enumerate(["lo", "docker0", "eth10", "eth1", "ib0"]))
    monkeypatch.setattr(c10d, "gloo_device", dict)
    assert interface.listen("127.0.0.1") == chosen
