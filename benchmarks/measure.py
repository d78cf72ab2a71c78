"""Timing commands. This process imports nothing large, since a child's peak memory starts from its parent's."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_TOUCH = """
import mmap, sys
memory = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_HUGEPAGE)
memory[:: mmap.PAGESIZE] = bytes(len(range(0, len(memory), mmap.PAGESIZE)))
"""


def run(command):
    """Seconds, and peak resident bytes."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, status
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return seconds, usage.ru_maxrss * 1024


def _files(path):
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def size(path):
    return sum(file.stat().st_size for file in _files(path))


def warm(path):
    buffer = bytearray(1 << 20)
    for name in _files(path):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(path):
    """From this machine's page cache. A virtual machine's host may still have it."""
    for name in _files(path):
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def back_free_memory(needed):
    """A virtual machine may hand free memory back to its host, and the next program to touch it pays for that.

    Touching more than a contender needs, just before it runs, gives them all the same start.
    """
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_AVPHYS_PAGES")
    subprocess.run([sys.executable, "-c", _TOUCH, str(min(free * 3 // 4, needed + (256 << 20)))], check=True)


def remove(path):
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)


def summary(samples):
    """Each sample is seconds and bytes. The bytes may be None, where they are not measured."""
    seconds, peaks = zip(*samples, strict=True)
    peak = None if None in peaks else max(peaks)
    return {"seconds": statistics.median(seconds), "least": min(seconds), "most": max(seconds), "bytes": peak}
