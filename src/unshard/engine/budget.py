"""How a memory budget is spent: each thread works on one block at a time."""

import os
from typing import NamedTuple

from unshard.errors import UnshardError
from unshard.wording import sized

_COPIES = 4  # a block, and what an operation or a strided read needs beside it
_LEAST = 1 << 20
_LOCAL_BLOCK = 1 << 20  # stays in the processor's cache from the read, through the checksum, to the write
_REMOTE_BLOCK = 8 << 20  # long enough to hide a request's latency


class Budget(NamedTuple):
    threads: int
    block: int
    # For tensors that are stored in another order, where each block takes a read for every row.
    large_block: int

    @staticmethod
    def of(memory: int | None = None, *, remote: bool = False, threads: int | None = None) -> "Budget":
        if memory is None:
            memory = 256 << 20 if remote else 64 << 20
        if memory < _LEAST:
            raise UnshardError(f"--memory must be at least {sized(_LEAST)}, and is {sized(memory)}.")
        block = min(_REMOTE_BLOCK if remote else _LOCAL_BLOCK, memory // _COPIES)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(threads or (16 if remote else min(cores, 8)), memory // (_COPIES * block))
        return Budget(threads, block, max(block, min(memory // (2 * threads), 16 << 20)))
