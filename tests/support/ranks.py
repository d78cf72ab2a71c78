"""Runs a function on the ranks of a real process group, on loopback."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.support import accelerator
from tests.support.device import KIND, take_device

# Ranks are forked from one server that has imported these, so a job starts in a fraction of a second.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "unshard.live.model.adapters.dtensor",
        "unshard.live.model.adapters.fsdp1",
        "unshard.live.loading.load",
        "unshard.live.saving.save",
    ]
)


@dataclass
class Died:
    """In place of the result of a rank that ended without one."""

    exit_code: int


def run_ranks(world_size, function, *args, may_die=False, timeout=240, **kwargs):
    """Returns each rank's result. `function` is at the top level of a module; an exception in it fails the test."""
    if KIND == "sim":
        accelerator.build()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipes = [_context.Pipe(duplex=False) for _ in range(world_size)]
    job = pickle.dumps((function, args, kwargs))
    processes = [
        _context.Process(target=_rank_main, args=(rank, world_size, store.port, dict(os.environ), job, sender))
        for rank, (_, sender) in enumerate(pipes)
    ]
    results = [None] * world_size
    try:
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        waiting = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
        deadline = time.monotonic() + timeout
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for receiver in ready:
                rank = waiting.pop(receiver)
                try:
                    failure, results[rank] = pickle.loads(receiver.recv_bytes())
                except EOFError:
                    processes[rank].join()
                    results[rank] = Died(processes[rank].exitcode)
                    failure = None if may_die else results[rank]
                assert not failure, f"rank {rank} failed:\n{failure}"
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
    return results


def _rank_main(rank, world_size, port, environment, job, sender):
    gc.freeze()  # a collection would walk all that the server imported, and copy its pages
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's threads otherwise preempt the holder of a lock and then spin on it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if KIND == "cuda":  # a resumed run must repeat the unbroken one bit for bit
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        backend = take_device(KIND, rank, world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=200))
        function, args, kwargs = pickle.loads(job)
        outcome = pickle.dumps((None, function(*args, **kwargs)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    for child in multiprocessing.active_children():  # such as Megatron's manager, which would outlive a killed rank
        child.kill()
    sender.send_bytes(outcome)
    # Leaving now would close connections that slower ranks still read from.
    multiprocessing.parent_process().join()
