"""Makes one chosen file operation of this process fail, or kills the process at it."""

import errno
import os
import threading
from contextlib import contextmanager

OPERATIONS = (
    "open",
    "mkdir",
    "ftruncate",
    "pwrite",
    "fsync",
    "replace",
    "rename",
    "unlink",
    "rmdir",
    "preadv",
)
FAULTS = ("kill", "ENOSPC", "EIO")
KILLED = 77


@contextmanager
def fault_at(number, fault):
    """Yields the list of operations so far. With no `number`, it only counts."""
    seen, lock = [], threading.Lock()
    originals = {name: getattr(os, name) for name in OPERATIONS if hasattr(os, name)}

    def intercepted(name):
        def call(*arguments, **options):
            with lock:
                seen.append(name)
                due = len(seen) - 1 == number
            if due and fault == "kill":
                os._exit(KILLED)
            if due:
                raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))
            return originals[name](*arguments, **options)

        return call

    for name in originals:
        setattr(os, name, intercepted(name))
    try:
        yield seen
    finally:
        for name, original in originals.items():
            setattr(os, name, original)


def contents(path):
    """What unshard reads there, as bytes."""
    import unshard

    return {name: (t.dtype, t.shape, t.numpy().tobytes()) for name, t in unshard.open(path).model.items()}


def leftovers(folder):
    return [path for path in folder.rglob("*") if "unshard-partial" in path.name]
