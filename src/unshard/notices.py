"""Notices tell the user what was left out, chosen or not proven. They are warnings of the `unshard` logger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from unshard.messages import in_python, printable

logger = logging.getLogger("unshard")
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def notice(message: str) -> None:
    collected = _collected.get()
    if collected is None:
        message = printable(message)
        logger.warning("%s", in_python(message), extra={"for_command_line": message})
    elif message not in collected:
        collected.append(message)


@contextmanager
def held_notices() -> Iterator[list[str]]:
    """Collects notices instead of giving them."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def give(messages: list[str]) -> list[str]:
    """Gives notices that were held, and returns them as a report shows them."""
    for message in messages:
        notice(message)
    return [in_python(printable(message)) for message in messages]


@contextmanager
def reported() -> Iterator[list[str]]:
    """Gives notices when the work has succeeded, so that a failure is one message. The list is filled then."""
    given: list[str] = []
    with held_notices() as held:
        yield given
    given += give(held)
