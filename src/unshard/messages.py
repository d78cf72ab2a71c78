"""Helpers that make messages read well, and notices: the warnings of the `unshard` logger.

A notice tells the user what was left out, chosen or not proven.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby

# What stands between `://` and the host. A password may hold a slash or an `@`; a port is no password.
URL_LOGIN = r"[^/@:\s]*:(?![0-9]+/)[^@\s]*@(?:[^/@\s]*@)*|(?:(?<=http://)|(?<=https://))[^/\s]*@"


def without_credentials(text: str) -> str:
    """Removes the login and the query of every URL in the text."""
    if "://" not in text:
        return text
    text = re.sub(rf"(?i)(?<=://)(?:{URL_LOGIN})", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*[^\s'\".,:]", r"\1", text)


def printable(text: str) -> str:
    """Makes text fit to be shown: without credentials, and with escapes for whatever a terminal would act on.

    Every error, notice and line of the command passes through here.
    """
    text = without_credentials(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    """Spells a count with its noun, as in `1 tensor` or `1,024 tensors`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Iterable[object], most: int = 5) -> str:
    """Lists names as in `'a', 'b' and 3 more`."""
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Lists numbers as in `rank 3` or `ranks 0, 4-7`."""
    ordered = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    words = [", ".join(map(str, run)) if len(run) < 4 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"{noun}{'s' if len(ordered) > 1 else ''} {', '.join(words[:20])}{', ...' if len(words) > 20 else ''}"


def sized(nbytes: float) -> str:
    """Spells a number of bytes in decimal units, as in `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


_printers: list[Callable[[str], None]] = []
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def warn(message: str) -> None:
    """Emits a warning at once, even inside `held_notices`."""
    if _printers:
        return _printers[-1](printable(message))
    return logging.getLogger("unshard").warning("%s", printable(message))


@contextmanager
def notices_printed_by(printer: Callable[[str], None]) -> Iterator[None]:
    """Sends notices to `printer` in place of the logger, on all threads."""
    _printers.append(printer)
    try:
        yield
    finally:
        _printers.pop()


def notice(message: str) -> None:
    """Emits a notice, or inside `held_notices` collects it unless it is there already."""
    collected = _collected.get()
    if collected is None:
        warn(message)
    elif message not in collected:
        collected.append(message)


@contextmanager
def held_notices() -> Iterator[list[str]]:
    """Collects notices in the list that it yields, instead of emitting them."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def emit_notices(messages: list[str]) -> list[str]:
    """Emits notices that were held, and returns them in printable form for a result."""
    for message in messages:
        notice(message)
    return [printable(message) for message in messages]


@contextmanager
def notices_on_success() -> Iterator[list[str]]:
    """Holds notices back, and emits them only if the block succeeds, so that a failure is one message.

    The list that it yields is filled with them when the block ends.
    """
    given: list[str] = []
    with held_notices() as held:
        yield given
    given += emit_notices(held)
