"""Saving while training goes on: the snapshot, the thread, and seeing to it that a failure is noticed."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module

from unshard.errors import RankError, UnshardError, reworded
from unshard.live.saving.overlap import Named, Overlap, before_every_step
from unshard.live.transfer.memory import RankMemory
from unshard.live.transfer.snapshot import SnapshotBuffer, Wanted


class _Save(Future[None]):
    """The future of a background save, which remembers whether anyone has asked how it ended."""

    asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.asked = True
        return error

    def unnoticed_failure(self) -> BaseException | None:
        """Waits for the save, and returns its error unless anyone has asked for that before."""
        error = super().exception()
        asked, self.asked = self.asked, True
        return None if asked else error


@dataclass
class _Process:
    """This process's latest background save, and the memory for snapshots."""

    pending: _Save | None = None
    overlap: Overlap | None = None
    buffer: SnapshotBuffer = field(default_factory=SnapshotBuffer)


_process = _Process()


def _forget_after_fork() -> None:
    """Forgets the parent's save in a forked child, which has no thread that could finish it."""
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_after_fork)


def wait() -> None:
    """Waits for the save in progress, and raises its failure unless that has been seen."""
    if _process.pending and (error := _process.pending.unnoticed_failure()):
        message = f"The background save before this call failed. {error}"
        raise (reworded(error, message) if isinstance(error, UnshardError) else RankError(message)) from error


def join() -> None:
    """Waits for the save in progress, and leaves any failure for `wait` to raise."""
    if _process.pending:
        Future.exception(_process.pending)


def snapshot(memory: RankMemory, wanted: Mapping[int, Wanted], later: Named) -> Overlap | None:
    """Replaces the rank's tensors by copies on the CPU of those that will be read.

    The tensors in `later` are left for the returned `Overlap` to copy.
    """
    taken, late = _process.buffer.reserve(wanted, memory.bus), memory.keys_of({id(tensor) for _, tensor in later})
    taken.take(wanted.keys() - late)
    memory.replace_by(taken.copies)
    return Overlap(later, partial(taken.take, wanted.keys() & late)) if later else None


def wait_for_snapshot() -> None:
    """Waits until an overlapped save has copied the weights, so that they may change."""
    if overlap := _process.overlap:
        overlap.wait()


@cache
def _hold_back_steps() -> None:
    """Makes every optimizer's step wait for the snapshot. The cache keeps it to one hook."""
    before_every_step(wait_for_snapshot)


def start(work: Callable[[], None], overlap: Overlap | None) -> Future[None]:
    """Runs a save's `work` on a new thread, and returns its future. `work` must run any overlap first."""
    if overlap:
        _hold_back_steps()
    _process.overlap = overlap
    if _process.pending is None:
        _prepare_for_exit()
    future = _process.pending = _Save()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            if overlap:
                overlap.give_up()
            logging.getLogger("unshard").error("A background save failed. %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # The interpreter waits for a thread that is not a daemon before it exits.
    try:
        threading.Thread(target=run, name="unshard-save", daemon=False).start()
    except BaseException:
        _process.pending = _process.overlap = None  # or every later save and step would wait for it
        raise
    return future


def _prepare_for_exit() -> None:
    """Makes the interpreter's exit wait for the last save, and fail if that has failed unnoticed."""
    atexit.register(_fail_at_exit)
    # Thread pools refuse work once their exit hook has run, and the drivers of stores need them. These hooks run before
    # those of `atexit`, the last one first, so ours must be registered after the one that this import registers.
    import_module("concurrent.futures.thread")
    with suppress(AttributeError, RuntimeError):  # the second means that the exit has begun
        threading._register_atexit(join)  # type: ignore[attr-defined]


def _fail_at_exit() -> None:
    if _process.pending and (error := _process.pending.unnoticed_failure()):
        print(f"unshard: the last background save failed. {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exit handler has no other way to change the exit code
