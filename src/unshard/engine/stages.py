"""The stages that a block goes through, each of which admits only so many threads at a time.

A block stays on one thread from its read to its write, so that it stays in that core's cache.
"""

from queue import SimpleQueue
from typing import NamedTuple

from unshard.engine.budget import Budget


class Stage:
    """A semaphore, made of a queue because that takes a tenth of the time of `threading`'s."""

    def __init__(self, threads: int) -> None:
        self._turns = SimpleQueue[None]()
        for _ in range(threads):
            self.leave()

    def enter(self) -> None:
        self._turns.get()

    def leave(self, *_: object) -> None:
        self._turns.put(None)

    __enter__, __exit__ = enter, leave


class Stages(NamedTuple):
    """The limits on how many threads read, compute and write at a time."""

    read: Stage
    compute: Stage
    write: Stage

    @staticmethod
    def of(budget: Budget) -> "Stages":
        busy = max(budget.cores, 2)  # a lone thread would leave its core idle whenever it waits
        transferring = budget.threads if budget.remote else busy
        return Stages(Stage(transferring), Stage(busy), Stage(transferring))
