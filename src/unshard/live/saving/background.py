"""Saving while training goes on: the snapshot, the thread, and seeing to it that a failure is noticed."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from unshard.errors import UnshardError
from unshard.live.ranks.memory import Holdings
from unshard.notices import logger

_ALIGNMENT = 64


class _Save(Future[None]):
    """Remembers whether anyone has asked how it ended."""

    asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.asked = True
        return error

    def unnoticed_failure(self) -> BaseException | None:
        error = super().exception()
        asked, self.asked = self.asked, True
        return None if asked else error


@dataclass
class _Process:
    pending: _Save | None = None
    # Kept from one save to the next: touching new memory takes several times as long as copying into it.
    arena: torch.Tensor | None = None


_process = _Process()


def wait() -> None:
    """Waits for the save in progress, and raises its failure unless that has been seen."""
    if _process.pending and (error := _process.pending.unnoticed_failure()):
        raise UnshardError(f"The background save before this call failed. {error}") from error


def join() -> None:
    """Waits, and leaves a failure for `wait` to raise."""
    if _process.pending:
        Future.exception(_process.pending)


def snapshot(holdings: Holdings, keys: Collection[int]) -> None:
    """Replaces the holdings by copies on the CPU of those that will be read."""
    views = {key: holdings.views[key] for key in sorted(keys)}
    sizes = [-(-view.numel() * view.element_size() // _ALIGNMENT) * _ALIGNMENT for view in views.values()]
    devices = {view.device for view in views.values() if view.device.type != "cpu"}
    if _process.arena is None or len(_process.arena) < sum(sizes):
        _process.arena = None
        with torch.inference_mode(False):
            _process.arena = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=bool(devices))
    copies = {}
    for (key, view), memory in zip(views.items(), _process.arena[: sum(sizes)].split(sizes or [0]), strict=False):
        copies[key] = memory.view(view.dtype)[: view.numel()].view(view.shape).copy_(view, non_blocking=True)
    for device in devices:
        torch.accelerator.synchronize(device)
    holdings.views = copies


def start(work: Callable[[], None]) -> Future[None]:
    if _process.pending is None:
        atexit.register(_fail_at_exit)
    future = _process.pending = _Save()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            logger.error("A background save failed. %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # The interpreter waits for a thread that is not a daemon before it exits.
    threading.Thread(target=run, name="unshard-save", daemon=False).start()
    return future


def _fail_at_exit() -> None:
    if _process.pending and (error := _process.pending.unnoticed_failure()):
        print(f"unshard: the last background save failed. {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exit handler has no other way to change the exit code
