"""How a memory budget is spent: each thread works on one block at a time. With a store, uploads get half."""

import os
from typing import NamedTuple

from unshard.errors import UsageError
from unshard.options import flag

_COPIES = 4  # a block, and what an operation or a strided read needs beside it
_LEAST = 1 << 20
_LOCAL_BLOCK = 2 << 20  # stays in the processor's cache from the read, through the checksum, to the write
_REMOTE_BLOCK = 8 << 20  # long enough to hide a request's latency
_REMOTE_THREADS = 8  # blocks shrink so that there are this many, down to a megabyte


class Budget(NamedTuple):
    threads: int
    block: int
    # For tensors that are stored in another order, where each block takes a read for every row; and for tiled work.
    large_block: int
    remote: bool = False
    uploads: int = 32 << 20  # for the parts that are on their way

    @property
    def per_thread(self) -> int:
        """The bytes for one block and the scratch memory that filling it takes."""
        return max(_COPIES * self.block, 2 * self.large_block)

    @staticmethod
    def of(memory: int | None = None, *, remote: bool = False, threads: int | None = None) -> "Budget":
        if memory is None:
            memory = 256 << 20 if remote else 64 << 20
        if memory < _LEAST:
            raise UsageError(f"{flag('memory')} must be at least 1MiB, and is {memory:,} bytes.")
        uploads = memory // 2
        block = _LOCAL_BLOCK
        if remote:
            memory -= uploads
            block = min(max(memory // (_COPIES * _REMOTE_THREADS), _LEAST), _REMOTE_BLOCK)
        block = min(block, memory // _COPIES)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(threads or (32 if remote else min(cores, 8)), memory // (_COPIES * block))
        return Budget(threads, block, max(block, min(memory // (2 * threads), 16 << 20)), remote, uploads)
