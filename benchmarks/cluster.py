"""Counts what each verb costs the ranks of a real job: `python -m benchmarks.cluster [RANKS...]` prints a table.

The ranks are processes on loopback. Their group has a store and no connections of its own, so all that is counted is
unshard's. Bytes are the kernel's count of what was sent and received. Those of the store's connection are left out.
"""

import os
import pickle
import socket
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo  # DTensor would import it on every rank, for seconds and 100 MB each
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import unshard
from benchmarks.jobs import fork_ranks
from unshard.live.ranks.team import Team

TENSORS, ROWS, COLUMNS = 100, 256, 160  # 16.4 MB
_BYTES_IN_TCP_INFO = struct.Struct("120x QQ")  # acknowledged, and received


def connections(store_port):
    """Returns the bytes sent and received on each of this process's connections to other ranks."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket"):
                with socket.socket(fileno=os.dup(int(name))) as one:
                    if one.family == socket.AF_INET and store_port not in (one.getpeername()[1], one.getsockname()[1]):
                        info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_IN_TCP_INFO.size)
                        found.append(_BYTES_IN_TCP_INFO.unpack(info))
    return found


def sharded_model(size):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    shards = (torch.ones(ROWS // size, COLUMNS) for _ in range(TENSORS))
    return nn.ParameterList(DTensor.from_local(shard, mesh, [Shard(0)], run_check=False) for shard in shards)


def count(rank, size, port, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # there are far more ranks than cores
    dist.init_process_group("fake", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
    model, store, rounds, exchange = sharded_model(size), dist.TCPStore("127.0.0.1", port), [], Team.exchange
    Team.exchange = lambda *arguments: rounds.append(None) or exchange(*arguments)
    replica = nn.ParameterList(torch.ones(ROWS, COLUMNS) for _ in range(TENSORS))
    calls = {
        "first `save`": lambda: unshard.save(folder / "step-1", model, sync=False),
        "later `save`": lambda: unshard.save(folder / "step-2", model, sync=False),
        "`load`": lambda: unshard.load(folder / "step-2", model),
        "`state_dict`": lambda: unshard.state_dict(model),
        "the same, `everywhere=True`": lambda: unshard.state_dict(model, everywhere=True),
        "`stream` to all": lambda: sum(1 for _ in unshard.stream(model, everywhere=True)),
        "the same, of replicas": lambda: sum(1 for _ in unshard.stream(replica, everywhere=True)),
    }
    counts, before = {}, (0, 0)
    for name, call in calls.items():
        rounds.clear()
        call()
        links = connections(port)
        sent, received = map(sum, zip(*links, strict=True))
        counts[name] = len(links), len(rounds), sent - before[0], received - before[1]
        before = sent, received
        store.set(f"{name} {rank}", "")
        store.wait([f"{name} {other}" for other in range(size)])
    (folder / f"counts-{rank}").write_bytes(pickle.dumps(counts))


def rows_for(size):
    with tempfile.TemporaryDirectory() as name:
        fork_ranks(size, count, folder := Path(name))
        counts = [pickle.loads((folder / f"counts-{rank}").read_bytes()) for rank in range(size)]
    for call in counts[0]:
        sockets, rounds, sent, received = map(sorted, zip(*(own[call] for own in counts), strict=True))
        bytes_through = f"{sent[-1] / 1e6:.2f} | {received[-1] / 1e6:.2f}"
        yield call, f"{size} | {sockets[size // 2]} | {sockets[-1]} | {rounds[-1]} | {bytes_through}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    _ = unshard.save, unshard.load, unshard.state_dict, unshard.stream  # imported once, before the forks
    jobs = [dict(rows_for(int(size))) for size in sys.argv[1:] or (4, 16, 64)]
    print("| call | ranks | sockets, median | sockets, most | rounds | most MB sent | most MB received |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for call in jobs[0]:
        print("\n".join(f"| {call if job is jobs[0] else ''} | {job[call]} |".replace("|  |", "| |") for job in jobs))
