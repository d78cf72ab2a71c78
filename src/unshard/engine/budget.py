"""How cores and memory are spent. Each thread works on one block at a time, and with a store, uploads get half."""

import os
from contextlib import suppress
from typing import NamedTuple

from unshard.errors import UsageError
from unshard.options import flag

_COPIES = 4  # a block, and what an operation or a strided read needs beside it
_LEAST = 1 << 20
_LOCAL_BLOCK = 4 << 20  # stays in the processor's cache from the read, through the checksum, to the write
_REMOTE_BLOCK = 8 << 20  # long enough to hide a request's latency
_REMOTE_THREADS = 8  # blocks shrink so that there are this many, down to a megabyte
_MOST_THREADS = 32  # more would only wait for Python's lock


class Budget(NamedTuple):
    """How many threads the engine uses, and how many bytes each works on at a time."""

    threads: int  # the blocks that are under way at a time
    cores: int  # the threads that may be in one stage at a time, unless they wait for a store
    block: int  # in bytes
    large_block: int  # for tensors that are stored in another order, where each block takes a read for every row
    remote: bool = False
    uploads: int = 32 << 20  # the bytes for uploads that are under way

    @property
    def per_thread(self) -> int:
        """The bytes for one block and the scratch memory that filling it takes."""
        return max(_COPIES * self.block, 2 * self.large_block)

    @staticmethod
    def of(
        memory: int | None = None,
        *,
        remote: bool = False,
        waits: bool = False,
        cores: int | None = None,
        block: int = _LOCAL_BLOCK,
    ) -> "Budget":
        """Divides `memory` bytes into threads and blocks. Without `memory`, it takes enough to keep all cores busy.

        With `waits`, there are more threads than cores, since some will be waiting for a bus or for another rank.
        """
        cores = cores or own_cores()
        threads = _MOST_THREADS if remote else min(max(cores + cores // 2 * waits, 2), _MOST_THREADS)
        if memory is None:
            memory = 256 << 20 if remote else max(64 << 20, threads * _COPIES * block)
        if memory < _LEAST:
            raise UsageError(f"{flag('memory')} must be at least 1MiB, and is {memory:,} bytes.")
        uploads = memory // 2
        if remote:
            memory -= uploads
            block = min(max(memory // (_COPIES * _REMOTE_THREADS), _LEAST), _REMOTE_BLOCK)
        else:  # a second thread is worth more than a large block
            block = min(block, max(memory // (2 * _COPIES), _LEAST))
        block = min(block, memory // _COPIES)
        threads = min(threads, memory // (_COPIES * block))
        return Budget(threads, cores, block, max(block, min(memory // (2 * threads), 16 << 20)), remote, uploads)


def own_cores() -> int:
    """Counts the cores that this process may run on, within its share of those of its machine or its container."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:  # "max" where there is none
        quota, period = map(int, limit.read().split())
        machine = min(machine, -(-quota // period))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, min(allowed, machine // max(int(ranks) if ranks.isdecimal() else 1, 1)))
