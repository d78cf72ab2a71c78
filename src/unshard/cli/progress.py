"""A progress bar on a terminal, for work that turns out to be long."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from unshard.engine.progress import watched

_PATIENCE = 0.5  # seconds; shorter work is over before rich would be imported


@contextmanager
def progress_bar(label: str, *, shown: bool = True) -> Iterator[None]:
    if not shown or not sys.stderr.isatty():
        yield
        return
    started = time.monotonic()
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > _PATIENCE:
            bar = stack.enter_context(_bar())
            bar.add_task(label, total=total, completed=done)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack, watched(update):
        yield


def _bar() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )
